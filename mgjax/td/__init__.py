"""Temporal-difference learning, batched over seeds, with and without multigrid."""

from mgjax.td.curves import bias, confidence_band, rms_error
from mgjax.td.driver import run, run_episodes
from mgjax.td.equations import fixed_point
from mgjax.td.estimation import estimate_mdp, estimate_mrp
from mgjax.td.features import Features, function_features, matrix_features, tabular, tile_coding
from mgjax.td.hierarchies.algebraic import build_interpolators, online_interpolators, sampled_interpolators
from mgjax.td.hierarchies.geometric import grid_interpolators
from mgjax.td.learners.base import Learner
from mgjax.td.learners.emphatic import EmphaticTD
from mgjax.td.learners.gradient import TDC
from mgjax.td.learners.least_squares import LSPE, LSTD, RecursiveLSTD
from mgjax.td.learners.level_based import LevelBasedMultigridTD
from mgjax.td.learners.multigrid_q import MultigridQ
from mgjax.td.learners.preconditioned import PreconditionedTD
from mgjax.td.learners.q_learning import QLearning
from mgjax.td.learners.sarsa import Sarsa
from mgjax.td.learners.simultaneous import SimultaneousMultigridTD
from mgjax.td.learners.temporal_difference import TD
from mgjax.td.learners.true_online import TrueOnlineTD
from mgjax.td.recordings import replay, sample
from mgjax.td.simulators.environment import function_simulator, gymnax_simulator
from mgjax.td.simulators.known import simulator
from mgjax.td.simulators.visits import stationary_distribution
from mgjax.td.transition import Transition

__all__ = [
    "LSPE",
    "LSTD",
    "TD",
    "TDC",
    "EmphaticTD",
    "Features",
    "Learner",
    "LevelBasedMultigridTD",
    "MultigridQ",
    "PreconditionedTD",
    "QLearning",
    "RecursiveLSTD",
    "Sarsa",
    "SimultaneousMultigridTD",
    "Transition",
    "TrueOnlineTD",
    "bias",
    "build_interpolators",
    "confidence_band",
    "estimate_mdp",
    "estimate_mrp",
    "fixed_point",
    "function_features",
    "function_simulator",
    "grid_interpolators",
    "gymnax_simulator",
    "matrix_features",
    "online_interpolators",
    "replay",
    "rms_error",
    "run",
    "run_episodes",
    "sample",
    "sampled_interpolators",
    "simulator",
    "stationary_distribution",
    "tabular",
    "tile_coding",
]
