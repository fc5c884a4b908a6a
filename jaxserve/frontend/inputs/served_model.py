"""All that the front end knows of the model: its shape, its tokenizer, its template and its defaults."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec.structs import asdict

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.configs import GenerationConfig, check_length, read_generation, read_model_config
from jaxserve.checkpoint.open import Stored, expected_tensors, open_checked_tensors
from jaxserve.checkpoint.orbax.reader import is_converted, read_manifest
from jaxserve.checkpoint.tensors import weight_files
from jaxserve.checkpoint.tokenizer_config import read_tokenizer_config
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.frontend.inputs.chat_prompts import ChatPrompts
from jaxserve.frontend.inputs.lora_registry import LoraRegistry
from jaxserve.frontend.inputs.prompt_length import PromptLimit, encode_text, truncated
from jaxserve.ipc.messages import Vocabulary
from jaxserve.models.model_config import ModelConfig
from jaxserve.parsers.tools.grammar import Calling
from jaxserve.planning.memory import stages_of
from jaxserve.tokenizer.chat_template import ChatTemplate, template_source
from jaxserve.tokenizer.tokenizer import NO_TOKENIZER, Tokenizer, load_tokenizer
from jaxserve_client.checks import invalid
from jaxserve_client.keywords import PromptOptions
from jaxserve_client.requests import Chat, CheckedPrompt, Request

log = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    tokenizer_folder: Path
    tensors: Stored | None  # None if they are made up, or have not been downloaded.
    model_config: ModelConfig
    generation: GenerationConfig
    tokenizer: Tokenizer
    template: ChatPrompts | None
    eos_ids: frozenset[int]
    adapters: LoraRegistry

    def facts(self) -> dict[str, str]:
        """What must be the same on every host."""
        shape = asdict(self.model_config).items()  # Of which rank 0 decides what concerns adapters.
        facts = {f"the model's {name}": str(value) for name, value in shape if not name.startswith("adapter_")}
        if self.tensors:
            names = expected_tensors(self.model_config, self.tensors)
            facts |= {f"the digest of the checkpoint's {name}": self.tensors.digest(name) for name in names}
        return facts

    @cached_property
    def vocabulary(self) -> Vocabulary:
        pieces = [self.tokenizer.pieces.get(token, b"") for token in range(self.model_config.vocab)]
        ends = sorted(token for token in self.eos_ids if 0 <= token < len(pieces) and self.tokenizer.pieces)
        return Vocabulary(pieces, sorted(self.tokenizer.special_ids.union(ends)), ends)

    def calling(self, request: Request, prompt: list[int]) -> Calling | None:
        if not (self.template and request.options.tools):
            return None
        end = b"".join(self.tokenizer.pieces.get(token, b"") for token in prompt[-12:])
        return self.template.tools.calling(request, thinking=end.rstrip().endswith(b"<think>"))

    def encode(self, prompt: CheckedPrompt, options: PromptOptions, limit: PromptLimit | None = None) -> list[int]:
        if options.tools and not isinstance(prompt, Chat):
            raise invalid("tools", "need chat messages, since it is the chat template that offers them")
        if isinstance(prompt, list):
            return truncated(prompt, limit)
        if isinstance(prompt, Chat):
            if self.template is None:
                raise invalid("messages", "need a chat template, and the model has none: start with --chat-template")
            text = self.template.render(prompt, options, self.tokenizer.escaper)
            add_bos = bool(options.add_special_tokens)
        else:
            text = self.tokenizer.escaper.escape(prompt) if options.split_special_tokens else prompt
            add_bos = options.add_special_tokens is not False
        return encode_text(self.tokenizer, text, add_bos=add_bos, limit=limit)


def open_model(config: Config, *, download_weights: bool = True) -> ServedModel:
    """Finds every mistake that the small files can show before it downloads the weights, and reads none of those."""
    files = hub.MODEL_FILES + (hub.TOKENIZER_FILES if _has_own_tokenizer(config) else ())
    needed_weights = weight_files if config.load_format != "dummy" else lambda _: []
    source = hub.locate(config.model, config.revision, config.download_dir, files, needed_weights)
    return _open_source(config, source, download_weights=download_weights)


def _has_own_tokenizer(config: Config) -> bool:
    return config.tokenizer in (None, config.model)


def _open_source(config: Config, source: hub.Source, *, download_weights: bool) -> ServedModel:
    if is_converted(source.folder):
        read_manifest(source.folder)  # Its other files may be missing, or mean something else in a newer format.
    model_config, generation = read_model_config(source.folder, config), read_generation(source.folder)
    if config.generation_config == "vllm":
        generation = GenerationConfig(eos_token_id=generation.eos_token_id)
    if defaults := {
        name: value for name, value in asdict(generation).items() if value is not None and name != "eos_token_id"
    }:
        log.info("generation_config.json sets these defaults (--generation-config vllm turns them off): %s", defaults)
    check_length(model_config, config.max_model_len)
    stages_of(config, model_config)

    folder = (
        source.folder
        if _has_own_tokenizer(config)
        else hub.locate(str(config.tokenizer), None, config.download_dir, hub.TOKENIZER_FILES).folder
    )
    about = read_tokenizer_config(folder)
    sources = {"default": template_source(config.chat_template)} if config.chat_template else about.templates
    template = None
    if sources.get("default"):
        own = ChatTemplate(sources["default"], about.named_tokens, sources.get("tool_use"))
        template = ChatPrompts(own, config.tool_call_parser)
    template_text = template.template_text() if template else ""
    tokenizer = load_tokenizer(folder, about, template_text, prefer_slow=config.tokenizer_mode == "slow")
    if tokenizer is None:
        if config.load_format != "dummy" or config.tokenizer:
            problem = f"{folder} has neither tokenizer.json nor tokenizer.model"
            raise StartupError(problem, "--tokenizer, with an id or a folder that has one")
        log.warning("%s has no tokenizer, so prompts must be token ids and replies have no text", folder)
        tokenizer = NO_TOKENIZER
    eos_ids = {*generation.eos_ids, tokenizer.special.get(about.named_tokens.get("eos_token", ""))}

    tensors, adapters = None, LoraRegistry(config, model_config)
    if config.load_format == "dummy":
        log.warning("--load-format dummy: the weights are made up, so replies are noise")
    elif download_weights or not source.download_weights:
        complete = source.download_weights() if source.download_weights else source.folder
        if complete != source.folder:  # An older commit steps in, whose config and tokenizer may differ too.
            return _open_source(config, hub.Source(complete), download_weights=download_weights)
        tensors, model_config = open_checked_tensors(source.folder, model_config)
    known_eos = frozenset(token for token in eos_ids if token is not None)
    return ServedModel(
        source.folder, folder, tensors, model_config, generation, tokenizer, template, known_eos, adapters
    )
