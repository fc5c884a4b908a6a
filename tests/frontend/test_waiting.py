"""An embedded model whose queue is small: lists of prompts, and calls that wait for room."""

import asyncio

import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, DeadlineExceededError, InvalidRequestError, UnavailableError
from tests.support.checkpoints import CHECKPOINTS, embedding_model, expected
from tests.support.servers import SLOW_STEPS, SMALL, in_engine

pytestmark = pytest.mark.slow

TINY, CASES = CHECKPOINTS / "llama3-tiny", expected("llama3-tiny")["cases"]
ENDLESS = {"ignore_eos": True, "max_tokens": 500}


@pytest.fixture(scope="module")
def one_at_a_time(tmp_path_factory):
    """Returns a function that runs a coroutine on the model's loop, and the model, whose queue holds one request."""
    llm = AsyncLLM(TINY, max_num_queued_reqs=1, scheduling_policy="priority", **SMALL)
    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(in_engine(tmp_path_factory.mktemp("slow"), SLOW_STEPS)["PYTHONPATH"])
        runner.run(llm.__aenter__())
        patch.undo()
        yield runner.run, llm
        runner.run(llm.close())


def test_waiting_calls_go_by_priority_then_arrival_and_can_be_cancelled_aborted_or_timed_out(one_at_a_time):
    run, llm = one_at_a_time
    order = []

    async def call(name, **keywords):
        await llm.generate("a", max_tokens=1, **keywords)
        order.append(name)

    async def use():
        blocker = llm.stream("a", **ENDLESS)
        await anext(blocker)
        priorities = {"cancelled": -9, "last": 1, "second": 0, "third": 0, "first": -1}
        calls = [asyncio.create_task(call(name, priority=priority)) for name, priority in priorities.items()]
        tokenized = asyncio.create_task(llm.tokenize("a"))
        aborted = asyncio.create_task(llm.generate("a", request_id="x"))
        with pytest.raises(DeadlineExceededError):
            await llm.generate("a", timeout=0.05)
        await llm.abort("x")
        assert (await aborted).finish_reason == "abort"
        assert not order and not tokenized.done()
        calls[0].cancel()
        await blocker.aclose()
        await asyncio.gather(*calls[1:], tokenized)

    run(use())
    assert order == ["first", "second", "third", "last"]


def test_a_reply_that_is_left_unread_does_not_block_its_own_reader(one_at_a_time):
    run, llm = one_at_a_time

    async def use():
        unread = llm.stream(CASES[0]["prompt"], max_tokens=8, temperature=0)
        chunks = [await anext(unread)]
        await llm.generate("a", max_tokens=1, timeout=60)
        return chunks + [chunk async for chunk in unread]

    assert [token for chunk in run(use()) for token in chunk.token_ids] == CASES[0]["token_ids"][:8]


def test_the_time_that_an_update_holds_a_request_counts_towards_its_timeout(one_at_a_time):
    run, llm = one_at_a_time

    async def use():
        async with llm._frontend.training._holding_requests():
            for prompt in ("a", ["a", "b"]):
                with pytest.raises(DeadlineExceededError):
                    await asyncio.wait_for(llm.generate(prompt, timeout=0.05), 60)

    run(use())


def test_a_list_can_be_aborted_or_cancelled_and_then_leaves_nothing(one_at_a_time):
    run, llm = one_at_a_time

    async def start():
        task = asyncio.create_task(llm.generate(["a"] * 1000, request_id="list", **ENDLESS))
        while not llm._frontend._admission.waiting_requests:
            await asyncio.sleep(0.01)
        return task

    async def use():
        task = await start()
        await llm.abort("list")
        assert [reply.finish_reason for reply in await task] == ["abort"] * 1000
        task = await start()
        task.cancel()
        await asyncio.wait([task])
        assert not llm._frontend._admission.waiting_requests and not llm._frontend._dispatcher.live

    run(use())


def test_thousands_of_calls_wait_and_those_left_at_the_close_are_told():
    async def use():
        async with AsyncLLM(TINY, max_num_queued_reqs=16, **SMALL) as llm:
            replies = await asyncio.gather(*(llm.generate([5], max_tokens=1) for _ in range(2000)))
            assert {reply.usage.completion_tokens for reply in replies} == {1}
            left = [asyncio.create_task(llm.generate(prompt, **ENDLESS)) for prompt in ["a", ["a", "b"]] * 50]
            await asyncio.sleep(0.05)
        return await asyncio.gather(*left, return_exceptions=True)

    assert {type(error) for error in asyncio.run(use())} == {UnavailableError}


def test_a_list_on_two_replicas_is_checked_whole_and_then_gets_the_references_replies():
    with LLM(TINY, data_parallel_size=2, max_num_queued_reqs=20, **SMALL) as llm:
        with pytest.raises(InvalidRequestError, match=r"^prompt\[201\]: .*ids end"):
            llm.generate([[5, 5]] * 201 + [[10**6]], max_tokens=1)
        replies = llm.generate([case["prompt"] for case in CASES] * 10, max_tokens=8, temperature=0)
        assert [reply.token_ids for reply in replies] == [case["token_ids"][:8] for case in CASES] * 10


def test_embed_takes_more_inputs_than_the_queue_holds(tmp_path):
    cases = expected("qwen3-tiny-embedding")["cases"][:2] * 10
    with LLM(embedding_model("qwen3-tiny-embedding", tmp_path), max_num_queued_reqs=3, **SMALL) as llm:
        vectors = llm.embed([case["text"] for case in cases])
    np.testing.assert_allclose(vectors, [case["embedding"] for case in cases], atol=1e-4)
