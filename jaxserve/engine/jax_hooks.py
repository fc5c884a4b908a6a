"""Lets JAX's compile cache replace a damaged entry. JAX has only private names for this.

JAX writes an entry in place and never writes it again. So one that a full disk or a kill has cut short would fail to
load, and be compiled, at every later start.
"""

import contextlib
import warnings

from jax._src.lru_cache import LRUCache

_put_if_absent = LRUCache.put


def replace_damaged_entries() -> None:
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
