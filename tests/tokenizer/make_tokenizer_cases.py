"""Writes tokenizer_cases.json: edits of a tiny checkpoint's tokenizer files, and what transformers makes of each.

Run it with transformers installed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import transformers

HERE = Path(__file__).parent
BASE = HERE.parent / "checkpoints" / "qwen3-tiny"
ADDED = json.loads((BASE / "tokenizer.json").read_text(encoding="utf-8"))["added_tokens"]
NEXT = ADDED[-1]["id"] + 1


def token(content, **flags):
    return (
        {"content": content}
        | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        | flags
    )


def decoder(*tokens):
    listed = {each["id"]: {key: value for key, value in each.items() if key != "id"} for each in ADDED}
    return {"added_tokens_decoder": listed | dict(enumerate(tokens, NEXT))}


PIECES = ["<unk>", "</s>", "▁", "a", "b", "▁a"]
SENTENCEPIECE_STYLE = {
    "added_tokens": [token("</s>", special=True, id=1), token("▁▁▁▁", id=len(PIECES))],
    "normalizer": None,
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "post_processor": None,
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
    "model": {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(PIECES)}, "merges": [["▁", "a"]]},
}
OTHER_END = {"special_tokens_map.json": {"eos_token": "<|endoftext|>"}}
CASES = {
    "a token that only added_tokens_decoder lists": (
        {"tokenizer_config.json": decoder(token("<|tool|>", special=True), token("<think>", lstrip=True))},
        "a<|tool|>b  <think>c",
    ),
    "a token that only added_tokens.json lists": ({"added_tokens.json": {"<|tool|>": NEXT}}, "a<|tool|>b"),
    "added_tokens.json beside an added_tokens_decoder": (
        {"added_tokens.json": {"<|tool|>": NEXT}, "tokenizer_config.json": decoder()},
        "a<|tool|>b",
    ),
    "a token that only additional_special_tokens lists": (
        {"tokenizer_config.json": {"additional_special_tokens": ["<|tool|>"]}},
        "a<|tool|>b",
    ),
    "an eos_token that is not flagged special": (
        {"tokenizer.json": {"added_tokens": [each | {"special": False} for each in ADDED]}},
        "a<|im_end|>b<|im_start|>",
    ),
    "an eos_token from the ordinary vocabulary": ({"tokenizer_config.json": {"eos_token": "z"}}, "azb"),
    "a special_tokens_map.json that disagrees": (OTHER_END, "a"),
    "the same beside an added_tokens_decoder": (OTHER_END | {"tokenizer_config.json": decoder()}, "a"),
    "an added token of spaces": (
        {"tokenizer.json": SENTENCEPIECE_STYLE, "tokenizer_config.json": {"eos_token": "</s>", "pad_token": None}},
        "a▁▁▁▁b",
    ),
}


def compute(edits, text):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(BASE / name, folder)
        for name, changes in edits.items():
            path = folder / name
            content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
            path.write_text(json.dumps(content | changes))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    decoded = {"decoded": tokenizer.decode(ids), "without_special": tokenizer.decode(ids, skip_special_tokens=True)}
    return {"edits": edits, "text": text, "token_ids": ids, "eos_token_id": tokenizer.eos_token_id, **decoded}


cases = [f"{json.dumps(name)}: {json.dumps(compute(*case))}" for name, case in CASES.items()]
body = ",\n".join(cases)
(HERE / "tokenizer_cases.json").write_text(
    f'{{"transformers": "{transformers.__version__}", "cases": {{\n{body}\n}}}}\n'
)
