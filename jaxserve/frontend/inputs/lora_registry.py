"""Keeps the served LoRA adapters by name. They are held in memory, so their files may change or be deleted."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from jaxserve.checkpoint import hub
from jaxserve.checkpoint.lora import peft
from jaxserve.config.settings import Config
from jaxserve.errors import StartupError
from jaxserve.ipc.messages import LoraAdapter
from jaxserve.models.model_config import ModelConfig
from jaxserve.threads import on_daemon_thread
from jaxserve_client.checks import invalid
from jaxserve_client.errors import ModelNotFoundError, NotAllowedError

log = logging.getLogger("jaxserve")

MAX_ADAPTERS = 4096
MAX_NAME_LENGTH = 200


class RegisteredLora(NamedTuple):
    """A LoRA adapter, and the path that it was loaded from."""

    path: str
    adapter: LoraAdapter


class LoraRegistry:
    """The adapters of --lora-modules, and those that clients load from --lora-folder at run time."""

    def __init__(self, config: Config, model: ModelConfig) -> None:
        """Reads the adapters of --lora-modules, and downloads them if need be."""
        self._config = config
        self._model = model
        self.by_name: dict[str, RegisteredLora] = {}
        self._lora_folder: Path | None = None
        if config.lora_folder:
            self._lora_folder = Path(config.lora_folder).expanduser().resolve()
            if not self._lora_folder.is_dir():
                raise StartupError(f"--lora-folder {config.lora_folder} is not a folder", "check the path")
        _log_ignored_settings(config)

        for module in config.lora_modules:
            name, path = module.split("=", 1)
            if problem := self._name_problem(name, replace=False):
                problem = f"the adapter's name {name[:MAX_NAME_LENGTH]!r} {problem}"
                raise StartupError(problem, "another in --lora-modules")
            source = hub.locate(path, None, config.download_dir, peft.FILES)
            self._register(name, path, peft.read_adapter(source.folder, model))

    def adapter_keys(self) -> set[str]:
        return {registered.adapter.key for registered in self.by_name.values()}

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        """Loads an adapter from --lora-folder. Open requests keep the adapter that they began with."""
        lora_folder = self._require_lora_folder()
        if problem := self._name_problem(name, replace=replace):
            raise invalid("lora_name", problem)
        adapter = await on_daemon_thread(partial(self._read_within, lora_folder, path))
        if problem := self._name_problem(name, replace=replace):  # Another call may have taken the name meanwhile.
            raise invalid("lora_name", problem)
        self._register(name, path, adapter)

    def unload(self, name: str) -> None:
        self._require_lora_folder()
        if name not in self.by_name:
            raise ModelNotFoundError(f"there is no adapter named {name[:MAX_NAME_LENGTH]!r}")
        del self.by_name[name]
        log.info("the adapter %r is unloaded", name)

    def _require_lora_folder(self) -> Path:
        if self._lora_folder is None:
            problem = "adapters are loaded and unloaded only on a server with --enable-lora and --lora-folder"
            raise NotAllowedError(problem)
        return self._lora_folder

    def _name_problem(self, name: str, *, replace: bool) -> str | None:
        """Returns why a new adapter cannot have this name, or None if it can."""
        if not name.strip() or len(name) > MAX_NAME_LENGTH or not name.isprintable():
            return f"must have from 1 to {MAX_NAME_LENGTH} printable characters"
        if name in self._config.model_names:
            return "is that of the model"
        if name in self.by_name and not replace:
            return "is already that of an adapter, which only a call with load_inplace replaces"
        if name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
            return f"would be one more than {MAX_ADAPTERS} adapters"
        return None

    def _read_within(self, lora_folder: Path, path: str) -> LoraAdapter:
        """Reads the adapter at a client's path. None of its files may lie outside `lora_folder`, even by a link."""
        if not path or "\0" in path:
            raise invalid("lora_path", "must be a folder within the server's --lora-folder")
        try:
            folder = (lora_folder / path).resolve()
            for name in peft.FILES:
                if not (folder / name).resolve().is_relative_to(lora_folder):
                    raise invalid("lora_path", "leads out of the server's --lora-folder")
            return peft.read_adapter(folder, self._model)
        except StartupError as error:
            raise invalid("lora_path", f"cannot be loaded: {error.problem}; try: {error.fix}") from None
        except (OSError, RuntimeError, UnicodeError):
            raise invalid("lora_path", "is not a path that can be opened") from None

    def _register(self, name: str, path: str, adapter: LoraAdapter) -> None:
        for registered in self.by_name.values():
            if registered.adapter.key == adapter.key:  # Names for the same weights share one copy.
                adapter = registered.adapter
                break
        self.by_name[name] = RegisteredLora(path, adapter)
        log.info("the adapter %r is loaded, and changes %d matrices", name, len(adapter.modules))


def _log_ignored_settings(config: Config) -> None:
    vllm_allows_updates = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true")
    if vllm_allows_updates and not config.lora_folder:
        log.warning(
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING is not enough here: --lora-folder names where adapters may come from"
        )
    has_lora_limits = config.max_loras != Config.max_loras or config.max_lora_rank != Config.max_lora_rank
    if has_lora_limits and not config.enable_lora:
        log.info("--max-loras and --max-lora-rank have nothing to do here: they matter only with --enable-lora")
