"""Text to token ids, and token ids to their bytes, from tokenizer.json or from a SentencePiece tokenizer.model."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from jaxserve.checkpoint.files import damaged, read_json
from jaxserve.checkpoint.tokenizer_config import AddedToken, TokenizerConfig
from jaxserve.errors import StartupError
from jaxserve.tokenizer.escaping import ESCAPE, Escaper, is_control_token
from jaxserve_client.checks import invalid

Encode = Callable[[str, bool], list[int]]  # Text, and whether to add what the tokenizer puts around a text (BOS).


@dataclass(frozen=True)
class Tokenizer:
    """`encode` lets go of the GIL, so a long text may be given to a thread."""

    encode: Encode
    pieces: Mapping[int, bytes]  # A model may have more rows than its tokenizer has pieces.
    special: Mapping[str, int]
    escaper: Escaper
    strips_first_space: bool  # SentencePiece puts a space before a text, and takes it off again in decoding.
    slow: bool = False  # From a tokenizer.model.

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special.values())

    @cached_property
    def opening_ids(self) -> list[int]:
        """What the tokenizer puts before every text, which is BOS or nothing."""
        wrapped = self.encode("a", True)
        return wrapped[: wrapped.index(self.encode("a", False)[0])]


def load_tokenizer(folder: Path, config: TokenizerConfig, template_text: str, *, prefer_slow: bool) -> Tokenizer | None:
    """`template_text` holds whatever the chat template may write."""
    fast = folder / "tokenizer.json"
    slow = folder / "tokenizer.model"
    if slow.exists() and (prefer_slow or not fast.exists()):
        return _from_sentencepiece(slow, config, template_text)
    return _from_json(fast, config, template_text) if fast.exists() else None


def _no_encode(text: str, wrap: bool) -> list[int]:
    raise invalid("prompt", "must be token ids, since this server has no tokenizer")


NO_TOKENIZER = Tokenizer(_no_encode, {}, {}, Escaper(()), strips_first_space=False)


def _from_json(path: Path, config: TokenizerConfig, template_text: str) -> Tokenizer:
    described = read_json(path, dict[str, Any]) | {"truncation": None, "padding": None}  # A prompt is never cut.
    try:
        added = described["added_tokens"] = _all_added_tokens(described, config)
        control = {
            token["content"]
            for token in added
            if is_control_token(token["content"], special=token["special"], template_text=template_text)
        }
        for_escaped = _compile(_with_escapes(described, control))
        # That one gives plain text its usual ids too, unless a control token is meant to be found after normalising.
        normalised = any(token["normalized"] and token["content"] in control for token in added)
        library = _compile(described) if normalised else for_escaped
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
    for token in added:
        is_spelt = token["special"] or to_bytes is _byte_level
        pieces[token["id"]] = token["content"].encode() if is_spelt else to_bytes(token["content"])

    def encode(text: str, wrap: bool) -> list[int]:
        chosen = for_escaped if ESCAPE in text else library
        return list(chosen.encode_batch([text], add_special_tokens=wrap)[0].ids)

    metaspace = steps.get("Metaspace", {"prepend_scheme": "never"})
    return Tokenizer(
        encode,
        pieces,
        special={token["content"]: token["id"] for token in added if token["special"]},
        escaper=Escaper(control, {token["content"] for token in added} - control, template_text),
        strips_first_space="Strip" in steps or metaspace.get("prepend_scheme") != "never",
    )


def _compile(described: dict[str, Any]) -> Any:
    library: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(described).decode())
    return library.compile() if hasattr(library, "compile") else library  # From tokenizers 1.0.


def _all_added_tokens(described: dict[str, Any], config: TokenizerConfig) -> list[dict[str, Any]]:
    """Returns those of tokenizer.json and of the files beside it. As in transformers, a new one takes the next id."""
    added = {token["content"]: token for token in described.get("added_tokens") or []}
    vocabulary = described["model"]["vocab"]
    if isinstance(vocabulary, list):  # That of a Unigram model.
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    new_ids = itertools.count(max([len(vocabulary), *(token["id"] + 1 for token in added.values())]))

    def add(token: AddedToken) -> None:
        token_id = added[token.content]["id"] if token.content in added else vocabulary.get(token.content)
        flags = msgspec.structs.asdict(token) | {"normalized": token.normalized is not False}
        added[token.content] = flags | {"id": next(new_ids) if token_id is None else token_id}

    for _, token in sorted(config.added_tokens.items()):
        if config.overrides_added_tokens or token.content not in added:
            add(token)
    for text in config.special_tokens:
        if text not in added:
            add(AddedToken(text, special=True))
    for text in config.named_tokens.values():
        added[text]["special"] = True
    # Early Llama 2 files normalise special tokens, which then match only at the start of a word.
    for each in added.values():
        each["normalized"] = each.get("normalized", False) and not each.get("special")
    return list(added.values())


def _with_escapes(described: dict[str, Any], control: Collection[str]) -> dict[str, Any]:
    """Describes a tokenizer that finds control tokens, then removes ESCAPE, and makes no more of them."""
    added = [
        token | {"normalized": False} if token["content"] in control else token for token in described["added_tokens"]
    ]
    steps = [{"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}]
    if described.get("normalizer"):
        steps.append(described["normalizer"])
    model = dict(described["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [[piece, -1e9 if piece in control else score] for piece, score in model["vocab"]]
    elif any(token in model["vocab"] for token in control):
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ()))
        model["merges"] = [pair for pair in pairs if "".join(pair) not in control]
    return described | {"added_tokens": added, "normalizer": {"type": "Sequence", "normalizers": steps}, "model": model}


def _from_sentencepiece(path: Path, config: TokenizerConfig, template_text: str) -> Tokenizer:
    """Gives the ids of transformers' slow LlamaTokenizer."""
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        named = config.named_tokens.values()
        special = {
            piece.piece: token
            for token, piece in enumerate(proto.pieces)
            if piece.type in (piece.CONTROL, piece.UNKNOWN) or piece.piece in named
        }
        for token, added in config.added_tokens.items():
            if added.special or added.content in named:
                special[added.content] = token
        whole = special | {added.content: token for token, added in config.added_tokens.items()}
        control = {
            text for text in whole if is_control_token(text, special=text in special, template_text=template_text)
        }
        for piece in proto.pieces:
            if piece.piece in control and piece.type != piece.UNKNOWN:
                piece.type = piece.CONTROL  # The library never makes these from text.
        prefixed = proto.normalizer_spec.add_dummy_prefix and config.add_prefix_space
        proto.normalizer_spec.add_dummy_prefix = False  # Where that space goes is decided below.
        library = SentencePieceProcessor(model_proto=proto.SerializeToString())
    except Exception as error:  # Protobuf's, or the library's own.
        raise damaged(path, error) from None

    pieces = {token: _sentencepiece_bytes(piece.piece) for token, piece in enumerate(proto.pieces)}
    pieces |= {token: _sentencepiece_bytes(text) for text, token in whole.items()}
    pieces |= {token: text.encode() for text, token in special.items()}
    splitter = re.compile("(" + "|".join(map(re.escape, sorted(whole, key=len, reverse=True))) + ")")
    before = [library.bos_id()] if config.add_bos_token and library.bos_id() >= 0 else []
    after = [library.eos_id()] if config.add_eos_token and library.eos_id() >= 0 else []

    def encode(text: str, wrap: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(splitter.split(text)):
            if index % 2:
                ids.append(whole[part])
            elif part:  # Only a legacy tokenizer puts the space after a special token too.
                space = " " if prefixed and (index == 0 or config.legacy) else ""
                ids += library.encode(space + part.replace(ESCAPE, ""))
        return before + ids + after if wrap else ids

    escaper = Escaper(control, whole.keys() - control, template_text)
    return Tokenizer(encode, pieces, special, escaper, strips_first_space=prefixed, slow=True)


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
