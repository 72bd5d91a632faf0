"""Multigrid for reinforcement learning, on JAX."""

from mgjax._coarsening.transfers import RugeStuben, StrictAggregation
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._multigrid.cycles import Cycle
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.smoothers import GaussSeidel, Jacobi, Richardson
from mgjax._planning.aggregated import coarse_models
from mgjax._planning.bellman import action_values, advantages, greedy_policy
from mgjax._planning.building import build_hierarchy
from mgjax._planning.control import Optimum, policy_iteration, value_iteration
from mgjax._planning.evaluation import Solution, evaluate, occupancy
from mgjax._planning.iteration import History, iterate

__all__ = [
    "MDP",
    "MRP",
    "Cycle",
    "GaussSeidel",
    "Hierarchy",
    "History",
    "Jacobi",
    "Optimum",
    "Richardson",
    "RugeStuben",
    "Solution",
    "StrictAggregation",
    "action_values",
    "advantages",
    "build_hierarchy",
    "coarse_models",
    "evaluate",
    "greedy_policy",
    "iterate",
    "occupancy",
    "policy_iteration",
    "value_iteration",
]
