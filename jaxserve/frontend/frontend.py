"""Serves the requests of every API: admits them, prepares them for the engine, and returns their streams."""

import asyncio
import contextlib
import logging
import random
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jaxserve.config.settings import Config
from jaxserve.errors import EngineCrashError, StartupError
from jaxserve.frontend.admission import Admission, OpenRequest
from jaxserve.frontend.inputs.grammar_compiler import GrammarCompiler
from jaxserve.frontend.inputs.lora_registry import LoraRegistry
from jaxserve.frontend.inputs.offload import run_tokenization
from jaxserve.frontend.inputs.processor import InputProcessor, check_token_ids, choices_per_prompt
from jaxserve.frontend.inputs.schema_prompt import with_schema_in_prompt
from jaxserve.frontend.inputs.served_model import ServedModel
from jaxserve.frontend.lifecycle import ACCEPTING, SERVING, Lifecycle, State
from jaxserve.frontend.metrics import Metrics
from jaxserve.frontend.outputs.choice import ChoiceStream
from jaxserve.frontend.outputs.embeddings import Embeddings, read_embeddings
from jaxserve.frontend.outputs.request_stream import RequestStream
from jaxserve.frontend.outputs.write_scheduler import WriteScheduler
from jaxserve.frontend.reporting import logs
from jaxserve.frontend.reporting.reporter import RequestReporter
from jaxserve.frontend.reporting.request_record import RequestRecord
from jaxserve.frontend.training.controls import TrainingControls
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.parsers.grammar import build_grammar_spec
from jaxserve.supervisor.replica_set import ReplicaSet
from jaxserve.supervisor.shared_weights import SharedWeights
from jaxserve.threads import off_loop_if_long
from jaxserve.tokenizer import detokenizer
from jaxserve.tokenizer.tokenizer import NO_TOKENIZER
from jaxserve_client import __version__, checks
from jaxserve_client.checks import invalid
from jaxserve_client.errors import InvalidRequestError, ModelNotFoundError
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.prompt_lists import name_prompt
from jaxserve_client.replies import ModelInfo
from jaxserve_client.requests import CheckedPrompt, CheckedRequest

log = logging.getLogger("jaxserve")

TICK_SECONDS = 2.5  # A stream with no new tokens gets a keep-alive at every second tick.
_PROMPTS_PER_CHECK = 64  # A list is checked in parts of this size, between which it can be cancelled.


class Frontend:
    """The object that the gRPC API, the HTTP API and `LLM` all call. It must be used from one event loop."""

    def __init__(self, config: Config, replicas: ReplicaSet | None = None, *, waits_for_room: bool = False) -> None:
        """A caller that has started the engine process early passes its `replicas`.

        With `waits_for_room`, a request waits while the queue is full, and is not refused.
        """
        if config.node_rank:
            problem = f"only rank 0 takes requests, not rank {config.node_rank}"
            raise StartupError(problem, "jaxserve serve on this host")
        self.config = config
        self.metrics = Metrics(config)
        self.reporter = RequestReporter(config, self.metrics)  # Whoever closes the front end closes this after it.
        self._admission = Admission(config.max_num_queued_reqs)
        self._waits_for_room = waits_for_room
        self._grammar_compiler = GrammarCompiler()
        if replicas is None:  # The model is embedded, so its caller may update the weights.
            may_update = config.nnodes == 1 and sys.platform == "linux"
            replicas = ReplicaSet(config, SharedWeights() if may_update else None)
        self._lifecycle = Lifecycle(config, replicas, self.metrics, self._admission, self._grammar_compiler)
        self.on_state(self._fail_waiting_if_ended)
        self._dispatcher = self._lifecycle.dispatcher
        self.training = TrainingControls(self._lifecycle, replicas.shared_weights)
        self.metrics.loras_in_use = self._dispatcher.loras_in_use
        self.metrics.count_unsent = self._dispatcher.count_unsent
        self._write_scheduler = WriteScheduler()
        self._tasks: list[asyncio.Task[None]] = []
        # `start` sets these.
        self._model: ServedModel
        self._processor: InputProcessor

    @contextlib.asynccontextmanager
    async def generate(
        self,
        request: CheckedRequest,
        record: RequestRecord,
        disconnect: Callable[[], object] | None = None,
        write_scheduler: WriteScheduler | None = None,
        api_key: int = 0,
        seeds: random.Random | None = None,
    ) -> AsyncIterator[RequestStream]:
        """Starts all of a request's choices, or refuses it. Leaving the context aborts whatever is unfinished.

        An API that streams the reply passes `disconnect`, which ends the client's call. The chunks then include
        keep-alives. `api_key` is the number of the client's key. The caller has `record` reported afterwards.
        A request that has no seed draws it from `seeds`, if that is given.
        """
        arrival_time = time.monotonic()
        self._lifecycle.require_state(ACCEPTING)
        self.check_model(request.model)
        open_request = OpenRequest(self._count_choices(request), request.request_id, disconnect)
        write_scheduler = write_scheduler or self._write_scheduler
        async with self._admit(open_request, request.sampling.priority or 0):
            stream = await self._prepare(request, record, write_scheduler, api_key, seeds)
            open_request.stream = stream
            self._lifecycle.require_state(SERVING)
            live_request = self._dispatcher.add(stream, arrival_time)
            record.live = live_request
            try:
                if open_request.aborted:  # The abort came while the request was being prepared.
                    self._dispatcher.abort(stream)
                yield stream
                longest_choice_tokens = max(len(choice.tokens) for choice in stream.choices)
                engine_metrics = self.metrics.engines[live_request.last_replica]
                engine_metrics.on_request_done(longest_choice_tokens)
            finally:
                self._dispatcher.abort(stream)

    async def embed(self, request: CheckedRequest, record: RequestRecord, api_key: int = 0) -> Embeddings:
        async with self.generate(request, record, api_key=api_key) as stream:
            pooling = self._model.model_config.spec.pooling
            assert request.embedding and pooling
            return await read_embeddings(stream, request.embedding, pooling)

    async def check_each_prompt(self, request: CheckedRequest) -> None:
        """Raises the error, with its index, of the first prompt that `generate` would refuse if it came alone."""

        def check(prompts: Sequence[CheckedPrompt], first_index: int) -> None:
            for index, prompt in enumerate(prompts, first_index):
                try:
                    alone = replace(request, prompts=[prompt])
                    alone = with_schema_in_prompt(alone, self._model.tokenizer.escaper)
                    self._processor.check_prompts(alone)
                except InvalidRequestError as error:
                    name_prompt(error, index)
                    raise

        for start in range(0, len(request.prompts), _PROMPTS_PER_CHECK):
            self._lifecycle.require_state(ACCEPTING)
            prompts = request.prompts[start : start + _PROMPTS_PER_CHECK]
            await run_tokenization(partial(check, prompts, start), prompts, request.options)
            await asyncio.sleep(0)  # Short prompts are checked on the event loop.

    @contextlib.asynccontextmanager
    async def _admit(self, request: OpenRequest, priority: int = 0) -> AsyncIterator[None]:
        if self._waits_for_room:
            async with self._admission.admit_in_turn(request, priority):
                yield
        else:
            with self._admission.admit(request):
                yield

    def _fail_waiting_if_ended(self, state: State) -> None:
        if state in ("failed", "closed"):
            self._admission.fail_waiting(f"the model has {state} before the request could start")

    @property
    def makes_embeddings(self) -> bool:
        return self._model.model_config.spec.pooling is not None

    @property
    def has_tokenizer(self) -> bool:
        return self._model.tokenizer is not NO_TOKENIZER

    def _count_choices(self, request: CheckedRequest) -> int:
        """Returns the number of choices over all prompts, and refuses a request that could never fit the queue."""
        num_choices = len(request.prompts) * choices_per_prompt(request.sampling)
        limit = self.config.max_num_queued_reqs
        if num_choices > limit:
            prompt_field = request.prompt_field or "prompt"
            field = prompt_field if len(request.prompts) > limit else "n"
            raise invalid(field, f"makes {num_choices} choices in all, but --max-num-queued-reqs is {limit}")
        return num_choices

    async def _prepare(
        self,
        request: CheckedRequest,
        record: RequestRecord,
        write_scheduler: WriteScheduler,
        api_key: int,
        seeds: random.Random | None,
    ) -> RequestStream:
        """Tokenizes the prompts, compiles any grammar, and makes a stream for each choice."""
        lora = self.check_model(request.model)  # It may have been replaced while the request waited.
        model = self._model
        tokenizer = model.tokenizer
        request = with_schema_in_prompt(request, tokenizer.escaper)
        encode = partial(self._processor.encode, request)
        prompts = await run_tokenization(encode, request.prompts, request.options)

        reply_settings = model.reply_settings(request, prompts[0])
        thinking_budget = model.thinking_budget(reply_settings)
        grammar_spec = build_grammar_spec(reply_settings, tokenizer.special)
        grammar = ""
        if grammar_spec:
            grammar = await self._grammar_compiler.compile(grammar_spec, model.vocabulary)

        await self.training.wait_for_turn()  # The only later await is for `resume`, which an embedded model never has.
        requests_by_prompt = self._processor.make_engine_requests(
            request,
            prompts,
            lora_key=lora.key if lora else "",
            grammar=grammar,
            api_key=api_key,
            thinking_budget=thinking_budget,
            cache_epoch=self.training.cache_epoch,
            seeds=seeds,
        )
        choices_by_prompt = []
        for engine_requests in requests_by_prompt:
            choices = [
                ChoiceStream(engine_request, request.sampling, tokenizer, reply_settings)
                for engine_request in engine_requests
            ]
            choices_by_prompt.append(choices)

        # A client that resumes a broken stream sends back the tokens that it has received.
        for choice, tokens in zip(choices_by_prompt[0], request.resume, strict=False):
            await off_loop_if_long(len(tokens) * len(request.resume), choice.replay, tokens)

        return RequestStream(
            request_id=record.request_id,
            choices_by_prompt=choices_by_prompt,
            params=request.sampling,
            tokenizer=tokenizer,
            write_scheduler=write_scheduler,
            model_name=request.model,
            lora=lora,
            vocabulary=model.vocabulary if grammar or thinking_budget else None,
        )

    def abort(self, request_id: str) -> None:
        """Aborts every open or waiting request that has this id."""
        for request in list(self._admission.waiting_requests):
            if request.request_id == request_id:
                self._admission.admit_now(request)  # It needs a stream to end with.
        for request in self._admission.open_requests:
            if request.request_id == request_id:
                request.aborted = True
                if request.stream:
                    self._dispatcher.abort(request.stream)

    async def tokenize(self, prompt: CheckedPrompt, options: PromptOptions) -> list[int]:
        self._lifecycle.require_state(SERVING)
        async with self._admit(OpenRequest(num_choices=1)):
            encode = partial(self._model.encode, prompt, options)
            return await run_tokenization(encode, [prompt], options)

    async def count_tokens(self, request: CheckedRequest) -> int:
        """Returns the length of the prompt that `generate` would use."""
        self._lifecycle.require_state(SERVING)
        self.check_model(request.model)
        [prompt] = with_schema_in_prompt(request, self._model.tokenizer.escaper).prompts
        return len(await self.tokenize(prompt, request.options))

    async def detokenize(self, token_ids: Any, *, skip_special_tokens: bool, name: str = "token_ids") -> str:
        """Checks and decodes a client's token ids. For a long list, both steps run off the event loop."""

        def check_and_decode() -> str:
            checked_ids = checks.token_ids(name, token_ids)
            check_token_ids(name, checked_ids, self._model.vocab_size)
            tokenizer = self._model.tokenizer
            return detokenizer.decode(tokenizer, checked_ids, skip_special_tokens=skip_special_tokens)

        self._lifecycle.require_state(SERVING)
        num_tokens = len(token_ids) if isinstance(token_ids, Sequence) else 0
        return await off_loop_if_long(num_tokens, check_and_decode)

    def pieces(self, token_ids: Sequence[int]) -> list[bytes]:
        """Returns the bytes of each token."""
        return [self._model.tokenizer.pieces.get(token, b"") for token in token_ids]

    @property
    def adapters(self) -> LoraRegistry:
        self._lifecycle.require_state(SERVING)
        return self._model.adapters

    def check_model(self, name: str | None) -> LoraAdapter | None:
        """Returns the LoRA adapter with this name, or None for the base model. Any other name is an error."""
        if not name or name in self.config.model_names:
            return None
        if registered := self.adapters.by_name.get(name):
            return registered.adapter
        names = [*self.config.model_names, *self.adapters.by_name]
        served = ", ".join(names[:20])
        raise ModelNotFoundError(f"the model {name[:200]!r} does not exist; this server has {served}")

    def model_info(self) -> ModelInfo:
        self._lifecycle.require_state(SERVING)
        ready = self._lifecycle.ready
        return ModelInfo(
            names=[*self.config.model_names, *self.adapters.by_name],
            max_model_len=ready.max_model_len,
            vocab_size=self._model.vocab_size,
            dtype=ready.dtype,
            device=ready.device,
            tensor_parallel_size=self.config.tensor_parallel_size,
            attention_backend=ready.attention_backend,
            kv_cache_tokens=ready.kv_tokens * self.config.data_parallel_size,
            version=__version__,
            pipeline_parallel_size=self.config.pipeline_parallel_size,
            nnodes=self.config.nnodes,
            data_parallel_size=self.config.data_parallel_size,
            adapters=list(self.adapters.by_name),
        )

    # Starting and stopping. `Lifecycle` does the work, and documents the state.

    async def start(self) -> None:
        """Opens the model and starts the engine. If it raises StartupError, it leaves no process behind."""
        self._model = await self._lifecycle.start()
        self.training.model = self._model
        if pooling := self._model.model_config.spec.pooling:
            scale = "normalised" if pooling.normalize else "raw"
            log.info("serving embeddings: %s pooling, %s", pooling.mode, scale)
        elif self._model.chat_prompts:
            log.info("%s", self._model.chat_prompts.describe())
        self._processor = InputProcessor(
            self._model,
            max_length=self._lifecycle.ready.max_model_len,
            max_logprobs=self.config.max_logprobs,
            seed=self.config.seed,
            has_priorities=self.config.scheduling_policy == "priority",
        )
        self._tasks.append(asyncio.create_task(self._tick_forever()))
        if not self.config.disable_log_stats:
            self._tasks.append(asyncio.create_task(logs.log_stats_forever(self.metrics)))

    async def _tick_forever(self) -> None:
        """Sends keep-alives, finds stalled clients, and frees the LoRA adapters that were unloaded."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._admission.tick()
            self._dispatcher.unload_unused_loras(keep=self._model.adapters.adapter_keys())

    async def drain(self, seconds: float) -> None:
        await self._lifecycle.drain(seconds)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._lifecycle.close()
        await self.training.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def on_state(self, listener: Callable[[State], None]) -> None:
        """Calls `listener` at each change of state."""
        self._lifecycle.state_listeners.append(listener)

    def on_drain_wait_for(self, is_sending: Callable[[], bool]) -> None:
        """Makes a drain wait while `is_sending` is true. Only an API knows when a reply's last byte has left."""
        self._lifecycle.sending_checks.append(is_sending)

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def stopping(self) -> bool:
        return self._lifecycle.stopping

    @property
    def cause(self) -> str | None:
        return self._lifecycle.cause

    @property
    def failure(self) -> EngineCrashError | None:
        return self._lifecycle.failure
