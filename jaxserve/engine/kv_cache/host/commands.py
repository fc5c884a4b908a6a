"""What rank 0 tells the copier of each host to do. An index is that of a page, or of a recurrent state, in its pool."""

from enum import IntEnum

import msgspec

from jaxserve.engine.kv_cache.page_pool import PageKey


class Kind(IntEnum):
    PAGE = 0
    SNAPSHOT = 1


def entry_key(kind: Kind, key: PageKey) -> bytes:
    """Returns the key in the host cache of what the prefix cache has under `key`. Its first byte is the kind."""
    group, digest = key
    return bytes((kind, group)) + digest


class Store(msgspec.Struct, array_like=True):
    """Copies entries from the devices to the host cache."""

    kind: Kind
    keys: list[bytes]
    indices: list[int]


class Read(msgspec.Struct, array_like=True):
    """Copies entries from the host cache to the devices, where they wait for a `Place` with the same id."""

    id: int
    kind: Kind
    keys: list[bytes]


class Place(msgspec.Struct, array_like=True):
    """Writes the first entries of a finished `Read` into the pool, one for each index, and drops the others."""

    id: int
    indices: list[int]


class CopyCommands(msgspec.Struct, tag=True):
    """What to do after the steps that have been launched, in this order."""

    forget: list[bytes] = []
    touch: list[bytes] = []
    places: list[Place] = []
    reads: list[Read] = []
    stores: list[Store] = []

    def __bool__(self) -> bool:
        return bool(self.forget or self.touch or self.places or self.reads or self.stores)


class ReadDone(msgspec.Struct, tag=True):
    """One host's answer to a `Read`."""

    id: int
    num_whole: int  # The next entry was absent or damaged.
