"""One request's reply: takes the engine's tokens, decides where the reply ends, and keeps it for its reader."""

import asyncio

import msgspec

from jaxserve.frontend.detokenizer import Detokenizer
from jaxserve.frontend.stop_strings import StopStrings
from jaxserve.frontend.tokenizer import Tokenizer
from jaxserve.messages import NOT_A_NUMBER, Add
from jaxserve_client.errors import InternalError, JaxserveError
from jaxserve_client.replies import Chunk, FinishReason, Usage
from jaxserve_client.requests import SamplingParams


class Stream:
    """The engine never waits for a reader. What a slow one has not taken is merged, and is at most one reply long."""

    def __init__(self, order: Add, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self._order, self._params = order, params
        self._detokenizer = Detokenizer(tokenizer, order.prompt, skip_special_tokens=params.skip_special_tokens)
        self._stops = StopStrings(params.stop, include=params.include_stop_str_in_output)
        # A special token may have no text to match, so as a stop string it is matched by its id.
        self._stop_reasons: dict[int, str | int] = {token: token for token in params.stop_token_ids}
        self._stop_reasons |= {tokenizer.special[stop]: stop for stop in params.stop if stop in tokenizer.special}
        self._stop_ids = order.stop_ids.union(self._stop_reasons)
        self._tokens: list[int] = []
        self._tokens_read = 0
        self._unread: list[str] = []
        self._finish: tuple[FinishReason, str | int | None] | None = None
        self._error: JaxserveError | None = None
        self._changed = asyncio.Event()
        self.cached_tokens = 0

    @property
    def order(self) -> Add:
        """What any engine needs to take the request on from where it stands."""
        return msgspec.structs.replace(self._order, output=list(self._tokens), stop_ids=self._stop_ids)

    @property
    def ended(self) -> bool:
        return bool(self._finish or self._error)

    def push(self, token: int) -> None:
        if token == NOT_A_NUMBER:
            self.fail(InternalError("the model's logits were not finite; in float16, try --dtype bfloat16 or float32"))
            return
        self._tokens.append(token)
        stops = token in self._stop_ids
        last = stops or len(self._tokens) == self._order.max_tokens
        text = self._detokenizer.push(token) if self._params.include_stop_str_in_output or not stops else ""
        text, stop = self._stops.push(text + self._detokenizer.flush() if last else text)
        if stop is not None:
            self._finish = "stop", stop
        elif last:
            text += self._stops.flush()
            self._finish = ("stop", self._stop_reasons.get(token)) if stops else ("length", None)
        self._unread.append(text)
        self._changed.set()

    def fail(self, error: JaxserveError) -> None:
        self._error = error
        self._changed.set()

    async def read(self) -> Chunk:
        """Waits for something new. An error comes after the tokens that were made before it."""
        while not self._unread:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        text, tokens = "".join(self._unread), self._tokens[self._tokens_read :]
        self._unread, self._tokens_read = [], len(self._tokens)
        if self._finish is None:
            return Chunk(text, tokens)
        return Chunk(text, tokens, *self._finish, Usage(len(self._order.prompt), len(self._tokens), self.cached_tokens))
