"""The ways to divide a number of GPUs between tensor and pipeline parallelism, and when to prefer another."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.spec import ModelConfig
from jaxserve.planning import advice


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int
    pipeline_parallel_size: int
    kv_cache_tokens: int  # 0 if the model does not fit.

    @property
    def flags(self) -> str:
        return (
            f"--tensor-parallel-size {self.tensor_parallel_size} --pipeline-parallel-size {self.pipeline_parallel_size}"
        )

    def is_that_of(self, config: Config) -> bool:
        return self.tensor_parallel_size == config.tensor_parallel_size


def list_layouts(config: Config, model: ModelConfig, dtype: str, usable: int) -> list[Layout]:
    """Those with the fewest stages come first."""
    layouts = []
    for stages in range(1, min(config.devices, len(model.windows)) + 1):
        width, left_over = divmod(config.devices, stages)
        with contextlib.suppress(StartupError):  # The hosts could not share it evenly.
            if not left_over:
                changed = dataclasses.replace(config, tensor_parallel_size=width, pipeline_parallel_size=stages)
                limits = advice.useful_limits(changed, model, dtype, usable)
                layouts.append(Layout(width, stages, limits.pages * limits.page_size if limits else 0))
    return layouts


def advise_layout(config: Config, model: ModelConfig, layouts: Sequence[Layout]) -> list[str]:
    """The best is taken to be the widest stage that stays within a host and wastes no memory on padded heads."""
    fitting, width = [layout for layout in layouts if layout.kv_cache_tokens], config.tensor_parallel_size
    suited = (
        layout
        for layout in fitting
        if layout.tensor_parallel_size <= config.devices_a_host and model.kv_heads % layout.tensor_parallel_size == 0
    )
    if not (best := next(suited, None)) or best.is_that_of(config):
        return []
    holds = f"holds {best.kv_cache_tokens:,} KV tokens"
    if width > config.devices_a_host:
        why = "take it unless the hosts have RDMA and one stream's speed matters most"
        return [f"{best.flags} keeps every all-reduce within a host, and {holds}: {why}"]
    if model.kv_heads % width:
        return [f"{best.flags} {holds}, since {width} devices do not divide the model's {model.kv_heads} KV heads"]
    return [f"{best.flags} gives each stream its tokens sooner if the GPUs have NVLink, and {holds}; stages suit PCIe"]
