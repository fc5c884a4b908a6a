"""Turns the tokens of one choice into text and tool calls, and decides where the choice ends."""

from collections.abc import Sequence
from functools import partial

import msgspec

from jaxserve.frontend.outputs.stop_strings import StopStrings
from jaxserve.ipc.messages import EngineRequest, TokenLogprobs
from jaxserve.parsers.tools.call_format import ToolCallSettings
from jaxserve.parsers.tools.stream_parser import ToolCallParser
from jaxserve.tokenizer.detokenizer import Detokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.replies import FinishReason, ToolCall


class ChoiceStream:
    """The output of one choice. Each token passes the detokenizer, the tool call parser and the stop strings.

    The engine never waits for a reader. What a slow reader has not taken is merged, and is at most one reply long.
    """

    def __init__(
        self,
        engine_request: EngineRequest,
        params: SamplingParams,
        tokenizer: Tokenizer,
        tool_settings: ToolCallSettings | None = None,
    ) -> None:
        self._engine_request = engine_request
        self._params = params
        self.id = engine_request.id
        self.prompt = engine_request.prompt
        self.seed = engine_request.sampling.seed
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None

        self._tool_parser = ToolCallParser(tool_settings) if tool_settings else None
        self.new_detokenizer = partial(
            Detokenizer,
            tokenizer,
            engine_request.prompt,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens and tokenizer.slow,
            exact=bool(engine_request.grammar or tool_settings),
            never_skip=self._tool_parser.marker_tokens if self._tool_parser else (),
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
        if self._tool_parser:  # This comes first, so that a stop string never matches inside a tool call.
            text = self._tool_parser.push(text, last=is_last)
        text, stop_string = self._stop_strings.push(text, may_stop=num_tokens > self._params.min_tokens)
        self._unread_text.append(text)

        if stop_string is not None or (self._tool_parser and self._tool_parser.reached_call_limit):
            self.finish("stop")
            self.stop_reason = stop_string
        elif is_last:
            self.finish("stop" if is_stop_token else "length")
            self.stop_reason = self._stop_reasons.get(token)

    def finish(self, reason: FinishReason) -> None:
        """Ends the choice, and releases the text that was held back."""
        self._unread_text.append(self._stop_strings.flush())
        self.finish_reason = reason
        if self._tool_parser is None:
            return
        if reason == "abort":
            self._unread_text.append(self._tool_parser.push("", last=True))
        elif reason == "stop" and self._tool_parser.has_complete_calls:
            self.finish_reason = "tool_calls"

    def take(self) -> tuple[str, list[int], list[TokenLogprobs], list[ToolCall] | None]:
        """Returns the text, tokens, logprobs and tool calls that are new since the last call."""
        text = "".join(self._unread_text)
        self._unread_text = []
        tokens = self.tokens[self.num_tokens_read :]
        self.num_tokens_read = len(self.tokens)
        # Replayed tokens have no logprobs, so these are counted from the end.
        logprobs = self.logprobs[-len(tokens) :] if tokens else []
        tool_calls = self._tool_parser.take() if self._tool_parser else None
        return text, tokens, logprobs, tool_calls or None

    def replay(self, tokens: Sequence[int]) -> None:
        """Adds tokens that the client already has. Text that was held back from it then is held back again."""
        for num_replayed, token in enumerate(tokens):
            if self.finish_reason:
                raise invalid("resume", f"has {len(tokens)} tokens for a choice that ends after {num_replayed}")
            self.push(token, None)
        self.take()
