"""Chooses between a folder's tokenizer.json and its tokenizer.model, and loads that one."""

from pathlib import Path

from jaxserve.checkpoint.tokenizer_config import TokenizerConfig
from jaxserve.tokenizer.sentencepiece_model import load_sentencepiece_model
from jaxserve.tokenizer.tokenizer import Tokenizer
from jaxserve.tokenizer.tokenizer_json import load_tokenizer_json


def load_tokenizer(folder: Path, config: TokenizerConfig, template_text: str, *, prefer_slow: bool) -> Tokenizer | None:
    """Returns the folder's tokenizer, if it has one. `template_text` holds whatever the chat template may write."""
    fast_path = folder / "tokenizer.json"
    slow_path = folder / "tokenizer.model"
    if slow_path.exists() and (prefer_slow or not fast_path.exists()):
        return load_sentencepiece_model(slow_path, config, template_text)
    if fast_path.exists():
        return load_tokenizer_json(fast_path, config, template_text)
    return None
