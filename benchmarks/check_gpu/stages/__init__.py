"""The stages' own code. Each stage is a function that takes a `Check`, and runs in a process of its own."""
