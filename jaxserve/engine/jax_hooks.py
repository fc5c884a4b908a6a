"""Every private name of JAX that the engine uses. Check each one when JAX is upgraded."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from jax._src import compiler
from jax._src.lru_cache import LRUCache
from jaxlib import _jax

_put_if_absent = LRUCache.put


def replace_damaged_cache_entries() -> None:
    """Lets the compile cache overwrite an entry that it could not read.

    JAX writes an entry in place and never writes it again. So one that a full disk or a kill has cut short would fail
    to load, and be compiled, at every later start.
    """
    LRUCache.put = _put  # type: ignore[assignment, method-assign]
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


def _put(cache: LRUCache, key: str, value: bytes) -> None:
    """JAX writes only a program that it could not read, so an entry that already has this key is damaged."""
    entry = cache.path / f"{key}-cache"
    entry.unlink(missing_ok=True)
    try:
        _put_if_absent(cache, key, value)
    except OSError:
        with contextlib.suppress(OSError):
            entry.unlink()
        raise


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
