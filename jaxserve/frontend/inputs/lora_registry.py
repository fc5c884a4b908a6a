"""The adapters that a server answers for, by name. They are held whole, so their files may change or go."""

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

MOST_ADAPTERS, LONGEST_NAME = 4096, 200


class Named(NamedTuple):
    path: str
    adapter: LoraAdapter


class LoraRegistry:
    def __init__(self, config: Config, model: ModelConfig) -> None:
        """Reads those of --lora-modules, downloading them if need be."""
        self._config, self._model = config, model
        self.named: dict[str, Named] = {}
        self._folder = Path(config.lora_folder).expanduser().resolve() if config.lora_folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"--lora-folder {config.lora_folder} is not a folder", "check the path")
        if not self._folder and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"):
            log.warning(
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING is not enough here: --lora-folder names where adapters may come from"
            )
        if not config.enable_lora and (config.max_loras, config.max_lora_rank) != (
            Config.max_loras,
            Config.max_lora_rank,
        ):
            log.info("--max-loras and --max-lora-rank have nothing to do here: they matter only with --enable-lora")
        for name, path in (each.split("=", 1) for each in config.lora_modules):
            if complaint := self._unfit(name, replace=False):
                raise StartupError(
                    f"the adapter's name {name[:LONGEST_NAME]!r} {complaint}", "another in --lora-modules"
                )
            self._keep(
                name, path, peft.read_adapter(hub.locate(path, None, config.download_dir, peft.FILES).folder, model)
            )

    async def load(self, name: str, path: str, *, replace: bool) -> None:
        """Requests that are open keep the adapter that they began with."""
        allowed = self._allowed()
        if complaint := self._unfit(name, replace=replace):
            raise invalid("lora_name", complaint)
        adapter = await on_daemon_thread(partial(self._read_within, allowed, path))
        if complaint := self._unfit(name, replace=replace):  # Another call may have taken it meanwhile.
            raise invalid("lora_name", complaint)
        self._keep(name, path, adapter)

    def unload(self, name: str) -> None:
        self._allowed()
        if not self.named.pop(name, None):
            raise ModelNotFoundError(f"there is no adapter named {name[:LONGEST_NAME]!r}")
        log.info("the adapter %r is unloaded", name)

    def _allowed(self) -> Path:
        if not self._folder:
            raise NotAllowedError(
                "adapters are loaded and unloaded only on a server with --enable-lora and --lora-folder"
            )
        return self._folder

    def _unfit(self, name: str, *, replace: bool) -> str | None:
        if not name.strip() or len(name) > LONGEST_NAME or not name.isprintable():
            return f"must have from 1 to {LONGEST_NAME} printable characters"
        if name in self._config.model_names or (name in self.named and not replace):
            return "is that of the model" if name in self._config.model_names else "is that of an adapter already"
        return (
            f"would be one more than {MOST_ADAPTERS} adapters"
            if len(self.named.keys() | {name}) > MOST_ADAPTERS
            else None
        )

    def _read_within(self, allowed: Path, path: str) -> LoraAdapter:
        if not path or "\0" in path:
            raise invalid("lora_path", "must be a folder within the server's --lora-folder")
        try:
            folder = (allowed / path).resolve()
            if not all((folder / name).resolve().is_relative_to(allowed) for name in peft.FILES):
                raise invalid("lora_path", "leads out of the server's --lora-folder")
            return peft.read_adapter(folder, self._model)
        except StartupError as error:
            raise invalid("lora_path", f"cannot be loaded: {error.problem}; try: {error.fix}") from None
        except (OSError, RuntimeError, UnicodeError):
            raise invalid("lora_path", "is not a path that can be opened") from None

    def _keep(self, name: str, path: str, adapter: LoraAdapter) -> None:
        twin = next((each.adapter for each in self.named.values() if each.adapter.key == adapter.key), adapter)
        self.named[name] = Named(path, twin)
        log.info("the adapter %r is loaded, and changes %d matrices", name, len(adapter.modules))
