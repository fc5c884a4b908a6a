"""New weights, sleep and wake on an embedded model. It starts from wrong weights, and is given the reference's."""

import asyncio
import logging
import os
import re
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, AsyncLLM, InvalidRequestError, StartupError, UnavailableError
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model
from jaxserve.frontend.training.arrays import ArrayChecker
from tests.support.checkpoints import CHECKPOINTS, all_tensors, expected, spoilt
from tests.support.servers import SLOW_STEPS, SMALL, alive, in_engine

RIGHT = all_tensors(CHECKPOINTS / "llama3-tiny")
CASE = expected("llama3-tiny")["cases"][2]
GREEDY = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
NORM = "model.norm.weight"
DOWN = "model.layers.0.mlp.down_proj.weight"

NO_COMPILES_ONCE_READY = """
    from jax._src import compiler
    from jaxserve.engine import main
    freeze = main.freeze_gc_heap
    def freeze_and_forbid():
        freeze()
        compiler.compile_or_get_cached = None
    main.freeze_gc_heap = freeze_and_forbid
"""


@pytest.fixture
def engine_pids(caplog):
    caplog.set_level(logging.INFO, "jaxserve")
    return lambda: [int(pid) for pid in re.findall(r"\(pid (\d+)", caplog.text)]


def shared_bytes():
    paths = [path for path in Path("/proc/self/fd").iterdir() if "jaxserve-weights" in os.path.realpath(path)]
    return sum(512 * path.stat().st_blocks for path in paths)


def test_new_weights_replace_the_cache_and_outlive_a_crash_and_a_sleep(tmp_path, monkeypatch, engine_pids):
    monkeypatch.syspath_prepend(in_engine(tmp_path, NO_COMPILES_ONCE_READY)["PYTHONPATH"])
    folder = spoilt("llama3-tiny", tmp_path)
    wrong = all_tensors(folder)
    with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:

        def ask():
            reply = llm.generate(CASE["prompt"], **GREEDY)
            return reply.token_ids, reply.usage.cached_tokens

        wrong_tokens, _ = ask()
        assert wrong_tokens != CASE["token_ids"]
        donated = jnp.asarray(RIGHT[NORM])
        donated.delete()
        for mistake in ({"model.nrom.weight": RIGHT[NORM]}, {DOWN: RIGHT[DOWN].T}, {NORM: donated}):
            with pytest.raises(InvalidRequestError):
                llm.update_weights(RIGHT | mistake)
        assert ask() == (wrong_tokens, 144)

        split = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        kinds = [lambda array: jax.device_put(array, split), lambda array: np.asfortranarray(array, np.float64)]
        llm.update_weights({name: kinds[index % 2](array) for index, (name, array) in enumerate(RIGHT.items())})
        assert [ask(), ask()] == [(CASE["token_ids"], 0), (CASE["token_ids"], 144)]
        llm.reset_prefix_cache()
        assert ask() == (CASE["token_ids"], 0) and len(engine_pids()) == 1

        for _ in range(3):
            llm.update_weights(wrong)
        assert 2 <= shared_bytes() / sum(4 * array.size for array in RIGHT.values()) < 2.1
        os.kill(engine_pids()[-1], signal.SIGKILL)
        llm.update_weights({name: array for name, array in RIGHT.items() if name != DOWN})
        assert ask()[0] not in (wrong_tokens, CASE["token_ids"])

        llm.sleep()
        llm.sleep()
        assert not any(map(alive, engine_pids()))
        with pytest.raises(UnavailableError, match="wake_up"):
            ask()
        llm.update_weights({DOWN: RIGHT[DOWN]})
        for path in folder.glob("*.safetensors"):  # A trainer may save over them, once it has updated every tensor.
            path.write_bytes(b"")
        llm.wake_up()
        llm.wake_up()
        assert ask() == (CASE["token_ids"], 0) and len(engine_pids()) == 3
    assert shared_bytes() == 0
    with pytest.raises(UnavailableError, match="closed"):
        llm.update_weights(RIGHT)


@pytest.mark.slow
def test_no_request_sees_two_versions_on_any_replica_or_through_the_host_cache(tmp_path, monkeypatch, engine_pids):
    monkeypatch.syspath_prepend(in_engine(tmp_path, SLOW_STEPS)["PYTHONPATH"])
    folder = spoilt("llama3-tiny", tmp_path)

    async def main():
        async with AsyncLLM(folder, data_parallel_size=2, kv_offloading_size=0.01, **SMALL) as llm:

            async def ask(count):
                replies = await asyncio.gather(*(llm.generate(CASE["prompt"], **GREEDY) for _ in range(count)))
                return [reply.token_ids for reply in replies]

            [old] = await ask(1)
            unread = llm.stream(CASE["prompt"], **GREEDY)
            first = await anext(unread)
            cancelled = asyncio.create_task(llm.update_weights(RIGHT))
            await asyncio.sleep(0)
            cancelled.cancel()
            before = asyncio.create_task(ask(12))
            while len(llm._frontend._dispatcher.live) < 12:
                await asyncio.sleep(0.001)
            update = asyncio.create_task(llm.update_weights(RIGHT))
            await asyncio.sleep(0.01)
            os.kill(engine_pids()[0], signal.SIGKILL)
            held = await ask(12)
            await update
            assert await before == [old] * 12 and old != CASE["token_ids"]
            assert first.token_ids + [token async for chunk in unread for token in chunk.token_ids] == old
            assert held + await ask(12) == [CASE["token_ids"]] * 24

            await llm.sleep()
            await llm.wake_up()
            generated = [engine.generated_tokens for engine in llm._frontend.metrics.engines]
            assert await ask(12) == [CASE["token_ids"]] * 12
            assert all(
                e.generated_tokens > count for e, count in zip(llm._frontend.metrics.engines, generated, strict=True)
            )

    asyncio.run(main())


@pytest.mark.slow
def test_a_model_with_dummy_weights_stays_asleep_until_it_can_wake(tmp_path, monkeypatch):
    busy = tmp_path / "busy"
    refuse_while_busy = f"""
        import os
        from jaxserve.engine import startup
        from jaxserve.errors import StartupError
        open_mesh = startup.open_mesh
        def open_if_free(*arguments):
            if os.path.exists({str(busy)!r}):
                raise StartupError("the memory is taken", "free it")
            return open_mesh(*arguments)
        startup.open_mesh = open_if_free
    """
    monkeypatch.syspath_prepend(in_engine(tmp_path, refuse_while_busy)["PYTHONPATH"])
    with LLM(CHECKPOINTS / "llama3-tiny", load_format="dummy", **SMALL) as llm:
        llm.sleep()
        llm.update_weights(RIGHT)
        busy.touch()
        with pytest.raises(StartupError, match="the memory is taken"):
            llm.wake_up()
        with pytest.raises(UnavailableError, match="asleep"):
            llm.generate("a")
        busy.unlink()
        llm.wake_up()
        assert llm.generate(CASE["prompt"], **GREEDY).token_ids == CASE["token_ids"]


def checker_of(name):
    return ArrayChecker(open_model(Config(model=str(CHECKPOINTS / name))), "float32")


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        ([RIGHT[NORM]], "must be a dict"),
        ({("model", "norm"): RIGHT[NORM]}, "keys are the checkpoint's names"),
        ({"norm.weight": RIGHT[NORM]}, "did you mean model.norm.weight"),
        ({NORM: RIGHT[NORM].tolist()}, "not a list"),
        ({NORM: RIGHT[NORM].astype(np.int32)}, "has the type int32"),
        ({DOWN: RIGHT[DOWN].T}, "a Flax kernel has to be transposed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(weights, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        checker_of("llama3-tiny").check(weights)


def test_a_tied_head_must_equal_its_embedding_and_a_quantised_matrix_is_refused():
    assert read_model_config(CHECKPOINTS / "qwen2-tiny").spec.tie_word_embeddings
    tensors = all_tensors(CHECKPOINTS / "qwen2-tiny")
    head = tensors["model.embed_tokens.weight"].copy()
    assert checker_of("qwen2-tiny").check(tensors | {"lm_head.weight": head}).keys() == tensors.keys()
    for weights in ({"lm_head.weight": head}, tensors | {"lm_head.weight": -head}):
        with pytest.raises(InvalidRequestError, match="is tied to"):
            checker_of("qwen2-tiny").check(weights)
    quantised = checker_of("llama3-tiny-w8a16")
    assert list(quantised.check({NORM: RIGHT[NORM]})) == [NORM]
    with pytest.raises(InvalidRequestError, match="stored quantised"):
        quantised.check({DOWN: RIGHT[DOWN]})
