"""Where a chain's trajectories spend their time, and where they get stuck."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from mgjax._evaluation import stationary
from mgjax._graphs.components import closed_components
from mgjax._graphs.reachability import closed_states, leading_to
from mgjax._jax.precise import working
from mgjax._jax.pytree import is_traced
from mgjax._models.checks import read_distribution
from mgjax._models.mdp import MDP
from mgjax._models.mrp import MRP, require_mrp
from mgjax._sparse.convert import numpy_if_concrete
from mgjax._sparse.host import HostMatrix
from mgjax.td._arguments import put
from mgjax.td.simulators.moves import discounts


class Structure(NamedTuple):
    """A closed class is a set of states that reach each other, and that a trajectory never leaves."""

    settled: np.ndarray  # in a closed class that pays nothing: worth 0, so the episode ends
    absorbing: np.ndarray  # a closed class of one state that pays: the episode is cut there
    traps: np.ndarray  # one state of each other closed class
    trap_sizes: np.ndarray  # for each state of those classes, its size; 0 elsewhere
    episodic: bool
    irreducible: bool

    @property
    def explorable(self) -> bool:
        """Whether every trajectory ends up visiting the same states."""
        return len(self.traps) + self.episodic == 1


def leaky_laplacian(moves: sp.sparray, leaks: np.ndarray) -> sp.csr_array:
    """I - moves, whose rows sum to `leaks`. Its diagonal is formed as a sum, so a tiny leak is not lost."""
    between = moves - sp.diags_array(moves.diagonal())
    return sp.csr_array(sp.diags_array(leaks + between.sum(axis=1)) - between)


def find_structure(mrp: MRP) -> Structure:
    """The chain's closed classes. Raises if one of them has no finite value."""
    leaks = np.asarray(mrp.termination) > 0
    graph = HostMatrix(mrp.to_scipy())
    labels, closed = graph.components, closed_components(graph, leaks)
    pays = np.ones_like(closed)
    if not is_traced(mrp.reward):
        pays = np.bincount(labels, np.asarray(mrp.reward) != 0) > 0
        complement = discounts(mrp)[1]
        if not is_traced(complement):
            endless = (closed & (np.bincount(labels, complement) == 0))[labels] & (
                np.asarray(mrp.reward) != 0
            )
            if endless.any():
                raise ValueError(
                    f"State {endless.argmax()} has no finite value: it pays for ever with discount 1. "
                    "Lower the discount, or let the episode end."
                )
    irreducible = len(closed) == 1
    settled = closed & ~pays & (not irreducible)
    absorbing = closed & pays & (np.bincount(labels) == 1) & (not irreducible)
    trapping = closed & ~settled & ~absorbing
    traps, sizes = np.unique(labels, return_index=True)[1][trapping], trapping * np.bincount(labels)
    episodic = bool(leaks.any() or settled.any() or absorbing.any())
    return Structure(settled[labels], absorbing[labels], traps, sizes[labels], episodic, irreducible)


def traced_stops(mrp: MRP) -> tuple[Any, Any]:
    """`Structure.settled` and `Structure.absorbing`, found on the device."""
    operator = jax.lax.stop_gradient(working(mrp.replace(discount=1.0).dynamics)).operator()
    closed, first = closed_states(operator), jnp.arange(mrp.num_states) == 0
    irreducible = closed.all() & leading_to(operator.weights.T, first).all()
    pays = leading_to(operator.weights.T, closed & (mrp.reward != 0))
    stays = operator.diagonal == 0
    return closed & ~pays & ~irreducible, stays & pays & ~irreducible


def acting_chain(mdp: MDP, policy: Any = None) -> MRP:
    """The chain of a policy, by default the uniform one, which pays wherever one of its actions does.

    Rewards that cancel in the mean still matter to a learner of another policy, so these are sizes.
    """
    reward = numpy_if_concrete(mdp.reward)
    xp: Any = jnp if is_traced((reward, policy)) else np
    allowed = xp.isfinite(reward)
    policy = allowed / allowed.sum(axis=1, keepdims=True) if policy is None else policy
    taken = policy > 0 if policy.ndim == 2 else policy[:, None] == np.arange(mdp.num_actions)
    return mdp.under(policy).replace(reward=xp.where(taken & allowed, abs(reward), 0).sum(axis=1))


def read_start(start: Any, num_states: int, name: str = "start") -> jax.Array:
    """A distribution [S], from one or from a state's index."""
    return put(read_distribution(start, name, num_states))


def long_run_shares(mrp: MRP, structure: Structure, start: Any = None, throw: bool = True) -> np.ndarray:
    """`stationary_distribution` in float64. Without `throw`, it need not be proved."""
    size = mrp.num_states
    start = np.full(size, 1 / size) if start is None else read_distribution(start, "start", size)
    stops = structure.settled | structure.absorbing
    # One more state stands for the time between episodes.
    moves = sp.diags_array(1.0 - stops) @ mrp.to_scipy()
    ends = np.where(stops, 1, mrp.dynamics.termination.exact())
    chain = sp.block_array(
        [[moves, sp.csr_array(ends[:, None])], [sp.csr_array(start[None]), None]], format="csr"
    )
    chain.eliminate_zeros()
    reached = np.sort(breadth_first_order(chain, size, return_predecessors=False))
    chain = chain[reached][:, reached] if reached.size <= size else chain
    graph = HostMatrix(chain)
    examples = np.unique(graph.components, return_index=True)[1][
        closed_components(graph, np.zeros(reached.size, bool))
    ]
    if len(examples) > 1:
        first, second = np.sort(reached[examples])[:2]
        raise ValueError(
            f"The chain has no single stationary distribution: states {first} and {second} never "
            "reach each other. Give a distribution, or a start that reaches only one of them."
        )
    shares = np.zeros(size + 1)
    with jax.enable_x64(True), jax.core.eval_context():
        shares[reached] = stationary.stationary_distribution(
            MRP(chain, np.zeros(reached.size), 1), throw=throw
        ).value
    shares = np.maximum(shares[:size], 0)
    return shares / shares.sum()


def stationary_distribution(mrp: MRP, start: Any = None) -> jax.Array:
    """The long-run share of its steps that `simulator(mrp, start=start)` takes from each state.

    Args:
        mrp: a concrete chain, whose episodes may end.
        start: a state or a distribution [S], where episodes begin. By default they begin uniformly.

    Returns:
        The shares, [S].

    Examples:
        >>> print(td.stationary_distribution(mg.MRP([[0, 1], [0, 0]], [1, 1], 1, substochastic=True), 0))
        [0.5 0.5]
    """
    require_mrp(mrp)
    if is_traced((mrp.dynamics.table, start)):
        raise TypeError("The stationary distribution is found on the host, so the chain cannot be traced.")
    return put(long_run_shares(mrp, find_structure(mrp), start))
