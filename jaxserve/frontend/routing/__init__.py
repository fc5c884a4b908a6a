"""Decides which waiting prompt goes to which replica."""
