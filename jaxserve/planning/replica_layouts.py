"""Lists the ways to divide a host's GPUs between replicas and tensor parallelism, and says when another is better."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.config.settings import Config
from jaxserve.models.model_config import ModelConfig
from jaxserve.planning.advice import useful_limits
from jaxserve_sharding.gpus import GPUS_PER_HOST

# Each replica holds all of the weights. More replicas are advised while they keep this share of the KV tokens.
MIN_KV_SHARE = 0.5


@dataclass(frozen=True)
class ReplicaLayout:
    data_parallel_size: int
    tensor_parallel_size: int
    kv_cache_tokens: int  # Over all replicas. It is 0 if the model does not fit.
    max_model_len: int

    @property
    def flags(self) -> str:
        return f"--data-parallel-size {self.data_parallel_size} --tensor-parallel-size {self.tensor_parallel_size}"

    @property
    def cost_of_a_death(self) -> str:
        if self.data_parallel_size == 1:
            return "a crash pauses every stream"
        return f"a crash moves 1/{self.data_parallel_size} of the streams"


def list_replica_layouts(config: Config, model: ModelConfig, dtype: str, usable: int) -> list[ReplicaLayout]:
    """Those with the fewest replicas come first. All have the pipeline stages of `config`."""
    if config.nnodes > 1:
        return []
    num_gpus = config.data_parallel_size * config.tensor_parallel_size  # In each stage.
    layouts = []
    for dp in range(1, num_gpus + 1):
        tp, left_over = divmod(num_gpus, dp)
        if left_over:
            continue
        changed = dataclasses.replace(config, data_parallel_size=dp, tensor_parallel_size=tp)
        if limits := useful_limits(changed, model, dtype, usable):
            layouts.append(ReplicaLayout(dp, tp, dp * limits.kv_cache_tokens, limits.max_model_len))
        else:
            layouts.append(ReplicaLayout(dp, tp, 0, 0))
    return layouts


def best_replica_layout(layouts: Sequence[ReplicaLayout]) -> ReplicaLayout | None:
    """Returns the layout with the most replicas that keeps the longest context and enough of the KV tokens."""
    fitting = [layout for layout in layouts if layout.kv_cache_tokens]
    if not fitting:
        return None
    longest = max(layout.max_model_len for layout in fitting)
    with_longest = [layout for layout in fitting if layout.max_model_len == longest]
    most_tokens = max(layout.kv_cache_tokens for layout in with_longest)
    return [layout for layout in with_longest if layout.kv_cache_tokens >= MIN_KV_SHARE * most_tokens][-1]


def advise_replicas(config: Config, layouts: Sequence[ReplicaLayout], kv_cache_tokens: int) -> list[str]:
    """`kv_cache_tokens` are those of `config`, over all of its replicas."""
    advice = []
    if config.data_parallel_size > 1 and config.devices_of_all_replicas > GPUS_PER_HOST:
        advice.append(
            f"these replicas need {config.devices_of_all_replicas} GPUs in one host: "
            f"with hosts of {GPUS_PER_HOST}, run a server on each behind a load balancer"
        )
    best = best_replica_layout(layouts)
    if best is None or best.data_parallel_size == config.data_parallel_size:
        return advice

    holds = f"an estimated {best.kv_cache_tokens:,} KV tokens in all, against {kv_cache_tokens:,}"
    if best.data_parallel_size < config.data_parallel_size:
        longest = f"requests of {best.max_model_len:,}"
        return [*advice, f"{best.flags} holds {holds}, and {longest}; but {best.cost_of_a_death}"]
    all_reduces = "no all-reduce" if best.tensor_parallel_size == 1 else "smaller all-reduces"
    when = "take it unless one stream's speed matters most"
    return [*advice, f"{best.flags} has {all_reduces}, and {best.cost_of_a_death}; it holds {holds}: {when}"]
