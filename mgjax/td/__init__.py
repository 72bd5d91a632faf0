"""Temporal-difference learning, batched over seeds, with and without multigrid."""

from mgjax.td.driver import replay, run, sample
from mgjax.td.features import Features, function_features, matrix_features, tabular, tile_coding
from mgjax.td.learners.base import Learner
from mgjax.td.learners.simultaneous import SimultaneousMultigridTD
from mgjax.td.learners.temporal_difference import TD
from mgjax.td.simulators.chain import simulator
from mgjax.td.simulators.environment import function_simulator
from mgjax.td.simulators.visits import stationary_distribution
from mgjax.td.transition import Transition

__all__ = [
    "TD",
    "Features",
    "Learner",
    "SimultaneousMultigridTD",
    "Transition",
    "function_features",
    "function_simulator",
    "matrix_features",
    "replay",
    "run",
    "sample",
    "simulator",
    "stationary_distribution",
    "tabular",
    "tile_coding",
]
