"""Connects the engines of several hosts."""
