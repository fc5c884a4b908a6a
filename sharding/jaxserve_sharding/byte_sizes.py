"""Sizes in bytes, and how they are shown."""

GIB = 2**30


def format_bytes(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if abs(count) >= GIB else f"{count / 2**20:.1f} MiB"
