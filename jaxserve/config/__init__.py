"""A server's settings, and how they are read."""
