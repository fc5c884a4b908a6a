"""Converts a token's spelling in a vocabulary to the bytes that it stands for."""

import re

# Byte-level BPE spells a printable byte as its Latin-1 character, and the others, in order, as U+0100 and up.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_BY_CODE_POINT = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))


def byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_BYTE_BY_CODE_POINT).encode("latin-1")
    except UnicodeError:  # This token was written into the vocabulary as plain text.
        return piece.encode()


def sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):  # This is a byte-fallback token.
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
