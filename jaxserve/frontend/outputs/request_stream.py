"""Merges the choices of one request into the sequence of chunks that an API reads."""

import asyncio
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

KEEP_ALIVE = Chunk("", [])  # This is sent while there are no tokens, so that proxies keep the connection open.


@dataclass
class _PromptChoices:
    """The choices of one prompt, and the prompt logprobs that they share."""

    first_index: int  # The index of its first choice in the reply.
    choices: Sequence[ChoiceStream]
    engine_logprobs: list[TokenLogprobs] = field(default_factory=list)
    client_logprobs: list[Logprob] | None = None  # Converted from those once, for all of the choices.


class RequestStream:
    """An async iterator over the chunks of one request. Choice c of prompt p has the index p * n + c."""

    def __init__(
        self,
        request_id: str,
        choices_by_prompt: Sequence[Sequence[ChoiceStream]],
        params: SamplingParams,
        tokenizer: Tokenizer,
        write_scheduler: WriteScheduler,
        model_name: str | None = None,
        lora: LoraAdapter | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.id = request_id
        self.tokenizer = tokenizer
        self.model_name = model_name
        self.lora = lora
        self.vocabulary = vocabulary  # Only a request with a grammar or a thinking budget has it.
        self.error: JaxserveError | None = None
        self.num_prompt_logprobs = params.prompt_logprobs  # How many top tokens each has, if they are asked for.
        self.n = params.n
        self._params = params
        self._pieces = tokenizer.pieces

        self.choices_by_prompt = choices_by_prompt
        self.prompts: list[list[int]] = []
        self.choices: list[ChoiceStream] = []
        # For each choice: its prompt, and its position among that prompt's choices.
        self._positions: dict[ChoiceStream, tuple[_PromptChoices, int]] = {}
        for prompt_index, choices in enumerate(choices_by_prompt):
            self.prompts.append(choices[0].prompt)
            self.choices += choices
            prompt = _PromptChoices(first_index=prompt_index * params.n, choices=choices)
            for position, choice in enumerate(choices):
                self._positions[choice] = (prompt, position)

        self._num_prompt_tokens = sum(map(len, self.prompts))
        self._num_cached_tokens = 0
        # A resumed request starts with some output.
        self._num_completion_tokens = sum(len(choice.tokens) for choice in self.choices)
        self._num_reasoning_tokens = sum(choice.num_reasoning_tokens for choice in self.choices)
        self._num_unfinished = len(self.prompts) * params.n  # Choices whose last chunk has not been read.

        self._readable: dict[ChoiceStream, int] = {}  # The choices with unread output, and their indexes.
        self._wakeup = asyncio.Event()
        self._schedule_wakeup = write_scheduler.wake
        self._chunk_budget = 0  # How many chunks the reader may take before it waits to be woken again.
        self._ticks_since_read = 0
        self._keep_alive_due = False

    @property
    def usage(self) -> Usage:
        """The token counts so far. They cover what has been read, and the choices that `best_of` dropped."""
        return Usage(
            self._num_prompt_tokens, self._num_completion_tokens, self._num_cached_tokens, self._num_reasoning_tokens
        )

    # The dispatcher and the engine clients call these.

    def engine_request(self, choice: ChoiceStream) -> EngineRequest:
        """Returns what to send to the engine for one choice.

        Only a prompt's first unfinished choice asks for the prompt logprobs. It has run the whole prompt before any
        other choice has a token.
        """
        engine_request = choice.engine_request()
        if self._params.prompt_logprobs is None:
            return engine_request
        prompt, _ = self._positions[choice]
        first_unfinished = next(other for other in prompt.choices if not other.finish_reason)
        if choice is not first_unfinished:
            return engine_request
        return msgspec.structs.replace(
            engine_request,
            prompt_logprobs=self._params.prompt_logprobs,
            num_prompt_logprobs_done=len(prompt.engine_logprobs),
        )

    def on_first_step(self, choice: ChoiceStream, num_cached_tokens: int) -> None:
        _, position = self._positions[choice]
        if position == 0:  # The other choices' cache hits are only the prompt that the first has just computed.
            self._num_cached_tokens += num_cached_tokens

    def on_prompt_logprobs(self, choice: ChoiceStream, logprobs: list[TokenLogprobs]) -> None:
        prompt, _ = self._positions[choice]
        prompt.engine_logprobs += logprobs

    def on_update(self, choice: ChoiceStream) -> None:
        """Wakes the reader for a choice that has a new token or has finished."""
        if choice in self._readable:  # The reader is behind, and will find this token with the others.
            return
        prompt, position = self._positions[choice]
        if len(prompt.choices) == self._params.n:
            self._readable[choice] = prompt.first_index + position
        elif choice.finish_reason and all(other.finish_reason for other in prompt.choices):
            self._select_best_of(prompt)
        self._schedule_wakeup(self._wakeup)

    def _select_best_of(self, prompt: _PromptChoices) -> None:
        """Makes the `n` most likely of a prompt's `best_of` finished choices readable."""
        ranked = sorted(prompt.choices, key=_cumulative_logprob, reverse=True)
        for rank, choice in enumerate(ranked):
            if rank < self._params.n:
                self._readable[choice] = prompt.first_index + rank
            else:
                self._num_completion_tokens += len(choice.tokens)
                self._num_reasoning_tokens += choice.num_reasoning_tokens

    def fail(self, error: JaxserveError) -> None:
        if self.error is None:
            self.error = error
        self._wakeup.set()

    # Admission calls these, for a request that streams to its client.

    def tick(self) -> None:
        """Schedules a keep-alive if the reader has taken nothing since the previous tick."""
        self._ticks_since_read += 1
        if self._ticks_since_read > 1:
            self._keep_alive_due = True
            self._schedule_wakeup(self._wakeup, urgent=False)

    @property
    def stalled(self) -> bool:
        """Whether the engine is done with the request, and the reader has stopped taking what is left."""
        if self._ticks_since_read <= 1:
            return False
        return self.error is not None or all(choice.finish_reason for choice in self.choices)

    # The API reads the chunks.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        """Returns the next chunk. An error is raised only after the tokens that were generated before it."""
        if not self._num_unfinished:
            raise StopAsyncIteration
        while not self._chunk_budget:
            if self._readable:
                self._schedule_wakeup(self._wakeup)
            elif self.error:
                raise self.error
            elif self._keep_alive_due:
                self._ticks_since_read = 0
                self._keep_alive_due = False
                return KEEP_ALIVE
            self._wakeup.clear()
            await self._wakeup.wait()
            self._chunk_budget = len(self._readable)
        self._chunk_budget -= 1
        self._ticks_since_read = 0
        self._keep_alive_due = False

        choice = next(iter(self._readable))
        index = self._readable.pop(choice)
        is_first_chunk = choice.num_tokens_read == 0
        new = choice.take()
        self._num_completion_tokens += len(new.tokens)
        self._num_reasoning_tokens += new.num_reasoning_tokens

        # These are read before any await, during which the choice may get more tokens and finish.
        finish_reason = choice.finish_reason
        stop_reason = choice.stop_reason
        usage = None
        if finish_reason:
            self._num_unfinished -= 1
            usage = self.usage

        logprobs = None
        if self._params.num_logprobs is not None:
            is_ranked = not self._params.logprob_token_ids
            logprobs = await self._convert_logprobs(new.tokens, new.logprobs, is_ranked=is_ranked)
        prompt_logprobs = None
        if self._params.prompt_logprobs is not None and is_first_chunk:
            prompt_logprobs = await self._prompt_logprobs(choice)
        return Chunk(
            new.text,
            new.tokens,
            finish_reason,
            stop_reason,
            usage,
            index,
            logprobs or None,
            prompt_logprobs,
            new.tool_calls,
            new.reasoning,
        )

    async def _prompt_logprobs(self, choice: ChoiceStream) -> list[Logprob]:
        prompt, _ = self._positions[choice]
        if prompt.client_logprobs is None:
            first_token = choice.prompt[0]  # Nothing comes before it, so it has no logprob.
            first = Logprob(first_token, self._pieces.get(first_token, b""), None, 0)
            rest = await self._convert_logprobs(choice.prompt[1:], prompt.engine_logprobs, is_ranked=True)
            prompt.client_logprobs = [first, *rest]
        return prompt.client_logprobs

    async def _convert_logprobs(
        self, tokens: list[int], logprobs: list[TokenLogprobs], *, is_ranked: bool
    ) -> list[Logprob]:
        """Converts the engine's logprobs to the client's type, which also has each token's bytes."""
        if not logprobs:
            return []
        num_entries = len(logprobs) * (1 + len(logprobs[0].top_ids))
        convert = partial(self._convert_logprob, is_ranked=is_ranked)
        return await off_loop_if_long(num_entries, lambda: list(map(convert, tokens, logprobs)))

    def _convert_logprob(self, token: int, logprobs: TokenLogprobs, *, is_ranked: bool) -> Logprob:
        """`is_ranked` says whether the other tokens are the likeliest, or were named by the request."""
        top = []
        for index, top_id in enumerate(logprobs.top_ids):
            rank = index + 1 if is_ranked else 0
            top_piece = self._pieces.get(top_id, b"")
            top.append(Logprob(top_id, top_piece, logprobs.top_logprobs[index], rank))
        piece = self._pieces.get(token, b"")
        return Logprob(token, piece, logprobs.logprob, logprobs.rank, tuple(top))


def _cumulative_logprob(choice: ChoiceStream) -> float:
    return sum(entry.logprob for entry in choice.logprobs)


def count_logprobs(chunk: Chunk) -> int:
    """Returns the number of logprob entries in a chunk, which are most of the cost of serializing it."""
    num_entries = 0
    for logprobs in (chunk.logprobs, chunk.prompt_logprobs):
        if logprobs:
            num_entries += len(logprobs) * (1 + len(logprobs[-1].top))
    return num_entries
