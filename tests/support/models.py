"""The model alone, run once over a whole sequence."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.loader import Loader
from jaxserve.checkpoint.lora.peft import read_adapter
from jaxserve.checkpoint.lora.shard import place_factor
from jaxserve.checkpoint.open import open_tensors
from jaxserve.layers.decoder import Head, Llama
from jaxserve.models.weights import ADAPTER_FIELDS
from jaxserve_kernels.attention.paged import Rows
from tests.support import engines


def logprobs(folder, ids, dtype="float32", devices=1, adapter=None, **settings):
    """[positions, vocabulary], for what follows each of `ids`."""
    programs = engines.programs(folder, dtype, devices=devices, enable_lora=bool(adapter), max_loras=1, **settings)
    model, mesh = programs.model, programs.runtime.mesh
    loader, factors = Loader(model, open_tensors(folder), dtype), adapter and read_adapter(adapter, model)
    weights = {
        name: place_factor(factors, weight, model.adapter_rank, loader.order(weight.matrix), mesh, dtype)
        if weight.field in ADAPTER_FIELDS
        else loader.place(weight, mesh)
        for name, weight in programs.listed.items()
    }

    @jax.jit
    def run(llama, head):
        rows = Rows(jnp.array([0, len(ids)]), jnp.array([len(ids)]), jnp.array([0]), jnp.arange(1, 17)[None])
        pools = [jnp.zeros(pool.shape, pool.dtype) for pool in programs.memory.pools]
        hidden, _ = llama(jnp.asarray(ids), pools, rows, jnp.ones(len(ids), jnp.int32) if adapter else None)
        return jax.nn.log_softmax(head(hidden))

    modules = (kind(model, programs.stage, weights, programs.runtime) for kind in (Llama, Head))
    return np.asarray(run(*modules))[:, : model.vocab]


def against(case, folder, *arguments, **options):
    """How far each log-probability lies from the reference's, and the greedy choice at each place of its reply."""
    ids = np.array(case["prompt_token_ids"] + case["token_ids"])
    table = logprobs(folder, ids, *arguments, **options)[:-1]
    errors = np.abs(table[np.arange(len(table)), ids[1:]] - (case["prompt_logprobs"][1:] + case["logprobs"]))
    return errors, table[-len(case["token_ids"]) :].argmax(1).tolist()
