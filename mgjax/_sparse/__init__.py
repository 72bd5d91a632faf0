"""Matrices and operators, on the host and on the device, and sums with a known error."""
