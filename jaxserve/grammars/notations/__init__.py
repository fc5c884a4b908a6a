"""Writes grammars for the formats of tool calls whose arguments are not JSON."""
