"""A checkpoint that stores a head although config.json ties it. transformers uses that head if it differs."""

import json

import numpy as np
import pytest

from jaxserve.config.settings import Config
from jaxserve.frontend.inputs.served_model import open_model
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, copy, edit_tensors, variant
from tests.support.models import against
from tests.support.servers import jaxserve

OWN_HEAD = "tied-with-a-head-of-its-own"


def store_head(folder, change):
    def add(tensors):
        tensors["lm_head.weight"] = change(tensors["model.embed_tokens.weight"].copy())

    edit_tensors(folder / "model.safetensors", add)


def planned_weights(folder):
    return json.loads(jaxserve("plan", folder, "--gpu=h100", "--json").stdout)["weights_bytes_per_device"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_equal_head_is_not_loaded(tmp_path, dtype):
    folder = copy("qwen2-tiny", tmp_path)
    store_head(folder, lambda embedding: embedding.astype(dtype))
    without = open_model(Config(model=str(CHECKPOINTS / "qwen2-tiny")))
    assert open_model(Config(model=str(folder))).fingerprint() == without.fingerprint()


def test_one_number_that_differs_makes_it_a_head_that_hosts_compare_and_plan_counts(tmp_path):
    def change_last(embedding):
        embedding[-1, -1] += 1
        return embedding

    folder = copy("qwen2-tiny", tmp_path)
    store_head(folder, change_last)
    assert "the digest of the checkpoint's lm_head.weight" in open_model(Config(model=str(folder))).fingerprint()
    assert planned_weights(folder) - planned_weights(CHECKPOINTS / "qwen2-tiny") == 640 * 128 * np.float16().nbytes


@pytest.mark.slow
def test_a_head_of_its_own_gives_the_reference_in_the_last_of_two_stages(tmp_path):
    folder, case = variant(OWN_HEAD, tmp_path)
    engine = engines.start(folder, pipeline_parallel_size=2, max_num_batched_tokens=16)
    assert engines.run(engine, [engines.make_request(case)])[0] == [case["token_ids"]]


@pytest.mark.slow
def test_a_head_of_its_own_survives_convert(tmp_path):
    folder, case = variant(OWN_HEAD, tmp_path)
    assert jaxserve("convert", folder, tmp_path / "out").returncode == 0
    assert against(case, tmp_path / "out")[1] == case["token_ids"]
