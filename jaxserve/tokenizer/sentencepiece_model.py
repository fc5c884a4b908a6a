"""Loads a SentencePiece tokenizer.model, so that it gives the ids of transformers' slow LlamaTokenizer."""

import re
from pathlib import Path
from typing import Any

from jaxserve.checkpoint.files import damaged
from jaxserve.checkpoint.tokenizer_config import TokenizerConfig
from jaxserve.tokenizer.escaping import ESCAPE, Escaper, is_control_token
from jaxserve.tokenizer.piece_bytes import sentencepiece_bytes
from jaxserve.tokenizer.tokenizer import Tokenizer


def load_sentencepiece_model(path: Path, config: TokenizerConfig, template_text: str) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        special = _special_tokens(proto, config)
        # These are matched in a text before the library sees it.
        added = special | {token.content: token_id for token_id, token in config.added_tokens.items()}
        control_tokens = {
            text for text in added if is_control_token(text, special=text in special, template_text=template_text)
        }
        for piece in proto.pieces:
            if piece.piece in control_tokens and piece.type != piece.UNKNOWN:
                piece.type = piece.CONTROL  # The library never makes a piece of this type from text.
        adds_prefix_space = proto.normalizer_spec.add_dummy_prefix and config.add_prefix_space
        proto.normalizer_spec.add_dummy_prefix = False  # `encode` decides where that space goes.
        backend = SentencePieceProcessor(model_proto=proto.SerializeToString())
    except Exception as error:  # It may come from protobuf, or from the library itself.
        raise damaged(path, error) from None

    pieces = {token_id: sentencepiece_bytes(piece.piece) for token_id, piece in enumerate(proto.pieces)}
    pieces |= {token_id: sentencepiece_bytes(text) for text, token_id in added.items()}
    pieces |= {token_id: text.encode() for text, token_id in special.items()}

    longest_first = sorted(added, key=len, reverse=True)
    splitter = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
    bos_ids = [backend.bos_id()] if config.add_bos_token and backend.bos_id() >= 0 else []
    eos_ids = [backend.eos_id()] if config.add_eos_token and backend.eos_id() >= 0 else []

    def encode(text: str, add_special_tokens: bool) -> list[int]:
        token_ids: list[int] = []
        for index, part in enumerate(splitter.split(text)):
            if index % 2:  # The odd parts are the added tokens at which the text was split.
                token_ids.append(added[part])
            elif part:
                # Only a legacy tokenizer puts the prefix space after a special token too.
                if adds_prefix_space and (index == 0 or config.legacy):
                    part = " " + part
                token_ids += backend.encode(part.replace(ESCAPE, ""))
        if add_special_tokens:
            return bos_ids + token_ids + eos_ids
        return token_ids

    return Tokenizer(
        encode=encode,
        pieces=pieces,
        special=special,
        escaper=Escaper(control_tokens, added.keys() - control_tokens, template_text),
        strips_first_space=adds_prefix_space,
        slow=True,
    )


def _special_tokens(proto: Any, config: TokenizerConfig) -> dict[str, int]:
    """Returns the ids of the special tokens of the model and of its config, by their text."""
    named_tokens = config.named_tokens.values()
    special = {}
    for token_id, piece in enumerate(proto.pieces):
        if piece.type in (piece.CONTROL, piece.UNKNOWN) or piece.piece in named_tokens:
            special[piece.piece] = token_id
    for token_id, token in config.added_tokens.items():
        if token.special or token.content in named_tokens:
            special[token.content] = token_id
    return special
