"""Runs tiny checkpoints through the whole engine, and compares with the outputs that transformers gave for them."""

import itertools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from check_gpu.check import Check
from check_gpu.device import always_drafting, open_engine
from check_gpu.llama import CHECKPOINTS
from check_gpu.report import Figure
from jaxserve.config.settings import Config
from jaxserve.config.speculative import SpeculativeConfig
from jaxserve.engine.core import EngineCore
from jaxserve.ipc.messages import EngineRequest, Ready, SamplingOptions, TokenLogprobs

_LOGPROB_TOLERANCES = {"float32": 1e-3, "float16": 0.08}  # Those of docs/models.md.
_MEDIAN_TOLERANCES = {"float32": 1e-4, "float16": 0.01}
_SAFE_MARGIN = 0.04  # Between the two best logits. In 16 bits, a closer pair may swap.
# The first has heads of 16, so only the second can use the Pallas kernels.
_PLAIN = [
    ("llama3-tiny", "float32"),
    ("qwen3-tiny", "float16"),
    ("mistral-tiny", "float32"),
    ("qwen2-tiny", "float32"),
    ("qwen3-tiny", "float32"),
]
# With the largest error allowed. Activations in 8 bits are noisier.
_QUANTISED = {
    "llama3-tiny-w4a16": 0.08,
    "llama3-tiny-w8a16": 0.08,
    "llama3-tiny-w8a8": 0.7,
    "llama3-tiny-fp8-dynamic": 0.7,
}
# In float32 these run on XLA alone. In float16, the first three take the Pallas kernels for attention and experts.
_FAMILIES = [
    ("gpt-oss-mxfp4", "float16"),
    ("qwen3-moe-fp8-blocks", "float16"),
    ("qwen3-moe-tiny", "float16"),
    ("gemma3-tiny", "float16"),
    ("gemma4-moe-tiny", "float32"),
]
# Only the first has heads that suit the Pallas kernels for delta-net.
_HYBRIDS = [("qwen3.5-fp8-blocks", "float16"), ("qwen3.5-moe-tiny", "float32")]
# A model, its drafter and a type. A model that drafts for itself is always right.
_DRAFTED = [
    ("llama3-tiny", "eagle3-tiny", "float32"),
    ("qwen3-tiny", "qwen3-tiny", "float16"),
    ("qwen3.5-fp8-blocks", "qwen3.5-fp8-blocks", "float16"),
]
_NUM_DRAFTS = 4
_LEAST_SELF_ACCEPTANCE = 0.8  # In 16 bits, the two passes may disagree on a close pair of tokens.
_HYBRID_TOKEN_BUDGET = 64  # A smaller step has no kernel for prompts.
# Each leaves only the best token, and the last two find it through the sampler's loops.
_GREEDY = {
    "greedy": SamplingOptions(logprobs=0),
    "top-k of 1": SamplingOptions(temperature=1.0, top_k=1, logprobs=3),
    "a tiny top-p": SamplingOptions(temperature=1.0, top_p=1e-6, logprobs=3),
}
_TOP_P = 0.5

Case = dict[str, Any]
_request_ids = itertools.count()


@dataclass
class _Output:
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenLogprobs] = field(default_factory=list)
    prompt_scores: list[TokenLogprobs] = field(default_factory=list)
    num_cached: int = 0


def plain(check: Check) -> None:
    """The last checkpoint is split over two devices, if there are two."""
    checkpoints = _PLAIN[:2] if check.toy else _PLAIN
    for index, (checkpoint, dtype) in enumerate(checkpoints, 1):
        devices = min(jax.device_count(), 2) if index == len(checkpoints) else 1
        with check.attempt(f"{checkpoint} in {dtype}"):
            engine, ready = _open(check, checkpoint, dtype, devices)
            name = f"{checkpoint} in {dtype}, -tp {devices}, {ready.attention_backend} attention"
            cases = [case for case in _cases(checkpoint) if dtype == "float32" or min(case["margins"]) > _SAFE_MARGIN]
            _compare_greedy(check, name, engine, cases, _LOGPROB_TOLERANCES[dtype])
            _check_top_p(check, name, engine, cases)


def quantised(check: Check) -> None:
    for checkpoint, allowed in list(_QUANTISED.items())[: 1 if check.toy else None]:
        with check.attempt(checkpoint):
            engine, ready = _open(check, checkpoint, "float16", 1)
            case = _cases(checkpoint)[1]
            [output] = _generate(engine, [case], SamplingOptions(), prompt_logprobs=0)
            error = _largest_error(output.prompt_scores, case["prompt_logprobs"][1:])
            check.record_error(f"{checkpoint} ({ready.quantization}): largest logprob error", error, allowed)


def families(check: Check) -> None:
    """In 16 bits, a token may choose another expert where two are close, so the median error is what counts."""
    for checkpoint, dtype in _FAMILIES[-1:] if check.toy else _FAMILIES:
        with check.attempt(checkpoint):
            engine, ready = _open(check, checkpoint, dtype, 1)
            case = _cases(checkpoint)[1]
            [output] = _generate(engine, [case], SamplingOptions(), prompt_logprobs=0)
            error = _median_error(output.prompt_scores, case["prompt_logprobs"][1:])
            name = f"{checkpoint} in {dtype}, {ready.attention_backend} attention: median logprob error"
            check.record_error(name, error, _MEDIAN_TOLERANCES[dtype])


def hybrids(check: Check) -> None:
    """A prompt is scored, which stores a snapshot. It is then sent again, and its reply starts from that snapshot."""
    for checkpoint, dtype in _HYBRIDS[-1:] if check.toy else _HYBRIDS:
        with check.attempt(checkpoint):
            engine, ready = _open(check, checkpoint, dtype, 1, _HYBRID_TOKEN_BUDGET)
            name = f"{checkpoint} in {dtype}, {ready.attention_backend} kernels"
            case = _cases(checkpoint)[-1]
            [scored] = _generate(engine, [case], SamplingOptions(), prompt_logprobs=0)
            error = _median_error(scored.prompt_scores, case["prompt_logprobs"][1:])
            check.record_error(f"{name}: median logprob error of a prompt", error, _MEDIAN_TOLERANCES[dtype])

            [resumed] = _generate(engine, [case], SamplingOptions(logprobs=0))
            check.record(f"{name}: tokens from the prefix cache", Figure(resumed.num_cached, ok=resumed.num_cached > 0))
            error = _median_error(resumed.scores, case["logprobs"])
            check.record_error(f"{name}: median logprob error of a reply", error, _MEDIAN_TOLERANCES[dtype])


def drafted(check: Check) -> None:
    """Wrong drafts are only rejected, so this looks at the drafts as well as at the replies."""
    for checkpoint, drafter, dtype in _DRAFTED[:1] if check.toy else _DRAFTED:
        name = f"{checkpoint} in {dtype}, with drafts from {drafter}"
        with check.attempt(name):
            speculation = always_drafting(CHECKPOINTS / drafter, _NUM_DRAFTS)
            engine, _ = _open(check, checkpoint, dtype, 1, _HYBRID_TOKEN_BUDGET, speculation)
            cases = [case for case in _cases(checkpoint) if dtype == "float32" or min(case["margins"]) > _SAFE_MARGIN]
            if cases:
                _compare_greedy(check, name, engine, cases, _LOGPROB_TOLERANCES[dtype])
            if drafter == checkpoint:
                _check_acceptance(check, name, engine, _cases(checkpoint))
            else:
                _compare_drafts(check, name, engine, drafter)


def _check_acceptance(check: Check, name: str, engine: EngineCore, cases: list[Case]) -> None:
    counts: list[tuple[int, int]] = []
    _generate(engine, cases, SamplingOptions(temperature=1.0, top_p=0.9, seed=1), draft_counts=counts)
    num_drafted, num_accepted = np.sum(counts, axis=0)
    share = float(num_accepted / num_drafted)
    check.record(f"{name}: share of sampled drafts accepted", Figure(share, ok=share > _LEAST_SELF_ACCEPTANCE))


def _compare_drafts(check: Check, name: str, engine: EngineCore, head: str) -> None:
    case = json.loads((CHECKPOINTS / head / "expected.json").read_text())
    request_id = next(_request_ids)
    engine.handle(EngineRequest(request_id, case["prompt_token_ids"], [], 9, frozenset(), SamplingOptions()))
    request = engine.scheduler._requests[request_id]
    while not request.drafts and not engine.idle:
        engine.step()
    is_equal = request.drafts == case["draft_token_ids"]
    verdict = "equal to the speculators package's" if is_equal else f"{request.drafts} for {case['draft_token_ids']}"
    check.record(f"{name}: drafts", Figure(verdict, ok=is_equal))


def _compare_greedy(check: Check, name: str, engine: EngineCore, cases: list[Case], allowed: float) -> None:
    wrong = []
    errors = []
    for label, sampling in _GREEDY.items():
        for case, output in zip(cases, _generate(engine, cases, sampling, prompt_logprobs=0), strict=True):
            if output.tokens != case["token_ids"]:
                wrong.append(f"{label} gave {output.tokens} for {case['token_ids']}")
            errors.append(_largest_error(output.scores, case["logprobs"]))
            errors.append(_largest_error(output.prompt_scores, case["prompt_logprobs"][1:]))
    equal = f"equal to transformers' in {len(cases) * len(_GREEDY)} replies"
    check.record(f"{name}: tokens", Figure(wrong[0] if wrong else equal, ok=not wrong))
    check.record_error(f"{name}: largest logprob error", float(np.max(errors)), allowed)


def _check_top_p(check: Check, name: str, engine: EngineCore, cases: list[Case]) -> None:
    """Tokens likelier than the one drawn must add up to less than top-p, and not every draw may be the best."""
    sampling = SamplingOptions(temperature=1.0, top_p=_TOP_P, seed=1, logprobs=20)
    scores = [score for output in _generate(engine, cases, sampling) for score in output.scores]
    likelier = max(sum(map(math.exp, score.top_logprobs[: score.rank - 1])) for score in scores)
    figure = Figure(likelier, ok=0 < likelier < _TOP_P + 1e-4, beside={"top-p": _TOP_P})
    check.record(f"{name}: most probability above a drawn token", figure)


def _open(
    check: Check,
    checkpoint: str,
    dtype: str,
    devices: int,
    token_budget: int = 16,
    speculation: SpeculativeConfig | None = None,
) -> tuple[EngineCore, Ready]:
    config = Config(
        device=check.device,
        dtype=dtype,
        tensor_parallel_size=devices,
        max_num_seqs=8,
        max_num_batched_tokens=token_budget,
        num_gpu_blocks_override=64,
        speculative_config=speculation,
    )
    return open_engine(CHECKPOINTS / checkpoint, config)


def _cases(checkpoint: str) -> list[Case]:
    return json.loads((CHECKPOINTS / checkpoint / "expected.json").read_text(encoding="utf-8"))["cases"]


def _generate(
    engine: EngineCore,
    cases: list[Case],
    sampling: SamplingOptions,
    prompt_logprobs: int | None = None,
    draft_counts: list[tuple[int, int]] | None = None,
) -> list[_Output]:
    outputs = {next(_request_ids): _Output() for _ in cases}
    for request_id, case in zip(outputs, cases, strict=True):
        length = len(case["token_ids"])
        engine.handle(
            EngineRequest(request_id, case["prompt_token_ids"], [], length, frozenset(), sampling, prompt_logprobs)
        )
    while not engine.idle:
        step = engine.step()
        if draft_counts is not None:
            draft_counts += step.drafts
        for row, (request_id, token) in enumerate(zip(step.ids, step.tokens, strict=True)):
            outputs[request_id].tokens.append(token)
            if row in step.logprobs:
                outputs[request_id].scores.append(step.logprobs[row])
        for request_id, scores in step.prompt_logprobs.items():
            outputs[request_id].prompt_scores += scores
        for request_id, num_cached in step.started.items():
            outputs[request_id].num_cached = num_cached
    return list(outputs.values())


def _largest_error(scores: list[TokenLogprobs], wanted: list[float]) -> float:
    if len(scores) != len(wanted):
        return math.inf
    return float(np.abs(np.subtract([score.logprob for score in scores], wanted)).max(initial=0))


def _median_error(scores: list[TokenLogprobs], wanted: list[float]) -> float:
    return float(np.median(np.abs(np.subtract([score.logprob for score in scores], wanted))))
