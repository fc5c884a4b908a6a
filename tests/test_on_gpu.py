"""`pytest -m gpu`: the kernels and the references on a real GPU. They run on a CPU too, so that they cannot rot."""

import json
import subprocess
import sys

import jax
import msgspec
import pytest

from jaxserve.config import Config
from jaxserve.engine import devices
from jaxserve.messages import Sampling
from jaxserve_kernels.attention import backends
from jaxserve_kernels.attention.paged import Shapes
from jaxserve_kernels.quantised import backends as products
from jaxserve_kernels.quantised.check import disagreement
from jaxserve_kernels.quantised.form import Shape
from tests.support import engines
from tests.support.attention import TOLERANCES, error
from tests.support.checkpoints import CHECKPOINTS, PLAIN, expected
from tests.support.servers import jaxserve


def on_both(*cases):
    """A CPU runs only the first."""
    on_gpu = [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cases]
    return [pytest.param("cpu", *cases[0], marks=pytest.mark.slow), *on_gpu]


EDGES = [(1, length) for length in (1, 15, 16, 17, 64, 65, 129, 5000)]
MIXED = [(1, 3000), (700, 700), (1, 1), (333, 2500), (2, 130), (1, 257)]
BATCHES = [
    (Shapes(2, 4, 128, 16, "float16"), EDGES, None, 8),
    (Shapes(8, 4, 128, 16, "bfloat16"), MIXED, None, 1100),  # More tiles than SMs.
    (Shapes(1, 16, 128, 16, "bfloat16"), [(1, 32768)], None, 8),
    (Shapes(3, 3, 64, 32, "float16"), MIXED, 500, 1100),
    (Shapes(1, 8, 128, 128, "float16"), MIXED, 2048, 2048),
    (Shapes(1, 4, 128, 16, "bfloat16"), [*EDGES * 20, (1, 20000), (50, 50)], None, 256, 256),
    (Shapes(2, 1, 64, 16, "bfloat16"), EDGES, 20, 16),
]


@pytest.mark.parametrize(
    ("device", "backend", "batch"), on_both(*((backend, batch) for backend in ("xla", "pallas") for batch in BATCHES))
)
def test_attention_matches_dense_attention(device, backend, batch):
    shapes = batch[0]
    mesh, target, _ = devices.open_mesh(Config(device=device, dtype="float16"), "float16", lambda _: None)
    if obstacle := backends.obstacle(backend, shapes, target):
        pytest.skip(obstacle)
    with jax.default_device(mesh.devices.flat[0]):
        runs = 50 if device == "cuda" else 2  # A race shows only now and then.
        assert error(backends.load(backend, target), *batch, runs=runs) < TOLERANCES[shapes.dtype]


@pytest.mark.parametrize(("device", "name"), on_both(*((name,) for name in PLAIN)))
def test_the_engine_gives_the_reference_tokens_also_through_the_samplers_loops(device, name):
    settings = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
    count = min(len(jax.devices(device)), 2)
    engine, cases = (
        engines.start(CHECKPOINTS / name, device=device, tensor_parallel_size=count, **settings),
        expected(name)["cases"],
    )
    one_choice = Sampling(temperature=1.0, top_k=1, logprobs=3)
    for sampling in (engines.GREEDY, one_choice, msgspec.structs.replace(one_choice, top_k=0, top_p=1e-6)):
        outputs, _ = engines.run(engine, [engines.order(case, sampling) for case in cases])
        assert outputs == [case["token_ids"] for case in cases]


@pytest.mark.gpu
def test_the_kernels_give_the_reference_tokens_inside_the_real_step():
    settings = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 64, "dtype": "float16"}
    if devices.capability(jax.devices()[0]) not in (8, 9):
        pytest.skip("this GPU has no Pallas kernel")
    engine = engines.start(CHECKPOINTS / "qwen3-tiny", device="cuda", attention_backend="pallas", **settings)
    cases = [
        case for case in expected("qwen3-tiny")["cases"] if min(case["margins"]) > 0.04
    ]  # Wide enough for 16 bits.
    assert cases
    assert engines.run(engine, [*map(engines.order, cases)])[0] == [case["token_ids"] for case in cases]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "shape",
    [
        Shape(6144, 4096, 4, 128, False),
        Shape(4096, 11008, 4, 32, True),
        Shape(4160, 1536, 4, 16, False),
        Shape(4096, 4096, 8, 128, True),
    ],
)
def test_the_linear_kernel_matches_numpy(shape, dtype):
    _, target, _ = devices.open_mesh(Config(device="cuda", dtype="float16"), "float16", lambda _: None)
    if obstacle := products.obstacle("pallas", {shape}, dtype, target.capability):
        pytest.skip(obstacle)
    assert disagreement(products.load("pallas", target, dtype).kernel, shape, dtype, (1, 16, 24, 200) * 5) is None


@pytest.mark.parametrize(
    ("device", "name", "most"),
    on_both(
        ("llama3-tiny-w4a16", 0.08),
        ("llama3-tiny-w8a16", 0.08),
        ("llama3-tiny-w8a8", 0.7),
        ("llama3-tiny-fp8-dynamic", 0.7),
    ),
)
def test_quantised_checkpoints_score_a_prompt_as_their_references_do_in_float16(device, name, most):
    settings = {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 64, "dtype": "float16"}
    engine, case, scores = engines.start(CHECKPOINTS / name, device=device, **settings), expected(name)["cases"][1], []
    engine.scheduler.add(order := msgspec.structs.replace(engines.order(case), prompt_logprobs=0))
    while not engine.idle:
        scores += engine.turn().prompt_scores.get(order.id, [])
    assert [score.logprob for score in scores] == pytest.approx(case["prompt_logprobs"][1:], abs=most)


@pytest.mark.parametrize(("device", "share"), on_both((0.3,)))
def test_doctor_passes(device, share):
    done = jaxserve(
        "doctor", "--json", "--port=0", "--grpc-port=0", "--device", device, "--gpu-memory-utilization", share
    )
    assert json.loads(done.stdout)["ok"], done.stdout + done.stderr


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_toy_size():
    done = subprocess.run(
        [sys.executable, CHECKPOINTS.parents[1] / "benchmarks" / "gpu.py", "--toy"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "failed" not in done.stdout, done.stdout + done.stderr
    assert all(words in done.stdout for words in ("| decode", "| prefill", "The best", "| 4-bit", "| 1 stream"))
