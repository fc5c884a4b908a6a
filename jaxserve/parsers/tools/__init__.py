"""Tool calls: how each family of models writes them, in prompts, in grammars and in replies."""
