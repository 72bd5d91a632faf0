import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR

import mgjax as mg
from tests.references import assert_close, direct_value, random_transition

CHAIN = np.array([[0.5, 0.5, 0], [0, 0.25, 0.75], [1, 0, 0]])
REWARD = np.array([1.0, -2, 3])
TABLE = random_transition(0, 4, 3)
PAYOFF = np.random.default_rng(1).normal(size=(4, 3))


def repeated(matrix):
    entries = sp.coo_array(matrix)
    return sp.coo_array((np.tile(entries.data / 2, 2), np.tile(entries.coords, 2)), shape=matrix.shape)


FORMS = {
    "numpy": np.array,
    "list": np.ndarray.tolist,
    "jax": jnp.asarray,
    "float32": lambda matrix: matrix.astype(np.float32),
    "repeats": repeated,
    "csr with repeats": lambda matrix: sp.csr_array(
        (
            np.repeat(matrix.ravel() / 2, 2),
            np.tile(np.repeat(np.arange(matrix.shape[1]), 2), len(matrix)),
            np.arange(len(matrix) + 1) * 2 * matrix.shape[1],
        )
    ),
    "matrix": sp.csr_matrix,
    "bcoo": BCOO.fromdense,
    "padded bcoo": lambda matrix: BCOO.fromdense(matrix, nse=matrix.size + 3),
    "batched bcoo": lambda matrix: BCOO.fromdense(matrix, n_batch=1),
    "bcsr": BCSR.fromdense,
} | {name: getattr(sp, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_model(form):
    mrp = mg.MRP(form(CHAIN), form(CHAIN * 8), 0.9)
    assert_close(mrp.to_scipy().toarray(), CHAIN)
    assert_close(mrp.reward, (CHAIN * CHAIN * 8).sum(axis=1))
    mdp = mg.MDP(form(TABLE.reshape(12, 4)), form(PAYOFF), 0.9)
    assert_close(mdp.to_scipy().toarray(), TABLE.reshape(12, 4))
    assert_close(mdp.reward, PAYOFF)


@pytest.mark.parametrize("name", ["repeats", "csr with repeats", "numpy"])
def test_the_callers_arrays_are_left_alone_and_not_shared(name):
    given, reward = FORMS[name](CHAIN * (1 + 1e-6)), REWARD.astype(np.float32)
    before = copy.deepcopy(given)
    mrp = mg.MRP(given, reward, 0.9)
    np.testing.assert_array_equal(np.asarray(given.data), np.asarray(before.data))
    reward[:] = 0
    assert_close(mrp.reward, REWARD)


def test_integers_and_booleans_add_up_without_wrapping():
    transition = sp.coo_array((np.ones(2, bool), ([0, 1], [1, 0])))
    reward = sp.coo_array((np.full(2, 100, np.int8), ([0, 0], [1, 1])), shape=(2, 2))
    assert_close(mg.MRP(transition, reward, 0).reward, [200, 0])


@pytest.mark.parametrize(
    "transition",
    [
        TABLE,
        TABLE.tolist(),
        list(TABLE.swapaxes(0, 1)),
        [sp.csc_array(part) for part in TABLE.swapaxes(0, 1)],
        sp.coo_array(TABLE),
        BCOO.fromdense(TABLE),
    ],
)
def test_decision_process_layouts(transition):
    policy = np.random.default_rng(2).dirichlet(np.ones(3), 4)
    mdp = mg.MDP(transition, transition, 0.9)
    assert_close(mdp.reward, (TABLE**2).sum(axis=2))
    assert_close(mdp.under(policy).to_scipy().toarray(), np.einsum("sa,sat->st", policy, TABLE))
    assert_close(mdp.under([2, 0, 1, 1]).reward, (TABLE**2).sum(axis=2)[np.arange(4), [2, 0, 1, 1]])
    given_back = mg.MDP(mdp.transition, 0 * PAYOFF, 0.9)
    assert_close(given_back.to_scipy().toarray(), TABLE.reshape(12, 4))


@pytest.mark.parametrize(
    "form", [jnp.asarray, BCOO.fromdense, lambda table: [BCOO.fromdense(table[:, a]) for a in range(3)]]
)
def test_a_model_made_under_jit_is_the_same(form):
    policy = jnp.array([2, 0, 1, 1])
    chain = jax.jit(lambda table, policy: mg.MDP(table, table, 0.9).under(policy))(form(TABLE), policy)
    assert_close(chain.to_scipy().toarray(), TABLE[np.arange(4), policy])
    assert_close(chain.reward, (TABLE**2).sum(axis=2)[np.arange(4), policy])


def test_replace_keeps_the_rest_and_maps():
    mdp = mg.MDP(TABLE, PAYOFF, 0.999999, allowed=PAYOFF.max() > PAYOFF)
    changed = mdp.replace(transition=TABLE[::-1])
    assert_close(changed.complement, 1e-6)
    np.testing.assert_array_equal(changed.allowed, PAYOFF.max() > PAYOFF)
    rewards = jax.vmap(lambda scale: mdp.replace(reward=scale * PAYOFF).under([0, 0, 0, 0]).reward)(
        jnp.arange(2.0)
    )
    assert_close(rewards, [0 * PAYOFF[:, 0], PAYOFF[:, 0]])
    with pytest.raises(AttributeError):
        mdp.discount = 0.5


def test_rows_within_rounding_of_one_count_as_one(mode):
    mrp = mg.MRP(CHAIN * [[1 + 9e-6], [1 - 9e-6], [1]], REWARD, 0.999999)
    assert_close(mg.evaluate(mrp).value, direct_value(CHAIN, REWARD, 0.999999))


def with_entry(array, index, entry):
    array = np.array(array, float)
    array[index] = entry
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mg.MRP([[1.8]], [1], 0.9), "row 0.*sums to 1.8"),
        (lambda: mg.MRP([[1.8]], [1], 0.9, substochastic=True), "row 0.*sums to 1.8"),
        (lambda: mg.MRP([[0.5]], [1], 0.9), "row 0.*sums to 0.5.*substochastic=True"),
        (lambda: mg.MRP(sp.csr_array(CHAIN.T), REWARD, 0.9), "looks transposed"),
        (lambda: mg.MDP(TABLE.swapaxes(0, 1), PAYOFF, 0.9), r"\[A, S, S\].*np.transpose"),
        (
            lambda: mg.MRP(with_entry(CHAIN, (1, 2), np.nan), REWARD, 0.9),
            "transition.*nan in row 1, column 2",
        ),
        (lambda: mg.MRP([[1.5, -0.5], [0, 1]], [0, 0], 0.9), "transition.*-0.5 in row 0, column 1"),
        (lambda: mg.MRP(CHAIN, with_entry(REWARD, 2, np.nan), 0.9), "reward.*nan at state 2"),
        (lambda: mg.MRP(CHAIN, with_entry(REWARD, 2, -np.inf), 0.9), "reward.*-inf at state 2"),
        (lambda: mg.MRP(CHAIN, REWARD * 1e40, 0.9), "out of the range of float32"),
        (lambda: mg.MRP(CHAIN, REWARD * 1e-50, 0.9), "out of the range of float32"),
        (lambda: mg.MRP(CHAIN, REWARD, 1.01), "discount.*1.01"),
        (lambda: mg.MRP(CHAIN, REWARD, [0.5, np.nan, 1]), "discount.*state 1"),
        (lambda: mg.MRP(CHAIN, REWARD, [0.5, 0.5]), "discount.*shape"),
        (lambda: mg.MRP(CHAIN, REWARD[:, None], 0.9), "reward must have shape"),
        (lambda: mg.MRP(CHAIN[:2], REWARD, 0.9), r"transition must be \[S, S\]"),
        (lambda: mg.MRP([[1], [0, 1]], [0, 0], 0.9), "transition must be a rectangular"),
        (lambda: mg.MRP(np.ma.masked_equal(CHAIN, 0), REWARD, 0.9), "masked array.*allowed.*filled"),
        (
            lambda: mg.MRP(CHAIN, REWARD, 0.9, termination=0.1),
            "row 0.*termination sum to 1.1.*1 - termination",
        ),
        (lambda: mg.MRP(CHAIN, REWARD, 0.9, termination=[0, -1, 0]), "termination.*-1 at state 1"),
        (lambda: mg.MRP(CHAIN, REWARD, complement=2), "complement must lie in"),
        (
            lambda: mg.MDP.from_pairs([0, 1, 1], [0, 2, 2], np.eye(2)[[0, 1, 1]], [0] * 3, 0.9),
            "state 1, action 2 is repeated",
        ),
        (lambda: mg.MDP.from_pairs([0], [0], [[1, 0]], [0], 0.9), "No pair has state 1"),
        (lambda: mg.MDP.from_pairs([0, 2], [0, 0], np.eye(2), [0, 0], 0.9), r"states\[1\] is 2"),
        (lambda: mg.MRP(CHAIN + 0j, REWARD, 0.9), "transition.*real numbers"),
        (lambda: mg.MDP(TABLE, PAYOFF.T, 0.9), "reward must have shape"),
        (lambda: mg.MDP(TABLE, with_entry(PAYOFF, (1, 2), np.inf), 0.9), "reward.*state 1, action 2"),
        (lambda: mg.MDP(with_entry(TABLE, (1, 2), 0), PAYOFF, 0.9), r"row 5 \(state 1, action 2\)"),
        (lambda: mg.MDP(TABLE, with_entry(PAYOFF, 3, -np.inf), 0.9), "no action at state 3"),
        (lambda: mg.MDP(TABLE, PAYOFF, 0.9).under([0, 3, 0, 0]), "policy.*not 3 at state 1"),
        (lambda: mg.MDP(TABLE, PAYOFF, 0.9).under([0, 0, -1, 0]), "policy.*not -1 at state 2"),
        (lambda: mg.MDP(TABLE, PAYOFF, 0.9).under(np.ones((4, 3))), "policy row 0 sums to 3"),
        (
            lambda: mg.MDP(TABLE, PAYOFF, 0.9, np.eye(4, 3, dtype=bool) == 0).under([1, 1, 0, 0]),
            "forbidden.*state 1",
        ),
        (lambda: mg.MRP(sp.coo_array((2**31, 2**31)), [0], 0.9), "int32"),
        (lambda: mg.MDP(sp.coo_array((2**32, 2**20)), [0], 0.9), "int32"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("table", "policy", "discount"),
    [
        (TABLE * 0.5, 0, 0.9),
        (TABLE * 1.8, 0, 0.9),
        (2 * TABLE - 0.25, 0, 0.9),
        (TABLE, 3, 0.9),
        (TABLE, 0, 1.01),
    ],
)
def test_bad_traced_input_is_refused_when_solved(table, policy, discount):
    with pytest.raises(Exception, match="model is invalid"):
        jax.block_until_ready(solve_traced(table, np.full(4, policy), discount))


@jax.jit
def solve_traced(table, policy, discount):
    return mg.evaluate(mg.MDP(table, PAYOFF, discount).under(policy)).value


def test_replace_can_allow_an_action_again_but_not_on_an_invalid_row():
    mdp = mg.MDP([[[1], [0]]], [[-1, -np.inf]], 0.9)
    assert_close(mdp.replace(transition=[[[1], [1]]], reward=[[-1, 5]]).reward, [[-1, 5]])
    with pytest.raises(ValueError, match="row is invalid at state 0, action 1"):
        mdp.replace(reward=[[-1, 5]])
    with pytest.raises(ValueError, match="pass reward together with transition"):
        mg.MDP(TABLE, TABLE, 0.9).replace(transition=TABLE)


@pytest.mark.parametrize("form", [np.array, sp.coo_array, BCOO.fromdense])
def test_pairs_in_any_order_give_the_same_model(form):
    states, actions = np.divmod(np.random.default_rng(0).permutation(12)[:10], 3)
    allowed = np.zeros((4, 3), bool)
    allowed[states, actions] = True
    arguments = form(0.9 * TABLE[states, actions]), PAYOFF[states, actions]

    def make(transition, reward):
        return mg.MDP.from_pairs(states, actions, transition, reward, 0.9, termination=0.1)

    for mdp in [make(*arguments), *([] if form is sp.coo_array else [jax.jit(make)(*arguments)])]:
        np.testing.assert_allclose(mdp.reward, np.where(allowed, PAYOFF, -np.inf), rtol=1e-6)
        assert_close(mdp.to_scipy().toarray(), 0.9 * (TABLE * allowed[..., None]).reshape(12, 4))
        assert_close(np.asarray(mdp.termination)[allowed], np.full(10, 0.1))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_accepted_within_its_own_rounding(dtype):
    table, policy = TABLE.astype(dtype), random_transition(1, 3, 4)[0].astype(dtype)

    def value(table, policy):
        return mg.evaluate(mg.MDP(table, np.ones(4), 0.999, substochastic=True).under(policy)).value

    for result in value(table, policy), jax.jit(value)(table, policy):
        assert_close(result, np.full(4, 1000))


def test_a_given_termination_outlasts_a_new_transition():
    mrp = mg.MRP([[1]], [1], 1, termination=[1e-9])
    assert_close(mg.evaluate(mrp.replace(transition=[[1]])).value, [1e9])
    assert_close(jax.jit(lambda chance: mg.evaluate(mrp.replace(termination=chance)).value)(1e-12), [1e12])


def test_a_traced_model_has_the_leaves_of_a_concrete_one():
    mdp = mg.MDP(TABLE, PAYOFF, 0.9)
    carried, _ = jax.lax.scan(
        lambda old, table: (old.replace(transition=table, reward=2 * old.reward), None), mdp, TABLE[None]
    )
    assert_close(carried.reward, 2 * PAYOFF)
