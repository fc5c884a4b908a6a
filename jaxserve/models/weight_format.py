"""How a model's weights are held on the devices: quantised or not, and with how much room for LoRA adapters."""

import math
from functools import cached_property
from typing import Literal

import msgspec

ITEM_SIZES = {
    "float32": 4,
    "int32": 4,
    "bfloat16": 2,
    "float16": 2,
    "uint16": 2,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
}

# On a device, a quantisation group has at most this many columns. A larger group has its scale repeated.
MAX_GROUP_SIZE = 128


class QuantScheme(msgspec.Struct, frozen=True):
    """How one linear module of the checkpoint is quantised."""

    # How it is stored. "packed" and "plain" are those of compressed-tensors, and "float" is quantised as it is loaded.
    layout: Literal["gptq", "gptq_v2", "awq", "packed", "plain", "mxfp4", "float"]
    bits: int
    group_size: int = 0  # This many columns share a scale. With 0, a whole row does.
    symmetric: bool = True
    floating: bool = False  # The codes are fp8 (e4m3) or fp4 (e2m1), and not integers.
    block_rows: int = 1  # In the checkpoint, this many rows share their scales.
    # If this is not 0, an index gives each column's group. Modules of one layer with equal ids have equal indices.
    act_order_id: int = 0
    quantizes_activations: bool = False
    of_experts: bool = False  # The grouped matmul takes quantised weights only if they are packed.

    @property
    def packed(self) -> bool:
        """Whether the device holds the codes packed into 16-bit words."""
        return bool(self.bits == 4 or self.group_size or not self.symmetric or self.of_experts)

    @property
    def device_group_size(self) -> int:
        return math.gcd(self.group_size, MAX_GROUP_SIZE)


class WeightFormat(msgspec.Struct, frozen=True, dict=True):
    """The default is a model that is not quantised and has no LoRA slots."""

    quantization: str | None = None  # As --quantization names it.
    schemes: dict[str, QuantScheme] = {}  # By the name of each quantised module. All experts of a layer are one.
    lora_slots: int = 0
    max_lora_rank: int = 0
    expert_parallel: bool = False  # This is --enable-expert-parallel.

    @cached_property
    def largest_group_size(self) -> int:
        """The size of the largest quantisation group outside the experts, or 1 if no such weights are packed."""
        packed = [scheme for scheme in self.schemes.values() if scheme.packed and not scheme.of_experts]
        return max((scheme.device_group_size for scheme in packed), default=1)

    @cached_property
    def has_packed_weights(self) -> bool:
        return any(scheme.packed for scheme in self.schemes.values())

    @cached_property
    def quantizes_activations(self) -> bool:
        return any(scheme.quantizes_activations and not scheme.packed for scheme in self.schemes.values())
