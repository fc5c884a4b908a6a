"""Starts and watches the engine process, and replaces it after a crash."""
