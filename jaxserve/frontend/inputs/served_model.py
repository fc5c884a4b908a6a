"""Opens all that the front end knows of the model: its config, tokenizer, chat template and sampling defaults."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import asdict, replace

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import check_length, read_generation, read_model_config
from jaxserve.checkpoint.draft import with_draft
from jaxserve.checkpoint.open import needed_tensors, open_checked_tensors
from jaxserve.checkpoint.orbax.reader import is_converted, read_manifest
from jaxserve.checkpoint.safetensors_reader import weight_files
from jaxserve.checkpoint.tensors import CheckpointReader
from jaxserve.checkpoint.tokenizer_config import TokenizerConfig, read_tokenizer_config
from jaxserve.config.generation import GenerationConfig
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.chat_prompts import ChatPrompts
from jaxserve.frontend.inputs.lora_registry import LoraRegistry
from jaxserve.frontend.inputs.prompt_length import PromptLimit, encode_text, truncate
from jaxserve.frontend.inputs.served_draft import open_served_draft
from jaxserve.ipc.messages import ThinkingBudget, Vocabulary
from jaxserve.models.model_config import ModelConfig
from jaxserve.models.tensor_names import expert_number
from jaxserve.parsers import reasoning
from jaxserve.parsers.settings import ReplySettings
from jaxserve.parsers.tools.openai import OPENAI
from jaxserve.planning.placement import stages_of
from jaxserve.tokenizer.chat_template import ChatTemplate, read_template_source
from jaxserve.tokenizer.loading import load_tokenizer
from jaxserve.tokenizer.tokenizer import NO_TOKENIZER, Tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, CheckedPrompt, CheckedRequest
from jaxserve_sharding.padding import ceil_div

log = logging.getLogger("jaxserve")

_EXPERTS_COMPARED = 8  # Of each layer, between hosts.


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint that has been found and checked. Only the engine reads its weights."""

    folder: Path
    tokenizer_folder: Path
    tensors: CheckpointReader | None  # None with dummy weights, or if the weights have not been downloaded.
    model_config: ModelConfig
    generation_config: GenerationConfig
    tokenizer: Tokenizer
    chat_prompts: ChatPrompts | None  # None if the model has no chat template.
    eos_ids: frozenset[int]
    adapters: LoraRegistry
    draft_tensors: CheckpointReader | None = None  # Like `tensors`, for `model_config.draft`.

    @property
    def vocab_size(self) -> int:
        return self.model_config.spec.vocab_size

    def fingerprint(self) -> dict[str, str]:
        """Returns what must be the same on every host, keyed by a description for error messages."""
        model = self.model_config
        fingerprint = {f"the model's {name}": value for name, value in model.describe().items()}
        for name, digest in _digests(model, self.tensors).items():
            fingerprint[f"the digest of the checkpoint's {name}"] = digest
        if model.draft:
            fingerprint |= {f"the draft's {name}": value for name, value in model.draft.describe().items()}
            for name, digest in _digests(model.draft, self.draft_tensors).items():
                fingerprint[f"the digest of the draft's {name}"] = digest
        return fingerprint

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The tokens as grammars need them."""
        vocab_size = self.vocab_size
        pieces = [self.tokenizer.pieces.get(token, b"") for token in range(vocab_size)]
        eos_ids = []
        if self.tokenizer.pieces:
            eos_ids = sorted(token for token in self.eos_ids if 0 <= token < vocab_size)
        special_ids = sorted(self.tokenizer.special_ids.union(eos_ids))
        return Vocabulary(pieces, special_ids, eos_ids)

    def reply_settings(self, request: CheckedRequest, prompt: list[int]) -> ReplySettings:
        """Returns what the reply may consist of. Only a chat's reply has reasoning and tool calls."""
        chat = request.prompts[0]
        budget = request.sampling.thinking_token_budget
        if budget == -1:
            budget = None
        if self.chat_prompts is None or not isinstance(chat, Chat):
            if budget is not None:
                raise invalid("thinking_token_budget", "needs chat messages, since only their replies have reasoning")
            return ReplySettings(request.constraint)

        tools = self.chat_prompts.tools.call_settings(request)
        reasoning_format = self.chat_prompts.reasoning
        if tools and tools.format is OPENAI:
            reasoning_format = reasoning.HARMONY
        if reasoning_format is None:
            return ReplySettings(request.constraint, tools)
        continued = chat.messages[-1] if request.options.continue_final_message else None
        state = reasoning.state_after(prompt, continued, reasoning_format, self.tokenizer.pieces)
        if state == "answering":
            budget = None
        return ReplySettings(request.constraint, tools, reasoning_format, state, budget)

    def thinking_budget(self, settings: ReplySettings) -> ThinkingBudget | None:
        """Returns the budget as the engine needs it."""
        if settings.reasoning is None or settings.thinking_budget is None:
            return None
        return ThinkingBudget(
            max_tokens=settings.thinking_budget,
            start="" if settings.reasoning_state == "open" else settings.reasoning.start,
            end=settings.reasoning.end,
            closing_ids=self.tokenizer.encode(settings.reasoning.end, False),
        )

    def encode(self, prompt: CheckedPrompt, options: PromptOptions, limit: PromptLimit | None = None) -> list[int]:
        """Returns the token ids of a chat, a text or a list of ids."""
        if options.tools and not isinstance(prompt, Chat):
            raise invalid("tools", "need chat messages, since it is the chat template that offers them")
        if isinstance(prompt, list):
            return truncate(prompt, limit)
        if isinstance(prompt, Chat):
            if self.chat_prompts is None:
                raise invalid("messages", "need a chat template, and the model has none: start with --chat-template")
            text = self.chat_prompts.render(prompt, options, self.tokenizer.escaper)
            add_bos = bool(options.add_special_tokens)
        else:
            text = self.tokenizer.escaper.escape(prompt) if options.split_special_tokens else prompt
            add_bos = options.add_special_tokens is not False
        return encode_text(self.tokenizer, text, add_bos=add_bos, limit=limit)


def open_model(config: Config, *, download_weights: bool = True) -> ServedModel:
    """Finds and checks the model. Every mistake that the small files can show is found before weights are fetched."""
    files = hub.MODEL_FILES + (hub.TOKENIZER_FILES if _uses_models_tokenizer(config) else ())
    needed_weights = weight_files if config.load_format != "dummy" else lambda _: []
    source = hub.locate(config.model, config.revision, config.download_dir, files, needed_weights)
    return _open_source(config, source, download_weights=download_weights)


def _open_source(config: Config, source: hub.CheckpointFolder, *, download_weights: bool) -> ServedModel:
    if is_converted(source.folder):
        # The manifest is checked first: the other files may be missing, or mean something else in a newer format.
        read_manifest(source.folder)
    model_config = read_model_config(source.folder, config)
    generation_config = _read_generation_config(config, source.folder)
    check_length(model_config, config.max_model_len)
    stages_of(config, model_config)  # This refuses more pipeline stages than there are layers.

    tokenizer_folder = source.folder
    if not _uses_models_tokenizer(config):
        tokenizer_folder = hub.locate(str(config.tokenizer), None, config.download_dir, hub.TOKENIZER_FILES).folder
    tokenizer_config = read_tokenizer_config(tokenizer_folder)
    chat_prompts = _open_chat_prompts(config, tokenizer_config)
    tokenizer = _open_tokenizer(config, tokenizer_folder, tokenizer_config, chat_prompts)

    eos_ids = set(generation_config.eos_ids)
    eos_token = tokenizer_config.named_tokens.get("eos_token", "")
    for token in (eos_token, *(chat_prompts.stop_tokens if chat_prompts else ())):
        if token in tokenizer.special:
            eos_ids.add(tokenizer.special[token])
    if model_config.spec.pooling and tokenizer_config.add_eos_token and eos_token in tokenizer.special:
        # e5-mistral's embedding is the hidden state of an EOS that its tokenizer.json does not add.
        tokenizer = tokenizer.with_eos(tokenizer.special[eos_token])

    adapters = LoraRegistry(config, model_config)
    # The draft is the smaller download, so its tensors are checked before the model's are fetched.
    draft, draft_tensors = open_served_draft(config, model_config, tokenizer, download_weights=download_weights)

    tensors = None
    if config.load_format == "dummy":
        log.warning("--load-format dummy: the weights are made up, so replies are noise")
    elif download_weights or not source.download_weights:
        weights_folder = source.download_weights() if source.download_weights else source.folder
        if weights_folder != source.folder:
            # The download fell back to an older cached commit, whose config and tokenizer may differ too.
            return _open_source(config, hub.CheckpointFolder(weights_folder), download_weights=download_weights)
        tensors, model_config = open_checked_tensors(source.folder, model_config)
    if draft and draft_tensors and tensors:
        model_config = with_draft(model_config, tensors, draft, draft_tensors)
    else:
        model_config = replace(model_config, draft=draft)

    return ServedModel(
        folder=source.folder,
        tokenizer_folder=tokenizer_folder,
        tensors=tensors,
        model_config=model_config,
        generation_config=generation_config,
        tokenizer=tokenizer,
        chat_prompts=chat_prompts,
        eos_ids=frozenset(eos_ids),
        adapters=adapters,
        draft_tensors=draft_tensors,
    )


def _digests(model: ModelConfig, tensors: CheckpointReader | None) -> dict[str, str]:
    """There can be tens of thousands of experts' tensors, so only some of those are read."""
    if not tensors:
        return {}
    num_experts = max((experts.num_experts for experts in model.spec.expert_layers()), default=1)
    stride = ceil_div(num_experts, _EXPERTS_COMPARED)
    names = [name for name in needed_tensors(model, tensors) if (expert_number(name) or 0) % stride == 0]
    return {name: tensors.digest(name) for name in names}


def _uses_models_tokenizer(config: Config) -> bool:
    return config.tokenizer in (None, config.model)


def _read_generation_config(config: Config, folder: Path) -> GenerationConfig:
    generation_config = read_generation(folder, config)
    defaults = {name: value for name, value in asdict(generation_config).items() if value is not None}
    defaults.pop("eos_token_id", None)
    if defaults and config.override_generation_config:
        log.info("with --override-generation-config, the defaults are: %s", defaults)
    elif defaults:
        log.info("generation_config.json sets these defaults (--generation-config vllm turns them off): %s", defaults)
    return generation_config


def _open_chat_prompts(config: Config, tokenizer_config: TokenizerConfig) -> ChatPrompts | None:
    sources = tokenizer_config.templates
    if config.chat_template:
        sources = {"default": read_template_source(config.chat_template)}
    if not sources.get("default"):
        return None
    default_kwargs = json.loads(config.default_chat_template_kwargs or "{}")
    template = ChatTemplate(sources["default"], tokenizer_config.named_tokens, sources.get("tool_use"), default_kwargs)
    return ChatPrompts(template, config.tool_call_parser, config.reasoning_parser)


def _open_tokenizer(
    config: Config, folder: Path, tokenizer_config: TokenizerConfig, chat_prompts: ChatPrompts | None
) -> Tokenizer:
    template_text = chat_prompts.template_text() if chat_prompts else ""
    tokenizer = load_tokenizer(folder, tokenizer_config, template_text, prefer_slow=config.tokenizer_mode == "slow")
    if tokenizer is not None:
        return tokenizer
    if config.load_format != "dummy" or config.tokenizer:
        problem = f"{folder} has neither tokenizer.json nor tokenizer.model"
        raise StartupError(problem, "--tokenizer, with an id or a folder that has one")
    log.warning("%s has no tokenizer, so prompts must be token ids and replies have no text", folder)
    return NO_TOKENIZER
