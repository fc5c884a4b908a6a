"""Reads LoRA adapters, and places them on the devices."""
