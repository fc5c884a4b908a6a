"""Turns a client's request into requests for the engine."""
