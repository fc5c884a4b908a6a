"""The real engine inside the tests' own process."""

import itertools

import jax

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.config.settings import Config
from jaxserve.engine.runner.programs import Programs
from jaxserve.engine.startup import start_engine
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.layers.runtime import Kernels, Runtime
from jaxserve.planning.cache_layout import candidate_layouts
from jaxserve.planning.limits import Limits
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import xla
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeAttention, NativeMatmul
from jaxserve_kernels.quantised.backends import QuantisedMatmuls
from jaxserve_sharding.mesh import make_mesh

GREEDY = SamplingOptions()
XLA_MATMULS = QuantisedMatmuls()
_ids = itertools.count()


def opened(folder, config):
    """The tensors, and the architecture as they show it to be."""
    model = read_model_config(folder, config)
    return open_checked_tensors(folder, model)


def start(folder, **settings):
    config = Config(**{"model": str(folder), "device": "cpu", "dtype": "float32", "max_num_seqs": 8} | settings)
    return start_engine(Start(config, opened(folder, config)[1], str(folder), {}), lambda message: None)[0]


def order(case, sampling=GREEDY, done=0, adapter=""):
    """Asks for as many tokens as the reference has, with the first `done` of them already made."""
    tokens = case["token_ids"]
    return EngineRequest(
        next(_ids), case["prompt_token_ids"], tokens[:done], len(tokens), frozenset(), sampling, lora_key=adapter
    )


def run(engine, orders):
    """Each order's output, and how many of its prompt's tokens came from the cache."""
    outputs, cached = {order.id: list(order.output) for order in orders}, {order.id: 0 for order in orders}
    for each in orders:
        engine.scheduler.add(each)
    while not engine.idle:
        report = engine.step()
        cached |= report.started
        for request_id, token in zip(report.ids, report.tokens, strict=True):
            outputs[request_id].append(token)
    assert engine.scheduler.stats.used_pages == 0
    return list(outputs.values()), list(cached.values())


def programs(folder, dtype, *, devices=1, pages=32, quantised=XLA_MATMULS, native=False, **settings):
    assert not (native and library.unsupported_reason())
    model = opened(folder, Config(**settings))[1]
    attention = {
        each.local(devices): NativeAttention() if native else xla.FOR_CPU for each in model.spec.attention_layers()
    }
    kernels = Kernels(NativeMatmul() if native else matmul.on_cpu, attention, quantised)
    stage = model.single_stage(devices)
    limits = Limits(64, 4, pages, 256, candidate_layouts(model.spec, [stage], 16)[0])
    return Programs(model, stage, Runtime(make_mesh(jax.devices()[:devices]), kernels), limits, dtype, {})
