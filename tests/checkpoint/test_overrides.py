"""--hf-overrides and --override-generation-config. The references are transformers', for edited files."""

import json
import os
import signal

import pytest

from jaxserve.checkpoint.configs import read_generation, read_model_config
from jaxserve.checkpoint.draft import read_draft_config
from jaxserve.checkpoint.open import open_checked_tensors
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from tests.support.checkpoints import CHECKPOINTS, VARIANTS, copy, edit_json, expected, variant
from tests.support.drafts import with_draft
from tests.support.servers import jaxserve, until

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def read(folder, overrides):
    return read_model_config(CHECKPOINTS / folder, Config(hf_overrides=json.dumps(overrides)))


def rope_of(model):
    return model.spec.attention_layers()[-1].rope


@pytest.mark.parametrize("name", [name for name, each in VARIANTS.items() if not each["remove"]])
def test_overrides_give_the_model_that_the_same_edit_of_the_file_gives(name, tmp_path):
    edited, _ = variant(name, tmp_path)
    assert read(VARIANTS[name]["base"], VARIANTS[name]["set"]).spec == read_model_config(edited).spec


@pytest.mark.parametrize("in_file", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("given", ["rope_scaling", "rope_parameters"])
def test_either_name_for_rope_replaces_the_files_scaling_and_keeps_its_theta(tmp_path, in_file, given):
    folder = copy("qwen2-tiny", tmp_path)
    edit_json(folder / "config.json", {in_file: {"rope_type": "linear", "factor": 2.0, "rope_theta": 777.0}})
    yarn = rope_of(read(folder, {given: YARN}))
    assert (yarn.kind, yarn.factor, yarn.theta) == ("yarn", 4.0, 777.0)
    plain = rope_of(read(folder, {given: None}))
    assert (plain.kind, plain.theta) == ("default", 777.0)
    other_theta = rope_of(read(folder, {"rope_theta": 5}))
    assert (other_theta.kind, other_theta.theta) == ("linear", 5.0)


def test_a_text_config_is_merged_key_by_key_and_a_key_that_nothing_reads_gets_a_warning(caplog):
    before = read("qwen3.5-moe-tiny", {})
    after = read("qwen3.5-moe-tiny", {"text_config": {"rope_parameters": YARN}})
    assert (rope_of(after).kind, rope_of(after).theta) == ("yarn", rope_of(before).theta)
    assert rope_of(after).share == rope_of(before).share < 1 and not caplog.messages

    assert read("qwen3.5-moe-tiny", {"rope_parameters": YARN}).spec == before.spec
    read("qwen2-tiny", {"max_position_embedding": 9})
    read("llama3-tiny", {"rope_scaling": {"factor": 8.0}})
    fixes = [message.partition("try: ")[2] for message in caplog.messages]
    assert fixes == ["text_config.rope_parameters", "max_position_embeddings", "rope_scaling.rope_type"]


def test_a_bad_override_is_blamed_on_the_flag():
    with pytest.raises(StartupError, match=r"(?s)with --hf-overrides .*hidden_size.*try: correct --hf-overrides"):
        read("qwen2-tiny", {"hidden_size": "large"})


def test_the_quantisation_can_come_from_the_overrides(tmp_path):
    folder = copy("llama3-tiny-w8a8", tmp_path)
    _, wanted = open_checked_tensors(folder, read_model_config(folder))
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", remove=["quantization_config"])
    _, model = open_checked_tensors(folder, read(folder, {"quantization_config": settings}))
    assert model.weight_format.schemes and model.weight_format == wanted.weight_format


def test_a_draft_shares_only_the_overrides_of_rope():
    overrides = json.dumps({"rope_scaling": YARN, "num_hidden_layers": 1})
    config = with_draft("qwen2-tiny", "qwen2-tiny", hf_overrides=overrides)
    folder = CHECKPOINTS / "qwen2-tiny"
    draft = read_draft_config(config, folder, read_model_config(folder, config))
    assert rope_of(draft).kind == "yarn" and len(draft.spec.layers) == len(read_model_config(folder).spec.layers) > 1


@pytest.mark.parametrize(("source", "top_k"), [("auto", 7), ("vllm", None)])
def test_sampling_defaults_are_replaced_one_by_one(tmp_path, source, top_k):
    folder = copy("qwen2-tiny", tmp_path)
    edit_json(folder / "generation_config.json", {"temperature": 0.3, "top_k": 7, "top_p": 0.5})
    config = Config(generation_config=source, override_generation_config='{"temperature": 2, "top_p": null}')
    generation = read_generation(folder, config)
    assert (generation.temperature, generation.top_k, generation.top_p) == (2, top_k, None)
    assert generation.eos_ids == read_generation(folder).eos_ids


@pytest.mark.slow
def test_convert_writes_the_overrides_into_the_checkpoint(tmp_path):
    overrides = {"rope_scaling": YARN}
    done = jaxserve("convert", CHECKPOINTS / "qwen2-tiny", tmp_path / "out", "--hf-overrides", json.dumps(overrides))
    assert done.returncode == 0, done.stderr
    assert read_model_config(tmp_path / "out").spec == read("qwen2-tiny", overrides).spec


@pytest.mark.slow
def test_a_server_keeps_its_overrides_apart_in_the_program_cache_and_through_a_recovery(serve):
    plain_case = expected("qwen2-tiny")["cases"][0]
    plain = serve("qwen2-tiny").ready()  # This leaves the programs without YaRN in the cache.
    assert (
        plain.client.generate(plain_case["prompt"], temperature=0, max_tokens=24).token_ids == plain_case["token_ids"]
    )
    plain.close()

    yarn = VARIANTS["yarn-rope-scaling"]
    defaults = '{"temperature": 0, "max_new_tokens": 24, "repetition_penalty": 1}'
    server = serve("qwen2-tiny", "--hf-overrides", json.dumps(yarn["set"]), "--override-generation-config", defaults)
    server.ready()
    assert server.client.generate(yarn["case"]["prompt_token_ids"]).token_ids == yarn["case"]["token_ids"]
    first_engine = server.engine_pid
    os.kill(first_engine, signal.SIGKILL)
    until(lambda: server.engine_pid != first_engine)
    assert server.client.generate(yarn["case"]["prompt_token_ids"]).token_ids == yarn["case"]["token_ids"]
