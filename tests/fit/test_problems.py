"""The kinds of loss, data and argument that `fit` takes or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxopt_bp as bp
from tests.fit.curve import EXACT, LOSS, START, T, assert_same, spoiled, status


def test_a_differential_equation_with_its_initial_condition():
    net = lambda p, t: jnp.tanh(p[0] * t + p[1]) @ p[2]
    inside = lambda p, t: jax.grad(net, 1)(p, t) + 2 * net(p, t)
    loss = bp.squared_error({"inside": inside, "start": lambda p: net(p, 0.0) - 1})
    t, start = np.linspace(0, 1, 40), tuple(np.random.default_rng(0).normal(size=(3, 10)))
    result = bp.fit(loss, start, {"inside": t, "start": None}, max_steps=50)
    assert_same(net(result.params, t[:, None]), np.exp(-2 * t), atol=1e-3)


def test_groups_without_data_give_the_linear_least_squares_answer():
    y = np.array([1, 4, 2, 5, 3, 6])
    loss = bp.squared_error({"fit": lambda p: p - y, "smooth": lambda p: jnp.diff(p) / 2})
    rough = np.diff(np.eye(6), axis=0) / 2
    first = bp.fit(loss, np.zeros(6))
    assert_same(first.params, np.linalg.solve(np.eye(6) + rough.T @ rough, y), rtol=1e-7)
    second = bp.fit(loss.replace(weights={"smooth": 9}), np.zeros(6), state=first.state)
    assert_same(second.params, np.linalg.solve(np.eye(6) + 9 * rough.T @ rough, y), rtol=1e-7)


@pytest.mark.parametrize(
    ("loss", "keywords"),
    [
        (lambda p, data=3.0: (p - data) ** 2, {}),
        (lambda p, aim: (p - aim) ** 2, {"args": 3}),
        (lambda p, data, args: (p - args) ** 2, {"args": 3.0}),
        (lambda p, d, a: jnp.sum((a * p - d) ** 2), {"data": pd.Series([5, 7]), "args": 2.0}),
        (lambda p, d: jnp.sum((p - d["y"][: d["n"]]) ** 2), {"data": {"y": [2, 4, 9], "n": 2}}),
    ],
)
def test_a_plain_function_gets_what_it_asks_for(loss, keywords):
    result = bp.fit(loss, 0.0, optimizer=optax.sgd(0.05), max_steps=100, **keywords)
    assert result.params == pytest.approx(3, rel=1e-3)


def test_the_default_method_for_a_plain_function_solves_rosenbrock(x32):
    result = bp.fit(lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [-1.5, 2])
    assert status(result) == "CONVERGED"
    assert_same(result.params, [1, 1], rtol=1e-4)


def test_a_tiny_loss_is_not_taken_for_a_minimum(x32):
    loss = lambda x: 1e-12 * jnp.sum((x - 3) ** 2)
    result = bp.fit(loss, np.ones(2))
    assert result.success == (result.params[0] == pytest.approx(3, rel=1e-4))


def test_jaxs_strict_and_debugging_modes_find_no_fault():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert bp.fit(LOSS, START, EXACT, optax.sgd(0.02), max_steps=5000).success
    with jax.debug_nans(True):
        assert bp.fit(LOSS, START, EXACT, optax.sgd(0.02), max_steps=3).num_steps == 3


def test_a_captured_variable_that_has_changed_is_used():
    loss = bp.squared_error(lambda p: p - aim)
    optimizer = optax.sgd(lambda step: rate)
    for aim, rate in ((1.0, 0.5), (2.0, 0.5), (2.0, 0.25)):
        assert bp.fit(loss, 0.0, None, optimizer, max_steps=1).params == 2 * rate * aim


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss": START}, "first argument"),
        ({"loss": lambda p, d: p}, "wrap the function in bp.squared_error"),
        ({"loss": lambda p, d: (p[0], {})}, "one real number, not a tuple"),
        ({"loss": lambda p, d: p[0], "optimizer": bp.levenberg_marquardt()}, "bp.squared_error"),
        ({"optimizer": optax.adam}, "made by a call"),
        ({"optimizer": "lm"}, "made by a call"),
        ({"params": np.arange(3)}, r"astype\(float\)"),
        ({"trainable": False}, "nothing to train"),
        ({"trainable": np.array([True, False])}, "booleans of shape"),
        ({"trainable": {"a": True}}, "prefix"),
        ({"data": (T, T[1:])}, "same length"),
        ({"max_steps": 1e3}, "max_steps must be a Python integer"),
        ({"max_steps": -1}, "at least 0"),
        ({"target_loss": [1, 2]}, "one number"),
        ({"tolerance": -1}, "tolerance must lie"),
        ({"tolerance": 0.1, "batch_size": 5}, "Use validation"),
        ({"patience": 3}, "without validation"),
        ({"evaluate_every": 3}, "without batch_size"),
        ({"callback": 3}, "callback must be a function"),
        ({"batch_size": 0}, "at least 1"),
        ({"validation": 0.1}, "held-out data"),
        ({"validation": (T, T[1:])}, r"validation\[1\] has shape"),
        ({"validation": spoiled(np.nan), "optimizer": optax.sgd(0.1)}, "not finite"),
        ({"state": {}}, "result.state"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bp.fit(**{"loss": LOSS, "params": START, "data": EXACT} | keywords)
