"""All that leans on JAX: pytrees, errors, float64, batching, compiled programs and native loops."""
