"""`LLM` and `AsyncLLM`."""

import asyncio
import gc
import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import ml_dtypes
import pytest

from jaxserve import LLM, AsyncLLM, DeadlineExceededError, InternalError, StartupError, UnavailableError
from tests.support.checkpoints import CHECKPOINTS, copy, edit_tensors, expected
from tests.support.servers import SLOW_STEPS, SMALL, alive, in_engine, until

TINY, CASES = CHECKPOINTS / "llama3-tiny", expected("llama3-tiny")["cases"]


@pytest.fixture
def engine_pid(caplog):
    caplog.set_level(logging.INFO, "jaxserve")
    return lambda: int(re.search(r"\(pid (\d+)", caplog.text)[1])


@pytest.fixture
def slow_steps(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(in_engine(tmp_path, SLOW_STEPS)["PYTHONPATH"])


def test_a_script_with_no_main_guard_works_never_imports_jax_and_leaves_no_engine(tmp_path):
    (tmp_path / "script.py").write_text(
        "import logging, sys\nfrom jaxserve import LLM\nlogging.basicConfig(level='INFO')\n"
        f"llm = LLM({str(TINY)!r}, tensor_parallel_size=2, **{SMALL})\n"
        f"print(llm.generate({CASES[0]['prompt']!r}, max_tokens=24, temperature=0).token_ids)\n"
        "assert 'jax' not in sys.modules\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{CASES[0]['token_ids']}\n"), done.stderr
    assert "Traceback" not in done.stderr
    until(lambda: not alive(int(re.search(r"\(pid (\d+)", done.stderr)[1])))


def test_threads_share_a_model_that_was_made_inside_a_running_loop(slow_steps, engine_pid):
    async def notebook_cell():
        return LLM(TINY, **SMALL)

    with asyncio.run(notebook_cell()) as llm, ThreadPoolExecutor(6) as threads:
        replies = threads.map(lambda case: llm.generate(case["prompt"], max_tokens=24, temperature=0), CASES * 2)
        assert [reply.token_ids for reply in replies] == [case["token_ids"] for case in CASES * 2]
        assert llm.detokenize(llm.tokenize("龙 hi"), skip_special_tokens=True) == "龙 hi"
        with pytest.raises(DeadlineExceededError):
            llm.generate("a", ignore_eos=True, timeout=0.1)
        for _ in llm.stream("a", ignore_eos=True):
            break
        for _ in range(3):
            llm.generate("a", max_tokens=1)
        assert llm._inner._frontend.metrics.stats.running == 0  # Neither of those two goes on.
        open_stream = llm.stream("a", ignore_eos=True)
        next(open_stream)
    assert not alive(engine_pid())
    with pytest.raises(UnavailableError):
        list(open_stream)
    with pytest.raises(UnavailableError, match="closed"):
        llm.generate("a")


def test_a_model_that_is_dropped_ends_its_engine(engine_pid):
    assert LLM(TINY, **SMALL).model_info().max_model_len == 512
    gc.collect()
    until(lambda: not alive(engine_pid()))


def test_the_async_model_starts_on_first_use_and_a_cancelled_task_harms_no_other(slow_steps):
    async def use():
        llm = AsyncLLM(TINY, **SMALL)
        try:
            doomed = asyncio.create_task(llm.generate("a", ignore_eos=True))
            chunks = [chunk async for chunk in llm.stream(CASES[0]["prompt"], max_tokens=24, temperature=0)]
            assert len(chunks) > 1 and [token for chunk in chunks for token in chunk.token_ids] == CASES[0]["token_ids"]
            doomed.cancel()
            assert (await llm.generate(CASES[1]["prompt"], max_tokens=24, temperature=0)).token_ids == CASES[1][
                "token_ids"
            ]
            assert llm._frontend.metrics.stats.used_pages == 0
        finally:
            await llm.close()

    asyncio.run(use())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tensor_paralel_size": 2}, "try: tensor_parallel_size"),
        ({"max_num_seqs": 0}, "max_num_seqs cannot be 0"),
        ({"port": 1, "seed": "x", "rope_theta": 1, "node_rank": 1}, "(?s)seed.*hf-overrides.*listens.*--nnodes is 1"),
        ({"hf_overrides": {"max_position_embeddings": 64}, "max_model_len": 65}, "the model allows 64"),
        ({"port": 8000}, "listens on nothing"),
        ({"max_model_len": 4096}, "the model allows 512"),
        ({"device": "cpu", "attention_backend": "pallas"}, "needs a Hopper or Ampere GPU"),
    ],
)
def test_a_mistake_in_the_keywords_is_a_startup_error(settings, words):
    with pytest.raises(StartupError, match=words):
        LLM(TINY, **settings)


def test_a_request_whose_logits_are_nan_fails_alone(tmp_path):
    folder, bad = copy("llama3-tiny", tmp_path), 633

    def spoil(tensors):
        if "model.embed_tokens.weight" in tensors:
            tensors["model.embed_tokens.weight"][bad] = ml_dtypes.bfloat16("nan")

    for shard in folder.glob("*.safetensors"):
        edit_tensors(shard, spoil)

    async def use():
        async with AsyncLLM(folder, **SMALL) as llm:
            for _ in range(2):  # The second time, the good request's pages are those that held NaN.
                prompts = [[5] * 9 + [bad] * 30, CASES[0]["prompt"]]
                work = [llm.generate(prompt, max_tokens=24, temperature=0) for prompt in prompts]
                failed, fine = await asyncio.gather(*work, return_exceptions=True)
                assert isinstance(failed, InternalError) and fine.token_ids == CASES[0]["token_ids"]

    asyncio.run(use())


def test_dummy_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text((TINY / "config.json").read_text())
    with LLM(tmp_path, load_format="dummy", **SMALL) as llm:
        reply = llm.generate([1, 2, 3], max_tokens=20, ignore_eos=True, seed=0)
        assert (len(reply.token_ids), reply.text) == (20, "") and len(set(reply.token_ids)) > 10


@pytest.mark.release
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="Mosaic's interpreter needs jax 0.12")
def test_the_pallas_kernel_generates_the_reference_tokens_through_the_whole_engine():
    """In float16, whose errors of about 0.01 are below these two cases' least margins."""
    cases = [expected("qwen3-tiny")["cases"][index] for index in (0, 2)]
    assert min(min(case["margins"]) for case in cases) > 0.04

    async def use():
        settings = SMALL | {"dtype": "float16", "max_num_seqs": 2, "max_num_batched_tokens": 64, "block_size": 32}
        async with AsyncLLM(CHECKPOINTS / "qwen3-tiny", attention_backend="pallas-interpret", **settings) as llm:
            assert (await llm.model_info()).attention_backend == "pallas-interpret"
            return await asyncio.gather(*(llm.generate(case["prompt"], max_tokens=8, temperature=0) for case in cases))

    assert [reply.token_ids for reply in asyncio.run(use())] == [case["token_ids"][:8] for case in cases]


def test_an_async_model_that_is_never_closed_ends_with_its_loop(engine_pid):
    llm = AsyncLLM(TINY, swap_space=4, **SMALL)
    assert (
        asyncio.run(llm.generate(CASES[0]["prompt"], max_tokens=24, temperature=0)).token_ids == CASES[0]["token_ids"]
    )
    assert not alive(engine_pid())
    asyncio.run(llm.close())


def test_the_manuals_worker_streams_cumulative_text_and_aborts(slow_steps):
    manual = (CHECKPOINTS.parents[1] / "docs" / "from-vllm.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], namespace := {})

    async def use():
        async with AsyncLLM(TINY, **SMALL) as llm:
            worker, asked = namespace["Worker"](llm), {"temperature": 0, "max_tokens": 24}
            outputs = [output async for output in worker.generate_stream(CASES[0]["prompt"], "one", **asked)]
            assert outputs[-1] == {"text": await llm.detokenize(CASES[0]["token_ids"]), "finish_reason": "length"}
            assert len(outputs) > 1 and all(outputs[-1]["text"].startswith(output["text"]) for output in outputs)
            async for output in worker.generate_stream("a", "two", ignore_eos=True):  # noqa: B007
                await worker.abort("two")
            assert output["finish_reason"] == "abort"
            # A prompt this long is still being tokenized when the abort comes.
            early = asyncio.create_task(llm.generate("a " * 5000, truncate_prompt_tokens=9, request_id="three"))
            await asyncio.sleep(0)
            await worker.abort("three")
            assert (await early).finish_reason == "abort"

    asyncio.run(use())
