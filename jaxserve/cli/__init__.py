"""The `jaxserve` command: one file for each subcommand."""
