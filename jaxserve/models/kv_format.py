"""How the KV cache holds its numbers."""

import msgspec

FP8_DTYPE = "float8_e4m3fn"


class KvFormat(msgspec.Struct, frozen=True):
    """The default is the type that the model computes in."""

    fp8: bool = False
    # The scales of keys and of values in fp8, by the prefix of each attention block that the checkpoint has them for.
    scales: dict[str, tuple[float, float]] = {}

    def dtype(self, model_dtype: str) -> str:
        return FP8_DTYPE if self.fp8 else model_dtype

    def scales_of(self, prefix: str) -> tuple[float, float] | None:
        """Returns a block's scales, or None if the cache is not in fp8."""
        return self.scales.get(prefix, (1.0, 1.0)) if self.fp8 else None
