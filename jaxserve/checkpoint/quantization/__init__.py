"""Reads quantised checkpoints. A format is one file that defines a `QuantFormat`, and one line in `detect.py`."""
