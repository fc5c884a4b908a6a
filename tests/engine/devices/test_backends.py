"""The start-up check, with a stand-in for the Pallas kernel on a described GPU."""

import json
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from msgspec.structs import replace

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.engine.devices.backends import choose_backends
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import Notice
from jaxserve.models.hf_config import ConfigJson
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.registry import build_spec
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import backends, xla
from jaxserve_kernels.attention.paged import AttentionShape
from jaxserve_kernels.delta_net import backends as delta_net
from jaxserve_kernels.delta_net.xla import XlaDeltaNet
from jaxserve_kernels.grouped import backends as grouped
from jaxserve_kernels.grouped.xla import XlaGroupedMatmul
from jaxserve_kernels.native import library
from jaxserve_kernels.quantised import backends as matmuls
from jaxserve_kernels.quantised.xla import weight_only_matmul
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.gpus import HOPPER
from tests.support.checkpoints import CHECKPOINTS

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Pallas needs a jax for Python 3.12")
SHAPES = AttentionShape(1, 4, 64, 16, "bfloat16")


def one_kv_head(num_heads, head_dim):
    """A model with one layer of full attention and one with a window."""
    values = json.loads((CHECKPOINTS / "mistral-tiny" / "config.json").read_text())
    values |= {"num_attention_heads": num_heads, "num_key_value_heads": 1, "head_dim": head_dim, "sliding_window": 40}
    values |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    return ModelConfig(build_spec(ConfigJson(Path("config.json"), values)))


@dataclass(frozen=True)
class Kernel:
    fault: str | None

    def plan(self, rows, **options):
        if self.fault == "compile":
            raise RuntimeError("no kernel image\nis available")
        return xla.FOR_CPU.plan(rows._replace(lengths=rows.lengths + (self.fault == "reads-too-far")), **options)

    def pool_dtype(self, dtype):
        return dtype

    def attend(self, qkv, pool, inputs, *, window, **options):
        if self.fault == "wrong-page":
            pool = jnp.roll(pool, 1, axis=0)
        if self.fault == "no-rope":
            inputs = inputs._replace(rotation=None)
        if self.fault == "no-write":
            inputs = inputs._replace(pages=inputs.pages * 0)
        return xla.FOR_CPU.attend(qkv, pool, inputs, window=None if self.fault == "no-window" else window, **options)


@pytest.fixture
def choose(monkeypatch):
    def run(asked="auto", fault=None, capability=9, shapes=SHAPES, disabled_kernels=()):
        told = []
        monkeypatch.setattr(backends, "load", lambda name, target: xla.FOR_GPU if name == "xla" else Kernel(fault))
        config = Config(attention_backend=asked, block_size=shapes.page_size)
        target = KernelTarget(capability, 132, HOPPER)
        model = one_kv_head(shapes.group, shapes.dim)
        chosen = choose_backends(config, model, shapes.dtype, target, dict(disabled_kernels), told.append)
        assert chosen.disabled == list(disabled_kernels)
        name = chosen.attention_names
        return name, [message.text for message in told if isinstance(message, Notice)]

    return run


def test_pallas_is_the_default_on_hopper_and_ampere_and_native_on_a_cpu(choose):
    assert choose() == choose(capability=8) == ("pallas", [])
    assert library.unsupported_reason() is None
    assert choose(capability=None) == ("native", [])


@pytest.mark.parametrize("fault", ["compile", "reads-too-far", "wrong-page", "no-window", "no-rope", "no-write"])
def test_a_faulty_kernel_is_disabled_in_one_line_unless_it_was_named(choose, fault):
    with pytest.raises(StartupError) as first_engine:
        choose(fault=fault)
    disabled_kernels = {"pallas": first_engine.value.problem}
    name, [line] = choose(disabled_kernels=disabled_kernels)
    assert name == "xla"
    assert "FAILED ITS CHECK" in line and "\n" not in line
    with pytest.raises(StartupError, match="--attention-backend pallas cannot serve"):
        choose("pallas", disabled_kernels=disabled_kernels)


@pytest.mark.parametrize(
    ("capability", "shapes", "words"),
    [
        (7, SHAPES, "Hopper or Ampere"),
        (8, SHAPES._replace(page_size=8), "not 8"),
        (9, SHAPES._replace(dim=80), "not 80"),
        (9, SHAPES._replace(dtype="float32"), "not float32"),
        (9, SHAPES._replace(page_size=24), "not 24"),
    ],
)
def test_where_the_kernel_does_not_apply_the_log_says_why(choose, capability, shapes, words):
    name, [line] = choose(capability=capability, shapes=shapes)
    assert name == "xla" and words in line


def test_each_shape_of_attention_gets_its_own_backend_and_its_own_self_test(monkeypatch):
    monkeypatch.setattr(backends, "load", lambda name, target: Kernel(None))
    layers = (*one_kv_head(4, 64).spec.layers * 2, one_kv_head(4, 80).spec.layers[0])
    model = ModelConfig(replace(one_kv_head(4, 64).spec, layers=layers))
    told = []
    chosen = choose_backends(Config(), model, "bfloat16", KernelTarget(9, 132, HOPPER), {}, told.append)
    backend_by_shape = {(shape.head_dim, shape.window): name for shape, name in chosen.attention.items()}
    assert backend_by_shape == {(64, None): "pallas", (64, 40): "pallas", (80, None): "xla"}
    assert [isinstance(message, Notice) for message in told] == [False, False, True]


@pytest.mark.parametrize("fault", [None, "one-code", "one-scale"])
def test_the_linear_kernel_serves_only_after_it_has_matched_numpy(monkeypatch, fault):
    def kernel(x, weight, result, shape):
        values = weight.values.at[3, 7].set(weight.values[3, 7] ^ (fault == "one-code"))
        scales = weight.scales.at[2, 5].multiply(1.1 if fault == "one-scale" else 1)
        return weight_only_matmul(
            x.astype(result), weight._replace(values=values, scales=scales), matmul.on_cpu, result
        )

    def choose(disabled_kernels):
        told, model = [], read_model_config(CHECKPOINTS / "llama3-tiny-w4a16")
        target = KernelTarget(8, 108, HOPPER)
        return choose_backends(
            Config(attention_backend="xla"), model, "float16", target, disabled_kernels, told.append
        ), told

    monkeypatch.setattr(matmuls, "load", lambda *_: matmuls.QuantisedMatmuls(kernel))
    if not fault:
        chosen, [trial] = choose({})
        assert chosen.linear == "pallas" and trial.kernel == "pallas linear"
        return
    with pytest.raises(StartupError, match="its result is off by") as first_engine:
        choose({})
    chosen, [notice] = choose({"pallas linear": first_engine.value.problem})
    assert (chosen.linear, chosen.disabled) == (
        "xla",
        ["pallas linear"],
    ) and "linear kernel FAILED ITS CHECK" in notice.text


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_grouped_kernel_serves_only_after_it_has_matched_numpy(monkeypatch, is_faulty):
    class Kernel(XlaGroupedMatmul):
        def tile_rows(self, num_pairs, num_experts):
            return 8

        def __call__(self, x, stack, tiles, shape):
            return super().__call__(x, stack._replace(scales=stack.scales + is_faulty), tiles, shape)

    def choose():
        model = read_model_config(CHECKPOINTS / "gpt-oss-mxfp4")
        return choose_backends(
            Config(attention_backend="xla"), model, "bfloat16", KernelTarget(8, 108, HOPPER), {}, print
        )

    monkeypatch.setattr(grouped, "load", lambda *_: grouped.GroupedMatmuls("pallas", Kernel(matmul.on_cpu)))
    if not is_faulty:
        assert choose().linear == "pallas"
        return
    with pytest.raises(StartupError, match="its result for experts is off by"):
        choose()


@pytest.mark.parametrize("fault", [None, "keeps-no-tails", "reads-the-destination"])
def test_the_delta_net_kernel_serves_only_after_it_has_matched_numpy(monkeypatch, fault):
    class DeltaNet(XlaDeltaNet):
        def plan(self, segments, *, tokens):
            if fault == "reads-the-destination":
                segments = segments._replace(sources=jnp.where(segments.sources > 0, segments.destinations, 0))
            return super().plan(segments, tokens=tokens)

        def run(self, inputs, pool, plan, **options):
            outputs, pool = super().run(inputs, pool, plan, **options)
            return outputs, pool._replace(tails=pool.tails * (fault != "keeps-no-tails"))

    def choose(disabled_kernels):
        told = []
        model = read_model_config(CHECKPOINTS / "qwen3.5-0.8b-shape")
        chosen = choose_backends(
            Config(), model, "bfloat16", KernelTarget(9, 132, HOPPER), disabled_kernels, told.append
        )
        return chosen.attention_names, [message.text for message in told if isinstance(message, Notice)]

    monkeypatch.setattr(backends, "load", lambda *_: Kernel(None))
    monkeypatch.setattr(delta_net, "load", lambda *_: DeltaNet())
    if not fault:
        assert choose({}) == ("pallas", [])
        return
    with pytest.raises(StartupError, match="its result is off by") as first_engine:
        choose({})
    name, [line] = choose({first_engine.value.kernel: first_engine.value.problem})
    assert name == "pallas+xla" and "delta-net kernel FAILED ITS CHECK" in line
