"""Reads and writes the checkpoints of `jaxserve convert`."""
