"""The tiny checkpoints, their reference outputs, and edited copies of them."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  Lets safetensors read bfloat16.
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints"
FAMILIES = Path(__file__).parents[1] / "models" / "families"  # Made-up ones, which this code registers in a server.
REGISTER_FAMILIES = f"from jaxserve.models import families\nfamilies.__path__.append({str(FAMILIES)!r})"
PLAIN = ["llama3-tiny", "mistral-tiny", "qwen2-tiny", "qwen3-tiny"]
DENSE = ["granite-tiny", "smollm3-tiny", "phi3-tiny", "ministral3-tiny", "gemma3-tiny", "gemma4-tiny", "gemma4-e-tiny"]
WITH_EXPERTS = [
    "mixtral-tiny",
    "qwen3-moe-tiny",
    "glm4-moe-tiny",
    "gpt-oss-tiny",
    "granitemoe-tiny",
    "granite-hybrid-tiny",
    "gemma4-moe-tiny",
]
RECURRENT = ["qwen3.5-tiny", "qwen3.5-moe-tiny", "qwen3-next-tiny"]
FAMILY_VARIANTS = json.loads((CHECKPOINTS / "family-variants.json").read_text())["variants"]
GRANITE = json.loads((CHECKPOINTS / "granite-4.0-350m.json").read_text(encoding="utf-8"))
VARIANTS = json.loads((CHECKPOINTS / "variants.json").read_text())["variants"]
REPETITION = json.loads((CHECKPOINTS / "variants.json").read_text())["repetition"]
SMOLLM2 = json.loads((CHECKPOINTS / "smollm2-135m.json").read_text(encoding="utf-8"))


def expected(name, variant=""):
    return json.loads((CHECKPOINTS / name / f"expected{variant}.json").read_text(encoding="utf-8"))


def smollm2_folder():
    files = ["config.json", "model.safetensors"]
    return Path(snapshot_download(SMOLLM2["model"], revision=SMOLLM2["revision"], allow_patterns=files))


def copy(name, into):
    return Path(shutil.copytree(CHECKPOINTS / name, into / name))


def edit_json(path, changes=(), remove=()):
    content = json.loads(path.read_text(encoding="utf-8")) | dict(changes)
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def edit_tensors(path, edit):
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def variant(name, into):
    """The folder of a variant, and its one reference case."""
    folder = copy(VARIANTS[name]["base"], into)
    edit_json(folder / "config.json", VARIANTS[name]["set"], VARIANTS[name]["remove"])
    return folder, VARIANTS[name]["case"]


def edit_text_config(folder, changes, remove=()):
    """Edits the config of the text model, which may lie within a wrapper's."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in remove:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def family_variant(name, into):
    """The same as `variant`, for a newer family."""
    folder = copy(FAMILY_VARIANTS[name]["base"], into)
    edit_text_config(folder, FAMILY_VARIANTS[name]["set"], FAMILY_VARIANTS[name]["remove"])
    return folder, FAMILY_VARIANTS[name]["case"]


def granite_folder():
    files = ["config.json", "model.safetensors"]
    return Path(snapshot_download(GRANITE["model"], revision=GRANITE["revision"], allow_patterns=files))


def with_tokenizer(name, into):
    """A copy of a checkpoint that has no tokenizer, with that of its base."""
    folder = copy(name, into)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(CHECKPOINTS / expected(name)["base"] / file, folder)
    return folder


def embedding_model(name, into):
    """The whole folder that sentence-transformers saved, of which only the small files are kept."""
    folder = copy(name, into)
    base = CHECKPOINTS / expected(name)["base"]
    for pattern in ("token*", "*.jinja", "special_tokens_map.json"):
        for path in base.glob(pattern):
            if not (folder / path.name).exists():
                shutil.copy(path, folder)
    tensors = {key.removeprefix("model."): tensor for key, tensor in all_tensors(base).items()}
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


def all_tensors(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def spoilt(name, into, only=""):
    """A copy in which every tensor whose name has `only` in it is wrong, so that an update can put it right."""

    def spoil(tensors):
        for key in tensors:
            if only in key:
                tensors[key] = (-0.5 * tensors[key].astype("float32") + 0.01).astype(tensors[key].dtype)

    folder = copy(name, into)
    for path in folder.glob("*.safetensors"):
        edit_tensors(path, spoil)
    return folder
