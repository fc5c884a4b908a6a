"""Kernels for CPUs, in C++ behind `jax.ffi`."""
