"""Starts and watches the engine process."""
