"""The promise itself, on random models, against exact arithmetic on the float64 input.

Each state's error is within its bound, and a model with a finite answer converges. `MGJAX_EXAMPLES` sets the
number of cases of each test, in each mode and for each method. 2,900 gives over 100,000 in all.
"""

import decimal
import functools
import os
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.sparse as sp

import mgjax as mg
from mgjax._linear import choice
from tests.references import exact_optimum, exact_rows, exact_value

EXAMPLES = int(os.environ.get("MGJAX_EXAMPLES", 12))
DISCOUNTS = [0, 0.5, 0.99, 0.9999, 0.999999, 1 - 1e-9, 1, "per state"]


def draw_model(rng, pattern, discounts=DISCOUNTS, endings=1.0):
    """Cutting entries makes it reducible, periodic or absorbing, while the layout stays the same."""
    entries, (num_rows, size) = sp.coo_array(pattern), pattern.shape
    # How many powers of ten the probabilities and the rewards span.
    spread, cut, ending = (
        rng.choice([0, 3, 12]),
        rng.choice([0, 0.2, 0.7]),
        endings * rng.choice([0, 0.2, 0.7]),
    )
    weights = 10 ** (-spread * rng.random(entries.nnz)) * (rng.random(entries.nnz) >= cut)
    own = entries.col == entries.row // (num_rows // size)
    weights[own] += np.bincount(entries.row, weights, num_rows) == 0
    absorbing = np.bincount(entries.row, weights * ~own, num_rows) == 0
    kept = np.where(rng.random(num_rows) < ending, rng.choice([0, 0.5, 0.999, 1 - 1e-11], num_rows), 1)
    weights *= (kept / np.bincount(entries.row, weights))[entries.row]
    reward = rng.choice([[-1, 1], [-1, -1], [1, 1]][rng.integers(3)], num_rows) * 10 ** (
        -spread * rng.random(num_rows)
    )
    reward *= (rng.random(num_rows) >= rng.choice([0, 0.9, 0.99])) & ~(absorbing & (rng.random() < 0.8))
    reward *= 10.0 ** rng.integers(-30, 20) / (abs(reward).max() or 1)
    discount = discounts[rng.integers(len(discounts))]
    discount = rng.choice([0, 0.9, 1 - 1e-7, 1], size) if discount == "per state" else discount
    return sp.coo_array((weights, entries.coords), shape=pattern.shape), reward, discount


def cases(test_seed, count=EXAMPLES):
    with decimal.localcontext(prec=160, Emin=-(10**6)):
        for seed in range(count):
            print("case", seed)
            yield np.random.default_rng([test_seed, seed])


def check(solution, truth, scale, norm=max, must_converge=True):
    """The bounds are true, `converged` means what it says, and it holds if float64 can prove the answer."""
    if truth is None:
        assert not solution.converged
        return
    limits, finite = np.finfo(solution.value.dtype), [entry != -np.inf for entry in truth]
    value, bounds = (np.asarray(part, float) for part in (solution.value, solution.state_bounds))
    truth, scale = ([Fraction(entry) for entry in np.array(part, object)[finite]] for part in (truth, scale))
    if not truth:
        return
    size = norm(map(abs, truth))
    # Nothing can be proved relative to an answer that the dtype cannot hold, or in which the rewards cancel.
    provable = (
        size == norm(scale) == 0
        or max(Fraction(float(limits.tiny)), norm(scale) / 10**6) < size < float(limits.max) / 2
    )
    assert solution.converged or not (must_converge and provable)
    if not np.isfinite(solution.error_bound):
        assert not solution.converged
        return
    np.testing.assert_array_equal(value != -np.inf, finite)
    errors = [abs(Fraction(ours) - theirs) for ours, theirs in zip(value[finite], truth, strict=True)]
    slack = Fraction(1, 10**100)  # the reference's own precision
    assert norm(errors) <= Fraction(float(solution.error_bound)) + slack * size
    for error, bound, own in zip(errors, map(Fraction, bounds[finite]), scale, strict=True):
        assert error <= bound + slack * own
        assert not solution.converged or bound <= max(own, Fraction(float(limits.tiny))) / 999
    assert not solution.converged or float(solution.error_bound) <= 1e-6 * float(norm(abs(value[finite])))


def check_chain(solve, transition, reward, discount, transposed=False, **options):
    rows = exact_rows(transition, discount)
    reward = abs(reward) if transposed else reward
    truth, scale = (exact_value(rows, part, transposed) for part in (reward, abs(reward)))
    solution = solve(mg.MRP(transition, reward, discount, substochastic=True), reward)
    check(solution, truth, scale, sum if transposed else max, **options)
    if reward.min() >= 0 or reward.max() <= 0:
        assert (np.sign(reward.sum()) * np.asarray(solution.value) >= 0).all()
    return solution


def evaluate(mrp, _, hierarchy=None, **options):
    return mg.evaluate(mrp, hierarchy, throw=False, **options)


def occupancy(mrp, start):
    return mg.occupancy(mrp, start, throw=False)


def test_small_chains(mode):
    for rng in cases(0, 4 * EXAMPLES):
        model = draw_model(rng, np.ones((rng.choice([1, 2, 5, 9]),) * 2))
        check_chain(evaluate, *model)
        check_chain(occupancy, *model, transposed=True)


def band(size):
    return sp.diags_array([1.0] * 5, offsets=[-4, -1, 0, 1, 4], shape=(size, size), format="csr")


def stages(size):
    """Groups of three states, each of which leads on to a later group."""
    return sp.kron(sp.eye_array(size // 3), np.ones((3, 3))) + sp.eye_array(size, k=5)


def only(method):
    """Prices that make the choice take this method first. All that may follow it stays as it is."""

    def price(structure, *arguments):
        original(structure, *arguments)
        structure.dense_cost = 0 if method == "dense LU" else np.inf
        structure.band = structure.band if method == "banded LU" else (np.inf, 0, 0)
        structure.components = structure.components if method == "components" else (np.inf, None)
        structure.relaxes_fast = method == "Krylov"
        if method in ("Krylov", "multigrid"):
            structure.multigrid_cost = 0

    original = choice.Structure.__init__
    return price


@pytest.mark.parametrize(
    "method", ["dense LU", "banded LU", "components", "sparse LU", "Krylov", "multigrid", "elimination"]
)
def test_each_method_on_the_host(mode, method, monkeypatch):
    monkeypatch.setattr(choice.Structure, "__init__", only(method))
    monkeypatch.setattr(choice, "HOST_PLAN", choice.Plan(20, 0.2, 3.0, reusable=False))
    if method == "elimination":
        monkeypatch.setattr(choice, "_own_candidates", lambda *_: ())
    ran = []
    for index, rng in enumerate(cases(1)):
        model = draw_model(rng, (stages if method == "components" else band)(150), endings=0.1)
        ran.append(
            check_chain(occupancy if index % 3 == 2 else evaluate, *model, transposed=index % 3 == 2).method
        )
    assert ran.count(method) >= len(ran) / 4


@functools.cache
def compiled_solver(mode, method, throw):
    """One program for all cases. Without `throw` the host cannot take over."""
    pattern, hierarchy = band(200 if method == "multigrid" else 12), None
    if method == "multigrid":
        hierarchy = mg.build_hierarchy(
            mg.MRP(sp.diags_array(1 / pattern.sum(axis=1)) @ pattern, np.zeros(200), 0.999)
        )
        assert len(hierarchy.levels) > 1
    program = jax.jit(lambda mrp, limit: mg.evaluate(mrp, hierarchy, max_cycles=limit, throw=throw))
    # With a discount for each state, and one that is 1, every model has the same tree structure.
    return pattern, lambda mrp, _, limit=10**6: program(mrp, limit)


def per_state(discount, size):
    return np.append(np.broadcast_to(discount, size)[1:], 1)


@pytest.mark.parametrize("method", ["dense LU", "multigrid"])
@pytest.mark.usefixtures("optimised")
def test_each_method_compiled(mode, optimised, method):
    pattern, solve = compiled_solver(mode, method, False)
    _, solve_or_raise = compiled_solver(mode, method, True)
    unaided = 0
    for rng in cases(2):
        transition, reward, discount = draw_model(rng, pattern, endings=0.1)
        model = transition, reward, per_state(discount, reward.size)
        check_chain(functools.partial(solve, limit=rng.choice([2, 12])), *model, must_converge=False)
        unaided += bool(check_chain(solve, *model, must_converge=False).converged)
        if evaluate(mg.MRP(*model, substochastic=True), None).converged:
            check_chain(solve_or_raise, *model)
    assert unaided >= EXAMPLES / 3


def own_rows(rows, policy):
    return [rows[state * (len(rows) // len(policy)) + action] for state, action in enumerate(policy.tolist())]


def check_control(solve, transition, reward, discount, **options):
    reward = reward.reshape(transition.shape[1], -1)
    best = solve(mg.MDP(transition, reward, discount, substochastic=True))
    rows = exact_rows(transition, discount)
    truth, tied = exact_optimum(rows, reward, np.asarray(best.policy))
    scale = truth and exact_value(own_rows(rows, best.policy), abs(reward[range(len(truth)), best.policy]))
    if truth and (scale is None or (tied.sum(axis=1) > 1).any()) and reward.min() < 0 < reward.max():
        # Where rewards cancel in one of two tied actions, the larger scale counts.
        scale = exact_optimum(rows, np.where(tied, abs(reward), -np.inf), tied.argmax(axis=1), limit=np.inf)[
            0
        ]
    scale = scale or (truth and [abs(entry) for entry in truth])
    check(best, truth, scale, **options)
    if best.converged:
        chain = own_rows(rows, best.policy)
        earned = exact_optimum(chain, reward[range(len(chain)), best.policy][:, None], [0] * len(chain))[0]
        check(best, earned, scale)
    return best


def test_small_decision_processes(mode):
    for index, rng in enumerate(cases(3, 2 * EXAMPLES)):
        size, num_actions = rng.choice([1, 2, 4]), rng.choice([1, 2, 3])
        transition, reward, discount = draw_model(rng, np.ones((size * num_actions, size)))
        sweeps = index % 4 == 3
        solve = functools.partial(
            mg.value_iteration if sweeps else mg.policy_iteration, throw=False, max_iterations=300
        )
        check_control(
            solve, transition, reward, discount, must_converge=not sweeps or np.max(discount) <= 0.5
        )


def two_bands(size):
    return band(size)[np.arange(2 * size) // 2]


@pytest.mark.parametrize("seed", [117, 741], ids=["a loop that pays very seldom", "all tie for 1e9 steps"])
def test_rare_kinds_of_control(seed):
    model = draw_model(np.random.default_rng([4, seed]), two_bands(200), endings=0.1)
    with decimal.localcontext(prec=160, Emin=-(10**6)):
        check_control(functools.partial(mg.policy_iteration, throw=False), *model)


def test_control_on_hundreds_of_states(mode):
    for rng in cases(4, EXAMPLES // 2):
        check_control(
            functools.partial(mg.policy_iteration, throw=False), *draw_model(rng, two_bands(200), endings=0.1)
        )


@pytest.mark.parametrize("method", ["dense LU", "multigrid"])
@pytest.mark.usefixtures("optimised")
def test_control_compiled(mode, optimised, method):
    pattern = two_bands(200 if method == "multigrid" else 12)
    size, hierarchy = pattern.shape[1], None
    if method == "multigrid":
        hierarchy = mg.build_hierarchy(
            mg.MRP(sp.diags_array(1 / band(size).sum(axis=1)) @ band(size), np.zeros(size), 0.999)
        )
    program = jax.jit(lambda mdp: mg.policy_iteration(mdp, hierarchy))
    for rng in cases(5, EXAMPLES // 2):
        transition, reward, discount = draw_model(rng, pattern, [0, 0.5, 0.99, 0.9999], endings=0.1)
        model = mg.MDP(transition, reward.reshape(size, 2), discount, substochastic=True)
        if mg.policy_iteration(model, throw=False).converged:
            check_control(program, transition, reward, discount)
