"""Multigrid for reinforcement learning, on JAX."""

from mgjax._coarsening.transfers import RugeStuben, StrictAggregation
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._multigrid.cycles import Cycle
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.smoothers import GaussSeidel, Jacobi, Richardson
from mgjax._planning.building import build_hierarchy
from mgjax._planning.evaluation import Solution, evaluate, occupancy

__all__ = [
    "MDP",
    "MRP",
    "Cycle",
    "GaussSeidel",
    "Hierarchy",
    "Jacobi",
    "Richardson",
    "RugeStuben",
    "Solution",
    "StrictAggregation",
    "build_hierarchy",
    "evaluate",
    "occupancy",
]
