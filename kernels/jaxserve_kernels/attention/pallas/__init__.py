"""Ragged paged attention for Hopper and Ampere GPUs, in Pallas on Mosaic GPU."""
