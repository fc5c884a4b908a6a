"""Checks and measures a GPU, in stages that cannot harm each other. `scripts/check-gpu` runs it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
