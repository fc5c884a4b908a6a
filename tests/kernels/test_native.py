"""The native kernels against NumPy in float64, as built for this CPU and for vectors of other widths."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve_kernels.activation import SILU
from jaxserve_kernels.attention import check
from jaxserve_kernels.attention.paged import AttentionShape
from jaxserve_kernels.native import check as matmul_check
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeAttention, NativeMatmul, NativeRowwise
from tests.support import engines
from tests.support.attention import TOLERANCES, batches, dense, error
from tests.support.checkpoints import CHECKPOINTS


@pytest.fixture(autouse=True, scope="module")
def built():
    assert library.unsupported_reason() is None


@pytest.mark.parametrize(
    ("dtype", "kind", "result", "shape"),
    [
        ("bfloat16", "bfloat16", "float32", (300, 1203, 101)),
        ("bfloat16", "bfloat16", "float32", (600, 1202, 101)),
        ("bfloat16", "bfloat16", "bfloat16", (80, 64, 250)),
        ("float32", "float32", "float32", (70, 2100, 13)),
        ("float32", "float32", "float32", (9, 3, 1)),
        ("bfloat16", "int8", "float32", (70, 200, 49)),
    ],
)
def test_the_matmul_matches_numpy_with_any_number_of_rows_in_use(dtype, kind, result, shape):
    (rows, inputs, outs), rng = shape, np.random.default_rng(0)
    weight = (rng.integers(-128, 128, (outs, inputs)) / (1 if kind == "int8" else 7)).astype(kind)
    matmul = jax.jit(NativeMatmul(), static_argnums=2)
    for used in {*range(10), 16, 17, 20, 22, 40, 63, 64, 65, rows - 1, rows} & {*range(rows + 1)}:
        x = rng.standard_normal((rows, inputs)).astype(dtype)
        x[used:], x[2:3] = 0, 0
        wanted, actual = x.astype(np.float64) @ weight.astype(np.float64).T, np.asarray(matmul(x, weight, result))
        assert actual.dtype == result
        # A sum in float32, and then half a step of the result's type.
        allowed = 1e-6 * np.abs(x.astype(np.float64)) @ np.abs(weight.astype(np.float64)).T
        assert (np.abs(actual - wanted) <= allowed + np.abs(wanted) * jnp.finfo(result).eps / 2).all()


@pytest.mark.parametrize("rows", [7, 90])
def test_nan_in_one_row_of_a_matmul_reaches_no_other(rows):
    x = np.ones((rows, 50), jnp.bfloat16)
    x[-1], x[[1, -1], 49] = 0, np.nan
    actual = np.asarray(NativeMatmul()(x, np.ones((5, 50), jnp.bfloat16), jnp.bfloat16), np.float32)
    assert np.isnan(actual[[1, -1]]).all() and (actual[[0, *range(2, rows - 1)]] == 50).all()


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (3, 2, 37)), ("bfloat16", (300, 2, 1000))])
def test_the_norm_and_the_activation_match_numpy_at_any_magnitude_and_keep_zeros_and_nan_in_their_rows(dtype, shape):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(shape) * 10 ** rng.uniform(-4, 3, shape)).astype(dtype)
    x[0], x[1, 0, -1] = 0, np.nan
    scale, wide = rng.standard_normal(shape[-1]).astype(dtype), x.astype(np.float64)
    tolerance = {"rtol": 2e-6 + float(jnp.finfo(dtype).eps) / 2, "atol": 1e-20}
    normed = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * scale.astype(np.float64)
    np.testing.assert_allclose(np.asarray(NativeRowwise().rms_norm(x, scale, 1e-5), np.float64), normed, **tolerance)
    activated = wide[:, 0] / (1 + np.exp(np.minimum(-wide[:, 0], 700))) * wide[:, 1]
    np.testing.assert_allclose(np.asarray(NativeRowwise().activate(x, SILU), np.float64), activated, **tolerance)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_step_writes_the_kv_pool_in_place(kv_cache_dtype):
    programs = engines.programs(
        CHECKPOINTS / "qwen3-tiny", "bfloat16", native=True, pages=777, kv_cache_dtype=kv_cache_dtype
    )
    operations = re.findall(r"= u16\[778,\S+ ([\w-]+)\(", programs.lower_forward(16).compile().as_text())
    assert set(operations) == {"parameter", "get-tuple-element"}


def test_a_step_on_a_mesh_has_no_empty_array_which_would_crash_the_compiler_of_jax_0_11():
    text = engines.programs(CHECKPOINTS / "llama3-tiny", "float32", devices=2, native=True).lower_forward(16).as_text()
    assert "jaxserve_attention" in text and "tensor<0x" not in text


def test_only_many_rows_of_bfloat16_go_to_xla_on_a_cpu_with_a_matrix_unit():
    def native(rows, dtype):
        x = jnp.zeros((rows, 8), dtype)
        return "jaxserve_matmul" in str(jax.make_jaxpr(NativeMatmul(True), static_argnums=2)(x, x, x.dtype))

    assert [native(64, "bfloat16"), native(65, "bfloat16"), native(65, "float32")] == [True, False, True]


@pytest.mark.parametrize(
    ("shapes", "window", "tokens"),
    [
        (AttentionShape(3, 3, 64, 16, "bfloat16"), None, 200),
        (AttentionShape(2, 7, 16, 16, "float32"), None, 40),
        (AttentionShape(1, 1, 24, 5, "float32"), 50, 200),
        (AttentionShape(2, 2, 256, 128, "bfloat16"), 70, 16),
        (AttentionShape(2, 3, 512, 16, "float32", sinks=True), None, 16),
        (AttentionShape(2, 3, 64, 16, "bfloat16", fp8=True), None, 40),
        (AttentionShape(2, 2, 24, 5, "float32", fp8=True), 50, 40),
    ],
)
@settings(max_examples=25)
@given(data=st.data(), shared=st.sampled_from([0, 64, 128]))
def test_attention_matches_dense_attention_on_any_batch(shapes, window, tokens, data, shared):
    spans, width = data.draw(batches(tokens)), (tokens + 300) // shapes.page_size + 1
    options = {"table_width": width, "shared": shared // shapes.page_size}
    assert error(NativeAttention(), shapes, spans, window, tokens, **options) < TOLERANCES[shapes.dtype]


@pytest.mark.parametrize("window", [None, 1500])
def test_long_contexts_are_split_and_joined(window):
    spans = [(1, 9000), (2, 1300), (1, 1100), (30, 1200), (1, 3)]
    assert (
        error(NativeAttention(), AttentionShape(2, 2, 16, 16, "float32"), spans, window, 40, shared=66)
        < TOLERANCES["float32"]
    )


def test_nan_in_one_row_reaches_none_that_shares_its_prefix():
    spans = [(1, 90), (1, 100), (9, 120), (2, 99)]
    shape = AttentionShape(1, 2, 16, 16, "float32")
    queries, pool, rows = check.random_batch(shape, spans, tokens=16, rows=4, shared=4)
    clean = dense(queries, pool, rows, None)
    pool[rows.page_table[rows.slots[2], 4]] = queries[0] = np.nan
    result = check.run(NativeAttention(), queries, pool, rows, shape, None)
    assert np.isnan(result[0]).all() and np.isnan(result[2:11]).all()
    np.testing.assert_allclose(result[[1, *range(11, 16)]], clean[[1, *range(11, 16)]], atol=1e-5)


def test_the_check_at_start_up_finds_one_wrong_weight():
    def faulty(x, weight, result):
        return NativeMatmul()(x, weight.at[100, 1189].add(8), result)

    assert matmul_check.disagreement(NativeMatmul(), "bfloat16") is None
    assert "off by" in matmul_check.disagreement(faulty, "bfloat16")


def test_the_check_at_start_up_finds_a_norm_that_ignores_epsilon():
    class Faulty(NativeRowwise):
        def rms_norm(self, x, scale, eps, offset):
            return super().rms_norm(x, scale, 0.0, offset)

    assert matmul_check.rowwise_disagreement(NativeRowwise(), "bfloat16") is None
    assert "the norm" in matmul_check.rowwise_disagreement(Faulty(), "bfloat16")


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        ("no-such-compiler", "no C.. compiler .* install g"),
        ("env c++ -std=c++98", "could not build it .*error"),
        ("'c++", "CXX is not a command"),
    ],
)
def test_a_build_that_cannot_be_actual_says_why_in_one_line(monkeypatch, tmp_path, compiler, words):
    monkeypatch.setenv("CXX", f"{compiler} -Wfatal-errors")
    with pytest.raises(library.NativeUnavailable, match=words) as raised:
        library.build(tmp_path)
    assert "\n" not in str(raised.value) and not [*tmp_path.iterdir()]


@pytest.fixture
def counting_compiler(monkeypatch, tmp_path):
    """It builds, in no time, a library whose `build` says how many have been built."""
    compiler = tmp_path / "compiler"
    compiler.write_text(f"""#!/bin/sh
        for last; do :; done
        echo >> {tmp_path}/builds
        echo "int build(void) {{ return $(wc -l < {tmp_path}/builds); }}" | cc -shared -x c - -o "$last"
    """)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    return compiler


def test_a_kept_library_needs_no_compiler_whatever_the_umask(counting_compiler, tmp_path):
    umask = os.umask(0)
    try:
        assert library.load(tmp_path).build() == 1
    finally:
        os.umask(umask)
    counting_compiler.unlink()
    assert library.load(tmp_path).build() == 1


def rewritten(change):
    def spoil(path):
        content = change(path.read_bytes())
        path.unlink()  # This process has the old file mapped.
        path.write_bytes(content)

    return spoil


SPOILT = {
    "empty": rewritten(lambda content: b""),
    "cut-off": rewritten(lambda content: content[: len(content) // 2]),
    "zeroed-page": rewritten(lambda content: content[:4096] + bytes(4096) + content[8192:]),
    "group-may-write": lambda path: path.chmod(0o775),
    "all-may-write": lambda path: path.chmod(0o757),
    "another-owner": lambda path: os.chown(path, 54321, -1) if os.geteuid() == 0 else pytest.skip("needs root"),
    "a-pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("how", SPOILT)
def test_a_library_that_is_damaged_or_that_another_user_could_write_is_built_again(counting_compiler, tmp_path, how):
    assert library.load(tmp_path).build() == 1
    SPOILT[how](*tmp_path.glob("kernels-*.so"))
    assert [library.load(tmp_path).build() for _ in range(2)] == [2, 2]


def test_a_library_that_cannot_be_kept_still_loads(counting_compiler, tmp_path):
    assert library.load(tmp_path / "absent").build() == 1


def test_threads_stay_within_a_containers_quota(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    for quota, threads in (("max 100000", 8), ("250000 100000", 3), ("50000 100000", 1)):
        (tmp_path / "cpu.max").write_text(quota)
        assert library.thread_count(tmp_path / "cpu.max") == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert library.thread_count(tmp_path / "absent") == 1


EMULATED_BF16 = pytest.param(
    f"-mno-avx512bf16 -include {Path(__file__).with_name('emulated_bf16.h')}",
    marks=pytest.mark.skipif("avx512f" not in library.cpu_features(), reason="needs AVX-512"),
    id="emulated-bf16",
)


@pytest.mark.release
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
@pytest.mark.parametrize(
    "flags", ["-march=x86-64", "-march=haswell", "-march=haswell -DLANES=16", "-mno-avx512bf16", EMULATED_BF16]
)
def test_every_width_of_vector_passes_the_tests_of_native_code(flags):
    environment = os.environ | {"CXX": f"c++ {flags}"}
    files = __file__, Path(__file__).with_name("test_delta_net.py")
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=environment, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()[-3000:]


@pytest.mark.release
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's instruction sets")
@pytest.mark.parametrize(("cpu", "instruction"), [("skylake-avx512", "%zmm"), ("sapphirerapids", "vdpbf16ps")])
def test_they_compile_to_avx_512(monkeypatch, tmp_path, cpu, instruction):
    monkeypatch.setenv("CXX", f"c++ -march={cpu}")
    assert instruction in subprocess.check_output(["objdump", "-d", library.build(tmp_path)], text=True)
