"""Requests get the model's defaults, and their prompts are held to the context length."""

import dataclasses

import pytest

from jaxserve import InvalidRequestError
from jaxserve.frontend.inputs.processor import InputProcessor
from jaxserve.ipc.messages import SamplingOptions
from jaxserve_client.requests import checked_prompt, checked_request
from tests.support.checkpoints import copy, edit_json
from tests.support.prompts import encode, opened


def test_defaults_and_every_end_token_come_from_generation_config(tmp_path):
    folder = copy("llama3-tiny", tmp_path)
    defaults = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 50}
    defaults |= {"presence_penalty": 1.5, "frequency_penalty": 0.25}
    edit_json(folder / "generation_config.json", defaults)

    def engine_request(settings=(), **keywords):
        processor = InputProcessor(opened(folder, **dict(settings)), 100, 20, None)
        return processor.make_engine_requests(checked_request(["a"], keywords), [[1, 2]])[0][0]

    assert (engine_request().stop_ids, engine_request().max_tokens, engine_request(max_tokens=90).max_tokens) == (
        {635, 638, 639},
        50,
        90,
    )
    assert engine_request(ignore_eos=True).stop_ids == set()
    assert engine_request(seed=5).sampling == SamplingOptions(
        0.6, 0, 0.9, 0.0, 5, 0, 1.1, frequency_penalty=0.25, presence_penalty=1.5
    )
    neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert engine_request(seed=0, temperature=1e-8, top_p=1.0, top_k=640, **neutral).sampling == SamplingOptions(0.01)
    assert engine_request({"generation_config": "vllm"}, seed=0).sampling == SamplingOptions(1.0)
    edit_json(folder / "generation_config.json", {"suppress_tokens": [3, 4, 9999]})
    assert engine_request(logit_bias={4: 1}).sampling.logit_bias == {3: -100, 4: 1}


def prompt_of(model, prompt, context=100, **keywords):
    [ids] = InputProcessor(model, context, 20, None).encode(checked_request([checked_prompt(prompt)], keywords))
    return ids


def test_a_text_that_is_truncated_keeps_its_bos():
    model = opened("llama3-tiny")
    text = "one two three four five six"
    from_transformers = {1: [634], 2: [634, 87], 4: [634, 267, 72, 87]}
    for count, ids in from_transformers.items():
        assert prompt_of(model, text, truncate_prompt_tokens=count) == ids
    assert prompt_of(model, text, 10, truncate_prompt_tokens=-1, max_tokens=6) == from_transformers[4]
    assert prompt_of(model, text, 5, truncate_prompt_tokens=-1, max_tokens=32000) == from_transformers[4]
    assert prompt_of(model, text, truncate_prompt_tokens=2, add_special_tokens=False) == [72, 87]
    assert prompt_of(model, [634, 1, 2, 3], truncate_prompt_tokens=2) == [2, 3]


@pytest.mark.parametrize("name", ["llama3-tiny", "mistral-tiny"])
def test_of_a_huge_text_no_more_is_tokenized_than_the_context_could_hold(name):
    model = opened(name)
    sizes = []

    def counting(text, wrap):
        sizes.append(len(text))
        return model.tokenizer.encode(text, wrap)

    watched = dataclasses.replace(model, tokenizer=dataclasses.replace(model.tokenizer, encode=counting))
    text = "".join(f"line {number} of many.\n" for number in range(700_000))
    for prompt in (text, [{"role": "user", "content": text}]):
        with pytest.raises(InvalidRequestError, match="more than 131072 tokens, but this model's maximum context"):
            prompt_of(watched, prompt, 131072)
    tail = prompt_of(watched, text, 131072, truncate_prompt_tokens=1000)
    assert sum(sizes) < len(text) / 10
    whole = encode(model, text[-300_000:])
    assert tail == whole[:1] + whole[-999:]


def test_a_long_text_that_just_fits_is_not_refused():
    model = opened("llama3-tiny")
    text = "<|start_header_id|>" * 20_000  # Few tokens for its length, and many more wherever it is cut.
    assert prompt_of(model, text, 20_001) == encode(model, text)
