"""The code that runs in the engine process, which owns the devices and can be replaced at any time."""
