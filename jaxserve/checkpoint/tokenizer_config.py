"""Reads what stands beside a tokenizer: its special tokens, its options and its chat template."""

from pathlib import Path

import msgspec

from jaxserve.checkpoint.files import read_json, read_text
from jaxserve.checkpoint.hub import TEMPLATE_FILES


class AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class NamedTemplate(msgspec.Struct):
    name: str
    template: str


class TokenizerConfig(msgspec.Struct):
    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    chat_template: str | list[NamedTemplate] | None = None
    # The rest matters only to a tokenizer.model: a tokenizer.json says it all itself.
    added_tokens_decoder: dict[int, AddedToken] = {}
    add_bos_token: bool | None = True
    add_eos_token: bool | None = False
    add_prefix_space: bool | None = None
    legacy: bool | None = None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens that have a role, under the names that templates know them by."""
        tokens = {role: getattr(self, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
        return {role: token if isinstance(token, str) else token.content for role, token in tokens.items() if token}

    @property
    def templates(self) -> dict[str, str]:
        """By name. The names that count are `default` and `tool_use`."""
        if isinstance(self.chat_template, list):
            return {named.name: named.template for named in self.chat_template}
        return {"default": self.chat_template} if self.chat_template else {}


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    config = read_json(folder / "tokenizer_config.json", TokenizerConfig, optional=True)
    for role, token in read_json(
        folder / "special_tokens_map.json", TokenizerConfig, optional=True
    ).named_tokens.items():
        setattr(config, role, getattr(config, role) or token)
    for text, token_id in read_json(folder / "added_tokens.json", dict[str, int], optional=True).items():
        config.added_tokens_decoder.setdefault(token_id, AddedToken(text, text in config.named_tokens.values()))
    if found := [
        NamedTemplate(name, read_text(folder / file))
        for name, file in TEMPLATE_FILES.items()
        if (folder / file).exists()
    ]:
        config.chat_template = [*(NamedTemplate(*each) for each in config.templates.items()), *found]
    return config
