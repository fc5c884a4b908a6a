"""Opens the draft of a server, and checks that its token ids mean what the model's do."""

import re
from pathlib import Path

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.draft import locate_draft, open_draft_tensors, read_draft_config
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.checkpoint.tokenizer_config import read_tokenizer_config
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.models.model_config import ModelConfig
from jaxserve.tokenizer.loading import load_tokenizer
from jaxserve.tokenizer.tokenizer import Tokenizer

_SAME_TOKENIZER = "a draft with the model's tokenizer, such as a small model of the same family"
_MAX_PADDING = 512  # Models that share a tokenizer pad their vocabularies to sizes that differ by less than this.
_TAG = re.compile(rb"<.+>|\[.+\]")  # Fine-tunes rename reserved tokens like <unused0>, which need not be special.


def open_served_draft(
    config: Config, target: ModelConfig, tokenizer: Tokenizer, *, download_weights: bool
) -> tuple[ModelConfig | None, CheckpointReader | None]:
    """Returns the draft and its tensors, if any. The small files are checked before weights are fetched."""
    source = locate_draft(config, hub.MODEL_FILES + hub.TOKENIZER_FILES)
    if source is None:
        return None, None
    folder = source.folder
    draft = _read_checked_config(config, folder, target, tokenizer)
    if config.load_format == "dummy" or (source.download_weights and not download_weights):
        return draft, None

    if source.download_weights:
        folder = source.download_weights()
    if folder != source.folder:  # The download fell back to an older cached commit.
        draft = _read_checked_config(config, folder, target, tokenizer)
    tensors, draft = open_draft_tensors(folder, draft)
    return draft, tensors


def _read_checked_config(config: Config, folder: Path, target: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    draft = read_draft_config(config, folder, target)
    draft_tokenizer = load_tokenizer(folder, read_tokenizer_config(folder), "", prefer_slow=tokenizer.slow)
    if draft_tokenizer and tokenizer.pieces:
        _compare_tokens(tokenizer, draft_tokenizer, folder)
    elif abs(draft.spec.vocab_size - target.spec.vocab_size) >= _MAX_PADDING:
        problem = f"the draft in {folder} has a vocabulary of {draft.spec.vocab_size} tokens"
        problem += f", but the model has {target.spec.vocab_size}"
        raise StartupError(problem, f"{_SAME_TOKENIZER}; if it has that, put the tokenizer's files in its folder")
    return draft


def _compare_tokens(tokenizer: Tokenizer, draft_tokenizer: Tokenizer, folder: Path) -> None:
    """Only the ordinary tokens that both define count. A base model and its fine-tunes often differ in the others."""
    shared_ids = tokenizer.pieces.keys() & draft_tokenizer.pieces.keys()
    different_ids = []
    for token in sorted(shared_ids - tokenizer.special_ids - draft_tokenizer.special_ids):
        piece = tokenizer.pieces[token]
        draft_piece = draft_tokenizer.pieces[token]
        if piece != draft_piece and not _TAG.fullmatch(piece) and not _TAG.fullmatch(draft_piece):
            different_ids.append(token)
    if different_ids:
        token = different_ids[0]
        text = tokenizer.pieces[token].decode(errors="backslashreplace")
        draft_text = draft_tokenizer.pieces[token].decode(errors="backslashreplace")
        problem = f"the draft in {folder} has another tokenizer than the model: {len(different_ids)} tokens differ"
        problem += f", such as {token}, which is {draft_text!r} for the draft and {text!r} for the model"
        raise StartupError(problem, _SAME_TOKENIZER)
