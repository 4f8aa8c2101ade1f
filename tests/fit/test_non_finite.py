"""A value that is not finite is located, and a derivative of 0·∞ does not end a fit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import curve_fit

import jaxopt_bp as bp
from tests.fit.curve import EXACT, LOSS, START, T, assert_same, residual, spoiled, status

DOSES = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100])
HILL_START = np.array([90.0, 1.0, 1.0])


def hill(x, top, half, power):
    return top * (x / half) ** power / (1 + (x / half) ** power)


RESPONSES = hill(DOSES, 100, 2.5, 0.8) + np.random.default_rng(0).normal(size=8)
HILL = bp.squared_error(lambda p, row: hill(row[0], *p) - row[1])


def by_scipy(responses=RESPONSES):
    return curve_fit(hill, DOSES, responses, HILL_START, xtol=1e-14, ftol=1e-14)[0]


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        bp.levenberg_marquardt(solver="cg", memory_limit=500),
        bp.levenberg_marquardt(solver="qr"),
        optax.lbfgs(),
    ],
)
def test_a_dose_of_zero(optimizer):
    assert not np.isfinite(jax.grad(HILL)(np.array([90, 1, 0.9]), (DOSES, RESPONSES))).all()
    result = bp.fit(HILL, HILL_START, (DOSES, RESPONSES), optimizer)
    assert status(result) == "CONVERGED"
    assert_same(result.params, by_scipy(), rtol=1e-6)


def test_a_dose_of_zero_in_float32_and_other_units(x32):
    result = bp.fit(HILL, HILL_START * [1, 1e-9, 1], (1e-9 * DOSES, RESPONSES))
    assert status(result) == "CONVERGED"
    assert_same(result.params / np.array([1, 1e-9, 1]), by_scipy(), rtol=1e-3)


@pytest.mark.slow
def test_a_dose_of_zero_in_a_plain_loss_and_in_batches():
    plain = lambda p, data: jnp.sum((hill(data[0], *p) - data[1]) ** 2)
    assert_same(bp.fit(plain, HILL_START, (DOSES, RESPONSES)).params, by_scipy(), rtol=1e-5)
    result = bp.fit(HILL, [99, 2, 0.9], (DOSES, RESPONSES), optax.adam(0.01), batch_size=4)
    assert_same(np.array(result.params), by_scipy(), rtol=0.02)


def test_a_dose_of_zero_in_an_update():
    optimizer, params = bp.levenberg_marquardt(), HILL_START
    state = optimizer.init(params)
    for _ in range(20):
        step, state = optimizer.update(None, state, params, value_fn=HILL, data=(DOSES, RESPONSES))
        params = params + step
    assert_same(params, by_scipy(), rtol=1e-6)


@pytest.mark.slow
def test_a_dose_of_zero_under_vmap_and_differentiation():
    top = lambda responses: bp.fit(HILL, HILL_START, (DOSES, responses), max_steps=50).params[0]
    tops, slopes = jax.vmap(jax.value_and_grad(top))(np.stack([RESPONSES, 2 * RESPONSES]))
    assert_same(tops, by_scipy()[0] * np.array([1, 2]), rtol=1e-6)
    nudged = lambda sign: np.array([by_scipy(RESPONSES + sign * row)[0] for row in np.eye(8) / 10])
    assert_same(slopes[0], (nudged(1) - nudged(-1)) * 5, atol=1e-3)


def test_a_logistic_that_saturates(x32):
    def logistic(x, top, rate, centre, exp=np.exp):
        return top / (1 + exp(-rate * (x - centre)))

    xs = np.linspace(-20, 20, 81)
    ys = logistic(xs, 2, 6, 0.2) + 0.01 * np.random.default_rng(0).normal(size=81)
    loss = bp.squared_error(lambda p, row: logistic(row[0], *p, jnp.exp) - row[1])
    result = bp.fit(loss, np.ones(3), (xs, ys))
    assert status(result) == "CONVERGED"
    assert_same(result.params, curve_fit(logistic, xs, ys, np.ones(3))[0], rtol=2e-3)


def test_a_network_with_a_sigmoid_that_overflows(x32):
    net = bp.models.LayeredNetwork([1, 20, 1], lambda z: 1 / (1 + jnp.exp(-z)))
    xs = np.append(np.linspace(-1, 1, 400), -50)[:, None]
    loss = bp.squared_error(lambda p, row: net(p, row[0]) - row[1], reduction="mean")
    result = bp.fit(loss, net.init(jax.random.key(0)), (xs, np.tanh(3 * xs)), max_steps=30)
    assert result.loss < 1e-6


@pytest.mark.parametrize("size", [lambda p: jnp.sqrt(p[0]), jnp.linalg.norm])
def test_an_infinite_slope_or_a_kink_at_the_start_freezes_nothing(size):
    result = bp.fit(bp.squared_error(lambda p: size(p) - 3), np.zeros(2))
    assert size(result.params) == pytest.approx(3)


GROUPS = bp.squared_error({"clean": residual, "other": residual})
TABLE = np.stack(spoiled(np.inf), 1)
ISLAND = bp.squared_error(lambda p, x: jnp.sqrt(x - (p[1] - 1) ** 2) + p[0])
CAUSES = {
    "target": (LOSS, START, spoiled(np.nan), r"NaN at row 3 of data: data\[1\] is NaN in row 3"),
    "group": (
        GROUPS,
        START,
        {"clean": EXACT, "other": TABLE},
        r"of group 'other' is infinite .* data\['other'\] is infinite in row 3, column 1",
    ),
    "start": (LOSS, [1.0, np.nan, 0.0], EXACT, r"params\[1\] is NaN"),
    "domain": (ISLAND, START, 1 - T, r"NaN at row 5 of data \(and at 14 more\): look for a log"),
    "sum": (LOSS, START, (T, T * 0 + 1e154), "overflows float64"),
    "plain": (lambda p, data: LOSS(p, data), START, TABLE, "data is infinite in row 3, column 1"),
    "derivative": (ISLAND, START, T[::-1], r"derivative by params\[1\] is not, at row 19 of data"),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", CAUSES)
def test_the_message_locates_the_cause(cause):
    *problem, pattern = CAUSES[cause]
    result = bp.fit(*problem)
    assert (status(result), result.num_steps) == ("NON_FINITE", 0)
    assert re.search(pattern, result.message)


def test_a_model_too_large_to_repair_is_told_where():
    loss = bp.squared_error(lambda p, x: jnp.sum(jnp.sqrt(p + x)))
    result = bp.fit(loss, np.abs(np.arange(300.0) - 7), [1.0, 0.0], optax.sgd(0.1))
    assert "derivative by params[7] is not, at row 1 of data" in result.message


def test_held_out_data_is_located_too():
    with pytest.raises(ValueError, match=r"validation\[1\] is NaN in row 3"):
        bp.fit(LOSS, START, EXACT, validation=spoiled(np.nan))


def test_results_with_different_causes_still_stack():
    results = [bp.fit(LOSS, START, data) for data in (EXACT, spoiled(np.nan))]
    assert jax.tree.map(lambda *xs: np.stack(xs), *results).success.tolist() == [True, False]
