"""Opens the devices, tests them, and chooses their kernels."""
