"""Every private name of JAX that the engine uses. Check each one when JAX is upgraded."""

import contextlib
import functools
import hashlib
import logging
import pickle
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jax._src import compilation_cache, compiler
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered
from jaxlib import _jax

from jaxserve_kernels import trusted_files

_open_jax_cache = compilation_cache.get_file_cache
_jax_cache_key = compilation_cache.get_cache_key
_last_lookup = threading.local()  # Its `key` is the last that JAX looked up in the compile cache on this thread.


class _TrustedCache:
    """JAX's compile cache, in `trusted_files`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder  # JAX reads this name.

    def get(self, key: str) -> bytes | None:
        _last_lookup.key = key
        return trusted_files.read(self._path / f"{key}.xla")

    def put(self, key: str, value: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        trusted_files.write(self._path / f"{key}.xla", value)


def check_compile_cache_entries() -> None:
    """Has JAX compile a program again, and replace its entry, if that is damaged or another user could have written it.

    By itself, JAX runs whatever it finds. It also writes an entry in place and never again, so one that a full disk or
    a kill has cut short would fail to load at every later start.
    """

    def open_cache(path: str) -> Any:
        if "://" in path:
            return _open_jax_cache(path)
        return _TrustedCache(Path(path)), path

    compilation_cache.get_file_cache = open_cache
    vars(compilation_cache)["get_cache_key"] = _cache_key_with_devices


def _cache_key_with_devices(module: Any, devices: Any, *arguments: Any, **options: Any) -> str:
    """On GPUs, JAX gives a program the same key on any devices, and moves it as it loads it. `deserialize` does not.

    So with JAX's key, a pipeline stage would load the copy of a program that is bound to another stage's GPUs.
    """
    device_ids = repr([device.id for device in devices.flat])
    suffix = hashlib.sha256(device_ids.encode()).hexdigest()[:16]
    return f"{_jax_cache_key(module, devices, *arguments, **options)}-{suffix}"


class NotInCacheError(Exception):
    """The compile cache has lost the entry that a serialised program refers to."""


class _ReferencePickler(serialize_executable._JaxPjrtPickler):
    """Writes an executable's key in the compile cache, in the place of its code.

    That saves a second copy. Also, on a CPU, an executable that came from the cache would be written without its code.
    """

    def persistent_id(self, obj: Any) -> Any:
        if isinstance(obj, _jax.LoadedExecutable):
            return "cache key", _last_lookup.key
        return super().persistent_id(obj)  # type: ignore[no-untyped-call]


class _ReferenceUnpickler(serialize_executable._JaxPjrtUnpickler):
    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "cache key":
            return super().persistent_load(pid)  # type: ignore[no-untyped-call]
        cache = compilation_cache._get_cache(self.backend)
        entry = cache.get(pid[1]) if cache else None
        if entry is None:
            raise NotInCacheError(pid[1])
        code, _ = compilation_cache.extract_executable_and_time(compilation_cache.decompress_executable(entry))
        return super().persistent_load(("exec", code))  # type: ignore[no-untyped-call]


vars(serialize_executable).update(_JaxPjrtPickler=_ReferencePickler, _JaxPjrtUnpickler=_ReferenceUnpickler)


def compile_and_serialize(lowered: Lowered) -> tuple[Compiled, bytes | None]:
    """Returns the executable, and what `deserialize` needs. That is None if it must be traced every time."""
    _last_lookup.key = None
    executable = lowered.compile()
    if _last_lookup.key is None:
        return executable, None
    try:
        return executable, pickle.dumps(serialize_executable.serialize(executable))
    except Exception as error:  # The program can still serve.
        print(f"every start will trace a program that could not be serialised: {error}")
        return executable, None


def deserialize(serialized: bytes, devices: Sequence[Any]) -> Compiled:
    """Loads a program without tracing it, or raises NotInCacheError. This runs code, so the bytes must be trusted."""
    payload, in_tree, out_tree = pickle.loads(serialized)
    return serialize_executable.deserialize_and_load(payload, in_tree, out_tree, devices[0].client, devices)


def write_compile_cache_on_every_host() -> None:
    """JAX lets only rank 0 write the cache, so every other host would compile everything at every recovery."""
    as_if_alone = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    vars(compiler)["distributed"] = as_if_alone


def set_gloo_address(address: str) -> None:
    """Gloo, for collectives on CPUs, would listen on what the host's name resolves to, which others may not reach."""
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)


def collect_plugin_errors() -> list[BaseException]:
    """Returns a list that fills with the reasons why a plugin did not load.

    JAX logs each with a traceback, which this suppresses, and later raises an error that does not give the reason.
    """
    errors: list[BaseException] = []

    def keep_error(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return not record.exc_info

    logging.getLogger("jax._src.xla_bridge").addFilter(keep_error)
    return errors


@contextlib.contextmanager
def mosaic_target(capability: tuple[int, int]) -> Iterator[None]:
    """Has Mosaic compile for this compute capability. It would ask the default device, which may be a CPU."""
    from jax.experimental.mosaic.gpu import core, utils  # These take long to import.

    namespaces: list[dict[str, Any]] = [vars(module) for module in (core, utils) if hasattr(module, "_infer_arch")]
    originals = [namespace["_infer_arch"] for namespace in namespaces]
    for namespace in namespaces:
        namespace["_infer_arch"] = lambda *_, **__: capability
    try:
        yield
    finally:
        for namespace, original in zip(namespaces, originals, strict=True):
            namespace["_infer_arch"] = original
