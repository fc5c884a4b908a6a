"""The model alone, run once over a whole sequence."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.loader import WeightLoader
from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.checkpoint.lora.shard import place_factor
from jaxserve.checkpoint.open import open_tensors
from jaxserve.layers.decoder import Decoder, LmHead
from jaxserve.layers.runtime import Parameters
from jaxserve_kernels.attention.paged import RaggedBatch
from jaxserve_kernels.delta_net.interface import Segments
from tests.support import engines


def logprobs(folder, ids, dtype="float32", devices=1, adapter=None, **settings):
    """[positions, vocabulary], for what follows each of `ids`."""
    settings |= {"enable_lora": bool(adapter), "max_loras": 1}
    programs = engines.programs(folder, dtype, devices=devices, pages=128, **settings)
    model, mesh, layout = programs.model, programs.runtime.mesh, programs.limits.cache
    loader, factors = WeightLoader(model, open_tensors(folder), dtype), adapter and read_adapter(adapter, model)
    rank = model.weight_format.max_lora_rank
    arrays = {
        name: place_factor(factors, weight, rank, loader.feature_order(weight.linear), mesh, dtype)
        if weight.is_lora
        else loader.place(weight, mesh)
        for name, weight in programs.weights.items()
    }

    @jax.jit
    def run(arrays):
        parameters = Parameters(programs.weights, arrays)
        decoder = Decoder(model, programs.stage, parameters, programs.runtime, layout)
        head = LmHead(model, programs.stage, parameters, programs.runtime)
        tables = jnp.arange(1, 1 + 32 * layout.num_groups).reshape(layout.num_groups, -1)
        rows = RaggedBatch(jnp.array([0, len(ids)]), jnp.array([len(ids)]), jnp.array([0]), tables)
        segments = Segments(rows.offsets, rows.lengths, jnp.array([0]), jnp.array([1]))
        kv_cache, states, *_ = jax.tree.map(jnp.zeros_like, programs.state_shapes.buffers)
        lora_slots = jnp.ones(len(ids), jnp.int32) if adapter else None
        hidden = decoder(jnp.asarray(ids), kv_cache, states, rows, segments, lora_slots).hidden
        return jax.nn.log_softmax(head(hidden))

    return np.asarray(run(arrays))[:, : model.spec.vocab_size]


def against(case, folder, *arguments, **options):
    """How far each log-probability lies from the reference's, and the greedy choice at each place of its reply."""
    ids = np.array(case["prompt_token_ids"] + case["token_ids"])
    table = logprobs(folder, ids, *arguments, **options)[:-1]
    errors = np.abs(table[np.arange(len(table)), ids[1:]] - (case["prompt_logprobs"][1:] + case["logprobs"]))
    return errors, table[-len(case["token_ids"]) :].argmax(1).tolist()
