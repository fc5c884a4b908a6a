"""Embeddings through every API, against sentence-transformers."""

import asyncio
import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve import LLM, AsyncClient, InvalidRequestError
from tests.support.checkpoints import edit_json, embedding_model, expected
from tests.support.servers import SLOW_STEPS, SMALL, Server, jaxserve, until

CASES = expected("qwen3-tiny-embedding")["cases"]
TEXTS = [case["text"] for case in CASES]
VECTORS = np.array([case["embedding"] for case in CASES])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """It has the files of the published Qwen3-Embedding: an architecture with a head, and the old form of pooling."""
    folder = tmp_path_factory.mktemp("embedder")
    model = embedding_model("qwen3-tiny-embedding", folder)
    edit_json(model / "config.json", {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True})
    old_form = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (model / "1_Pooling/config.json").write_text(json.dumps(old_form))
    (model / "sentence_bert_config.json").unlink()
    with Server(folder / "server", model, "-tp=2", "--served-model-name=tiny") as started:
        yield started.ready()


def test_the_sdk_gets_the_references_vectors_alone_in_a_batch_and_from_the_prefix_cache(embedder):
    assert_close(embedder.client.embed(iter(TEXTS)), VECTORS)
    assert_close(embedder.client.embed(TEXTS[-1]), VECTORS[-1])
    assert embedder.metrics()["vllm:prefix_cache_hits_total"] > 100
    assert embedder.metrics()["vllm:generation_tokens_total"] == 0
    assert_close(embedder.client.embed(np.array(CASES[0]["token_ids"])), VECTORS[0])
    assert_close(embedder.client.embed([CASES[0]["token_ids"], TEXTS[1]] * 300), [*VECTORS[:2]] * 300)
    assert embedder.client.embed([]) == []

    async def embed():
        async with AsyncClient(embedder.address) as client:
            return await client.embed(TEXTS)

    assert_close(asyncio.run(embed()), VECTORS)


def test_openais_package_gets_floats_base64_and_fewer_dimensions(embedder):
    reply = embedder.openai.embeddings.create(model="tiny", input=TEXTS)
    assert_close([each.embedding for each in reply.data], VECTORS)
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(len(case["token_ids"]) for case in CASES)
    [packed] = embedder.openai.embeddings.create(model="tiny", input=TEXTS[0], encoding_format="base64").data
    assert_close(np.frombuffer(base64.b64decode(packed.embedding), "<f4"), VECTORS[0])
    [short] = embedder.openai.embeddings.create(model="tiny", input="a", dimensions=8, encoding_format="float").data
    assert_close(short.embedding, VECTORS[1, :8] / np.linalg.norm(VECTORS[1, :8]))
    [raw] = embedder.openai.embeddings.create(model="tiny", input="a", extra_body={"use_activation": False}).data
    assert np.linalg.norm(raw.embedding) > 2
    assert_close(raw.embedding / np.linalg.norm(raw.embedding), VECTORS[1])


@pytest.mark.parametrize(
    ("body", "param", "complaint"),
    [
        ({}, "input", "a string"),
        ({"input": []}, "input", "is empty"),
        ({"input": ["a", None]}, "input", "input[1]"),
        ({"input": [[640]]}, "input", "ids end at 639"),
        ({"input": "a " * 600}, "input", "maximum context length is 512"),
        ({"input": "a " * 2_000_000}, "input", "more than 512 tokens"),
        ({"input": "a", "dimensions": 129}, "dimensions", "the model has 128"),
        ({"input": "a", "dimension": 8}, "dimension", "did you mean dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "float, base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"input": "a", "truncation_side": "left"}, "truncation_side", "not supported"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages", "send the text as input"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_its_field(embedder, body, param, complaint):
    status, _, reply = embedder.http("POST", "/v1/embeddings", body)
    error = json.loads(reply)["error"]
    assert (status, error["param"]) == (400, param) and complaint in error["message"]


def test_a_huge_text_is_truncated_like_its_start(embedder):
    truncated = expected("qwen3-tiny-embedding")["truncated"]
    ours = embedder.client.embed(truncated["text"] + " and so on" * 400_000, truncate_prompt_tokens=40)
    assert_close(ours, truncated["embedding"])


def test_a_server_says_which_of_the_two_it_does(embedder, server):
    with pytest.raises(InvalidRequestError, match="makes embeddings and no text"):
        embedder.client.generate("a")
    with pytest.raises(InvalidRequestError, match="--runner pooling"):
        server.client.embed(["a"])
    assert "/v1/embeddings" in embedder.log and "/v1/chat/completions" not in embedder.log.partition("Ready")[2][:400]


@pytest.mark.slow
def test_a_converted_model_like_e5_mistral_embeds_offline_in_two_stages(tmp_path):
    reference = expected("mistral-tiny-embedding")
    done = jaxserve("convert", embedding_model("mistral-tiny-embedding", tmp_path), tmp_path / "converted")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "converted/1_Pooling/config.json").exists()
    with LLM(tmp_path / "converted", pipeline_parallel_size=2, **SMALL) as llm:
        assert_close(llm.embed(TEXTS), [case["embedding"] for case in reference["cases"]])
        assert_close(llm.embed(TEXTS[-1], truncate_prompt_tokens=40), reference["truncated"]["embedding"])


@pytest.mark.slow
def test_mean_pooling_is_right_through_preemption_and_a_crash(serve, tmp_path):
    reference = expected("llama3-tiny-embedding")
    vectors = [case["embedding"] for case in reference["cases"]]
    flags = "--scheduling-policy=priority", "--num-gpu-blocks-override=16"
    other = serve(embedding_model("llama3-tiny-embedding", tmp_path), *flags, engine_code=SLOW_STEPS).ready()
    assert_close(other.client.embed(TEXTS[-1], truncate_prompt_tokens=40), reference["truncated"]["embedding"])
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(other.client.embed, [TEXTS[-1]] * 20 + TEXTS, priority=1)
        while not other.metrics()["vllm:num_preemptions_total"]:
            until(lambda: other.metrics()["vllm:num_requests_running"] or batch.done())
            assert not batch.done()
            assert_close(other.client.embed(TEXTS[-1], cache_salt="urgent"), vectors[-1])
        until(lambda: other.metrics()["vllm:num_requests_running"])
        os.kill(other.engine_pid, signal.SIGKILL)
        assert_close(batch.result(), [vectors[-1]] * 20 + vectors)
    assert len(other.engine_pids()) == 2
