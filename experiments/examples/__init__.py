"""Short programs that use mgjax inside other JAX code."""
