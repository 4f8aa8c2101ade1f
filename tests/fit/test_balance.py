"""Group weights from curvature."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from tests.curvature.dense import by_row, linearise
from tests.fit.test_samplers import GRID, GROUPS, LOSS, START, data, error

FIXED = data(GRID)
# Their traces are 9·(1 + 4), 2 and 25.
LINEAR = {"a": lambda p, x: 3 * x * p[0] - 1, "b": lambda p: p - 2, "c": lambda p: 5 * p[1]}
LINEAR_DATA = {"a": [1.0, 2.0], "b": None, "c": None}


@pytest.mark.parametrize(
    ("weights", "groups", "expected"),
    [
        ({}, True, [1, 45 / 2, 45 / 25]),
        ({"a": 2.0, "b": 7.0}, True, [2, 45, 90 / 25]),
        ({}, {"c": False}, [25 / 45, 25 / 2, 1]),
        ({}, ["a", "b"], [25 / 45, 25 / 2, 1]),
        ({"a": 0.0}, True, [0, 1, 2 / 25]),
    ],
)
def test_worked_weights(weights, groups, expected):
    loss = bp.squared_error(LINEAR, weights=weights)
    found = loss.balanced(jnp.ones(2), LINEAR_DATA, groups=groups)
    np.testing.assert_allclose(np.array(found.weights), expected)


def test_a_networks_groups_get_equal_traces_under_jit_too():
    trace = lambda name: np.sum(linearise(by_row(GROUPS[name], FIXED[name]), START)[1] ** 2)
    expected = trace("inside") / len(GRID) / trace("start")
    np.testing.assert_allclose(jax.jit(LOSS.balanced)(START, FIXED).weights[1], expected)
    np.testing.assert_allclose(LOSS.balanced(START, data()).weights[1], expected, rtol=0.05)


@pytest.mark.parametrize("rows", [FIXED, data()], ids=["fixed", "sampler"])
def test_the_units_of_a_group_do_not_matter(rows):
    run = lambda w: bp.fit(
        LOSS.replace(weights={"start": w}), START, rows, balance=True, max_steps=30
    )
    small, large = run(2.0**-30), run(2.0**20)
    np.testing.assert_allclose(small.history.loss[:9], large.history.loss[:9], rtol=1e-6)
    weights = small.history.weights
    assert np.all(weights["inside"] == 1) and weights["start"][-1] == small.state.weights["start"]
    assert error(small.params) < 1e-4 and "weights" in repr(small)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs(), optax.adam(0.02)])
def test_it_ends_at_the_minimum_of_the_weights_that_it_shows(optimizer):
    loss = bp.squared_error({"a": lambda p: jnp.exp(p) - 20, "b": lambda p: p - 1})
    result = bp.fit(loss, jnp.zeros(1), None, optimizer, balance=True, max_steps=20000)
    shown, (found,) = loss.replace(weights=result.state.weights), result.params
    assert result.success and (optimizer is not None or 1 < result.state.weights["b"] < 400)
    np.testing.assert_allclose(result.loss, shown(result.params), rtol=1e-9)
    np.testing.assert_allclose(found, bp.fit(shown, jnp.ones(1)).params[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "balance", "words"),
    [
        (lambda p: jnp.sum(p**2), True, "balance needs groups"),
        (bp.squared_error(lambda p: p), True, "needs groups"),
        (bp.squared_error({"a": lambda p: p}), ["z"], r"names 'z', but the groups are \['a'\]"),
        (bp.squared_error({"a": lambda p: p}), {"a": 2.0}, "True or False"),
    ],
)
def test_mistakes_are_named(loss, balance, words):
    with pytest.raises((TypeError, ValueError), match=words):
        bp.fit(loss, jnp.ones(2), balance=balance)
