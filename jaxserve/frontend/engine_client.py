"""Sends choices to one replica's engine, gives its outputs to their streams, and replays them on its next engine."""

import itertools
import logging
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec
import numpy as np

from jaxserve.frontend.crash_isolation import TOKENS_TO_CLEAR, CrashIsolation, Suspect
from jaxserve.frontend.live import LiveChoice, LivePrompt, LiveRequest
from jaxserve.frontend.metrics import EngineMetrics
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.frontend.quarantine import Quarantine
from jaxserve.ipc.messages import (
    NOT_A_NUMBER,
    Abort,
    Command,
    EngineOutput,
    EngineRequest,
    Ready,
    SamplingOptions,
    TokenLogprobs,
    UnloadLora,
)
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve_client.errors import InternalError, InvalidRequestError, JaxserveError

log = logging.getLogger("jaxserve")

# The id of a harmless request that runs before any suspect does. An engine that crashes on the canary would crash on
# any request, so no request is blamed.
CANARY_ID = -1

# An engine reads its commands once between two of its messages, and no later than this after it has cause to.
READ_SECONDS = 0.25

_TRY_ANOTHER_TYPE = "in float16, try --dtype bfloat16 or float32"
_LOGITS_NOT_FINITE = f"the model's logits were not finite; {_TRY_ANOTHER_TYPE}"
_EMBEDDING_NOT_FINITE = f"the embedding was not finite; {_TRY_ANOTHER_TYPE}"


class Backlogged(NamedTuple):
    """A prompt that the engine has been sent, and has not started."""

    since_step: int
    num_uncached: int  # An estimate.


class EngineClient:
    """The front end's side of the connection to one replica. It outlives each engine process."""

    def __init__(
        self,
        replica: int,
        send: Callable[[Command], None],
        metrics: EngineMetrics,
        clock: Callable[[], float],
        finish: Callable[[LiveChoice], None],
        fail: Callable[[RequestStream, JaxserveError], None],
        queue_deferred: Callable[[LiveRequest], None],
    ) -> None:
        """The last three are the dispatcher's. `finish` and `fail` call `remove` for each choice that has ended."""
        self.replica = replica
        self._send = send
        self._metrics = metrics
        self._clock = clock
        self._finish = finish
        self._fail = fail
        self._queue_deferred = queue_deferred
        self._engine_ids = itertools.count()
        self.prompts: dict[LivePrompt, None] = {}  # Those that are placed on this replica, oldest first.
        self.choices: dict[int, LiveChoice] = {}  # Theirs, by id.
        self.quarantine = Quarantine(replica)
        self._isolation = CrashIsolation(self._num_output_tokens)
        self.is_holding = True  # Choices are not sent at once: there is no engine, or it runs suspects one at a time.
        self.is_silent = True  # There is no engine, or it has stalled.
        self._running_when_silent: list[LiveChoice] = []

        # The rest describes the current engine.
        self.num_slots = 0
        self._kv_tokens = 0
        self._sent: dict[int, LiveChoice] = {}  # By their ids in the engine, oldest first.
        self._launched_ids: set[int] = set()  # Those of them that it has put in a step.
        self.backlog: dict[LivePrompt, Backlogged] = {}  # Oldest first.
        self._backlog_tokens = 0
        self._sent_lora_keys: set[str] = set()
        self._sent_vocabulary = False
        self._canary_running = False
        self._last_output_time = 0.0
        self.made_tokens = False
        self.num_steps = 0
        self.weights_version = 0

    @property
    def free_kv_tokens(self) -> float:
        """About how many tokens the KV cache will have room for once the backlog has started."""
        return self._kv_tokens * (1 - self._metrics.kv_usage) - self._backlog_tokens

    @property
    def num_held(self) -> int:
        """The number of choices that wait here to be sent."""
        return len(self.choices) - len(self._sent)

    def add(self, prompt: LivePrompt, num_uncached: int) -> None:
        self.prompts[prompt] = None
        self.choices |= prompt.choices
        if self.is_holding:
            return
        self.backlog[prompt] = Backlogged(self.num_steps, num_uncached)
        self._backlog_tokens += num_uncached
        for choice in prompt.choices.values():
            self._send_choice(choice)

    def remove(self, choice: LiveChoice) -> None:
        """Takes a choice that has ended, or that moves, off this replica."""
        del self.choices[choice.stream.id]
        if choice.engine_id is not None:
            del self._sent[choice.engine_id]
            self._launched_ids.discard(choice.engine_id)
            # The engine cannot see stop strings. It ignores an abort for a choice that it has finished itself.
            self._send(Abort(choice.engine_id))
            choice.engine_id = None

    def remove_prompt(self, prompt: LivePrompt) -> None:
        for choice in prompt.choices.values():
            self.remove(choice)
        del self.prompts[prompt]
        self._leave_backlog(prompt)

    def _send_choice(self, choice: LiveChoice) -> None:
        """Sends a choice, after the LoRA adapter and the vocabulary that it needs, if this engine lacks them."""
        request = choice.prompt.request.stream
        lora = request.lora
        if lora and lora.key not in self._sent_lora_keys:
            self._sent_lora_keys.add(lora.key)
            self._send(lora)
        if request.vocabulary and not self._sent_vocabulary:
            self._sent_vocabulary = True
            self._send(request.vocabulary)
        choice.engine_id = next(self._engine_ids)
        choice.num_tokens_when_sent = len(choice.stream.tokens)
        choice.sent_time = self._clock()
        self._sent[choice.engine_id] = choice
        engine_request = request.engine_request(choice.stream)
        self._send(msgspec.structs.replace(engine_request, id=choice.engine_id))

    def _leave_backlog(self, prompt: LivePrompt) -> None:
        if waiting := self.backlog.pop(prompt, None):
            self._backlog_tokens -= waiting.num_uncached

    def on_output(self, output: EngineOutput) -> None:
        """Handles the output of one engine step. Choices that have ended or moved are ignored."""
        now = self._clock()
        self._last_output_time = now
        if output.weights_version:
            self.weights_version = output.weights_version
        if output.launching:  # This message comes before a step, and holds nothing else.
            for engine_id in filter(self._sent.__contains__, output.launching):
                self._launched_ids.add(engine_id)
                self._leave_backlog(self._sent[engine_id].prompt)
            return

        num_tokens = sum(map(self._sent.__contains__, output.ids))
        self.made_tokens |= num_tokens > 0
        self.num_steps += 1
        self._metrics.on_step(output.stats, num_tokens, output.num_step_tokens)
        for num_drafted, num_accepted in output.drafts:
            self._metrics.on_draft(num_drafted, num_accepted)

        for engine_id, num_cached in output.started.items():
            self._on_first_step(engine_id, num_cached, output.loaded.get(engine_id, 0), now)
        for engine_id, logprobs in output.prompt_logprobs.items():
            self._on_prompt_logprobs(engine_id, logprobs)
        for engine_id, reason in output.grammar_errors.items():
            self._on_grammar_error(engine_id, reason)
        for engine_id, embedding in output.embeddings.items():
            self._on_embedding(engine_id, embedding, now)
        self._on_tokens(output, now)

        if self.is_holding:
            canary_answered = CANARY_ID in output.ids or CANARY_ID in output.embeddings
            if canary_answered and output.stats.running == 0:
                self._canary_running = False
            if not self._canary_running:
                self._send_held()
        self._end_quarantine_if_cleared()

    def _on_tokens(self, output: EngineOutput, now: float) -> None:
        """This loop runs for every token of every replica, so the metrics take a whole step's tokens at once."""
        sent = self._sent
        logprobs = output.logprobs
        times = []
        finished = []
        for row, (engine_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            choice = sent.get(engine_id)
            if choice is None or choice.stream.finish_reason:
                continue
            request = choice.prompt.request
            if token == NOT_A_NUMBER:
                self._fail(request.stream, InternalError(_LOGITS_NOT_FINITE))
                continue
            if request.deferred:
                self._queue_deferred(request)
            stream = choice.stream
            stream.push(token, logprobs.get(row))
            request.stream.on_update(stream)
            times.append(choice.times)
            if stream.finish_reason:
                finished.append(choice)
        self._metrics.on_tokens(times, now)
        for choice in finished:
            if choice.engine_id is not None:  # Its request has not failed since.
                self._finish(choice)

    def _on_embedding(self, engine_id: int, embedding: bytes, now: float) -> None:
        choice = self._sent.get(engine_id)
        if choice is None:
            return
        request = choice.prompt.request
        self.made_tokens = True
        if not np.isfinite(np.frombuffer(embedding, np.float32)).all():
            self._fail(request.stream, InternalError(_EMBEDDING_NOT_FINITE))
            return
        if request.deferred:
            self._queue_deferred(request)
        choice.stream.embedding = embedding
        choice.stream.finish("stop")
        request.stream.on_update(choice.stream)
        self._metrics.on_tokens([choice.times], now)
        self._finish(choice)

    def _on_first_step(self, engine_id: int, num_cached: int, num_loaded: int, now: float) -> None:
        choice = self._sent.get(engine_id)
        if choice is None or choice.times.first_step:  # A replayed choice is not counted again.
            return
        num_prompt_tokens = len(choice.stream.prompt)
        num_on_device = min(num_cached - num_loaded, num_prompt_tokens)  # A resumed choice's output may be cached too.
        num_cached = min(num_cached, num_prompt_tokens)
        num_on_host = num_cached - num_on_device
        self._metrics.on_first_step(choice.times, now, num_prompt_tokens, num_on_device, num_on_host)
        choice.prompt.request.stream.on_first_step(choice.stream, num_cached)

    def _on_prompt_logprobs(self, engine_id: int, logprobs: list[TokenLogprobs]) -> None:
        choice = self._sent.get(engine_id)
        if choice is None:
            return
        request = choice.prompt.request.stream
        request.on_prompt_logprobs(choice.stream, logprobs)
        if any(math.isnan(entry.logprob) for entry in logprobs):
            self._fail(request, InternalError(_LOGITS_NOT_FINITE))

    def _on_grammar_error(self, engine_id: int, reason: str) -> None:
        choice = self._sent.get(engine_id)
        if choice is None:
            return
        if choice.prompt.params.grammar:
            what = "the schema or grammar could not be followed"
        else:
            what = "the reply had to end"
        problem = f"{what} after {len(choice.stream.tokens)} tokens"
        self._fail(choice.prompt.request.stream, InvalidRequestError(f"{problem}: {reason}"))

    def unload_unused_loras(self, keep: Collection[str]) -> None:
        """Unloads from the engine each LoRA adapter whose key is not in `keep`, unless a prompt here uses it."""
        unregistered = self._sent_lora_keys.difference(keep)
        if not unregistered:
            return
        in_use = {prompt.params.lora_key for prompt in self.prompts}
        for key in unregistered - in_use:
            self._sent_lora_keys.remove(key)
            self._send(UnloadLora(key))

    # Crash recovery.

    def on_silent(self) -> None:
        """Notes what the engine may have been running. The dispatcher then moves what is not in quarantine."""
        if self.is_silent:
            return
        self.is_silent = True
        self._running_when_silent = self._possibly_running()
        self.quarantine.on_silent(self._running_when_silent)

    def on_resumed(self) -> None:
        self.is_silent = False
        self._running_when_silent = []
        self.quarantine.on_diagnosis(request_may_be_cause=False)

    def on_crash(self, crash: EngineCrash, *, others_serve: bool) -> Suspect | None:
        """Holds every choice that is still here for the next engine. Returns the one to blame, if it is now known."""
        self.on_silent()
        self.quarantine.on_diagnosis(request_may_be_cause=crash.request_may_be_cause)
        running_ids = [choice.stream.id for choice in self._running_when_silent]
        suspect_ids = [choice_id for choice_id in running_ids if choice_id in self.choices]
        self._running_when_silent = []
        self._forget_engine()
        # While other replicas serve, only suspects wait here, so running them one at a time holds up no one else.
        return self._isolation.on_crash(
            suspect_ids, from_outside=not crash.request_may_be_cause, isolate_at_once=others_serve
        )

    def on_sleep(self) -> None:
        """The engine is ended on purpose, while it has no choices."""
        self.is_silent = True
        self._forget_engine()

    def _forget_engine(self) -> None:
        self.is_holding = True
        for choice in self._sent.values():
            choice.engine_id = None
        self._sent = {}
        self._launched_ids = set()
        self.backlog = {}
        self._backlog_tokens = 0
        self._sent_lora_keys = set()
        self._sent_vocabulary = False

    def on_new_engine(self, ready: Ready) -> None:
        """Replays the held choices, or starts with the canary if suspects have to be run one at a time."""
        self.num_slots = ready.max_num_seqs
        self._kv_tokens = ready.kv_tokens
        self.is_silent = False
        self.made_tokens = False
        self._end_quarantine_if_cleared()
        self._canary_running = self._isolation.is_active and self._isolation.has_suspects
        if not self._canary_running:
            self._send_held()
            return
        log.warning("requests go to this engine one at a time, in case one of them kills engines")
        canary = EngineRequest(
            id=CANARY_ID,
            prompt=[0],
            output=[],
            max_tokens=min(TOKENS_TO_CLEAR, ready.max_model_len - 1),
            stop_ids=frozenset(),
            sampling=SamplingOptions(),
        )
        self._send(canary)

    def _send_held(self) -> None:
        """Sends the next suspect, if it is due. Once no suspect is left, sends every held choice."""
        suspect_id = self._isolation.next_suspect()
        if suspect_id is not None:
            self._send_choice(self.choices[suspect_id])
        if self._isolation.is_active:
            return
        self.is_holding = False
        for choice in self.choices.values():
            if choice.engine_id is None:
                self._send_choice(choice)

    def _end_quarantine_if_cleared(self) -> None:
        if self.quarantine and not self._isolation.has_suspects:
            self.quarantine.clear()

    def _possibly_running(self) -> list[LiveChoice]:
        """Returns the choices that were in a step, and the oldest of the others for the free slots.

        The others count because a request may crash the engine before its first step. Those that were sent to an
        engine that had already hung do not.
        """
        launched = [self._sent[engine_id] for engine_id in sorted(self._launched_ids)]
        others = [choice for engine_id, choice in self._sent.items() if engine_id not in self._launched_ids]
        last_read_time = self._last_output_time
        if others and not launched:  # An idle engine waits for a command.
            last_read_time = max(last_read_time, others[0].sent_time)
        read = [choice for choice in others if choice.sent_time <= last_read_time + READ_SECONDS]
        num_free_slots = max(self.num_slots - len(launched), 0)
        return launched + read[:num_free_slots]

    def _num_output_tokens(self, choice_id: int) -> int | None:
        choice = self.choices.get(choice_id)
        return len(choice.stream.tokens) if choice else None
