"""Sends requests to the engine, routes its outputs to their streams, and replays them on a new engine after a crash."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxserve.frontend.crash_isolation import TOKENS_TO_CLEAR, CrashIsolation
from jaxserve.frontend.metrics import ChoiceTimes, Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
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

_LOGITS_NOT_FINITE = "the model's logits were not finite; in float16, try --dtype bfloat16 or float32"


class LiveChoice(NamedTuple):
    """A choice that has not finished. To the engine, each choice is a request of its own."""

    choice: ChoiceStream
    request: RequestStream
    times: ChoiceTimes


class EngineClient:
    """The front end's side of the connection to the engine. It outlives each engine process."""

    def __init__(self, send: Callable[[Command], None], metrics: Metrics) -> None:
        self._send = send
        self._metrics = metrics
        self.live: dict[int, LiveChoice] = {}  # By engine request id, oldest first.
        self._isolation = CrashIsolation(self._num_output_tokens)
        # The choices that wait to be sent, while there is no engine or it runs suspects one at a time.
        # It is None in normal operation, when every choice is sent at once.
        self._held_ids: set[int] | None = set()

        # The rest describes the current engine.
        self._launched_ids: set[int] = set()  # The live choices that it has put in a step.
        self._sent_lora_keys: set[str] = set()
        self._sent_vocabulary = False
        self._canary_running = False
        self.made_tokens = False

    def add(self, request: RequestStream, arrival_time: float) -> None:
        for choice in request.choices:
            if choice.finish_reason:  # The client resumed this choice from its last token.
                request.on_update(choice)
                continue
            self.live[choice.id] = LiveChoice(choice, request, ChoiceTimes(arrival_time))
            if self._held_ids is None:
                self._send_choice(request, choice)
            else:
                self._held_ids.add(choice.id)

    def _send_choice(self, request: RequestStream, choice: ChoiceStream) -> None:
        """Sends a choice, after the LoRA adapter and the vocabulary that it needs, if this engine lacks them."""
        lora = request.lora
        if lora and lora.key not in self._sent_lora_keys:
            self._sent_lora_keys.add(lora.key)
            self._send(lora)
        if request.vocabulary and not self._sent_vocabulary:
            self._sent_vocabulary = True
            self._send(request.vocabulary)
        self._send(request.engine_request(choice))

    def on_output(self, output: EngineOutput) -> None:
        """Handles the output of one engine step. Ids that are no longer live are ignored."""
        if output.launching:  # This message comes before a step, and holds nothing else.
            self._launched_ids.update(filter(self.live.__contains__, output.launching))
            return

        now = time.monotonic()
        num_tokens = sum(map(self.live.__contains__, output.ids))
        self.made_tokens |= num_tokens > 0
        self._metrics.on_step(output.stats, num_tokens)
        for num_drafted, num_accepted in output.drafts:
            self._metrics.on_draft(num_drafted, num_accepted)

        for choice_id, num_cached in output.started.items():
            self._on_first_step(choice_id, num_cached, now)
        for choice_id, logprobs in output.prompt_logprobs.items():
            self._on_prompt_logprobs(choice_id, logprobs)
        for choice_id, reason in output.grammar_errors.items():
            self._on_grammar_error(choice_id, reason)

        for row, (choice_id, token) in enumerate(zip(output.ids, output.tokens, strict=True)):
            live = self.live.get(choice_id)
            if live is None:
                continue
            if token == NOT_A_NUMBER:
                self.fail(live.request, InternalError(_LOGITS_NOT_FINITE))
                continue
            live.choice.push(token, output.logprobs.get(row))
            live.request.on_update(live.choice)
            self._metrics.on_token(live.times, now)
            if live.choice.finish_reason:
                self._finish(live)

        if self._held_ids is not None:
            if CANARY_ID in output.ids and output.stats.running == 0:
                self._canary_running = False
            if not self._canary_running:
                self._send_held()

    def _on_first_step(self, choice_id: int, num_cached: int, now: float) -> None:
        live = self.live.get(choice_id)
        if live is None or live.times.first_step:  # A replayed choice is not counted again.
            return
        num_prompt_tokens = len(live.choice.prompt)
        num_cached = min(num_cached, num_prompt_tokens)  # A resumed choice's output may be cached too.
        self._metrics.on_first_step(live.times, now, num_prompt_tokens, num_cached)
        live.request.on_first_step(live.choice, num_cached)

    def _on_prompt_logprobs(self, choice_id: int, logprobs: list[TokenLogprobs]) -> None:
        live = self.live.get(choice_id)
        if live is None:
            return
        live.request.on_prompt_logprobs(live.choice, logprobs)
        if any(math.isnan(entry.logprob) for entry in logprobs):
            self.fail(live.request, InternalError(_LOGITS_NOT_FINITE))

    def _on_grammar_error(self, choice_id: int, reason: str) -> None:
        live = self.live.get(choice_id)
        if live is None:
            return
        problem = f"the schema or grammar could not be followed after {len(live.choice.tokens)} tokens"
        self.fail(live.request, InvalidRequestError(f"{problem}: {reason}"))

    def _finish(self, live: LiveChoice) -> None:
        choice = live.choice
        del self.live[choice.id]
        self._launched_ids.discard(choice.id)
        # The engine cannot see stop strings. It ignores an abort for a choice that it has finished itself.
        self._send(Abort(choice.id))
        self._metrics.on_finish(live.times, str(choice.finish_reason), len(choice.prompt), len(choice.tokens))

    def abort(self, request: RequestStream) -> None:
        """Ends the request's unfinished choices, with the finish reason "abort"."""
        for choice in request.choices:
            if live := self.live.get(choice.id):
                choice.finish("abort")
                request.on_update(choice)
                self._finish(live)

    def fail(self, request: RequestStream, error: JaxserveError) -> None:
        """Takes the request's choices out of the engine, and gives its reader this error."""
        request.fail(error)
        for choice in request.choices:
            if choice.id in self.live:
                del self.live[choice.id]
                self._launched_ids.discard(choice.id)
                self._send(Abort(choice.id))

    def live_requests(self) -> set[RequestStream]:
        return {live.request for live in self.live.values()}

    def loras_in_use(self) -> tuple[set[str], set[str]]:
        """Returns the names of the LoRA adapters of running requests, and those of waiting requests."""
        running: set[str] = set()
        waiting: set[str] = set()
        for live in self.live.values():
            if live.request.lora:
                names = running if live.times.first_step else waiting
                names.add(str(live.request.model_name))
        return running, waiting

    def unload_unused_loras(self, keep: Collection[str]) -> None:
        """Unloads from the engine each LoRA adapter whose key is not in `keep`, unless a live request uses it."""
        unregistered = self._sent_lora_keys.difference(keep)
        if not unregistered:
            return
        in_use = {request.lora.key for request in self.live_requests() if request.lora}
        for key in unregistered - in_use:
            self._sent_lora_keys.remove(key)
            self._send(UnloadLora(key))

    # Crash recovery.

    def on_crash(self, crash: EngineCrash, num_slots: int) -> int:
        """Holds every live choice for the next engine.

        If a request is now known to cause the crashes, it is failed. Returns how many crashes it caused, or else 0.
        """
        suspect_ids = self._possibly_running_ids(num_slots)
        self._held_ids = set(self.live)
        self._launched_ids = set()
        self._sent_lora_keys = set()
        self._sent_vocabulary = False

        culprit = self._isolation.on_crash(suspect_ids, from_outside=crash.from_outside)
        if culprit is None:
            return 0
        request = self.live[culprit.id].request
        num_crashes = culprit.num_crashes
        log.error("request %s has killed %d engines, and is failed so that others can go on", request.id, num_crashes)
        self._metrics.on_killer_request()
        problem = f"this request killed {num_crashes} engines in a row; last, {crash.cause}"
        self.fail(request, InternalError(problem))
        return num_crashes

    def on_new_engine(self, ready: Ready) -> None:
        """Replays the held choices, or starts with the canary if suspects have to be run one at a time."""
        self.made_tokens = False
        self._canary_running = self._isolation.is_active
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
        assert self._held_ids is not None
        suspect_id = self._isolation.next_suspect()
        if not self._isolation.is_active:
            ids_to_send = [choice_id for choice_id in self.live if choice_id in self._held_ids]
            self._held_ids = None
        elif suspect_id is not None:
            ids_to_send = [suspect_id]
            self._held_ids.discard(suspect_id)
        else:
            return
        for choice_id in ids_to_send:
            live = self.live[choice_id]
            self._send_choice(live.request, live.choice)

    def _possibly_running_ids(self, num_slots: int) -> list[int]:
        """Returns the choices that were in a step, and the oldest of the others for the free slots.

        The others count because a request may crash the engine before its first step.
        """
        other_ids = (choice_id for choice_id in self.live if choice_id not in self._launched_ids)
        num_free_slots = max(num_slots - len(self._launched_ids), 0)
        return [*sorted(self._launched_ids), *itertools.islice(other_ids, num_free_slots)]

    def _num_output_tokens(self, choice_id: int) -> int | None:
        live = self.live.get(choice_id)
        return len(live.choice.tokens) if live else None
