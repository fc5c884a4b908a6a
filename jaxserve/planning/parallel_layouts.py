"""Lists the ways to divide GPUs between tensor and pipeline parallelism, and says when another way is better."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.advice import useful_limits


@dataclass(frozen=True)
class ParallelLayout:
    tensor_parallel_size: int
    pipeline_parallel_size: int
    kv_cache_tokens: int  # It is 0 if the model does not fit.

    @property
    def flags(self) -> str:
        tp = self.tensor_parallel_size
        pp = self.pipeline_parallel_size
        return f"--tensor-parallel-size {tp} --pipeline-parallel-size {pp}"

    def matches(self, config: Config) -> bool:
        return self.tensor_parallel_size == config.tensor_parallel_size


def list_layouts(config: Config, model: ModelConfig, dtype: str, usable: int) -> list[ParallelLayout]:
    """Those with the fewest pipeline stages come first."""
    layouts = []
    for pp in range(1, min(config.devices, model.spec.max_stages) + 1):
        tp, left_over = divmod(config.devices, pp)
        if left_over:
            continue
        try:
            changed = dataclasses.replace(config, tensor_parallel_size=tp, pipeline_parallel_size=pp)
        except StartupError:  # The hosts could not share it evenly.
            continue
        limits = useful_limits(changed, model, dtype, usable)
        layouts.append(ParallelLayout(tp, pp, limits.kv_cache_tokens if limits else 0))
    return layouts


def advise_layout(
    config: Config, model: ModelConfig, layouts: Sequence[ParallelLayout], *, has_nvlink: bool
) -> list[str]:
    """The best layout is taken to be the widest whose stages stay within a host, and that pads no KV heads.

    Without NVLink it is the narrowest, which has the fewest all-reduces.
    """
    if not has_nvlink:
        return _advise_on_pcie(config, layouts)
    kv_head_counts = sorted({attention.num_kv_heads for attention in model.spec.attention_layers()})

    def undivided_kv_heads(tp: int) -> list[int]:
        return [count for count in kv_head_counts if count % tp]

    best = None
    for layout in layouts:
        tp = layout.tensor_parallel_size
        if layout.kv_cache_tokens and tp <= config.devices_per_host and not undivided_kv_heads(tp):
            best = layout
            break
    if best is None or best.matches(config):
        return []

    tp = config.tensor_parallel_size
    holds = f"holds {best.kv_cache_tokens:,} KV tokens"
    if tp > config.devices_per_host:
        when = "take it unless the hosts have RDMA and one stream's speed matters most"
        return [f"{best.flags} keeps every all-reduce within a host, and {holds}: {when}"]
    if undivided := undivided_kv_heads(tp):
        return [f"{best.flags} {holds}, since {tp} devices do not divide the model's {undivided[0]} KV heads"]
    return [f"{best.flags} gives each stream its tokens sooner if the GPUs have NVLink, and {holds}; stages suit PCIe"]


def _advise_on_pcie(config: Config, layouts: Sequence[ParallelLayout]) -> list[str]:
    fitting = [layout for layout in layouts if layout.kv_cache_tokens]
    best = min(fitting, key=lambda layout: layout.tensor_parallel_size, default=None)
    if best is None or best.tensor_parallel_size >= config.tensor_parallel_size:
        return []
    holds = f"holds {best.kv_cache_tokens:,} KV tokens"
    return [f"{best.flags} sends less between the GPUs, which have PCIe and no NVLink, and {holds}"]
