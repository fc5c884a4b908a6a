"""Streams whose front end is lost, and the field that resumes them."""

import asyncio
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from jaxserve import AsyncClient, Client, DeadlineExceededError, UnavailableError
from jaxserve_client import failover
from jaxserve_client.replies import join
from jaxserve_client.requests import checked_request
from jaxserve_client.v1 import inference_pb2 as pb
from jaxserve_client.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import expected
from tests.support.servers import SLOW_STEPS, alive, reserved_port, until

CASE = expected("llama3-tiny")["cases"][0]
SAMPLED = {"max_tokens": 80, "ignore_eos": True, "temperature": 1.2, "frequency_penalty": 0.5, "n": 2, "logprobs": 1}


@pytest.fixture
def generate(server):
    with grpc.insecure_channel(server.address) as channel:
        stub = InferenceServiceStub(channel)
        yield lambda sampling, *choices: stub.Generate(
            pb.GenerateRequest(text=CASE["prompt"], sampling=sampling, resume=[{"ids": ids} for ids in choices])
        )


def test_a_stream_cut_after_any_token_goes_on_with_the_rest_of_its_tokens_and_text(server, generate):
    # Stop strings that begin as the text does and never end, so that text is being held back at most cuts.
    text = server.client.generate(CASE["prompt"], temperature=0, max_tokens=24).text
    asked = {"temperature": 0, "max_tokens": 24, "stop": [text[at : at + 6] + "never" for at in range(0, len(text), 9)]}
    sent = ""
    for cut in range(25):
        rest = list(generate(asked, CASE["token_ids"][:cut]))
        assert [token for message in rest for token in message.token_ids] == CASE["token_ids"][cut:]
        assert (rest[-1].finish_reason, rest[-1].usage.completion_tokens) == (pb.FINISH_REASON_LENGTH, 24)
        following = "".join(message.text for message in rest)
        assert text.endswith(following)
        assert not sent or sent + following == text
        # What a client has been sent by the next cut is known when that token came by itself.
        sent = text[: len(text) - len(following)] + rest[0].text if len(rest[0].token_ids) == 1 else ""


def test_the_header_gives_the_seed_that_the_server_picked(server, generate):
    call = generate({"max_tokens": 12, "ignore_eos": True})
    seed = int(dict(call.initial_metadata())["jaxserve-seed"])
    again = server.client.generate(CASE["prompt"], max_tokens=12, ignore_eos=True, seed=seed)
    assert [token for message in call for token in message.token_ids] == again.token_ids


@pytest.mark.parametrize(
    ("sampling", "choices", "words"),
    [
        ({"max_tokens": 2}, [[5, 5, 5]], "ends after 2"),
        ({"stop_token_ids": [5]}, [[5, 6]], "ends after 1"),
        ({}, [[5], [5]], "n is 1"),
        ({}, [[10**6]], "the model's ids end"),
        ({}, [[-1]], "whole number"),
        ({"best_of": 2}, [[5]], "best_of"),
    ],
)
def test_tokens_that_cannot_have_been_received_are_refused(generate, sampling, choices, words):
    with pytest.raises(grpc.RpcError) as refusal:
        list(generate(sampling, *choices))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details().startswith("resume") and words in refusal.value.details()


def gist(reply):
    choices = [(each.token_ids, each.text, len(each.logprobs or ())) for each in reply.choices]
    return choices, reply.usage.completion_tokens


def test_after_kill_9_no_engine_is_left_and_both_clients_go_on_at_another_address(serve, server):
    doomed = serve("llama3-tiny", engine_code=SLOW_STEPS).ready()
    until(lambda: len(doomed.children()) == 2)
    engines, addresses = doomed.children(), [f"127.0.0.1:{reserved_port()}", doomed.address, server.address]
    ranked = SAMPLED | {"seed": 5, "best_of": 3}

    async def cut_off(client):
        async with AsyncClient(addresses) as other:
            stream = other.stream(CASE["prompt"], seed=4, **SAMPLED)
            chunks = [await anext(stream) for _ in range(6)]
            best = asyncio.create_task(asyncio.to_thread(client.generate, CASE["prompt"], **ranked))
            await asyncio.to_thread(until, lambda: doomed.metrics()["vllm:num_requests_running"] == 6)
            doomed.process.kill()
            return join(chunks + [chunk async for chunk in stream]), await best

    with Client(addresses) as client:
        greedy = client.stream(CASE["prompt"], temperature=0, max_tokens=200, ignore_eos=True)
        first = next(greedy)
        sampled, best = asyncio.run(cut_off(client))
        assert gist(join([first, *greedy])) == gist(
            server.client.generate(CASE["prompt"], temperature=0, max_tokens=200, ignore_eos=True)
        )
        assert client.model_info().names == ["tiny", "alias"]
    assert gist(sampled) == gist(server.client.generate(CASE["prompt"], seed=4, **SAMPLED))
    assert gist(best) == gist(server.client.generate(CASE["prompt"], **ranked))
    until(lambda: not any(map(alive, engines)))


@pytest.mark.slow
def test_a_stream_with_no_seed_waits_for_its_server_to_return_and_others_give_up_when_told(serve):
    port = f"--grpc-port={reserved_port()}"
    lost = serve("llama3-tiny", port, "--seed=1", engine_code=SLOW_STEPS).ready()
    with Client(lost.address, resume_timeout=300) as patient, Client(lost.address, resume_timeout=0.5) as hasty:
        stream = patient.stream(CASE["prompt"], **SAMPLED | {"max_tokens": 200})
        first = next(stream)
        others = hasty.stream("a", ignore_eos=True), patient.stream("a", ignore_eos=True, timeout=3)
        assert all(next(other).token_ids for other in others)
        lost.process.send_signal(signal.SIGKILL)
        with ThreadPoolExecutor() as threads:
            rest = threads.submit(list, stream)
            with pytest.raises(UnavailableError, match=r"no server took the stream on within 0\.5 s"):
                list(others[0])
            with pytest.raises(DeadlineExceededError):
                list(others[1])
            with pytest.raises(UnavailableError):  # A call that no server has accepted does not wait.
                patient.generate("a")
            back = serve("llama3-tiny", port, "--seed=2").ready()
            reply = join([first, *rest.result()])
    picked = random.Random(1).getrandbits(63)
    assert gist(reply) == gist(back.client.generate(CASE["prompt"], seed=picked, **SAMPLED | {"max_tokens": 200}))


def test_a_server_that_holds_a_resumed_stream_alive_renews_the_resume_timeout(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(failover, "time", clock)
    lost = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata())
    stream = failover.ResumableStream(failover.ServerList(["a", "b", "c"], 60), checked_request(["x"], {}), None)
    stream.on_headers([("jaxserve-seed", "1")])
    for now, following in ((0, "b"), (500, "c")):  # noqa: B007  The clock reads it.
        assert stream.on_message(pb.GenerateResponse()) is None
        assert (stream.on_error(lost), stream.address) == (0, following)


def test_time_in_which_a_server_says_that_it_is_starting_is_known_by_its_trailer_and_does_not_count(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(failover, "time", clock)
    trailers = grpc.aio.Metadata(("jaxserve-state", "starting"))
    starting = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), trailers, details="any words")
    stream = failover.ResumableStream(failover.ServerList(["a"], 1), checked_request(["x"], {}), None)
    stream.on_headers([("jaxserve-seed", "1")])
    now = 0
    while now < 10:
        now += stream.on_error(starting)
