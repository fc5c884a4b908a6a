"""Turns the engine's tokens into the chunks of a reply."""
