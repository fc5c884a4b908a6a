"""Turns the tokens of one choice into reasoning, text and tool calls, and decides where the choice ends."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from jaxserve.frontend.outputs.stop_strings import StopStrings
from jaxserve.ipc.messages import EngineRequest, TokenLogprobs
from jaxserve.parsers.reply_parser import ReplyParser
from jaxserve.parsers.settings import ReplySettings
from jaxserve.tokenizer.detokenizer import Detokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.replies import FinishReason, ToolCall

_PLAIN_TEXT = ReplySettings()


class NewOutput(NamedTuple):
    """What a choice has gained since it was last read."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    tool_calls: list[ToolCall] | None = None
    reasoning: str = ""
    num_reasoning_tokens: int = 0


class ChoiceStream:
    """The output of one choice. Each token passes the detokenizer, the parser and the stop strings.

    The engine never waits for a reader. What a slow reader has not taken is merged, and is at most one reply long.
    """

    def __init__(
        self,
        engine_request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer,
        settings: ReplySettings = _PLAIN_TEXT,
    ) -> None:
        self._engine_request = engine_request
        self._params = params
        self.id = engine_request.id
        self.prompt = engine_request.prompt
        self.seed = engine_request.sampling.seed
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.embedding = b""  # An embedding model gives this in place of tokens: the pooled vector, in float32.
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.num_reasoning_tokens = 0
        self._num_undecided_tokens = 0

        self._parser = ReplyParser(settings) if settings.needs_parser else None
        self.new_detokenizer = partial(
            Detokenizer,
            tokenizer,
            engine_request.prompt,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens and tokenizer.slow,
            exact=bool(engine_request.grammar or self._parser),
            never_skip=settings.marker_tokens,
        )
        self._detokenizer = self.new_detokenizer()
        self._stop_strings = StopStrings(params.stop, include_in_output=params.include_stop_str_in_output)

        # The `stop_reason` to report for each stop token. An EOS token has none.
        self._stop_reasons: dict[int, str | int] = {token: token for token in params.stop_token_ids}
        for stop in params.stop:
            if stop in tokenizer.special:
                self._stop_reasons[tokenizer.special[stop]] = stop

        self._unread_text: list[str] = []
        self.num_tokens_read = 0
        self._num_reasoning_tokens_read = 0

    def engine_request(self) -> EngineRequest:
        """Returns the request with the output so far, from which any engine can continue the choice."""
        return msgspec.structs.replace(self._engine_request, output=list(self.tokens))

    def push(self, token: int, logprobs: TokenLogprobs | None) -> None:
        """Adds the next token, and finishes the choice if the token ends it."""
        if self._params.max_tokens == 0:  # The engine sampled this token only in order to run the prompt.
            self.finish_reason = "length"
            return
        self.tokens.append(token)
        if logprobs:
            self.logprobs.append(logprobs)
        num_tokens = len(self.tokens)
        is_stop_token = token in self._engine_request.stop_ids
        is_last = is_stop_token or num_tokens == self._engine_request.max_tokens

        text = ""
        if not is_stop_token or self._params.include_stop_str_in_output:
            text = self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        if self._parser:  # This comes first, so that a stop string never matches in reasoning or in a tool call.
            text = self._parse(self._parser, token, text, is_last=is_last)
        may_stop = num_tokens > self._params.min_tokens
        text, stop_string = self._stop_strings.push(text, may_stop=may_stop)
        self._unread_text.append(text)

        if stop_string is not None or (self._parser and self._parser.output.is_full):
            self.stop_reason = stop_string
            self.finish("stop")
        elif is_last:
            self.stop_reason = self._stop_reasons.get(token)
            self.finish("stop" if is_stop_token else "length")

    def _parse(self, parser: ReplyParser, token: int, text: str, *, is_last: bool) -> str:
        """Gives a token's text to the parser, and returns what is now known to be text of the answer."""
        output = parser.output
        is_stop_token = token in self._engine_request.stop_ids
        was_in_reasoning = output.in_reasoning
        length_before = output.reasoning_length
        parser.push(text)
        if is_last:
            parser.end(cut_off=not is_stop_token or token in self._stop_reasons)

        # A token that the parser holds back may be part of the closing tag. It counts once more reasoning follows.
        has_more_reasoning = output.reasoning_length > length_before
        if (was_in_reasoning or has_more_reasoning) and not is_stop_token:
            self._num_undecided_tokens += 1
        if has_more_reasoning:
            self.num_reasoning_tokens += self._num_undecided_tokens
        if has_more_reasoning or not output.in_reasoning:
            self._num_undecided_tokens = 0
        return output.take_text()

    def finish(self, reason: FinishReason) -> None:
        """Ends the choice, and releases the text that was held back."""
        self._unread_text.append(self._stop_strings.flush())
        self.finish_reason = reason
        if self._parser is None:
            return
        output = self._parser.output
        if reason == "abort":
            self._parser.end(cut_off=True)
            self._unread_text.append(output.take_text())
        elif reason == "stop" and output.num_calls:
            is_interrupted = output.in_call and isinstance(self.stop_reason, int)
            self.finish_reason = "stop" if is_interrupted else "tool_calls"

    def take(self) -> NewOutput:
        text = "".join(self._unread_text)
        self._unread_text = []
        tokens = self.tokens[self.num_tokens_read :]
        self.num_tokens_read = len(self.tokens)
        # Replayed tokens have no logprobs, so these are counted from the end.
        logprobs = self.logprobs[-len(tokens) :] if tokens else []
        if self._parser is None:
            return NewOutput(text, tokens, logprobs)

        tool_calls = self._parser.output.take_calls() or None
        reasoning = self._parser.output.take_reasoning()
        if not self._params.include_reasoning:
            reasoning = ""
        num_reasoning_tokens = self.num_reasoning_tokens - self._num_reasoning_tokens_read
        self._num_reasoning_tokens_read = self.num_reasoning_tokens
        return NewOutput(text, tokens, logprobs, tool_calls, reasoning, num_reasoning_tokens)

    def replay(self, tokens: Sequence[int]) -> None:
        """Adds tokens that the client already has. Text that was held back from it then is held back again."""
        for num_replayed, token in enumerate(tokens):
            if self.finish_reason:
                raise invalid("resume", f"has {len(tokens)} tokens for a choice that ends after {num_replayed}")
            self.push(token, None)
        self.take()
