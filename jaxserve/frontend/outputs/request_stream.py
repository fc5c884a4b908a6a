"""A request being answered: the streams of all its prompts and choices, read as one sequence of chunks."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import msgspec

from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.ipc.messages import EngineRequest, LoraAdapter, TokenLogprobs, Vocabulary
from jaxserve.threads import off_loop_if_long
from jaxserve.tokenizer.tokenizer import Tokenizer
from jaxserve_client.errors import JaxserveError
from jaxserve_client.keywords import SamplingParams
from jaxserve_client.replies import Chunk, Logprob, Usage

KEEP_ALIVE = Chunk("", [])  # Stands in for tokens while there are none, so that proxies keep the connection.


@dataclass
class _Prompt:
    first_index: int
    streams: Sequence[ChoiceStream]
    scores: list[TokenLogprobs] = field(default_factory=list)
    logprobs: list[Logprob] | None = None  # Made from the scores once, for all of its choices.


class RequestStream:
    """Choice c of prompt p has the index p * n + c."""

    def __init__(
        self,
        request_id: str,
        streams: Sequence[Sequence[ChoiceStream]],
        params: SamplingParams,
        tokenizer: Tokenizer,
        waker: WriteScheduler,
        model: str | None = None,
        adapter: LoraAdapter | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.model, self.adapter, self.vocabulary = model, adapter, vocabulary  # The last only with a grammar.
        self.id, self._params, self._pieces = request_id, params, tokenizer.pieces
        self.tokenizer = tokenizer
        self.prompts = [group[0].prompt for group in streams]
        self.streams = [stream for group in streams for stream in group]
        groups = [_Prompt(index * params.n, group) for index, group in enumerate(streams)]
        self._places = {stream: (group, choice) for group in groups for choice, stream in enumerate(group.streams)}
        self._prompt_tokens, self._cached_tokens = sum(map(len, self.prompts)), 0
        self._completion_tokens = sum(len(stream.tokens) for stream in self.streams)  # A resumed request has some.
        self._readable: dict[ChoiceStream, int] = {}  # With each one's index.
        self._turn = 0  # Chunks that the reader may take before it waits for the waker again.
        self._unfinished = len(streams) * params.n
        self._changed, self._wake = asyncio.Event(), waker.wake
        self._unread_ticks, self._nudged = 0, False
        self.error: JaxserveError | None = None

    @property
    def usage(self) -> Usage:
        """Counts the tokens that have been read, and those of choices that `best_of` dropped."""
        return Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens)

    @property
    def stalled(self) -> bool:
        """Whether the engine has done its part, and the reader has stopped taking what is left."""
        return self._unread_ticks > 1 and bool(self.error or all(stream.finish_reason for stream in self.streams))

    def tick(self) -> None:
        """A reader that has had nothing since the last tick gets KEEP_ALIVE."""
        self._unread_ticks += 1
        if self._unread_ticks > 1:
            self._nudged = True
            self._wake(self._changed, urgent=False)

    def order(self, stream: ChoiceStream) -> EngineRequest:
        """The prompt's scores are asked of its first open choice, which is through it before any other has a token."""
        prompt, wanted = self._places[stream][0], self._params.prompt_logprobs
        if wanted is None or stream is not next(each for each in prompt.streams if not each.finish_reason):
            return stream.order
        return msgspec.structs.replace(stream.order, prompt_logprobs=wanted, scored=len(prompt.scores))

    def on_start(self, stream: ChoiceStream, cached_tokens: int) -> None:
        if self._places[stream][1] == 0:  # The other choices find the prompt that the first has just computed.
            self._cached_tokens += cached_tokens

    def on_prompt_scores(self, stream: ChoiceStream, scores: list[TokenLogprobs]) -> None:
        self._places[stream][0].scores += scores

    def on_change(self, stream: ChoiceStream) -> None:
        prompt, choice = self._places[stream]
        if len(prompt.streams) == self._params.n:
            self._readable[stream] = prompt.first_index + choice
        elif stream.finish_reason and all(each.finish_reason for each in prompt.streams):
            ranked = sorted(prompt.streams, key=lambda each: -sum(score.logprob for score in each.scores))
            self._readable |= zip(ranked[: self._params.n], itertools.count(prompt.first_index))
            self._completion_tokens += sum(len(dropped.tokens) for dropped in ranked[self._params.n :])
        self._wake(self._changed)

    def fail(self, error: JaxserveError) -> None:
        self.error = self.error or error
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        """An error comes after the tokens that were made before it."""
        if not self._unfinished:
            raise StopAsyncIteration
        while not self._turn:
            if self._readable:
                self._wake(self._changed)
            elif self.error:
                raise self.error
            elif self._nudged:
                self._unread_ticks, self._nudged = 0, False
                return KEEP_ALIVE
            self._changed.clear()
            await self._changed.wait()
            self._turn = len(self._readable)
        self._turn -= 1
        self._unread_ticks, self._nudged = 0, False
        stream = next(iter(self._readable))
        index, first = self._readable.pop(stream), stream.unopened
        text, tokens, scores, calls = stream.take()
        self._completion_tokens += len(tokens)
        self._unfinished -= bool(stream.finish_reason)
        ending = stream.finish_reason, stream.stop_reason, self.usage if stream.finish_reason else None
        logprobs = prompt_logprobs = None
        if self._params.logprobs is not None:
            logprobs = await self._described(tokens, scores)
        if self._params.prompt_logprobs is not None and first:
            prompt_logprobs = await self._prompt_logprobs(stream)
        return Chunk(text, tokens, *ending, index, logprobs or None, prompt_logprobs, calls)

    async def _prompt_logprobs(self, stream: ChoiceStream) -> list[Logprob]:
        prompt, _ = self._places[stream]
        if prompt.logprobs is None:
            first = Logprob(stream.prompt[0], self._pieces.get(stream.prompt[0], b""), None, 0)
            prompt.logprobs = [first, *await self._described(stream.prompt[1:], prompt.scores)]
        return prompt.logprobs

    async def _described(self, tokens: list[int], scores: list[TokenLogprobs]) -> list[Logprob]:
        size = len(scores) and len(scores) * (1 + len(scores[0].top_ids))
        return await off_loop_if_long(size, partial(list, map(self._logprob, tokens, scores)))

    def _logprob(self, token: int, score: TokenLogprobs) -> Logprob:
        best = enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1)
        top = tuple(Logprob(other, self._pieces.get(other, b""), logprob, rank) for rank, (other, logprob) in best)
        return Logprob(token, self._pieces.get(token, b""), score.logprob, score.rank, top)


def count_logprobs(chunk: Chunk) -> int:
    """What writing a chunk out mostly costs."""
    return sum(len(each) * (1 + len(each[-1].top)) for each in (chunk.logprobs, chunk.prompt_logprobs) if each)
