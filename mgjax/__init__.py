"""Multigrid for reinforcement learning, on JAX."""

from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP

__all__ = ["MDP", "MRP"]
