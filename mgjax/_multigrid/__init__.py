"""Multigrid on the device: hierarchies, smoothers, cycles and the Krylov method."""
