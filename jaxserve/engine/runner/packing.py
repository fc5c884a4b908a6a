"""The int32 arrays that carry a step to the device, and its outcome back.

Each `pack` stands beside the `unpack` that a compiled program applies to it. Padding points at a spare slot and a
spare page.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxserve.engine.scheduler.step import GrammarMasks, NewRequest, PromptLogprobRow, SampleRow, Step, StepOutput
from jaxserve.ipc.messages import TokenLogprobs
from jaxserve.planning.limits import Limits

ADMISSIONS = 8  # Slots rebuilt by one call.

# A slot's options, as 32-bit words. `sampler.Options` has the same fields.
_OPTIONS = np.dtype(
    [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(name, np.float32) for name in ("repetition_penalty", "frequency_penalty", "presence_penalty")]
    + [(name, np.int32) for name in ("top_k", "choice", "adjusts", "min_length", "logprobs", "adapter", "guided")]
    + [("seed", np.uint32, 2)]
)
OPTION_WORDS = _OPTIONS.itemsize // 4

# A slot's history has a word for each token of the vocabulary: these two flags, and above them its count in the output.
IN_PROMPT, EARLY, ONCE_IN_OUTPUT = 1, 2, 4


def _table(words: Sequence[int], shape: tuple[int, int], limits: Limits) -> np.ndarray:
    """Lines that each start with a slot, given end to end, and padded with lines for the spare one."""
    table = np.zeros(shape, np.int32)
    table[:, 0] = limits.slots
    table.ravel()[: len(words)] = array("i", words)
    return table


def pack_forward(step: Step, tokens: int, limits: Limits) -> np.ndarray:
    padded = np.zeros(tokens, np.int32)
    padded[: len(step.tokens)] = array("i", step.tokens)
    return np.concatenate([padded, _table(step.rows, (limits.rows(tokens), 4), limits).ravel()])


def unpack_forward(packed: Any, tokens: int) -> tuple[Any, ...]:
    """Tokens; then for each row its slot, its count of tokens, its length and its last page."""
    return packed[:tokens], *packed[tokens:].reshape(-1, 4).T


def pack_draws(draws: Sequence[SampleRow], size: int, limits: Limits) -> np.ndarray:
    words: list[int] = []
    for draw in draws:
        words += draw.slot, draw.place, draw.position, draw.draft
    return _table(words, (size, 4), limits)


def pack_masks(masks: GrammarMasks, size: int, vocabulary: int) -> np.ndarray:
    """A bit for each token that a draw may not give, 32 to a word."""
    banned = np.zeros((size, -(-vocabulary // 32)), np.int32)
    if masks.draws:
        allowed = np.frombuffer(b"".join(masks.bits), np.int32).reshape(len(masks.draws), -1)
        words = min(allowed.shape[1], banned.shape[1])  # llguidance and the mesh each pad in their own way.
        banned[masks.draws, :words] = ~allowed[:, :words]
    return banned


def unpack_masks(banned: Any, vocabulary: int) -> Any:
    return (banned[:, :, None] >> np.arange(32, dtype=np.int32) & 1).reshape(len(banned), -1)[:, :vocabulary] > 0


def pack_probes(probes: Sequence[PromptLogprobRow], limits: Limits) -> np.ndarray:
    return np.array([probe[1:] for probe in probes] + [(0, 0, 0)] * (limits.score_chunk - len(probes)), np.int32)


def unpack_columns(packed: Any) -> tuple[Any, ...]:
    """For each draw its slot, place, position and draft; or for each probe its place, token and count of logprobs."""
    return tuple(packed.T)


def pack_admissions(admissions: Sequence[NewRequest], limits: Limits) -> np.ndarray:
    table = _table([], (ADMISSIONS, 1 + OPTION_WORDS + limits.table_width), limits)
    for line, (slot, pages, order, _, adapter_slot) in zip(table, admissions, strict=False):
        sampling = order.sampling
        derived = {
            "min_length": len(order.prompt) + sampling.min_tokens if sampling.min_tokens and not order.grammar else 0,
            "logprobs": 0 if sampling.logprobs is None else sampling.logprobs + 1,
            "adapter": adapter_slot,
            "guided": bool(order.grammar),
            "seed": divmod(sampling.seed % 2**64, 2**32),
        }
        options = tuple(derived[name] if name in derived else getattr(sampling, name) for name in _OPTIONS.names or ())
        line[0], line[1 : 1 + OPTION_WORDS] = slot, np.array([options], _OPTIONS).view(np.int32)
        line[1 + OPTION_WORDS :][: len(pages)] = array("i", pages)
    return table


def unpack_admissions(packed: Any) -> tuple[Any, ...]:
    """For each admission its slot, its option words and its line of the page table."""
    return packed[:, 0], packed[:, 1 : 1 + OPTION_WORDS], packed[:, 1 + OPTION_WORDS :]


def unpack_options(words: Any) -> dict[str, Any]:
    *scalars, seed = _OPTIONS.names or ()
    options = {name: words[:, index].view(_OPTIONS[name]) for index, name in enumerate(scalars)}
    return options | {seed: words[:, len(scalars) :].view(np.uint32)}


def pack_history(admission: NewRequest, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """A slot's history and its bias, each as long as the padded vocabulary."""
    sampling, bias = admission.order.sampling, np.zeros(vocabulary, np.float32)
    history = np.bincount(np.array(admission.output, np.int32), minlength=vocabulary).astype(np.int32) * ONCE_IN_OUTPUT
    history[admission.order.prompt] |= IN_PROMPT
    history[list(sampling.min_tokens_banned_ids)] |= EARLY
    bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
    return history, bias


def unpack_outcome(step: Step, drawn: np.ndarray | None, probed: Sequence[np.ndarray], *, finite: bool) -> StepOutput:
    """A line of either is a token, its rank, its logprob, the best tokens and their logprobs."""

    def score(line: np.ndarray, count: int) -> TokenLogprobs:
        ids, logprobs = line[3:].reshape(2, -1)[:, :count]
        return TokenLogprobs(
            float(line.view(np.float32)[2]), int(line[1]), ids.tolist(), logprobs.view(np.float32).tolist()
        )

    lines = (line for chunk in probed for line in chunk)
    prompt_scores = [score(line, probe.logprobs) for probe, line in zip(step.probes, lines, strict=False)]
    if drawn is None:
        return StepOutput([], [], prompt_scores, finite)
    scores = [None if draw.logprobs is None else score(drawn[i], draw.logprobs) for i, draw in enumerate(step.draws)]
    return StepOutput(drawn[: len(step.draws), 0].tolist(), scores, prompt_scores, finite)
