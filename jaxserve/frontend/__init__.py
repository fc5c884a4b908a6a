"""The front end takes prompts and returns text. It holds all that must outlive an engine, so it never imports JAX."""
