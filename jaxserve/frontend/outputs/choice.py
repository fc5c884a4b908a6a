"""One choice of a reply: takes the engine's tokens, decides where it ends, and keeps what has not been read."""

from collections.abc import Sequence
from functools import partial

import msgspec

from jaxserve.frontend.outputs.stop_strings import StopStrings
from jaxserve.ipc.messages import EngineRequest, TokenLogprobs
from jaxserve.parsers.tools.grammar import Calling
from jaxserve.parsers.tools.registry import MARKS, PYTHON_TAG
from jaxserve.parsers.tools.stream_parser import CallParser
from jaxserve.tokenizer.detokenizer import Detokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.replies import FinishReason, ToolCall


class ChoiceStream:
    """The engine never waits for a reader. What a slow one has not taken is merged, and is at most one reply long."""

    def __init__(
        self, order: EngineRequest, params: SamplingParams, tokenizer: Tokenizer, calling: Calling | None = None
    ) -> None:
        self._order, self._params = order, params
        self._calls = CallParser(calling) if calling else None
        self.new_detokenizer = partial(
            Detokenizer,
            tokenizer,
            order.prompt,
            skip_special_tokens=params.skip_special_tokens,
            spaced=params.spaces_between_special_tokens and tokenizer.slow,
            exact=bool(order.grammar or calling),
            kept=(*MARKS, *[PYTHON_TAG] * calling.shaped) if calling else (),
        )
        self._detokenizer = self.new_detokenizer()
        self._stops = StopStrings(params.stop, include=params.include_stop_str_in_output)
        self._stop_reasons: dict[int, str | int] = {token: token for token in params.stop_token_ids}
        self._stop_reasons |= {tokenizer.special[stop]: stop for stop in params.stop if stop in tokenizer.special}
        self._unread: list[str] = []
        self._tokens_read = 0
        self.id, self.prompt, self.seed = order.id, order.prompt, order.sampling.seed
        self.tokens: list[int] = []
        self.scores: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None

    @property
    def order(self) -> EngineRequest:
        """What any engine needs to take the request on from where it stands."""
        return msgspec.structs.replace(self._order, output=list(self.tokens))

    @property
    def unopened(self) -> bool:
        return not self._tokens_read

    def replay(self, tokens: Sequence[int]) -> None:
        """Takes tokens that the client has already. Text that was held back from it then is held back again."""
        for count, token in enumerate(tokens):
            if self.finish_reason:
                raise invalid("resume", f"has {len(tokens)} tokens for a choice that ends after {count}")
            self.push(token, None)
        self.take()

    def push(self, token: int, score: TokenLogprobs | None) -> None:
        if self._params.max_tokens == 0:  # The engine made a token only in order to go through the prompt.
            self.finish_reason = "length"
            return
        self.tokens.append(token)
        if score:
            self.scores.append(score)
        stops = token in self._order.stop_ids
        last = stops or len(self.tokens) == self._order.max_tokens
        text = self._detokenizer.push(token) if self._params.include_stop_str_in_output or not stops else ""
        if last:
            text += self._detokenizer.flush()
        if self._calls:  # First, so that a stop string counts only in text.
            text = self._calls.push(text, last=last)
        text, stop = self._stops.push(text, may_stop=len(self.tokens) > self._params.min_tokens)
        self._unread.append(text)
        if stop is not None or (self._calls and self._calls.has_enough):
            self.end("stop")
            self.stop_reason = stop
        elif last:
            self.end("stop" if stops else "length")
            self.stop_reason = self._stop_reasons.get(token)

    def end(self, reason: FinishReason) -> None:
        self._unread.append(self._stops.flush())
        if self._calls and reason == "abort":
            self._unread.append(self._calls.push("", last=True))
        self.finish_reason = "tool_calls" if reason == "stop" and self._calls and self._calls.called else reason

    def take(self) -> tuple[str, list[int], list[TokenLogprobs], list[ToolCall] | None]:
        """What is new since the last call."""
        text, tokens = "".join(self._unread), self.tokens[self._tokens_read :]
        self._unread, self._tokens_read = [], len(self.tokens)
        scores = self.scores[-len(tokens) :] if tokens else []  # Replayed tokens have none.
        return text, tokens, scores, self._calls.take() or None if self._calls else None
