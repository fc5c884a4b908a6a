"""Text to token ids, and token ids to their bytes, from tokenizer.json or from a SentencePiece tokenizer.model."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.tokenizer_config import TokenizerConfig
from jaxserve.errors import StartupError
from jaxserve_client.checks import invalid

Encode = Callable[[str, bool], list[int]]  # Text, and whether to add what the tokenizer puts around a text (BOS).


@dataclass(frozen=True)
class Tokenizer:
    """`encode` lets go of the GIL, so a long text may be given to a thread."""

    encode: Encode
    pieces: Mapping[int, bytes]  # A model may have more rows than its tokenizer has pieces.
    special: Mapping[str, int]
    strips_first_space: bool  # SentencePiece puts a space before a text, and takes it off again in decoding.
    slow: bool = False  # From a tokenizer.model.

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special.values())


def load_tokenizer(folder: Path, config: TokenizerConfig, *, prefer_slow: bool) -> Tokenizer | None:
    fast, slow = folder / "tokenizer.json", folder / "tokenizer.model"
    if slow.exists() and (prefer_slow or not fast.exists()):
        return _from_sentencepiece(slow, config)
    return _from_json(fast) if fast.exists() else None


def _no_encode(text: str, wrap: bool) -> list[int]:
    raise invalid("prompt", "must be token ids, since this server has no tokenizer")


NO_TOKENIZER = Tokenizer(_no_encode, {}, {}, strips_first_space=False)


def _from_json(path: Path) -> Tokenizer:
    described = read_json(path, dict[str, Any]) | {"truncation": None, "padding": None}  # A prompt is never cut.
    added = described.get("added_tokens") or []
    for token in added:  # Early Llama 2 files normalise special tokens, which then match only at the start of a word.
        token["normalized"] = token.get("normalized", False) and not token.get("special")
    try:
        library: Any = tokenizers.Tokenizer.from_str(json.dumps(described))
        library = library.compile() if hasattr(library, "compile") else library  # From tokenizers 1.0.
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, error) from None

    decoder = described.get("decoder") or {"type": "none"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if steps.keys() == {"ByteLevel"}:
        to_bytes = _byte_level
    elif steps.keys() <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        to_bytes = _sentencepiece_bytes
    else:
        problem = f"{path} has a decoder that is not supported ({', '.join(steps)})"
        raise StartupError(problem, "a byte-level or SentencePiece tokenizer, with --tokenizer")
    pieces = {token: to_bytes(piece) for piece, token in library.get_vocab(False).items()}
    pieces |= {token["id"]: token["content"].encode() for token in added}
    metaspace = steps.get("Metaspace", {"prepend_scheme": "never"})
    return Tokenizer(
        encode=lambda text, wrap: list(library.encode_batch([text], add_special_tokens=wrap)[0].ids),
        pieces=pieces,
        special={token["content"]: token["id"] for token in added if token["special"]},
        strips_first_space="Strip" in steps or metaspace.get("prepend_scheme") != "never",
    )


def _from_sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    """Gives the ids of transformers' slow LlamaTokenizer."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        prefixed = proto.normalizer_spec.add_dummy_prefix and config.add_prefix_space is not False
        proto.normalizer_spec.add_dummy_prefix = False  # Where that space goes is decided below.
        library = SentencePieceProcessor(model_proto=proto.SerializeToString())
    except Exception as error:  # Protobuf's, or the library's own.
        raise damaged(path, error) from None

    pieces = {token: _sentencepiece_bytes(piece.piece) for token, piece in enumerate(proto.pieces)}
    special = {
        piece.piece: token for token, piece in enumerate(proto.pieces) if piece.type in (piece.CONTROL, piece.UNKNOWN)
    }
    special |= {added.content: token for token, added in config.added_tokens_decoder.items() if added.special}
    whole = special | {added.content: token for token, added in config.added_tokens_decoder.items()}
    pieces |= {token: text.encode() for text, token in whole.items()}
    splitter = re.compile("(" + "|".join(map(re.escape, sorted(whole, key=len, reverse=True))) + ")")
    before = [library.bos_id()] if config.add_bos_token and library.bos_id() >= 0 else []
    after = [library.eos_id()] if config.add_eos_token and library.eos_id() >= 0 else []

    def encode(text: str, wrap: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(splitter.split(text)):
            if index % 2:
                ids.append(whole[part])
            elif part:  # Only a legacy tokenizer puts the space after a special token too.
                ids += library.encode(" " + part if prefixed and (index == 0 or config.legacy is not False) else part)
        return before + ids + after if wrap else ids

    return Tokenizer(encode, pieces, special, strips_first_space=prefixed, slow=True)


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


# Byte-level BPE writes a printable byte as its Latin-1 character, and the others, in order, as U+0100 and up.
_UNPRINTABLE = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeError:  # A token that was written into the vocabulary as plain text.
        return piece.encode()
