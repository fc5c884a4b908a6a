"""Divides a model's layers, and the devices of all hosts, among the stages of a pipeline."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    layers: range
    devices: range  # Among those of all hosts, in the order of their ranks.
    first: bool = True  # It embeds the tokens.
    last: bool = True  # It computes the logits.
    receives_across: bool = False  # The stage before it is on other hosts.
    sends_across: bool = False  # The stage after it is on other hosts.


def plan_stages(num_layers: int, tp: int, pp: int, num_hosts: int = 1) -> list[Stage]:
    """Returns `pp` stages of `tp` devices each.

    The last stage gets the first devices, so that tokens are sampled on the host that schedules them. Layers that are
    left over go to the stages just before it, since the last stage holds the head and the first the embedding.
    """
    layers_per_stage, left_over = divmod(num_layers, pp)
    devices_per_host = tp * pp // num_hosts
    stages: list[Stage] = []
    first_layer = 0
    for index in range(pp):
        is_last = index == pp - 1
        has_extra_layer = not is_last and index >= pp - 1 - left_over
        end_layer = first_layer + layers_per_stage + has_extra_layer
        first_device = tp * (pp - 1 - index)
        stage = Stage(
            layers=range(first_layer, end_layer),
            devices=range(first_device, first_device + tp),
            first=index == 0,
            last=is_last,
            receives_across=index > 0 and stages[-1].sends_across,
            sends_across=not is_last and first_device % devices_per_host == 0,
        )
        stages.append(stage)
        first_layer = end_layer
    return stages
