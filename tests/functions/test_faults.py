"""A bad function gets an error that names the place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mgjax as mg


def faulty(successor=None, chance=0.5, reward=0.0):
    """It is valid everywhere but at state 7 = [2, 1], action 1."""

    def outcomes(state, action, params):
        here = (state[0] == 2) & (state[1] == 1) & (action == 1)
        second = state if successor is None else jnp.where(here, jnp.array(successor), state)
        chances = jnp.array([0.5, jnp.where(here, chance, 0.5)])
        return jnp.stack([state, second]), chances, jnp.where(here, reward, 0), False

    return outcomes


def solve(outcomes, space=None, **options):
    return mg.policy_iteration(mg.MDP.from_function(outcomes, space or mg.Lattice((4, 3)), 2, 0.9, **options))


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"chance": 0.4}, "sum to 0.9, not 1"),
        ({"chance": np.nan}, "probability nan"),
        ({"chance": -0.1}, "probability -0.1"),
        ({"reward": np.nan}, "reward nan"),
        ({"reward": np.inf}, "reward inf"),
        ({"successor": [1, 3]}, r"\[1, 3\], which is outside Lattice"),
        ({"successor": [0.5, 1]}, "outside Lattice"),
    ],
)
def test_faults_name_the_state_and_the_action(storage, fault, message):
    with pytest.raises(ValueError, match=rf"state 7 = \[2, 1\], action 1, outcomes returns .*{message}"):
        solve(faulty(**fault))


def test_a_successor_of_nan_on_a_grid(storage):
    with pytest.raises(ValueError, match=r"state 7 = .*action 1.*NaN"):
        solve(faulty(successor=[np.nan, 0]), mg.Grid(0, [3, 2], (4, 3)))


def test_a_forbidden_action_is_not_checked_and_cannot_be_taken(storage):
    mdp = mg.MDP.from_function(faulty([9, 9], np.nan, -np.inf), mg.Lattice((4, 3)), 2, 0.9)
    assert mg.policy_iteration(mdp).converged and np.flatnonzero(~mdp.allowed).tolist() == [15]
    with pytest.raises(ValueError, match="forbidden action at state 7"):
        mdp.under(np.ones(12, int))


def test_a_state_with_no_action(storage):
    with pytest.raises(ValueError, match=r"state 3 = \[1, 0\], every action"):
        solve(lambda state, action, _: (state, 1, jnp.where(state[0] == 1, -np.inf, 0), False))


def test_chance_is_checked_only_where_an_action_leads(storage):
    def rise(state, params):
        return state + jnp.array([1, 0]), 1, 0, False

    assert solve(lambda state, action, _: (state.at[0].set(action), 1, 1, False), then=rise).converged
    with pytest.raises(
        ValueError, match=r"state 9 = \[3, 0\], then returns .* Action 1 leads there from state 0"
    ):
        solve(lambda state, action, _: (state.at[0].set(3 * action), 1, 1, False), then=rise)


def test_a_last_probability_that_rounds_below_zero_counts_as_zero():
    assert solve(lambda state, *_: (state, jnp.array([1 + 1e-7, -1e-7]), 1, False)).value[0] == pytest.approx(
        10
    )


@pytest.mark.parametrize(
    "result, message",
    [
        (lambda state: (state, 1, 0), "four things"),
        (lambda state: (jnp.zeros((2, 3), int), 1 / 3, 0, False), r"shape \(2, 3\).*axis=-1"),
        (lambda state: (jnp.stack([state] * 3), jnp.ones(2) / 2, 0, False), "holds 3 outcomes"),
        (lambda state: (state, jnp.ones((2, 2)) / 4, 0, False), "probabilities must be"),
    ],
)
def test_wrong_shapes(result, message):
    with pytest.raises(ValueError, match=f"state 0, action 0.*{message}"):
        solve(lambda state, *_: result(state))


def test_a_search_that_passes_its_limit():
    with pytest.raises(
        ValueError, match=r"limit of 5,000 states when action 1 led from the state \d+ to \d+"
    ):
        solve(lambda state, action, _: (state + action, 1, 0, False), mg.Reachable(0, max_states=5000))


def test_params_that_leave_the_states_found():
    mdp = mg.MDP.from_function(
        lambda state, _, step: ((state + step) % 6, 1, 0, False), mg.Reachable(0), 1, 0.9, 2
    )
    with pytest.raises(ValueError, match="successor 1, which is outside the states that were found"):
        mdp.replace(params=1)


def test_a_fault_is_named_under_grad_and_refused_under_jit():
    mdp = mg.MDP.from_function(lambda state, _, chance: (state, chance, 1, False), mg.Lattice(2), 1, 0.9, 1.0)

    def value(chance):
        return mg.evaluate(mdp.replace(params=chance).under([0, 0])).value[0]

    with pytest.raises(ValueError, match=r"state 0 = \[0\], action 0"):
        jax.grad(value)(0.5)
    with pytest.raises(Exception, match="model is invalid"):
        jax.jit(value)(0.5).block_until_ready()


def test_what_needs_the_whole_matrix_of_a_huge_model_is_refused():
    mdp = mg.MDP.from_function(lambda state, *_: (state, 1, 0, False), mg.Lattice(10**6), 1000, 1)
    with pytest.raises(ValueError, match="discount under 1"):
        mg.policy_iteration(mdp)


def test_a_function_passed_as_a_matrix():
    with pytest.raises(TypeError, match="from_function"):
        mg.MDP(faulty(), np.zeros(3), 0.9)


def test_arrays_that_change_later_do_not_change_the_model(in_blocks):
    reward, scale = np.ones(3), np.ones((), np.float32)

    def build():
        return mg.MDP.from_function(pay, mg.Lattice(3), 1, 0.5, scale)

    def pay(state, action, scale):
        return state, 1, scale * jnp.asarray(reward)[state], False

    first = build()
    reward[:], scale[...] = 5, 3
    reward = np.full(3, 2.0)
    assert [mg.policy_iteration(mdp).value[0] for mdp in (first, build())] == [2, 12]
