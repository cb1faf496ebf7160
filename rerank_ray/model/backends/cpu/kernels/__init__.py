"""Numba kernels for CPUs. They are compiled on first use and cached on disk."""
