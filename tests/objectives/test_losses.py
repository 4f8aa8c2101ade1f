"""Values of the objectives against NumPy, and their minima against SciPy and scikit-learn."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares
from sklearn.linear_model import LogisticRegression

import jaxopt_bp as bp

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(7, 3)), RNG.normal(size=(7, 2))
PARAMS = {"w": RNG.normal(size=(3, 2)), "b": RNG.normal(size=2)}
ERRORS = X @ PARAMS["w"] + PARAMS["b"] - Y
SQUARES = np.sum(ERRORS**2)


def linear(params, example):
    x, y = example
    return x @ params["w"] + params["b"] - y


GROUPS = bp.squared_error({"rows": linear, "prior": lambda p: p["b"] - 1}, reduction="mean")
GROUP_DATA = {"rows": (X, Y), "prior": None}


def test_sum_mean_and_gradient():
    value, grad = jax.value_and_grad(bp.squared_error(linear))(PARAMS, (X, Y))
    assert value == pytest.approx(SQUARES)
    np.testing.assert_allclose(grad["w"], 2 * X.T @ ERRORS)
    assert bp.squared_error(linear, reduction="mean")(PARAMS, (X, Y)) == pytest.approx(SQUARES / 14)


def test_two_kinds_of_loss_on_the_same_outputs_share_no_program():
    data, logits = (X, np.arange(7) % 2), X @ PARAMS["w"]
    squares = bp.squared_error(lambda w, row: row[0] @ w)
    entropy = bp.cross_entropy(lambda w, x: x @ w)
    assert squares(PARAMS["w"], data) == pytest.approx(np.sum(logits**2))
    expected = np.sum(np.logaddexp(*logits.T) - logits[np.arange(7), data[1]])
    assert entropy(PARAMS["w"], data) == pytest.approx(expected)


def test_residuals_may_be_a_pytree_with_complex_parts():
    loss = bp.squared_error(lambda p: {"z": p * (3 + 4j), "rest": (p[0], None)}, reduction="mean")
    assert loss(np.ones(2)) == pytest.approx((25 + 25 + 1) / 3)


def test_the_whole_batch_may_couple_rows():
    loss = bp.squared_error(lambda p, data: jnp.diff(linear(p, data), axis=0), per_example=False)
    assert loss(PARAMS, (X, Y)) == pytest.approx(np.sum(np.diff(ERRORS, axis=0) ** 2))


def test_long_data_is_summed_in_blocks_with_no_row_lost():
    y = np.arange(70_001.0)
    assert bp.squared_error(lambda p, y: p - y)(1.0, y) == np.sum((1 - y) ** 2)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [(0.5, (0.5, 0.5)), ({"w": 2, "b": 0.0}, (2, 0)), ({"w": None, "b": 3}, (0, 3))],
)
def test_weight_decay_takes_a_prefix(decay, rates):
    penalty = rates[0] * np.sum(PARAMS["w"] ** 2) + rates[1] * np.sum(PARAMS["b"] ** 2)
    loss = bp.squared_error(linear, weight_decay=decay, reduction="mean")
    assert loss(PARAMS, (X, Y)) == pytest.approx(SQUARES / 14 + penalty)


@given(st.floats(0, 100), st.integers(0, 5))
def test_terms_are_weighted_means_that_add_up(first, second):
    loss = GROUPS.replace(weights={"rows": first}).replace(weights={"prior": second})
    terms = loss.terms(PARAMS, GROUP_DATA)
    assert terms["rows"] == pytest.approx(first * SQUARES / 14)
    assert terms["prior"] == pytest.approx(second * np.mean((PARAMS["b"] - 1) ** 2))
    assert loss(PARAMS, GROUP_DATA) == pytest.approx(sum(terms.values()))


def test_groups_differ_in_per_example_and_all_get_args():
    loss = bp.squared_error(
        {0: lambda p, x, a: p * x - a, 1: lambda p, xs, a: p * xs.sum() - a, 2: lambda p, a: p - a},
        weights={0: 2},
        per_example={1: False},
    )
    terms = loss.terms(1.0, {0: [1, 2], 1: [1, 2, 3], 2: None}, 4)
    assert terms == {0: 2 * (9 + 4), 1: 4, 2: 9}


def test_new_weights_decay_and_args_compile_nothing():
    traces = []

    @jax.jit
    def evaluate(loss, args):
        traces.append(1)
        return loss(jnp.ones(()), args=args)

    loss = bp.squared_error({"only": lambda p, args: p - args}, weight_decay=1.0)
    assert evaluate(loss, 3.0) == 4 + 1
    assert evaluate(loss.replace(weights={"only": 2}, weight_decay=0), 4.0) == 18
    assert evaluate(loss.replace(weights={"only": jnp.float32(0.5)}), 3.0) == 2 + 1
    assert len(traces) == 1
    weighted = lambda weight: loss.replace(weights={"only": weight})(1.0, args=3.0)
    assert jax.grad(weighted)(1.0) == 4


def test_an_objective_serves_in_both_precisions():
    loss = bp.robust_error(lambda p: p - 1, weight_decay=1.0)
    with jax.enable_x64(False):
        narrow = jax.jit(lambda p: loss(p))(np.ones(2))
    assert (narrow.dtype, loss(np.ones(3)).dtype) == (np.float32, np.float64)


def test_a_residual_may_be_an_object_that_holds_arrays():
    @dataclasses.dataclass
    class Shifted:
        shift: np.ndarray

        def __call__(self, p):
            return p - self.shift

    assert [bp.squared_error(Shifted(np.full(2, s)))(0.0) for s in (1.0, 2.0)] == [2, 8]


@pytest.mark.parametrize("kind", ["huber", "soft_l1", "cauchy"])
def test_robust_error_has_scipys_minimum(kind):
    t = np.linspace(0, 4, 50)
    y = 2 * np.exp(-0.7 * t) + 0.03 * np.random.default_rng(1).normal(size=50)
    y[::10] += 3
    residual = lambda p, row, exp=jnp.exp: p[0] * exp(-p[1] * row[0]) - row[1]
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "args": ((t, y), np.exp)}
    expected = least_squares(residual, np.ones(2), "cs", loss=kind, f_scale=0.1, **tight)
    result = bp.fit(bp.robust_error(residual, kind, 0.1), np.ones(2), (t, y))
    assert result.status == bp.Status.CONVERGED
    np.testing.assert_allclose(result.params, expected.x, rtol=1e-6)
    assert result.loss == pytest.approx(2 * expected.cost)


def test_cross_entropy_has_the_optimum_of_logistic_regression():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(200, 4))
    labels = np.argmax(x @ rng.normal(size=(4, 3)) + rng.gumbel(size=(200, 3)), axis=1)
    expected = LogisticRegression(tol=1e-12, solver="newton-cg").fit(x, labels)
    loss = bp.cross_entropy(lambda p, x: x @ p["w"] + p["b"], weight_decay={"w": 0.5, "b": 0})
    result = bp.fit(loss, {"w": np.zeros((4, 3)), "b": np.zeros(3)}, (x, labels), max_steps=30)
    assert result.status == bp.Status.CONVERGED
    np.testing.assert_allclose(result.params["w"], expected.coef_.T, atol=1e-6)
    bias = result.params["b"]
    np.testing.assert_allclose(bias - bias.mean(), expected.intercept_, atol=1e-6)


def test_a_bad_label_is_an_error_or_nan():
    loss = bp.cross_entropy(lambda p, x: p * x, reduction="mean")
    assert loss(np.ones(2), ([0.0, 0.0], [True, False])) == pytest.approx(np.log(2))
    for labels in ([0, 2], [0, -1], [0, 0.5]):
        with pytest.raises(ValueError, match="whole numbers from 0 to 1"):
            loss(np.ones(2), ([1.0, 2.0], labels))
    assert np.isnan(jax.jit(loss)(np.ones(2), (np.ones(2), np.array([0, 2]))))
    with pytest.raises(ValueError, match="whole numbers from 0 to 1"):
        bp.fit(loss, np.ones(2), ([1.0, 2.0], [1, 2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bp.squared_error(3.0), "Expected a function"),
        (lambda: bp.squared_error({}), "Expected a function"),
        (lambda: bp.squared_error(linear, reduction="avg"), "'sum', 'mean'"),
        (lambda: bp.squared_error(linear, weight_decay=-1), "weight_decay must lie"),
        (lambda: bp.squared_error(linear, weight_decay=np.ones(2)), "single numbers"),
        (lambda: bp.squared_error(linear, weights={"a": 1}), "needs groups"),
        (lambda: bp.squared_error({"a": linear}, per_example={"b": False}), "groups are"),
        (lambda: bp.squared_error(linear, weight_decay={"w": 1})(PARAMS, (X, Y)), "prefix"),
        (lambda: bp.squared_error(lambda p: None)(1.0), "returned no numbers"),
        (lambda: bp.robust_error(linear, "tukey"), "'huber'"),
        (lambda: bp.robust_error(linear, scale=np.array(0.0)), "scale must lie"),
        (lambda: bp.robust_error(linear, scale=[1, 2]), "one number"),
        (lambda: GROUPS.replace(weights={"row": 1}), "keyed by the groups"),
        (lambda: GROUPS.replace(weights={"rows": np.nan}), "must lie"),
        (lambda: GROUPS(PARAMS, {"rows": (X, Y)}), "Use None"),
        (lambda: GROUPS(PARAMS, (X, Y)), "not a tuple"),
        (lambda: bp.cross_entropy(lambda p, x: p * x)(1.0, (X, Y)), "one-hot"),
        (lambda: bp.cross_entropy(lambda p, x: p * x)(1.0, ([1.0], [0])), "one logit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
