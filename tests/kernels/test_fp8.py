"""The KV pool in fp8: what each backend stores, and what the kernels' PTX makes of it, against ml_dtypes."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxserve_kernels.attention import check, xla
from jaxserve_kernels.attention.paged import AttentionShape, RaggedBatch
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeAttention

E4M3 = ml_dtypes.float8_e4m3fn


@pytest.mark.parametrize("attention", [xla.FOR_CPU, NativeAttention()], ids=["xla", "native"])
def test_every_bfloat16_is_stored_as_the_nearest_fp8_or_the_largest_and_read_back(attention):
    assert library.unsupported_reason() is None
    numbers = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32).reshape(256, 1, 256)
    numbers[np.isnan(numbers)] = 0
    qkv = np.stack([np.zeros_like(numbers), numbers, numbers], axis=2)
    rows = np.arange(256, dtype=np.int32)  # Each token is a request, and attends only to itself.
    batch = RaggedBatch(np.arange(257, dtype=np.int32), np.ones_like(rows), rows, 1 + rows[:, None])
    scales = np.array([0.5, 4], np.float32)
    arrays = check.LayerArrays(qkv, np.zeros((257, 1, 2, 1, 128), np.uint16), batch, None, scales, None)
    output, pool = map(np.asarray, check.run_layer(attention, arrays, None))

    words = pool[1:, 0, :, 0]
    stored = np.concatenate([words & 255, words >> 8], axis=-1).astype(np.uint8).view(E4M3).astype(np.float32)
    expected = np.clip(numbers.astype(np.float64) / scales[:, None], -448, 448).astype(E4M3).astype(np.float32)
    np.testing.assert_array_equal(stored, expected)
    np.testing.assert_array_equal(output[:, 0, 0], 4 * expected[:, 1])


def test_the_check_at_start_up_finds_a_device_that_takes_subnormal_codes_for_zero():
    class Flushing(NativeAttention):
        def attend(self, qkv, cache, inputs, **options):
            low, high = (jnp.where(cache & 0x78 << shift, cache & 0xFF << shift, 0) for shift in (0, 8))
            return super().attend(qkv, low | high, inputs, **options)

    assert library.unsupported_reason() is None
    shape = AttentionShape(2, 2, 64, 16, "bfloat16", fp8=True)
    assert check.disagreement(NativeAttention(), shape, None) is None
    assert "off by" in check.disagreement(Flushing(), shape, None)


def run_ptx(ptx, words):
    """Does what the PTX manual says of these four instructions."""
    operations = {
        "shl.b32": lambda a, count: a << count,
        "shr.u32": lambda a, count: a >> count,
        "and.b32": lambda a, b: a & b,
        "lop3.b32": lambda a, b, c, table: sum(
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
            if table >> row & 1
        ),
    }
    registers = {"$1": words}
    for name, operands in re.findall(r"(\w+\.[bu]32) ([^;]+);", ptx):
        result, *inputs = operands.split(", ")
        values = [registers[each] if each in registers else np.uint32(int(each, 0)) for each in inputs]
        registers[result] = operations[name](*values)
    return registers["$0"]


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the Pallas kernels need a newer jax")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("bits", "shift"), [(8, 0), (8, 8), (4, 0), (4, 4), (4, 8), (4, 12)])
def test_the_ptx_that_the_interpreter_cannot_run_widens_every_code_exactly(dtype, bits, shift):
    from jaxserve_kernels.quantised.unpacking import float_widening_ptx, widening_factor

    words = np.random.default_rng(0).integers(2**16, size=40_000, dtype=np.uint16)
    result = run_ptx(float_widening_ptx(bits, shift, dtype), words.view(np.uint32))
    actual = result.view(dtype).astype(np.float64) * widening_factor(bits, dtype)
    codes = (words >> shift & 2**bits - 1).astype(np.uint8)
    expected = codes.view(E4M3 if bits == 8 else ml_dtypes.float4_e2m1fn).astype(np.float64)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(actual[is_number], expected[is_number])
    assert (np.abs(actual[~is_number]) == 480).all()  # The kernels rely on this for values past a context's end.
