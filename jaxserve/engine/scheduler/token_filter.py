"""Masks the tokens that `allowed_token_ids` and `bad_words` rule out."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxserve.ipc.messages import EngineRequest, TokenFilter
from jaxserve_sharding.padding import ceil_div


class FilterState:
    """One request's filter. Its masks follow from the tokens alone, so preemption and recovery need no code."""

    def __init__(self, token_filter: TokenFilter, request: EngineRequest) -> None:
        self._num_prompt_tokens = len(request.prompt)
        self._sampling = request.sampling
        self._words_by_penultimate: dict[int, list[list[int]]] = defaultdict(list)
        self._longest_word = max(map(len, token_filter.bad_words), default=1)

        is_allowed = np.zeros(32 * ceil_div(token_filter.vocab_size, 32), bool)
        is_allowed[token_filter.allowed_ids or slice(token_filter.vocab_size)] = True
        for word in token_filter.bad_words:
            if len(word) == 1:
                is_allowed[word[0]] = False
            else:
                self._words_by_penultimate[word[-2]].append(word)
        self._usual_mask = np.packbits(is_allowed, bitorder="little").tobytes()

    def masks(self, tokens: list[int], drafts: Sequence[int], grammar_masks: list[bytes]) -> list[bytes]:
        """Returns a mask for what may follow `tokens`, and one after each draft. With a grammar, narrows its masks."""
        recent = tokens[max(self._num_prompt_tokens, len(tokens) - self._longest_word) :]
        num_generated = len(tokens) - self._num_prompt_tokens
        masks = []
        for index in range(len(grammar_masks) or 1 + len(drafts)):
            banned = self._word_ends([*recent, *drafts[:index]])
            if not grammar_masks and num_generated + index < self._sampling.min_tokens:
                banned += self._sampling.min_tokens_banned_ids
            mask = _without(self._usual_mask, banned)
            if grammar_masks:
                mask = _intersection(mask, grammar_masks[index])
            masks.append(mask)
        return masks

    def _word_ends(self, output: list[int]) -> list[int]:
        """Returns the tokens that would complete a bad word after this output."""
        if not output:
            return []
        candidates = self._words_by_penultimate.get(output[-1], ())
        return [word[-1] for word in candidates if output[1 - len(word) :] == word[:-1]]


def is_empty(mask: bytes) -> bool:
    return not np.frombuffer(mask, np.uint32).any()


def _without(mask: bytes, tokens: list[int]) -> bytes:
    if not tokens:
        return mask
    changed = bytearray(mask)
    for token in tokens:
        changed[token // 8] &= ~(1 << (token % 8))
    return bytes(changed)


def _intersection(mask: bytes, grammar_mask: bytes) -> bytes:
    """A grammar's mask may have more padding."""
    return (np.frombuffer(mask, np.uint8) & np.frombuffer(grammar_mask, np.uint8, len(mask))).tobytes()
