"""Saves tiny checkpoints again as embedding models, and records what sentence-transformers makes of some texts.

    pip install torch==2.13.0 transformers==5.27.1 sentence-transformers==6.3.0 sentencepiece protobuf
    python make_embedding_models.py

A folder keeps only the small files. Its weights are those of its base, without the head and without `model.` in names.
"""

import json
import shutil
import tempfile
from pathlib import Path

import sentence_transformers
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors

HERE = Path(__file__).parent
TEXTS = [
    "What is the capital of France?",
    "a",
    "Instruct: find the passage\nQuery: 龙是什么？",
    " ".join(f"Sentence {number} says that the sea is salty." for number in range(9)),
]
TRUNCATED_TOKENS = 40


def append_eos_in_tokenizer_json(folder):
    """This is how Qwen3-Embedding does it."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    eos = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    special_tokens = [(eos, tokenizer.token_to_id(eos))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {eos}", special_tokens=special_tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    return "tokenizer.json"


def append_eos_in_tokenizer_config(folder):
    """This is how e5-mistral does it. transformers 5 follows it only where there is no tokenizer.json."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"add_eos_token": True}))
    return "tokenizer_config.json"


def make(name, base, pooling_mode, edit_tokenizer=None, *, normalises=True, **options):
    out = HERE / name
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(shutil.copytree(HERE / base, Path(scratch) / base))
        edited = edit_tokenizer and edit_tokenizer(source)
        transformer = Transformer(str(source), model_kwargs={"dtype": torch.float32}, max_seq_length=256)
        if edited:  # The published models take plain text. By default, a text would go through the chat template.
            transformer.modality_config.pop("message", None)
        transformer.tokenizer.pad_token = transformer.tokenizer.eos_token
        modules = [transformer, Pooling(transformer.get_embedding_dimension(), pooling_mode)]
        if normalises:
            modules.append(Normalize())
        model = SentenceTransformer(modules=modules, device="cpu", **options)
        model.save(str(out), create_model_card=False)
        if edited:
            edited_content = (source / edited).read_bytes()

    original = {
        name: tensor for path in (HERE / base).glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    for tensor_name, tensor in load_file(out / "model.safetensors").items():
        assert torch.equal(tensor, original[f"model.{tensor_name}"].float())
    for path in [*out.glob("token*"), *out.glob("*.safetensors"), *out.glob("*.jinja")]:
        path.unlink()
    if edited:
        (out / edited).write_bytes(edited_content)

    prompt = model.prompts.get(model.default_prompt_name)
    cases = []
    for text in TEXTS:
        token_ids = model.preprocess([text], prompt=prompt)["input_ids"][0].tolist()
        cases.append({"text": text, "token_ids": token_ids, "embedding": rounded(model.encode(text))})
    model.max_seq_length = TRUNCATED_TOKENS
    truncated = {"text": TEXTS[-1], "num_tokens": TRUNCATED_TOKENS, "embedding": rounded(model.encode(TEXTS[-1]))}
    versions = {"sentence-transformers": sentence_transformers.__version__, "transformers": transformers.__version__}
    expected = {"base": base, "versions": versions, "cases": cases, "truncated": truncated}
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


def rounded(vector):
    return [round(number, 7) for number in vector.tolist()]


make("qwen3-tiny-embedding", "qwen3-tiny", "lasttoken", append_eos_in_tokenizer_json)
make("mistral-tiny-embedding", "mistral-tiny", "lasttoken", append_eos_in_tokenizer_config)
make(
    "llama3-tiny-embedding",
    "llama3-tiny",
    "mean",
    normalises=False,
    prompts={"passage": "passage: "},
    default_prompt_name="passage",
)
