"""Which checkpoints embed, how, and which are refused."""

import json
import re

import pytest
from safetensors.numpy import save_file

from jaxserve import StartupError
from jaxserve.checkpoint.configs import read_model_config
from jaxserve.checkpoint.renamed import RenamedCheckpoint
from jaxserve.config.settings import Config
from jaxserve.models.pooling import PoolingSpec
from tests.support import engines
from tests.support.checkpoints import CHECKPOINTS, all_tensors, copy, edit_json


def pooling_of(folder, **settings):
    return read_model_config(folder, Config(**settings)).spec.pooling


def test_a_checkpoint_embeds_if_its_files_or_the_runner_say_so(tmp_path):
    assert pooling_of(CHECKPOINTS / "qwen3-tiny") is None
    assert pooling_of(CHECKPOINTS / "qwen3-tiny", runner="pooling") == PoolingSpec("lasttoken", normalize=True)
    folder = copy("llama3-tiny-embedding", tmp_path)
    assert pooling_of(folder) == PoolingSpec("mean", normalize=False, prompt="passage: ", as_chat=True)
    (folder / "modules.json").unlink()
    assert pooling_of(folder) == PoolingSpec("lasttoken", normalize=True)
    with pytest.raises(StartupError, match="saved without a head"):
        pooling_of(folder, runner="generate")
    with pytest.raises(StartupError, match="nothing to draft"):
        pooling_of(folder, speculative_config=engines.prompt_lookup(2, 1, 2))


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "the pooling mode weightedmean"),
        ("1_Pooling/config.json", {"pooling_mode": ["mean", "max"]}, "'mean', 'max'"),
        ("1_Pooling/config.json", {"pooling_mode": None, "pooling_mode_cls_token": True}, "cls_token"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("config.json", {"is_causal": False}, "is_causal: false"),
        ("config.json", {"architectures": ["BertModel"], "model_type": "bert"}, "BertModel, an encoder"),
        ("config.json", {"architectures": ["XLMRobertaModel"], "model_type": "xlm-roberta"}, "an encoder"),
        ("config.json", {"architectures": ["NomicBertModel"], "model_type": "nomic_bert"}, "an encoder"),
        ("config.json", {"architectures": ["LlamaBidirectionalModel"]}, "the architecture LlamaBidirectionalModel"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, file, changes, complaint):
    folder = copy("llama3-tiny-embedding", tmp_path)
    edit_json(folder / file, changes)
    with pytest.raises(StartupError, match=complaint):
        pooling_of(folder)


def test_a_dense_module_is_refused_by_name(tmp_path):
    folder = copy("llama3-tiny-embedding", tmp_path)
    modules = json.loads((folder / "modules.json").read_text())
    modules.append({"path": "2_Dense", "type": "sentence_transformers.models.Dense"})
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match="Transformer, Pooling, Dense"):
        pooling_of(folder)


@pytest.mark.parametrize(
    ("name", "architecture", "prefix"),
    [
        ("qwen3.5-tiny", "Qwen3_5Model", "language_model."),
        ("gemma4-e-tiny", "Gemma4Model", "language_model."),
        ("gemma4-e-tiny", "Gemma4TextModel", ""),
        ("ministral3-tiny", "Mistral3Model", "language_model.model."),
    ],
)
def test_a_multimodal_model_that_was_saved_without_its_head_has_the_same_tensors(tmp_path, name, architecture, prefix):
    """The architectures and prefixes are those that transformers 5.27 saves."""
    folder = copy(name, tmp_path)
    edit_json(folder / "config.json", {"architectures": [architecture]})
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    tensors = {}
    for key, tensor in all_tensors(CHECKPOINTS / name).items():
        if "lm_head" not in key:
            tensors[re.sub(r"^(model\.language_model|language_model\.model)\.", prefix, key)] = tensor
    save_file(tensors, folder / "model.safetensors")

    def digests(folder, **settings):
        checkpoint = RenamedCheckpoint(*engines.opened(folder, Config(**settings)))
        return {key: checkpoint.digest(key) for key in checkpoint.headers if key.startswith("model.")}

    assert digests(folder) == digests(CHECKPOINTS / name, runner="generate")
