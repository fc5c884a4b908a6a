"""Clients that leave, stall or crowd in. The server runs in this process, so that the engine's load can be seen."""

import asyncio
import contextlib
import dataclasses
import json

import grpc
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxserve import AsyncClient, DeadlineExceededError, OverloadedError, UnavailableError
from jaxserve.api.grpc.server import open_grpc
from jaxserve.api.http.server import open_http
from jaxserve.config.settings import Config
from jaxserve.frontend.admission import Admission, OpenRequest
from jaxserve.frontend.frontend import Frontend
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import CHECKPOINTS, expected
from tests.support.servers import SLOW_STEPS, SMALL, in_engine

CASE = expected("llama3-tiny")["cases"][0]
QUEUE = 12


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.syspath_prepend(in_engine(tmp_path_factory.mktemp("slow"), SLOW_STEPS)["PYTHONPATH"])
        patch.setattr("jaxserve.frontend.frontend.TICK_SECONDS", 0.2)
        frontend = Frontend(Config(model=str(CHECKPOINTS / "llama3-tiny"), max_num_queued_reqs=QUEUE, **SMALL))
        listening = open_grpc(frontend, "127.0.0.1", 0)
        address = f"127.0.0.1:{runner.run(listening.__aenter__())}"
        http = open_http(frontend, "127.0.0.1", 0)
        frontend.http_port = runner.run(http.__aenter__())
        runner.run(frontend.start())

        async def with_client(test):
            async with AsyncClient(address) as client:
                await test(frontend, client)

        yield lambda test: runner.run(with_client(test))
        runner.run(frontend.close())
        for opened in (listening, http):
            runner.run(opened.__aexit__(None, None, None))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def answers_rightly(client):
    return (await client.generate(CASE["prompt"], temperature=0, max_tokens=24)).token_ids == CASE["token_ids"]


@pytest.mark.parametrize("how", ["cancel", "disconnect", "deadline"])
def test_a_client_that_leaves_has_its_pages_freed_within_two_steps(in_process, how):
    async def test(frontend, client):
        async with AsyncClient(client.address) as leaver:
            task = asyncio.create_task(leaver.generate("a", ignore_eos=True, timeout=1 if how == "deadline" else None))
            await until(lambda: frontend._dispatcher.live and frontend.metrics.stats.used_pages)
            [choice] = frontend._dispatcher.live.values()
            if how == "cancel":
                task.cancel()
            elif how == "disconnect":
                await leaver.close()
            await until(lambda: not frontend._dispatcher.live)
            [engine] = frontend.metrics.engines
            loads = {id(engine.stats): engine.stats}
            await until(lambda: not loads.setdefault(id(engine.stats), engine.stats).used_pages)
            assert len(loads) - 1 <= 2
            assert len(choice.stream.tokens) < 400  # It was stopped, and did not just finish.
            [outcome] = await asyncio.gather(task, return_exceptions=True)
            assert isinstance(
                outcome,
                {"cancel": asyncio.CancelledError, "disconnect": UnavailableError, "deadline": DeadlineExceededError}[
                    how
                ],
            )

    in_process(test)


def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(in_process):
    async def test(frontend, client):
        # A window this small fills after a few tokens, so the server's writes really block.
        options = [("grpc.http2.lookahead_bytes", 16), ("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(client.address, options) as channel:
            request = pb.GenerateRequest(
                text=CASE["prompt"], sampling={"temperature": 0, "max_tokens": 80, "ignore_eos": True}
            )
            stalled = InferenceServiceStub(channel).Generate(request)
            messages = [await stalled.read()]
            assert await answers_rightly(client)
            await until(lambda: not frontend.metrics.stats.used_pages)
            while not messages[-1].finish_reason:
                messages.append(await stalled.read())
        tokens = [token for message in messages for token in message.token_ids]
        assert (len(tokens), tokens[:24]) == (80, CASE["token_ids"])
        assert len(messages) < 40  # What waited was merged.

    in_process(test)


def test_a_full_queue_refuses_at_once_with_a_hint_and_then_recovers(in_process):
    async def test(frontend, client):
        crowd = [asyncio.create_task(client.generate("a", ignore_eos=True)) for _ in range(QUEUE)]
        await until(lambda: len(frontend._dispatcher.live) == QUEUE)
        with pytest.raises(OverloadedError, match="--max-num-queued-reqs") as refusal:
            await client.generate("a")
        assert refusal.value.retry_after > 0 and not any(task.done() for task in crowd)
        async with openai.AsyncOpenAI(
            base_url=f"http://127.0.0.1:{frontend.http_port}/v1", api_key="x", max_retries=0
        ) as http:
            with pytest.raises(openai.APIStatusError) as busy:
                await http.completions.create(model="", prompt="a")
        assert (busy.value.status_code, busy.value.response.headers["Retry-After"]) == (503, "1")
        for task in crowd:
            task.cancel()
        await until(lambda: not frontend._dispatcher.live)
        assert await answers_rightly(client)

    in_process(test)


@pytest.mark.parametrize("heavy", [{"prompt": [[5]] * QUEUE}, {"prompt": [5], "n": QUEUE}], ids=["prompts", "choices"])
def test_one_request_fills_neither_the_queue_nor_the_next_free_slot(in_process, heavy):
    async def test(frontend, client):
        url = f"http://127.0.0.1:{frontend.http_port}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0) as http:
            asked = {"model": "", "max_tokens": 60, "extra_body": {"ignore_eos": True}, **heavy}
            crowd = asyncio.create_task(http.completions.create(**asked))
            await until(lambda: len(frontend._dispatcher.live) == QUEUE)
            with pytest.raises(openai.APIStatusError, match="--max-num-queued-reqs"):
                await http.completions.create(**asked)
            assert await answers_rightly(client)
            assert not crowd.done()
            assert (await crowd).usage.completion_tokens == 60 * QUEUE

    in_process(test)


@given(st.lists(st.integers(-QUEUE, QUEUE).filter(bool), max_size=60))
def test_admission_holds_under_twice_its_limit_and_refuses_nothing_that_fits_it(events):
    """A number above 0 is a request of that many choices, and one below ends a request."""
    admission = Admission(QUEUE)
    opened = []
    for event in events:
        taken = sum(request.num_choices for request in admission.open_requests)
        assert taken < 2 * QUEUE
        if event > 0:
            stack = contextlib.ExitStack()
            try:
                stack.enter_context(admission.admit(OpenRequest(event)))
                opened.append(stack)
            except OverloadedError:
                assert taken + event > QUEUE
                assert len(opened) > 1 or event > QUEUE // 2
        elif opened:
            opened.pop(event % len(opened)).close()


@pytest.mark.parametrize("kind", ["grpc", "http"])
def test_a_client_that_never_reads_its_finished_reply_gives_way_when_the_queue_is_full(in_process, kind, caplog):
    async def test(frontend, client):
        asked = {"n": QUEUE, "max_tokens": 30, "ignore_eos": True, "logprobs": 20, "prompt_logprobs": 20}
        options = [("grpc.http2.lookahead_bytes", 16), ("grpc.http2.bdp_probe", 0)]
        async with grpc.aio.insecure_channel(client.address, options) as channel:
            if kind == "grpc":
                stalled = InferenceServiceStub(channel).Generate(pb.GenerateRequest(text="a", sampling=asked))
            else:  # Its reply is some megabytes, which is more than the sockets hold.
                body = json.dumps({"prompt": [5] * 400, "stream": True, **asked})
                stalled, writer = await asyncio.open_connection("127.0.0.1", frontend.http_port)
                writer.write(
                    f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
                )
            await until(lambda: frontend._admission._stalled)
            assert await answers_rightly(client)
            assert "its client has stopped reading" in caplog.text
            if kind == "grpc":
                with pytest.raises(grpc.RpcError, match="cut off"):
                    while await stalled.read():
                        pass
            else:
                with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
                    assert b"[DONE]" not in await stalled.read()

    in_process(test)


def test_other_streams_flow_while_a_long_prompt_is_tokenized(in_process, monkeypatch):
    async def test(frontend, client):
        made, tokenizer = [], frontend._model.tokenizer

        def encode(text, wrap):
            """The real one. It notes the tokens that other streams got meanwhile, which needs the GIL to be let go."""
            before = frontend.metrics.generated_tokens
            ids = tokenizer.encode(text, wrap)
            made.append(frontend.metrics.generated_tokens - before)
            return ids

        watched = dataclasses.replace(frontend._model, tokenizer=dataclasses.replace(tokenizer, encode=encode))
        monkeypatch.setattr(frontend, "_model", watched)
        beside = client.stream([1], ignore_eos=True)
        await anext(beside)
        await client.tokenize("a 1 我." * 1_500_000)
        await beside.aclose()
        assert made[0] > 2

    in_process(test)


@pytest.mark.parametrize("stream", [True, False])
def test_an_http_client_that_disconnects_stops_all_its_choices(in_process, stream):
    async def test(frontend, client):
        before = frontend.metrics.generated_tokens
        body = json.dumps({"prompt": ["a", "b"], "n": 2, "max_tokens": 400, "ignore_eos": True, "stream": stream})
        _, writer = await asyncio.open_connection("127.0.0.1", frontend.http_port)
        writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        await until(lambda: frontend.metrics.stats.running == 4)
        writer.close()
        await until(lambda: not frontend.metrics.stats.used_pages)
        assert frontend.metrics.generated_tokens - before < 400

    in_process(test)
