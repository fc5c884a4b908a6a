"""Loads a tokenizer.json with the `tokenizers` library, so that it gives the ids of transformers' fast tokenizer."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.tokenizer_config import AddedToken, TokenizerConfig
from jaxserve.errors import StartupError
from jaxserve.tokenizer.escaping import ESCAPE, Escaper, is_control_token
from jaxserve.tokenizer.piece_bytes import byte_level_bytes, sentencepiece_bytes
from jaxserve.tokenizer.tokenizer import Tokenizer

JsonObject = dict[str, Any]

_SENTENCEPIECE_DECODERS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


def load_tokenizer_json(path: Path, config: TokenizerConfig, template_text: str) -> Tokenizer:
    definition = read_json(path, JsonObject)
    definition["truncation"] = None  # A file that was saved with truncation must not cut prompts.
    definition["padding"] = None
    try:
        added_tokens = _all_added_tokens(definition, config)
        definition["added_tokens"] = added_tokens
        control_tokens = {
            token["content"]
            for token in added_tokens
            if is_control_token(token["content"], special=token["special"], template_text=template_text)
        }
        escaped_backend = _build_backend(_with_escape_removal(definition, control_tokens))
        # That backend gives plain text its usual ids too, unless a control token is matched after normalization.
        plain_backend = escaped_backend
        if any(token["normalized"] and token["content"] in control_tokens for token in added_tokens):
            plain_backend = _build_backend(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, error) from None

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        backend = escaped_backend if ESCAPE in text else plain_backend
        [encoding] = backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    decoder = definition.get("decoder") or {"type": "none"}
    decoder_steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    other_tokens = {token["content"] for token in added_tokens} - control_tokens
    return Tokenizer(
        encode=encode,
        pieces=_pieces(path, decoder_steps, plain_backend.get_vocab(False), added_tokens),
        special={token["content"]: token["id"] for token in added_tokens if token["special"]},
        escaper=Escaper(control_tokens, other_tokens, template_text),
        strips_first_space=_strips_first_space(decoder_steps),
    )


def _pieces(
    path: Path, decoder_steps: dict[str, JsonObject], vocab: dict[str, int], added_tokens: list[JsonObject]
) -> dict[int, bytes]:
    """Returns the bytes of each token, as the file's decoder would give them."""
    is_byte_level = decoder_steps.keys() == {"ByteLevel"}
    if not is_byte_level and not decoder_steps.keys() <= _SENTENCEPIECE_DECODERS:
        problem = f"{path} has a decoder that is not supported ({', '.join(decoder_steps)})"
        raise StartupError(problem, "a byte-level or SentencePiece tokenizer, with --tokenizer")
    to_bytes = byte_level_bytes if is_byte_level else sentencepiece_bytes

    pieces = {token_id: to_bytes(piece) for piece, token_id in vocab.items()}
    for token in added_tokens:
        is_plain_text = token["special"] or is_byte_level
        pieces[token["id"]] = token["content"].encode() if is_plain_text else to_bytes(token["content"])
    return pieces


def _strips_first_space(decoder_steps: dict[str, JsonObject]) -> bool:
    if "Strip" in decoder_steps:
        return True
    return "Metaspace" in decoder_steps and decoder_steps["Metaspace"].get("prepend_scheme") != "never"


def _build_backend(definition: JsonObject) -> Any:
    backend: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
    if hasattr(backend, "compile"):  # tokenizers 1.0 and later need this step.
        return backend.compile()
    return backend


def _all_added_tokens(definition: JsonObject, config: TokenizerConfig) -> list[JsonObject]:
    """Merges the added tokens of tokenizer.json with those of the files beside it.

    As in transformers, a new token takes the next free id.
    """
    added = {token["content"]: token for token in definition.get("added_tokens") or []}
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, list):  # A Unigram model lists its pieces with their scores.
        vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
    highest_added_id = max((token["id"] for token in added.values()), default=-1)
    new_ids = itertools.count(max(len(vocab), highest_added_id + 1))

    def add(token: AddedToken) -> None:
        if token.content in added:
            token_id = added[token.content]["id"]
        elif token.content in vocab:
            token_id = vocab[token.content]
        else:
            token_id = next(new_ids)
        entry = msgspec.structs.asdict(token)
        entry["normalized"] = token.normalized is not False
        entry["id"] = token_id
        added[token.content] = entry

    for _, token in sorted(config.added_tokens.items()):
        if config.overrides_added_tokens or token.content not in added:
            add(token)
    for text in config.special_tokens:
        if text not in added:
            add(AddedToken(text, special=True))
    for text in config.named_tokens.values():
        added[text]["special"] = True
    # Early Llama 2 files normalize special tokens, which would then match only at the start of a word.
    for entry in added.values():
        entry["normalized"] = entry.get("normalized", False) and not entry.get("special")
    return list(added.values())


def _with_escape_removal(definition: JsonObject, control_tokens: Collection[str]) -> JsonObject:
    """Returns a definition that matches control tokens first, then removes ESCAPE, and makes no more of them after."""
    added_tokens = []
    for token in definition["added_tokens"]:
        if token["content"] in control_tokens:
            token = token | {"normalized": False}
        added_tokens.append(token)

    normalizers = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if definition.get("normalizer"):
        normalizers.append(definition["normalizer"])

    return definition | {
        "added_tokens": added_tokens,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": _without_control_tokens(definition["model"], control_tokens),
    }


def _without_control_tokens(model: JsonObject, control_tokens: Collection[str]) -> JsonObject:
    """Returns a Unigram or BPE model that never builds a control token out of ordinary text."""
    if isinstance(model["vocab"], list):
        vocab = [[piece, -1e9 if piece in control_tokens else score] for piece, score in model["vocab"]]
        return model | {"vocab": vocab}
    if not any(token in model["vocab"] for token in control_tokens):
        return model
    merges = []
    for merge in model.get("merges", ()):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if "".join(pair) not in control_tokens:
            merges.append(pair)
    return model | {"merges": merges}
