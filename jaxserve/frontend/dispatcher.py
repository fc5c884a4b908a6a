"""Holds every unfinished request, places its prompts on replicas, and moves them when a replica is lost."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jaxserve.config.settings import Config
from jaxserve.frontend import killer_requests
from jaxserve.frontend.engine_client import EngineClient
from jaxserve.frontend.live import LiveChoice, LivePrompt, LiveRequest, RecoveryEvent
from jaxserve.frontend.metrics import ChoiceTimes, Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.frontend.routing.prompt_queue import PromptQueue
from jaxserve.frontend.routing.router import Router
from jaxserve.ipc.messages import Command, EngineOutput, Ready
from jaxserve.supervisor.crash.report import EngineCrash
from jaxserve_client.errors import InternalError, JaxserveError

log = logging.getLogger("jaxserve")


class Blame(NamedTuple):
    """The crashes that one request has just been found to cause."""

    num_crashes: int = 0  # In a row, on the replica that found it.
    other_replicas: Sequence[int] = ()  # Those that it crashed before it moved there.


class Dispatcher:
    """Each live prompt is deferred by its request, in the queue, or with the `EngineClient` of one replica."""

    def __init__(
        self,
        config: Config,
        senders: Sequence[Callable[[Command], None]],
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`senders` has a function for each replica, which sends a command to its current engine."""
        self._metrics = metrics
        self._clock = clock
        self.live: dict[int, LiveChoice] = {}  # By id, oldest first.
        self.clients: list[EngineClient] = []
        for replica, send in enumerate(senders):
            client = EngineClient(
                replica,
                send,
                metrics.engines[replica],
                clock,
                finish=self._finish,
                fail=self.fail,
                queue_deferred=self._queue_deferred,
            )
            self.clients.append(client)
        self._queue = PromptQueue()
        self._router = Router(config)
        self._killers = killer_requests.KillerRequests(clock)

    # The front end calls these.

    def add(self, stream: RequestStream, arrival_time: float) -> LiveRequest:
        """Queues the request's prompts. Raises `InternalError` if one of them is known to kill engines."""
        request = LiveRequest(stream)
        prompts = [_make_prompt(request, choices, arrival_time) for choices in stream.choices_by_prompt]
        if any(prompt in self._killers for prompt in prompts):
            self._metrics.on_killer_refused()
            raise killer_requests.refusal()
        for choice in stream.choices:
            if choice.finish_reason:  # The client resumed this choice from its last token.
                stream.on_update(choice)
        unfinished = [prompt for prompt in prompts if prompt.choices]
        if len(unfinished) > 1 and len(self.clients) > 1:
            shortest = min(unfinished, key=lambda prompt: len(prompt.params.prompt))
            request.deferred = {prompt: None for prompt in unfinished if prompt is not shortest}
        for prompt in unfinished:
            self.live |= prompt.choices
            if prompt not in request.deferred:
                self._queue.add(prompt)
        self._dispatch()
        return request

    def abort(self, stream: RequestStream) -> None:
        """Ends the request's unfinished choices, with the finish reason "abort"."""
        for choice in stream.choices:
            if live := self.live.get(choice.id):
                choice.finish("abort")
                stream.on_update(choice)
                self._finish(live)

    def fail(self, stream: RequestStream, error: JaxserveError) -> None:
        """Takes the request's choices out of the engines, and gives its reader this error."""
        stream.fail(error)
        for choice in stream.choices:
            if live := self.live.get(choice.id):
                self._remove(live)

    def live_requests(self) -> set[RequestStream]:
        return {choice.prompt.request.stream for choice in self.live.values()}

    def loras_in_use(self) -> tuple[set[str], set[str]]:
        """Returns the names of the LoRA adapters of running requests, and those of waiting requests."""
        running: set[str] = set()
        waiting: set[str] = set()
        for choice in self.live.values():
            stream = choice.prompt.request.stream
            if stream.lora:
                names = running if choice.times.first_step else waiting
                names.add(str(stream.model_name))
        return running, waiting

    def unload_unused_loras(self, keep: Collection[str]) -> None:
        for client in self.clients:
            client.unload_unused_loras(keep)

    def count_unsent(self, replica: int) -> int:
        """Returns how many choices are held for a replica, plus its even share of those in the queue."""
        num_queued = len(self.live) - sum(len(client.choices) for client in self.clients)
        share, left_over = divmod(num_queued, len(self.clients))
        return self.clients[replica].num_held + share + int(replica < left_over)

    # The lifecycle calls these, with the events of each replica's engine.

    def on_new_engine(self, client: EngineClient, ready: Ready) -> None:
        waiting = list(client.prompts)
        if not self._open_clients():
            waiting += self._queue
        _add_event(waiting, RecoveryEvent("engine_replaced", self._clock(), client.replica))
        client.on_new_engine(ready)
        self._move_from_silent_replicas()

    def on_output(self, client: EngineClient, output: EngineOutput) -> None:
        was_holding = client.is_holding
        client.on_output(output)
        if was_holding and not client.is_holding:
            self._move_from_silent_replicas()
        else:
            self._dispatch()

    def on_silent(self, client: EngineClient) -> None:
        client.on_silent()
        self._move_from_silent_replicas()

    def on_resumed(self, client: EngineClient) -> None:
        client.on_resumed()
        self._move_from_silent_replicas()

    def on_crash(self, client: EngineClient, crash: EngineCrash) -> Blame:
        """Moves what may move. If a request is now known to cause the crashes, it is failed and remembered."""
        event = RecoveryEvent("engine_crashed", self._clock(), client.replica, crash.cause)
        _add_event(client.prompts, event)
        others_serve = any(other is not client for other in self._open_clients())
        culprit = client.on_crash(crash, others_serve=others_serve)
        self._router.on_crash(client)
        blame = Blame()
        if culprit:
            prompt = self.live[culprit.id].prompt
            others = [other for other in prompt.crashed_replicas if other != client.replica]
            blame = Blame(culprit.num_crashes, others)
            self._fail_killer(prompt, client, culprit.num_crashes + len(others), crash)
        self._move_from_silent_replicas()
        return blame

    def on_sleep(self) -> None:
        for client in self.clients:
            client.on_sleep()
            self._router.on_crash(client)

    def on_left_out(self, client: EngineClient) -> None:
        """Lets the replica's suspects go elsewhere, since it cannot judge them.

        A request may leave a GPU unusable. So one that came here from a replica which is still away is failed instead.
        """
        away = {other.replica for other in self.clients if other.is_silent}
        crashed_two = []
        for prompt in client.prompts:
            if len(away.intersection(prompt.crashed_replicas)) > 1:
                crashed_two.append(prompt)
        if len({killer_requests.fingerprint(prompt) for prompt in crashed_two}) == 1:
            self._metrics.engines[client.replica].on_killer_request()
            self._killers.remember(crashed_two[0])
        for stream in {prompt.request.stream for prompt in crashed_two}:
            log.error("request %s was running on two replicas when they crashed, and is failed", stream.id)
            problem = "two replicas crashed while they ran this request, so no third is tried"
            self.fail(stream, InternalError(problem))
        client.quarantine.clear()
        self._move_from_silent_replicas()

    # Placing and moving prompts.

    def _open_clients(self) -> list[EngineClient]:
        """Returns the replicas that take new prompts. One that has suspects to clear does so only if no other can."""
        serving = [client for client in self.clients if not client.is_silent and not client.is_holding]
        return [client for client in serving if not client.quarantine] or serving

    def _queue_deferred(self, request: LiveRequest) -> None:
        for prompt in request.deferred:
            self._queue.add(prompt)
        request.deferred = {}

    def _dispatch(self) -> None:
        """Places as many prompts as the replicas have room for. Those in backlogs have waited longest."""
        clients = self._open_clients()
        if not clients:
            return
        without_backlog = [client for client in clients if not client.backlog]
        for source in clients:
            while placement := self._router.next_from_backlog(source, without_backlog):
                placement.prompt.times_rerouted += 1
                self._take_off(placement.prompt, source)
                self._place(placement.prompt, placement.client)
        while self._queue and (placement := self._router.next_from_queue(self._queue, clients)):
            self._queue.remove(placement.prompt)
            client = self._join_quarantine(placement.prompt) or placement.client
            self._place(placement.prompt, client)

    def _join_quarantine(self, prompt: LivePrompt) -> EngineClient | None:
        """If a suspect is sent again before it is judged, returns the replica on which the two wait together."""
        for client in self.clients:
            if client.quarantine.add_if_repeat(prompt):
                return client
        return None

    def _move_from_silent_replicas(self) -> None:
        """Prompts stay where they are while no replica could take them, since theirs may be the first to return."""
        if not self._open_clients():
            return
        for client in self.clients:
            if not client.is_silent:
                continue
            movable = [prompt for prompt in client.prompts if prompt not in client.quarantine]
            _add_event(movable, RecoveryEvent("moved", self._clock(), client.replica))
            for prompt in reversed(movable):
                self._metrics.engines[client.replica].on_moved(len(prompt.choices))
                self._take_off(prompt, client)
                self._queue.put_back(prompt)
        self._dispatch()

    def _place(self, prompt: LivePrompt, client: EngineClient) -> None:
        request = prompt.request
        prompt.replica = client.replica
        request.last_replica = client.replica
        request.num_placed += len(prompt.choices)
        self._queue.update(request)
        client.add(prompt, self._router.count_uncached(prompt, client))
        self._router.on_placed(prompt, client)

    def _take_off(self, prompt: LivePrompt, client: EngineClient) -> None:
        client.remove_prompt(prompt)
        prompt.replica = None
        prompt.request.num_placed -= len(prompt.choices)

    # Ending choices.

    def _finish(self, choice: LiveChoice) -> None:
        stream = choice.stream
        prompt = choice.prompt
        replica = prompt.request.last_replica
        if prompt.replica is not None:
            replica = prompt.replica
            if len(prompt.choices) == 1:
                self._router.on_finished(choice, self.clients[replica])
        self._remove(choice)
        reason = str(stream.finish_reason)
        engine_metrics = self._metrics.engines[replica]
        engine_metrics.on_finish(choice.times, reason, len(stream.prompt), len(stream.tokens))

    def _remove(self, choice: LiveChoice) -> None:
        prompt = choice.prompt
        del self.live[choice.stream.id]
        del prompt.choices[choice.stream.id]
        if prompt.replica is None:
            if not prompt.choices:
                self._remove_unplaced(prompt)
            return
        client = self.clients[prompt.replica]
        client.remove(choice)
        if not prompt.choices:
            client.remove_prompt(prompt)
        prompt.request.num_placed -= 1
        self._queue.update(prompt.request)

    def _remove_unplaced(self, prompt: LivePrompt) -> None:
        if prompt in prompt.request.deferred:
            del prompt.request.deferred[prompt]
        else:
            self._queue.remove(prompt)

    def _fail_killer(self, prompt: LivePrompt, client: EngineClient, num_crashes: int, crash: EngineCrash) -> None:
        """Fails the request, and the other attempts at it that no engine is running."""
        stream = prompt.request.stream
        log.error("request %s has killed %d engines, and is failed so that others can go on", stream.id, num_crashes)
        self._metrics.engines[client.replica].on_killer_request()
        self._killers.remember(prompt)
        problem = f"this request killed {num_crashes} engines in a row; last, {crash.cause}"
        self.fail(stream, InternalError(problem))
        for other in [*client.prompts, *self._queue]:
            if other.choices and killer_requests.are_alike(prompt, other):
                self._metrics.on_killer_refused()
                self.fail(other.request.stream, killer_requests.refusal())


def _make_prompt(request: LiveRequest, choices: Sequence[ChoiceStream], arrival_time: float) -> LivePrompt:
    prompt = LivePrompt(request, choices[0].engine_request())
    for choice in choices:
        if not choice.finish_reason:
            times = ChoiceTimes(arrival_time, num_resumed_tokens=len(choice.tokens))
            request.choice_times.append(times)
            prompt.choices[choice.id] = LiveChoice(choice, prompt, times)
    return prompt


def _add_event(prompts: Iterable[LivePrompt], event: RecoveryEvent) -> None:
    for request in {prompt.request for prompt in prompts}:
        request.recovery_events.append(event)
