"""The promise itself: on any model, the true error is within the bound, or the solve says that it failed.

`MGJAX_EXAMPLES=1700 pytest tests/planning/test_properties.py` runs 10,200 cases.
"""

import decimal
import functools
import itertools
import os
from fractions import Fraction

import numpy as np
import scipy.sparse as sp
from hypothesis import HealthCheck, Phase, event, given, settings
from hypothesis import strategies as st

import mgjax as mg
from tests.references import exact_value, stored_rows

sampled = settings(
    max_examples=int(os.environ.get("MGJAX_EXAMPLES", 40)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # a seed has nothing to shrink
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
seeds = st.integers(0, 2**32)
discounts = st.sampled_from([0, 0.5, 0.99, 0.9999, 0.999999, 1 - 1e-9, 1, "per state"])
# How many powers of ten the probabilities and the rewards span, and the largest reward's.
spreads, magnitudes = st.sampled_from([0, 3, 12]), st.integers(-30, 30)
shares = st.sampled_from([0, 0.2, 0.7])


def draw_model(rng, pattern, discount, spread, magnitude, cut, ending):
    """Cutting entries makes it reducible, periodic or absorbing, while the layout stays the same."""
    entries = sp.coo_array(pattern)
    num_rows, size = pattern.shape
    weights = 10 ** (-spread * rng.random(entries.nnz)) * (rng.random(entries.nnz) >= cut)
    own = entries.col == entries.row // (num_rows // size)
    weights[own] += np.bincount(entries.row, weights, num_rows) == 0
    absorbing = np.bincount(entries.row, weights * ~own, num_rows) == 0
    kept = np.where(rng.random(num_rows) < ending, rng.choice([0, 0.5, 0.999], num_rows), 1)
    weights *= (kept / np.bincount(entries.row, weights))[entries.row]
    reward = rng.choice([-1, 1] if rng.random() < 0.5 else [-1], num_rows) * 10 ** (
        -spread * rng.random(num_rows)
    )
    reward *= (rng.random(num_rows) >= rng.choice([0, 0.9])) & ~(absorbing & (rng.random() < 0.8))
    reward *= 10.0**magnitude / (abs(reward).max() or 1)
    reward[abs(reward) < 1e-37] = 0
    discount = rng.choice([0, 0.9, 1 - 1e-7, 1], size) if discount == "per state" else discount
    return sp.coo_array((weights, entries.coords), shape=pattern.shape), reward, discount


def check(solution, truth, norm=max):
    """Whether it converged, having checked that the bound is true and that `converged` means what it says."""
    event(f"converged: {bool(solution.converged)}, finite: {truth is not None}")
    if truth is None or not np.isfinite(solution.error_bound):
        assert not solution.converged
        return False
    value = [Fraction(entry) for entry in np.asarray(solution.value, float)]
    error = norm(abs(ours - Fraction(theirs)) for ours, theirs in zip(value, truth, strict=True))
    assert error <= Fraction(float(solution.error_bound))
    assert not solution.converged or float(solution.error_bound) <= 1e-6 * norm(map(abs, value))
    return bool(solution.converged)


@sampled
@given(seeds, st.sampled_from([1, 5]), discounts, spreads, magnitudes, shares, shares)
def test_small_chains(mode, seed, size, discount, spread, magnitude, cut, ending):
    rng = np.random.default_rng(seed)
    mrp = mg.MRP(
        *draw_model(rng, np.ones((size, size)), discount, spread, magnitude, cut, ending), substochastic=True
    )
    rows = stored_rows(mrp)
    truth = exact_value(rows, mrp.reward)
    converged = check(mg.evaluate(mrp, throw=False), truth)
    assert converged or discount not in (0, 0.5, 0.99, 0.9999, 0.999999)

    columns = [exact_value(rows, np.eye(size)[state]) for state in range(size)]
    if None not in columns:
        check(mg.occupancy(mrp, np.eye(size)[0], throw=False), [column[0] for column in columns], sum)


@functools.cache
def strip(mode):
    """A band of 600 states, narrow enough for the reference, and a hierarchy of several levels for it."""
    band = sp.diags_array([1.0] * 5, offsets=[-4, -1, 0, 1, 4], shape=(600, 600))
    hierarchy = mg.build_hierarchy(mg.MRP(sp.diags_array(1 / band.sum(axis=1)) @ band, np.zeros(600), 0.999))
    assert len(hierarchy.levels) > 1
    return band, hierarchy


@sampled
@given(seeds, discounts, spreads, magnitudes, shares, shares, st.sampled_from([2, 12, 30]))
def test_chains_by_multigrid(mode, optimised, seed, discount, spread, magnitude, cut, ending, max_cycles):
    pattern, hierarchy = strip(mode)
    mrp = mg.MRP(
        *draw_model(np.random.default_rng(seed), pattern, discount, spread, magnitude, cut, ending / 10),
        substochastic=True,
    )
    with decimal.localcontext(prec=80):
        truth = exact_value(
            stored_rows(mrp),
            np.asarray(mrp.reward),
            lambda x: decimal.Decimal(Fraction(x).numerator) / Fraction(x).denominator,
        )
    check(mg.evaluate(mrp, hierarchy, max_cycles=max_cycles, throw=False), truth)


@sampled
@given(seeds, discounts, spreads, magnitudes, shares, shares, st.booleans())
def test_control(mode, seed, discount, spread, magnitude, cut, ending, sweeps):
    transition, reward, discount = draw_model(
        np.random.default_rng(seed), np.ones((8, 4)), discount, spread, magnitude, cut, ending
    )
    mdp = mg.MDP(transition.toarray(), reward.reshape(4, 2), discount, substochastic=True)
    rows, paid = stored_rows(mdp), np.asarray(mdp.reward)
    values = {
        policy: exact_value(
            [rows[2 * state + action] for state, action in enumerate(policy)], paid[range(4), policy]
        )
        for policy in itertools.product(range(2), repeat=4)
    }
    finite = [value for value in values.values() if value is not None]
    best = (mg.value_iteration if sweeps else mg.policy_iteration)(mdp, max_iterations=300, throw=False)
    if check(best, [max(column) for column in zip(*finite, strict=True)] or None):
        check(best, values[tuple(best.policy.tolist())])
    else:
        # No float32 number is small enough to be the bound of so small a value.
        too_small = 1e-6 * float(abs(best.value).max()) < 2 * np.finfo(mode).tiny
        assert sweeps or too_small or np.max(discount) > 0.999999
