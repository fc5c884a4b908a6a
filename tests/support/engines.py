"""Runs the real engine inside the tests' own process."""

import itertools
import os

import jax
import numpy as np

from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.draft import open_draft, with_resolved_method
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.config.settings import Config
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.runner.programs.stage import Programs
from jaxserve.engine.startup import start_engine
from jaxserve.ipc.messages import EngineRequest, SamplingOptions, Start
from jaxserve.layers.runtime import Kernels, Runtime
from jaxserve.planning.cache_layout import candidate_layouts
from jaxserve.planning.limits import Limits
from jaxserve_kernels import matmul
from jaxserve_kernels.attention import xla
from jaxserve_kernels.delta_net import backends as delta_net_backends
from jaxserve_kernels.grouped import backends as grouped_backends
from jaxserve_kernels.native import library
from jaxserve_kernels.native.calls import NativeAttention, NativeMatmul
from jaxserve_kernels.quantised.backends import QuantisedMatmuls
from jaxserve_kernels.target import KernelTarget
from jaxserve_sharding.mesh import make_mesh

CPU = KernelTarget(None, 1, None)
GREEDY = SamplingOptions()
XLA_MATMULS = QuantisedMatmuls()
_request_ids = itertools.count()


def opened(folder, config):
    """Returns a checkpoint's tensors, and its model config as checked against them."""
    model = read_model_config(folder, config)
    return open_checked_tensors(folder, model)


def start(folder, host_memory=None, shared_weights=None, **settings):
    """Starts an engine on CPU devices, in float32 unless `settings` say otherwise.

    `host_memory` is the descriptor of a host cache.
    """
    if host_memory is not None:
        settings["kv_offloading_size"] = os.fstat(host_memory).st_size / 2**30
    config = Config(**{"model": str(folder), "device": "cpu", "dtype": "float32", "max_num_seqs": 8} | settings)
    _, model = opened(folder, config)
    model, draft = open_draft(config, folder, model)
    start = Start(
        with_resolved_method(config, model), model, str(folder), {}, draft_folder=str(draft.folder) if draft else ""
    )
    descriptors = [] if host_memory is None else [host_memory]
    if shared_weights:
        start.updated_weights = shared_weights.current
        descriptors.insert(0, shared_weights.descriptor)
    engine, _ = start_engine(start, lambda message: None, descriptors=descriptors)
    return engine


def prompt_lookup(num_drafts, shortest, longest):
    return SpeculativeConfig(
        method="ngram", num_speculative_tokens=num_drafts, prompt_lookup_min=shortest, prompt_lookup_max=longest
    )


def drafter(folder, num_drafts, by_batch_size=None):
    """Its number of drafts is fixed, since it would not pay for a tiny model."""
    fixed = by_batch_size or ((1, 1, num_drafts),)
    return SpeculativeConfig(
        method="auto", model=str(folder), num_speculative_tokens=num_drafts, drafts_by_batch_size=fixed
    )


def make_request(case, sampling=GREEDY, num_generated=0, lora_key=""):
    """Asks for as many tokens as the reference case has. The first `num_generated` of them come with the request."""
    prompt = case["prompt_token_ids"]
    tokens = case["token_ids"]
    return EngineRequest(
        next(_request_ids), prompt, tokens[:num_generated], len(tokens), frozenset(), sampling, lora_key=lora_key
    )


def run(engine, requests):
    """Returns each request's output tokens, and how many tokens of each prompt came from the prefix cache."""
    tokens = {request.id: list(request.output) for request in requests}
    num_cached = {request.id: 0 for request in requests}
    for request in requests:
        engine.scheduler.add(request)
    while not engine.idle:
        output = engine.step()
        num_cached |= output.started
        for request_id, token in zip(output.ids, output.tokens, strict=True):
            tokens[request_id].append(token)
    assert engine.scheduler.stats.used_pages == 0
    return list(tokens.values()), list(num_cached.values())


def largest_logprob_error(engine, cases):
    """Runs the cases at once, checks their tokens, and returns the largest error in their log-probabilities."""
    requests = [make_request(case, SamplingOptions(logprobs=0)) for case in cases]
    results = {request.id: [] for request in requests}
    for request in requests:
        engine.scheduler.add(request)
    while not engine.idle:
        output = engine.step()
        for row, (request_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            results[request_id].append((token, output.logprobs[row].logprob))
    assert [[token for token, _ in result] for result in results.values()] == [case["token_ids"] for case in cases]
    ours = [logprob for result in results.values() for _, logprob in result]
    return np.abs(np.subtract(ours, [logprob for case in cases for logprob in case["logprobs"]])).max()


def programs(folder, dtype, *, devices=1, pages=32, states=2, quantised=XLA_MATMULS, native=False, **settings):
    """Returns a model's programs for one pipeline stage, with XLA's kernels or the native ones."""
    assert not (native and library.unsupported_reason())
    _, model = opened(folder, Config(**settings))
    attention = {
        layer.local(devices): NativeAttention() if native else xla.FOR_CPU for layer in model.spec.attention_layers()
    }
    grouped = grouped_backends.load("native" if native else "xla", None)
    delta_net = {}
    for shape in (layer.cache(devices) for layer in model.spec.recurrent_layers()):
        is_native = native and not delta_net_backends.unsupported_reason("native", shape=shape, dtype=dtype, target=CPU)
        delta_net[shape] = delta_net_backends.load("native" if is_native else "xla", CPU)
    kernels = Kernels(NativeMatmul() if native else matmul.on_cpu, attention, quantised, grouped, delta_net)
    runtime = Runtime(make_mesh(jax.devices()[:devices]), kernels)
    stage = model.single_stage(devices)
    cache_layout = candidate_layouts(model.spec, [stage], 16)[0]
    limits = Limits(64, 4, pages, 256, cache_layout, num_states=states * bool(delta_net))
    return Programs(model, stage, runtime, limits, dtype, {})
