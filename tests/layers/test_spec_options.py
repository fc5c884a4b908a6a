"""The options of a spec that no family uses yet, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from msgspec.structs import replace
from scipy.special import expit, log_softmax, softmax

from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.open import open_tensors
from jaxserve.config.settings import Config
from jaxserve.layers.linear import Linear
from jaxserve.layers.runtime import Kernels, Parameters, Runtime
from jaxserve.models.linear import LinearSpec, ModuleRows, ShardPart
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.spec import Residual
from jaxserve.models.weight_format import WeightFormat
from jaxserve.models.weights import linear_weights
from jaxserve_kernels import matmul
from jaxserve_sharding.mesh import make_mesh
from jaxserve_sharding.padding import Span
from tests.support import engines, models
from tests.support.checkpoints import CHECKPOINTS

FOLDER = CHECKPOINTS / "mistral-tiny"
LAYER = "model.layers.0"


def tensor(name):
    return open_tensors(FOLDER).read(f"{name}.weight", ()).astype(np.float64)


def norm(x, name):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * tensor(name)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_layer_with_norms_after_its_bodies_and_no_rope(monkeypatch, devices):
    tensors, model = engines.opened(FOLDER, Config())
    attention, mlp = model.spec.layers[0]
    layer = (
        Residual(None, replace(attention.body, rope=None), post_norm=attention.pre_norm),
        Residual(None, mlp.body, post_norm=mlp.pre_norm),
    )
    monkeypatch.setattr(engines, "opened", lambda *_: (tensors, ModelConfig(replace(model.spec, layers=(layer,)))))
    ids = np.arange(5, 25)

    x = tensor("model.embed_tokens")[ids]
    q, k, v = ((x @ tensor(f"{LAYER}.self_attn.{name}_proj").T).reshape(len(ids), -1, 16) for name in "qkv")
    scores = np.einsum("thd,shd->hts", q, k.repeat(4, 1)) / 4 + np.triu(np.full((len(ids),) * 2, -np.inf), 1)
    attended = np.einsum("hts,shd->thd", softmax(scores, -1), v.repeat(4, 1)).reshape(len(ids), -1)
    x += norm(attended @ tensor(f"{LAYER}.self_attn.o_proj").T, f"{LAYER}.input_layernorm")
    gate, up = (x @ tensor(f"{LAYER}.mlp.{name}_proj").T for name in ("gate", "up"))
    x += norm((gate * expit(gate) * up) @ tensor(f"{LAYER}.mlp.down_proj").T, f"{LAYER}.post_attention_layernorm")
    wanted = log_softmax(norm(x, "model.norm") @ tensor("lm_head").T, -1)

    assert np.abs(models.logprobs(FOLDER, ids, devices=devices) - wanted).max() < 1e-3


def test_a_linear_layer_that_is_not_split_is_whole_on_every_device():
    module = f"{LAYER}.self_attn.k_proj"
    spec = LinearSpec((ModuleRows(module, 32),), 128, "none")
    weights = linear_weights("router", spec, [[ShardPart(module, Span(0, 32, 32))]] * 3, WeightFormat())
    mesh = make_mesh(jax.devices()[:3])
    tensors, model = engines.opened(FOLDER, Config())
    loader = WeightLoader(model, tensors, "float32")
    arrays = {name: loader.place(weight, mesh) for name, weight in weights.items()}
    assert [shard.data.shape for shard in arrays["router.weight"].addressable_shards] == [(32, 128)] * 3

    linear = Linear(Parameters(weights, arrays).under("router"), Runtime(mesh, Kernels(matmul.on_cpu, {})))
    x = np.random.default_rng(0).normal(size=(4, 128))
    assert np.allclose(linear(jnp.asarray(x, jnp.float32)), x @ tensor(module).T, atol=1e-5)
