"""The messages between processes, and their framing on a socket."""
