"""`convex_loss` against statsmodels, dense solves and the objectives that are cases of it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxopt_bp as bp
from benchmarks.likelihoods import LOSSES, reference, regression_data
from jaxopt_bp.objectives.convex import Convex
from tests.curvature.dense import assert_same_step, flat, forward, network, our_step, rows

POISSON = LOSSES["Poisson"]
COUNTS = regression_data("Poisson", (300, 3, 1, 0), 0)


def predictor(params, row):
    return row[0] @ params


def gaussian(outputs, row):
    mean, log_variance = outputs
    return (log_variance + (row[1] - mean) ** 2 * jnp.exp(-log_variance)) / 2


def energy(outputs, x):
    """Its Hessian is singular, with the whole slope of the first output in the null space."""
    return outputs[1:] @ outputs[1:] / 2 + outputs[1] * outputs[2] / 2 - jnp.sin(x[0]) * outputs[0]


@pytest.mark.parametrize("family", LOSSES)
def test_a_regression_has_the_optimum_and_errors_of_statsmodels_in_any_units(family):
    loss = bp.convex_loss(predictor, LOSSES[family])
    for seed, (intercept, decades) in enumerate(
        [(0, 0), (4 if family == "logistic" else 9, 0), (1, 4)]
    ):
        data = regression_data(family, (300, 3, intercept, decades), seed)
        params, errors = reference(family, *data)
        result = bp.fit(loss, jnp.zeros(3), data)
        assert result.success and result.num_steps <= 15
        assert_allclose((result.params - params) / errors, 0, atol=1e-7)
        assert result.loss == pytest.approx(float(loss(params, data)), rel=1e-12)
        assert_allclose(bp.uncertainty(loss, result.params, data).standard_errors, errors, 1e-6)


@pytest.mark.parametrize("constant", [0, 1e4])
def test_float32_resolves_a_likelihood_whose_terms_cancel(x32, constant):
    data = regression_data("Poisson", (300, 3, 9, 0), 0)
    params, errors = reference("Poisson", *data)
    loss_fn = lambda z, row, shift: shift - jax.scipy.stats.poisson.logpmf(row[1], jnp.exp(z))
    loss = bp.convex_loss(lambda p, row, _: predictor(p, row), loss_fn)
    result = bp.fit(loss, jnp.zeros(3), data, args=float(constant))
    assert result.success
    assert_allclose((result.params - params) / errors, 0, atol=0.01)


def test_float32_outputs_in_any_units(x32):
    x, y = regression_data("Gamma", (300, 2, 1, 0), 0)
    mean = lambda params, row, unit: unit * jnp.exp(predictor(params, row))
    loss = bp.convex_loss(mean, lambda mean, row: row[1] / mean + jnp.log(mean))
    for unit in 1e-9, 1.0, 1e12:
        result = bp.fit(loss, jnp.zeros(2), (x, unit * y), args=unit)
        assert result.success
        assert_allclose(result.params, reference("Gamma", x, y)[0], atol=1e-3)


@pytest.mark.parametrize(
    ("solver", "count"), [("cholesky", 60), ("cholesky", 9), ("qr", 60), ("cg", 60), ("dense", 60)]
)
def test_each_path_takes_the_dense_step_where_the_hessian_is_singular(solver, count, monkeypatch):
    monkeypatch.setattr("jaxopt_bp.objectives.convex.REACH", 1e10)
    params, x, loss = network((2, 9, 3)), rows(count, 2), bp.convex_loss(forward, energy)
    point, unravel = jax.flatten_util.ravel_pytree(params)
    jacobian = jax.jacrev(lambda p: forward(unravel(p), x))(point)
    hessian = np.array([[0, 0, 0], [0, 1, 0.5], [0, 0.5, 1]])
    matrix = np.einsum("eai,ab,ebj->ij", jacobian, hessian, jacobian) + 60 * np.eye(len(point))
    expected = -np.linalg.solve(matrix, flat(jax.grad(loss)(params, x)))
    assert_same_step(our_step(loss, params, x, 30.0, solver=solver), expected, 1e-7)


def test_squares_and_cross_entropy_are_cases_of_it():
    params, x = network((2, 5, 3)), rows(30, 2)
    labels, softmax = np.arange(30) % 3, optax.softmax_cross_entropy_with_integer_labels
    logits = lambda params, row: forward(params, row[0])
    for known, general in [
        (bp.squared_error(logits), bp.convex_loss(logits, lambda z: z @ z)),
        (bp.cross_entropy(forward), bp.convex_loss(logits, lambda z, row: softmax(z, row[1]))),
    ]:
        steps = [our_step(each, params, (x, labels), 3.0) for each in (known, general)]
        assert_same_step(*steps)


@given(st.integers(0, 2**31), st.sampled_from(["definite", "singular", "indefinite"]))
def test_any_hessian_gives_a_root_that_keeps_the_gradient_and_the_diagonal(seed, kind):
    rng = np.random.default_rng(seed)
    units, (slopes, z) = 10 ** rng.uniform(-6, 6, 3), rng.normal(size=(2, 3))
    factor = rng.normal(size=(3, 2 if kind == "singular" else 3))
    hessian = factor @ factor.T if kind != "indefinite" else factor + factor.T
    hessian, slopes = hessian * np.outer(units, units), slopes * units
    root = Convex(lambda z, *_: z @ hessian @ z / 2).root(z, None)
    matrix = np.asarray(jax.jacfwd(root.times)(z))
    assert_allclose(2 * matrix.T @ root.residuals(slopes) / units, slopes / units, atol=1e-9)
    assert_allclose(2 * np.diag(matrix.T @ matrix), np.abs(np.diag(hessian)))
    if kind != "indefinite":
        assert_allclose(2 * matrix.T @ matrix, hessian, 1e-9)


def test_a_learnt_variance_has_the_errors_of_its_indefinite_hessians():
    x, rng = COUNTS[0], np.random.default_rng(1)
    data = x, x @ [1, 2, 3] + np.exp(x[:, 1] / 2) * rng.normal(size=len(x))
    loss = bp.convex_loss(lambda p, row: (row[0] @ p[:3], row[0] @ p[3:]), gaussian)
    result = bp.fit(loss, jnp.zeros(6), data)
    covariance = np.linalg.inv(jax.hessian(loss)(result.params, data))
    assert result.success
    assert_allclose(covariance @ jax.grad(loss)(result.params, data), 0, atol=1e-7)
    found = bp.uncertainty(loss, result.params, data)
    assert_allclose(found.covariance, covariance, atol=1e-10)
    assert found.noise == 1 and found.degrees_of_freedom == pytest.approx(300 - 6)


def test_deep_ritz_finds_the_energy_of_the_exact_solution():
    nodes, weights = np.polynomial.legendre.leggauss(40)
    u = lambda layers, x: (1 - x**2) * forward(layers, x[None])[0]
    fields = lambda layers, row: jax.value_and_grad(u, 1)(layers, row[0])
    density = lambda z, row: row[1] * (z[1] ** 2 / 2 - np.pi**2 * jnp.sin(np.pi * row[0]) * z[0])
    result = bp.fit(bp.convex_loss(fields, density), network((1, 6, 1)), (nodes, weights))
    assert result.loss == pytest.approx(-(np.pi**2) / 2, abs=1e-9)
    assert u(result.params, jnp.array(0.5)) == pytest.approx(1, abs=1e-5)


def test_groups_bounds_and_weight_decay_give_the_minimum_of_scipy():
    outputs = {"counts": predictor, "prior": lambda params: params[1:]}
    losses = {"counts": POISSON, "prior": lambda z: jnp.sum(jnp.cosh(z - 1))}
    loss = bp.convex_loss(outputs, losses, weights={"prior": 30}, weight_decay=2.0)
    data = {"counts": COUNTS, "prior": None}
    by_hand = lambda p: (
        np.sum(np.exp(z := COUNTS[0] @ p) - COUNTS[1] * z)
        + 30 * np.cosh(p[1:] - 1).sum()
        + 2 * p @ p
    )
    expected = minimize(by_hand, np.zeros(3), bounds=[(None, 0.5)] * 3, tol=1e-14)
    result = bp.fit(loss, jnp.zeros(3), data, bounds=(None, 0.5))
    assert result.success and result.params[0] == 0.5
    assert_allclose(result.params, expected.x, atol=1e-6)
    assert result.loss == pytest.approx(expected.fun)


def test_a_sampler_whose_rows_are_taken_in_portions():
    def draw(key):
        x = jax.random.uniform(key, (4000, 1), minval=-1)
        return x, 3 + jnp.sin(2 * x[:, 0])

    # Its log makes the loss infinite for the outputs of rows that a step leaves out.
    rate = lambda layers, row: jnp.exp(forward(layers, row[0])[0])
    loss = bp.convex_loss(rate, lambda rate, row: rate - row[1] * jnp.log(rate))
    result = bp.fit(loss, network((1, 8, 1)), draw, max_steps=40)
    assert result.history.share[1] < 1
    assert rate(result.params, (jnp.array([0.5]),)) == pytest.approx(3 + np.sin(1), abs=1e-3)


def test_outputs_may_be_the_parameters_or_a_whole_long_batch():
    x, y = regression_data("Poisson", (2000, 3, 1, 0), 0)
    whole = bp.convex_loss(predictor, lambda z, data: POISSON(z, data).sum(), per_example=False)
    assert_allclose(bp.fit(whole, jnp.zeros(3), (x, y)).params, reference("Poisson", x, y)[0])
    moments = bp.fit(bp.convex_loss(lambda params, _: params, gaussian), jnp.zeros(2), (x, y))
    assert_allclose(moments.params, [y.mean(), np.log(y.var())], 1e-7)


def test_a_start_without_any_curvature_moves():
    loss = bp.convex_loss(lambda centre, _: centre, lambda z, y: optax.huber_loss(z, y))
    result = bp.fit(loss, 0.0, [999.5, 1000.0, 1000.8, 5000.0])
    assert result.success and result.params == pytest.approx((999.5 + 1000 + 1000.8 + 1) / 3)


@pytest.mark.slow
def test_a_loss_without_a_minimum_is_no_success():
    unbounded = bp.convex_loss(lambda params, _: params, gaussian)
    data = np.ones(5), np.ones(5)
    assert not bp.fit(unbounded, jnp.zeros(2), data).success
    assert not bp.fit(lambda params: unbounded(params, data), jnp.zeros(2)).success
    interpolating = bp.convex_loss(lambda layers, row: forward(layers, row[0]), gaussian)
    assert not bp.fit(interpolating, network((2, 8, 2)), (rows(5, 2), np.arange(5.0))).success
    falling = bp.convex_loss(predictor, lambda z, row: -z)
    assert not bp.fit(falling, jnp.zeros(3), COUNTS).success


@pytest.mark.slow
def test_a_likelihood_that_rounding_has_ruined_is_no_success(x32):
    def negative_binomial(outputs, row):
        (log_mean, log_size), y, gammaln = outputs, row[1], jax.scipy.special.gammaln
        size = jnp.exp(log_size)
        total = (size + y) * jnp.logaddexp(log_size, log_mean)
        return (
            total
            - gammaln(y + size)
            + gammaln(size)
            - size * log_size
            - y * log_mean
            + gammaln(y + 1)
        )

    loss = bp.convex_loss(lambda p, row: (row[0] @ p[:3], p[3]), negative_binomial)
    for seed in range(10):
        result = bp.fit(loss, jnp.zeros(4), regression_data("Poisson", (600, 3, 1, 0), seed))
        assert not result.success or result.loss > 1000


@pytest.mark.slow
def test_a_saddle_that_the_definite_matrix_hides_is_no_success():
    y = np.random.default_rng(0).normal([7, 13], 1, (100, 2)).ravel()
    mixture = bp.convex_loss(lambda p, _: p, lambda p, y: -jax.nn.logsumexp(-((y - p) ** 2) / 2))
    result = bp.fit(mixture, jnp.ones(2), y)
    assert result.success
    assert_allclose(np.sort(result.params), [7, 13], atol=0.3)


@pytest.mark.slow
def test_a_start_without_any_slope_is_no_success_unless_it_is_left():
    x, y = rows(50, 1), 100 + np.random.default_rng(0).normal(size=50)
    tukey = lambda z, row: 1 - jnp.maximum(1 - ((z - row[1]) / 4.7) ** 2, 0) ** 3
    located = bp.fit(bp.convex_loss(lambda centre, _: centre, tukey), 1.0, (x, y))
    assert not located.success or located.params == pytest.approx(100, abs=0.5)
    outputs = lambda layers, row: forward(layers, row[0])[0]
    assert not bp.fit(bp.convex_loss(outputs, tukey), network((1, 8, 1)), (x, y)).success
    wells = bp.fit(bp.convex_loss(lambda p: p - 3, lambda z: (z**2 - 1) ** 2), 3.0)
    assert wells.success and wells.loss == pytest.approx(0, abs=1e-12)


def test_a_coefficient_near_zero_is_determined_and_one_that_runs_off_is_not(x32):
    x, y = regression_data("logistic", (2000, 4, 0, 0), 0)
    loss = bp.convex_loss(predictor, LOSSES["logistic"])
    x[:, 3] = np.arange(2000) % 2
    assert bp.fit(loss, jnp.zeros(4), (x, y)).state.optimizer.info.at_minimum
    x[:, 3], y[:10] = np.arange(2000) < 10, 1
    assert not bp.fit(loss, jnp.zeros(4), (x, y)).success


def test_an_exact_fit_is_a_success():
    outputs = lambda layers, row: forward(layers, row[0])[0]
    data = rows(5, 2), np.arange(1.0, 6)
    for loss_fn in POISSON, lambda z, row: (z - row[1]) ** 2:
        assert bp.fit(bp.convex_loss(outputs, loss_fn), network((2, 8, 1)), data).success


def test_many_fits_at_once_and_their_derivatives():
    loss = bp.convex_loss(lambda log_rate, _: log_rate, lambda z, y: jnp.exp(z) - y * z)
    counts = np.array([[1.0, 2, 6], [10, 20, 30]])
    fit = jax.vmap(jax.value_and_grad(lambda y: bp.fit(loss, 0.0, y).params))
    log_rates, slopes = jax.jit(fit)(counts)
    assert_allclose(log_rates, np.log([3, 20]), 1e-8)
    assert_allclose(slopes, np.ones((2, 3)) / [[9], [60]], 1e-7)


def test_bayesian_regularization_treats_it_as_cross_entropy():
    x, y = regression_data("logistic", (100, 3, 0, 0), 0)
    one = bp.convex_loss(predictor, LOSSES["logistic"])
    two = bp.cross_entropy(lambda params, x: jnp.stack([0.0, x @ params]))
    fits = [bp.fit(each, jnp.zeros(3), (x, y), bp.bayesian_regularization()) for each in (one, two)]
    assert_allclose(fits[0].params, fits[1].params, 1e-3)


@pytest.mark.parametrize(
    ("outputs_fn", "loss_fn", "error", "message"),
    [
        (lambda p, row: p, lambda z, row: z**2, TypeError, r"one real number, not float64\[3\]"),
        (predictor, lambda z, row: None, TypeError, "loss_fn must return one real number"),
        (predictor, lambda z, row: z - jnp.log(row[1]), ValueError, "row .* outside its domain"),
        (predictor, lambda z, row: z - jnp.log(z), ValueError, r"for the outputs \[0.\]"),
        (predictor, {"a": POISSON}, ValueError, "outputs_fn must be a dict"),
        (predictor, "poisson", TypeError, "loss_fn must be a function"),
        (lambda p, row: jnp.tile(p, 200), lambda z: jax.nn.logsumexp(z), ValueError, "at most 512"),
    ],
)
def test_a_mistake_is_named(outputs_fn, loss_fn, error, message):
    with pytest.raises(error, match=message):
        bp.fit(bp.convex_loss(outputs_fn, loss_fn), jnp.zeros(3), COUNTS)
