"""Multigrid for reinforcement learning, on JAX."""

from mgjax._coarsening.transfers import RugeStuben, StrictAggregation
from mgjax._control.action_values import action_values, advantages, greedy_policy
from mgjax._control.average import AverageOptimum, optimise_average
from mgjax._control.entry import Optimum, policy_iteration, value_iteration
from mgjax._control.finite_horizon import Schedule, backward_induction
from mgjax._evaluation.aggregated import coarse_models
from mgjax._evaluation.average import AverageReward, evaluate_average
from mgjax._evaluation.discounted import Solution, evaluate, occupancy
from mgjax._evaluation.iteration import History, iterate
from mgjax._evaluation.stationary import stationary_distribution
from mgjax._models.functions.reachable import Reachable
from mgjax._models.functions.spaces import Grid, Lattice
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP
from mgjax._multigrid.building import build_hierarchy
from mgjax._multigrid.cycles import Cycle
from mgjax._multigrid.hierarchy import Hierarchy
from mgjax._multigrid.smoothers import GaussSeidel, Jacobi, Richardson

__all__ = [
    "MDP",
    "MRP",
    "AverageOptimum",
    "AverageReward",
    "Cycle",
    "GaussSeidel",
    "Grid",
    "Hierarchy",
    "History",
    "Jacobi",
    "Lattice",
    "Optimum",
    "Reachable",
    "Richardson",
    "RugeStuben",
    "Schedule",
    "Solution",
    "StrictAggregation",
    "action_values",
    "advantages",
    "backward_induction",
    "build_hierarchy",
    "coarse_models",
    "evaluate",
    "evaluate_average",
    "greedy_policy",
    "iterate",
    "occupancy",
    "optimise_average",
    "policy_iteration",
    "stationary_distribution",
    "value_iteration",
]
