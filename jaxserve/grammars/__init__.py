"""Turns schemas, regexes and choices into grammars for llguidance, and matches tokens against those."""
