"""Runs: their seeds, records, continuation, transformations, failures and compiled form."""

import os
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mgjax as mg
from mgjax import problems, td
from mgjax.td._loops import advance, segments, spread

SIZE = 16


@pytest.fixture
def walk():
    return td.simulator(problems.random_walk(SIZE))


def multigrid(step_size=None, trace_decay=0.0):
    return td.SimultaneousMultigridTD(
        td.tabular(SIZE), td.grid_interpolators(SIZE, 3), step_size, trace_decay
    )


def test_a_seed_depends_on_the_key_and_its_number_alone(key, walk, plain):
    learner = td.TD(td.tabular(SIZE), 0.1)
    state, history = td.run(key, learner, walk, 230, 3, record_every=50)
    assert history.shape == (3, 4, SIZE)
    transitions = td.sample(key, walk, 230, 2)
    expected = plain.td(jax.tree.map(lambda leaf: leaf[1], transitions), np.eye(SIZE), lambda _: 0.1, 0)
    assert_allclose(history[1], expected[49::50], atol=1e-5)
    assert_allclose(learner.weights(state)[1], expected[-1], atol=1e-5)
    assert_array_equal(td.run(key, learner, walk, 230, record_every=50)[1], history[0])
    assert not np.allclose(history[0], history[1])


def test_continuing_threads_summaries_and_a_progress_bar_change_nothing(key, walk, capsys):
    pytest.importorskip("tqdm")
    learner = td.TD(td.tabular(SIZE), lambda step: 10 / (100.0 + step), 0.5)
    # 4099 is prime, so each record has a short last chunk; and the run is long enough to use threads.
    _, whole = td.run(key, learner, walk, 4099 * 34, 3, 4099)
    state, first = td.run(key, learner, walk, 4099, 3, 4099)
    _, second = td.run(key, learner, walk, 4099, state=state)
    assert_array_equal(np.concatenate([first, second], axis=1), whole[:, :2])
    _, summary = td.run(
        key, learner, walk, 8198, 3, 4099, record=lambda weights: {"end": weights[0]}, progress=True
    )
    assert_allclose(summary["end"], whole[:, :2, 0], rtol=1e-6)
    assert "100%" in capsys.readouterr().err


def test_jit_vmap_and_grad_of_a_run(key, x64):
    walk = td.simulator(problems.random_walk(SIZE))

    def loss(step_size, key):
        return (td.run(key, multigrid(step_size), walk, 200, 2)[1] ** 2).sum()

    keys, steps = jax.random.split(key, 2), 0.05 + np.array([-1e-6, 0, 1e-6])
    values = jax.jit(jax.vmap(jax.vmap(loss, (0, None)), (None, 0)))(steps, keys)
    value, slope = jax.value_and_grad(loss)(0.05, keys[1])
    assert_allclose(value, values[1, 1], rtol=1e-12)
    assert_allclose(slope, (values[1, 2] - values[1, 0]) / 2e-6, rtol=1e-6)


def test_a_schedule_may_close_over_a_tracer(key, walk):
    def last(rate):
        return td.run(key, td.TD(td.tabular(SIZE), lambda step: rate), walk, 200_000, 3)[1]

    assert_allclose(jax.vmap(last)(jnp.array([0.01, 0.02]))[1], last(0.02), rtol=1e-5)


def test_replay_and_sample_under_jit_and_vmap(key, walk):
    learner = td.TD(td.tabular(SIZE), 0.1)
    keys = jax.random.split(key, 2)
    replayed = jax.jit(jax.vmap(lambda key: td.replay(learner, td.sample(key, walk, 100), 50)[1]))(keys)
    assert_allclose(replayed[1], td.run(keys[1], learner, walk, 100, record_every=50)[1], atol=1e-6)


def test_divergence_is_reported(key, mode):
    walk = td.simulator(problems.random_walk(SIZE))

    def run(step_size, throw=True):
        return td.run(key, td.TD(td.tabular(SIZE), step_size), walk, 1000, 2, throw=throw)

    with pytest.raises(RuntimeError, match="diverged: 2 of 2 seeds"):
        run(5.0)
    steps = jnp.array([0.1, 5.0])
    with pytest.raises(Exception, match="diverged"):
        jax.jit(jax.vmap(run))(steps)[1].block_until_ready()
    assert_array_equal(jax.vmap(partial(run, throw=False))(steps)[0].diverged, [[False] * 2, [True] * 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_steps": 10**9, "num_seeds": 1000, "record_every": 1}, "history of .* GiB.*record="),
        ({"num_steps": 2**31}, "int32"),
        ({"num_seeds": 10**9}, "fewer seeds"),
        ({"num_steps": 10.5}, "num_steps must be a whole number"),
        ({"record_every": 11}, "no record"),
        ({"learner": td.TD(td.tabular(3), 0.1)}, "16 states, but the features are for 3"),
        ({"state": td.TD(td.tabular(3), 0.1).init()}, "this learner's init"),
        ({"devices": []}, "devices is empty"),
    ],
)
def test_bad_jobs_are_refused(key, walk, options, message):
    job = {"learner": td.TD(td.tabular(SIZE), 0.1), "simulator": walk, "num_steps": 10} | options
    with pytest.raises(ValueError, match=message):
        td.run(key, **job)


def test_recorded_transitions_are_checked():
    with pytest.raises(ValueError, match=r"reward must be finite, but is nan at .*1"):
        td.Transition([0, 1], [0, np.nan], 0.9, [1, 0])
    with pytest.raises(ValueError, match=r"discount must be finite and lie in \[0, 1\], but is 1.01"):
        td.Transition(0, 0, 1.01, 1)
    with pytest.raises(ValueError, match="next_observation must begin with the reward's shape"):
        td.Transition([0, 1], [0, 0], 0.9, [1])
    learner = td.TD(td.tabular(2), 1.0)
    with pytest.raises(ValueError, match="next_observation must be a state from 0 to 1, but is 2"):
        td.replay(learner, td.Transition([0, 1], [0, 1], 0.9, [1, 2]))
    # After a termination the next observation may be anything.
    assert_allclose(td.replay(learner, td.Transition([1, 0], [1, 0], [0, 0.9], [-7, 1]))[1], [[0.9, 1]])


def hot_loop(learner, simulator):
    """The compiled text of every loop body inside the native function."""
    arguments = np.arange(4, dtype=np.int32), jax.random.key(0), learner, simulator, None, None
    text = advance.advance.lower(*arguments, advance.Plan(1000, 500)).compile().as_text()
    computations = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", text, re.S | re.M))
    (native,) = set(
        re.findall(r'to_apply=%([^\s,]+), frontend_attributes=\{inlineable="false",xla_cpu_small_call', text)
    )

    def bodies(name, inside):
        yield computations[name] if inside else ""
        for kind, inner in re.findall(r"(body|to_apply)=%([^\s,]+)", computations[name]):
            yield from bodies(inner, inside or kind == "body")

    return "".join(bodies(native, False))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the CPU's form")
@pytest.mark.parametrize("name", ["td", "given", "adaptive", "level_based"])
def test_the_hot_loop_is_native_and_only_updates_weights_in_place(optimised, name):
    """So a step with λ = 0 costs O(active features), however many features there are."""
    size = 5003
    features, levels = td.tabular(size), td.grid_interpolators(size, 4)
    learner = {
        "td": lambda: td.TD(features, 0.1),
        "given": lambda: td.SimultaneousMultigridTD(features, levels, 0.1),
        "adaptive": lambda: td.SimultaneousMultigridTD(features, levels),
        "level_based": lambda: td.LevelBasedMultigridTD(features, levels, 0.1),
    }[name]()
    body = hot_loop(learner, td.simulator(problems.random_walk(size), start=0))
    large = re.findall(r"%(\S+) = \w+\[(?:\d+,)*\d{4,}[\],]\S* ([\w-]+)\(", body)
    computed = [
        name for name, operation in large if operation not in ("parameter", "get-tuple-element", "bitcast")
    ]
    assert computed
    assert all("dynamic-update-slice" in name.replace("_", "-") for name in computed), computed


def test_a_new_learner_or_key_of_the_same_shapes_does_not_compile(key, walk):
    td.run(key, multigrid(0.1), walk, 100, 2)
    before = advance.advance._cache_size()
    td.run(jax.random.key(1), multigrid(0.2), td.simulator(problems.random_walk(SIZE, 0.5)), 100, 2)
    assert advance.advance._cache_size() == before


def test_threads_stay_away_from_batched_lapack_calls(key, walk):
    """Two programs that each wait for XLA's thread pool would never finish."""

    def count_threads(record):
        arguments = key, td.LSTD(td.tabular(SIZE)), walk, None, record
        return len(spread._share_among_threads(arguments, advance.Plan(10**6, 10**6), 64))

    assert count_threads(jax.tree_util.Partial(lambda weights: jnp.linalg.inv(jnp.diag(weights)))) == 1
    if jax.default_backend() == "cpu" and len(os.sched_getaffinity(0)) > 1:
        assert count_threads(None) > 1  # LSTD's own solves are taken in turn


def test_a_large_model_may_be_closed_over_under_jit(key, optimised):
    """Its tables are then constants, which XLA would move into the native loop and abort."""
    size = 20_000
    simulator = td.simulator(problems.random_walk(size), start=np.full(size, 1 / size))

    def sample(key):
        return td.sample(key, simulator, 200, 4).observation

    np.testing.assert_array_equal(jax.jit(sample)(key), sample(key))


def test_a_run_lowers_for_cuda_with_no_loop_over_seeds_and_no_host_call(key, walk):
    def run(key):
        return td.run(key, multigrid(), walk, 200, 37, 100, throw=False)[1]

    text = jax.export.export(jax.jit(run), platforms=["cuda"])(key).mlir_module()
    assert "callback" not in text
    assert "xla_cpu_small_call" not in text
    # A loop over seeds would carry one seed's weights; here every loop carries all 37.
    loops = "".join(line for line in text.splitlines() if "stablehlo.while" in line)
    assert "tensor<37x2x30xf32>" in loops
    assert "tensor<2x30xf32>" not in loops


def test_a_large_step_takes_the_parallel_form(key):
    """Traces over 5000 features are more than a native loop can hold."""
    simulator = td.simulator(mg.MRP([[1]], [1], 0.5))
    _, history = td.run(key, td.TD(np.full((1, 5000), 0.01), 0.5, 0.5), simulator, 200, 2)
    assert_allclose(history.sum(axis=-1) * 0.01, 2, rtol=1e-4)


def test_steps_after_the_last_record_can_diverge(key):
    with pytest.raises(RuntimeError, match="diverged"):
        td.run(key, td.TD(td.tabular(1), 8), td.simulator(mg.MRP([[1]], [1], 0.5)), 55, record_every=28)


def test_a_long_run_goes_in_segments_that_equal_one_program(monkeypatch):
    """Ctrl-C is heard between them."""
    job = jax.random.key(0), td.TD(td.tabular(8), 0.1), td.simulator(problems.random_walk(8)), 600
    whole = td.run(*job, num_seeds=3, record_every=100)
    monkeypatch.setattr(segments, "_FEW_TRANSITIONS", 0)
    monkeypatch.setattr(segments, "_SEGMENT_WORK", 1e5)
    assert segments.segment_steps(*job[:3], advance.Plan(600, 100), 3, False) < 300
    for ours, theirs in zip(
        *map(jax.tree.leaves, (td.run(*job, num_seeds=3, record_every=100), whole)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_a_jitted_step_is_traced_once_for_any_numbers(key, walk):
    """So a state keeps its structure and dtypes from step to step."""

    @jax.jit
    @chex.assert_max_traces(1)
    def step(learner, state, transition):
        return learner.update(state, transition)

    transitions, state = td.sample(key, walk, 3), multigrid(trace_decay=0.5).init()
    for index, decay in enumerate([0.5, 0.7, 0.9]):
        state = step(multigrid(trace_decay=decay), state, jax.tree.map(lambda leaf: leaf[index], transitions))  # noqa: B023
    chex.assert_trees_all_equal_shapes_and_dtypes(state, multigrid(trace_decay=0.5).init())
    assert state.step == 3


class TestEagerAndJitted(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_run_equals_a_replay_of_its_samples(self):
        key, learner, walk = jax.random.key(0), multigrid(0.1), td.simulator(problems.random_walk(SIZE))
        state, _ = self.variant(lambda key: td.run(key, learner, walk, 20))(key)
        chex.assert_trees_all_close(state.learner, td.replay(learner, td.sample(key, walk, 20))[0], atol=1e-5)
