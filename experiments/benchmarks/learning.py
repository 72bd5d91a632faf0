"""`td.run` beside the plain vmap-of-scan form of each learner.

Both sides draw their own samples and record ten times. Each peer is first checked to give mgjax's
weights on one seed's transitions. Times are the best of a few runs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks import learning_peers as peers
from experiments.benchmarks.timing import Row, warm
from mgjax import problems, td

NUM_RECORDS = 10
PLAIN = "vmap of scan, rlax"


class World(NamedTuple):
    """One process twice: as a simulator, and as the peer's `reset(key)` and `move(state, uniform)`."""

    simulator: object
    reset: Callable
    move: Callable
    discount: float


class Case(NamedTuple):
    name: str
    learner: td.Learner
    peer: peers.Peer
    world: World
    transitions: int  # in all, for about a tenth of a second


def walk(size: int) -> World:
    mrp = problems.random_walk(size)
    here, shares = np.arange(size), td.stationary_distribution(mrp)
    successors = jnp.asarray(np.c_[abs(here - 1), size - 1 - abs(size - 2 - here)])

    def move(state, uniform):
        return mrp.reward[state], successors[state, (uniform < 0.5).astype(int)]

    return World(
        td.simulator(mrp), lambda key: jax.random.choice(key, size, p=shares), move, 0.5 ** (1 / size)
    )


def plane() -> World:
    """Steps in random directions on the unit square, each paid its first coordinate."""

    def reset(key):
        return jax.random.uniform(key, (2,))

    def move(point, uniform):
        return point[0], jnp.clip(point + 0.05 * jnp.sin(2 * np.pi * (uniform + jnp.array([0, 0.25]))), 0, 1)

    def step(key, point):
        reward, point = move(point, jax.random.uniform(key))
        return point, point, reward, False, False

    return World(td.function_simulator(lambda key: (reset(key),) * 2, step, 0.99), reset, move, 0.99)


def tiles(point):
    """Eight tilings of 8 × 8 tiles on the unit square."""
    tiling = jnp.arange(8)
    cells = (8 * point + tiling[:, None] * jnp.array([1, 3]) % 8 / 8).astype(int)
    return 81 * tiling + 9 * cells[:, 0] + cells[:, 1]


def to_finest(interpolators, size: int) -> list[np.ndarray]:
    matrices = (np.asarray(matrix.todense()) for matrix in interpolators)
    return list(accumulate(matrices, np.matmul, initial=np.eye(size, dtype=np.float32)))


def stacked(interpolators, size: int) -> np.ndarray:
    return np.hstack(to_finest(interpolators, size))


def cases() -> Iterator[Case]:
    world, features = walk(256), td.tabular(256)
    pairs, linear = td.grid_interpolators(256, 6, aggregation=True), td.grid_interpolators(256)
    stack, discount = stacked(pairs, 256), world.discount
    columns = peers.indexed(stack)[0]

    def flat(step_size, decay=0.0):
        return peers.linear_td(lambda state: state, 256, discount, lambda t: step_size, decay)

    def multigrid(step_size, decay=0.0):
        return peers.linear_td(lambda state: columns[state], 504, discount, step_size, decay, stack)

    def v_cycle(t):
        return 0.1 * (jnp.arange(6) == 5 - abs(5 - t // 500 % 10))

    simultaneous = td.SimultaneousMultigridTD
    yield Case("TD(0)", td.TD(features, 0.1), flat(0.1), world, 4_000_000)
    yield Case("S-MGTD(0)", simultaneous(features, pairs, 0.02), multigrid(lambda t: 0.02), world, 3_000_000)
    yield Case("TD(0.9)", td.TD(features, 0.02, 0.9), flat(0.02, 0.9), world, 1_000_000)
    yield Case(
        "S-MGTD(0.9)",
        simultaneous(features, pairs, 0.002, 0.9),
        multigrid(lambda t: 0.002, 0.9),
        world,
        1_000_000,
    )
    yield Case(
        "adaptive S-MGTD",
        simultaneous(features, linear),
        peers.adaptive(stacked(linear, 256), discount),
        world,
        500_000,
    )
    yield Case(
        "LB-MGTD(0)",
        td.LevelBasedMultigridTD(features, pairs, 0.1, phase_steps=500),
        multigrid(v_cycle),
        world,
        1_000_000,
    )
    yield Case(
        "Algorithm 5.3",
        td.PreconditionedTD(features, pairs, 0.02),
        peers.preconditioned(stack, discount, 0.02),
        world,
        1_000_000,
    )
    online = td.TrueOnlineTD(features, 0.02, 0.9)
    yield Case("true online TD(0.9)", online, peers.true_online(256, discount, 0.02, 0.9), world, 1_000_000)
    yield Case("TDC", td.TDC(features, 0.1), peers.gradient_td(256, discount, 0.1), world, 3_000_000)
    emphatic = td.EmphaticTD(features, 0.001)
    yield Case("emphatic TD(0)", emphatic, peers.emphatic(256, discount, 0.001), world, 4_000_000)
    coded = td.TD(td.tile_coding([0, 0], [1, 1]), 0.01)
    yield Case(
        "TD(0), tile coding", coded, peers.linear_td(tiles, 648, 0.99, lambda t: 0.01), plane(), 1_000_000
    )

    world, features = walk(32), td.tabular(32)
    yield Case(
        "LSTD, 32 features",
        td.LSTD(features, regularization=0.1),
        peers.lstd(32, world.discount, 0.1),
        world,
        4_000_000,
    )
    recursive = td.RecursiveLSTD(features, regularization=0.1)
    yield Case(
        "RLS-TD, 32 features", recursive, peers.recursive_lstd(32, world.discount, 0.1), world, 400_000
    )
    yield Case("LSPE, 32 features", td.LSPE(features, 1.0), peers.lspe(32, world.discount, 1), world, 200_000)

    world, matrix = walk(256), np.random.default_rng(0).normal(size=(256, 32))
    peer = peers.dense_recursive_lstd(matrix, world.discount, 1)
    yield Case("RLS-TD, 32 dense features", td.RecursiveLSTD(matrix, regularization=1), peer, world, 200_000)


def row(name: str, num_seeds: int, num_steps: int, ours: Callable, theirs: Callable, repeats: int) -> Row:
    (seconds, compiling, _), peer_seconds = warm(ours, repeats), warm(theirs, repeats)[0]
    note = f"{seconds / num_seeds / num_steps * 1e9:.0f} ns a transition"
    return Row("td.run", f"{name}, {num_seeds} seeds", PLAIN, peer_seconds, seconds, compiling, note)


def compare(case: Case, num_seeds: int, repeats: int, also_in_bulk: bool) -> Iterator[Row]:
    key, world = jax.random.key(0), case.world
    # With few seeds the peer is several times slower, so it gets fewer transitions.
    every = max(50, case.transitions // max(num_seeds, 20) // NUM_RECORDS)
    num_steps, keys = every * NUM_RECORDS, jax.random.split(key, num_seeds)

    def ours():
        return td.run(key, case.learner, world.simulator, num_steps, num_seeds, every)[1]

    def theirs(in_bulk):
        program = peers.over_seeds(case.peer, world.reset, world.move, num_steps, NUM_RECORDS, in_bulk)
        return lambda: program(keys)

    result = row(case.name, num_seeds, num_steps, ours, theirs(False), repeats)
    expected = peers.on_samples(case.peer, td.sample(key, world.simulator, every))
    np.testing.assert_allclose(
        ours()[0, 0], expected, atol=5e-3 * float(abs(expected).max()), err_msg=case.name
    )
    if also_in_bulk:
        result.note += (
            f"; {warm(theirs(True), repeats)[0] / result.seconds:.1f}× a peer that draws its noise in bulk"
        )
    yield result


def compare_q(num_seeds: int, repeats: int) -> Row:
    key, num_steps = jax.random.key(0), max(5000, 1_000_000 // num_seeds)
    models, interpolators = problems.corridor_levels(16, 3)
    learner = td.MultigridQ(models, interpolators, 0.5, 0.3, phase_steps=50, rescale=False)
    matrices, keys = [matrix.todense() for matrix in interpolators], jax.random.split(key, num_seeds)
    program = peers.multigrid_q(16, 0.9, matrices, [num_steps - 100, 50, 50], 0.5, 0.3)

    def ours():
        return td.run(key, learner, learner.simulator, num_steps, num_seeds)[1][:, -1]

    result = row("multigrid Q", num_seeds, num_steps, ours, lambda: program(keys), repeats)
    for tables in ours(), program(keys):
        np.testing.assert_allclose(tables[:, 1::2].mean(axis=0), 0.9 ** np.arange(15, -1, -1), atol=1e-3)
    return result


def compare_acting(num_seeds: int, repeats: int) -> Iterator[Row]:
    """The two sides draw other samples, so they are checked to learn the same in the mean."""
    key, num_steps = jax.random.key(0), max(4000, 250_000 // num_seeds)
    rooms, keys = problems.slippery_rooms(11, 0.99), jax.random.split(key, num_seeds)
    size, simulator = rooms.num_states, td.simulator(rooms)
    features, levels = td.tabular(size), td.build_interpolators(rooms.under(np.full((size, 4), 0.25)))
    peer = partial(peers.acting, rooms, num_steps, 0.3)
    for name, learner, program in [
        ("Q-learning", td.QLearning(features, 4, 0.3), peer()),
        ("Q(0.8)", td.QLearning(features, 4, 0.3, trace_decay=0.8), peer(0.8)),
        ("Sarsa", td.Sarsa(features, 4, 0.3), peer(sarsa=True)),
        ("Sarsa(0.5)", td.Sarsa(features, 4, 0.3, trace_decay=0.5), peer(0.5, sarsa=True)),
        ("untuned Q-learning", td.QLearning(features, 4, None, levels), peer(blocks=to_finest(levels, size))),
    ]:

        def ours(learner=learner):
            return td.run(key, learner, simulator, num_steps, num_seeds)[1]

        yield row(name, num_seeds, num_steps, ours, partial(program, keys), repeats)
        np.testing.assert_allclose(ours().mean(), program(keys).mean(), rtol=0.05, err_msg=name)


def measure(quick: bool) -> list[Row]:
    """The quick form gives TD(0) and S-MGTD(0) both numbers of seeds, and the other learners the larger."""
    rows, repeats = [], 1 if quick else 2
    for case in cases():
        headline = case.name in ("TD(0)", "S-MGTD(0)")
        for num_seeds in (5, 512) if headline or not quick else (512,):
            rows += compare(case, num_seeds, repeats, headline and not quick)
    for num_seeds in (512,) if quick else (5, 512):
        rows += [compare_q(num_seeds, repeats), *compare_acting(num_seeds, repeats)]
    return rows
