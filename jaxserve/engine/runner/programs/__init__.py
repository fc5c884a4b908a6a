"""The code that is traced into XLA programs at start-up. None of it runs in Python while the engine serves."""
