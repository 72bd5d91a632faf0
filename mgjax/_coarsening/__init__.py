"""Coarsening on the host, in NumPy and SciPy. Nothing here imports JAX."""
