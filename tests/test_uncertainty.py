"""Standard errors against dense formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxopt_bp as bp


def linear(p, row):
    return row[0] @ p - row[1]


LINEAR = bp.squared_error(linear)


def regression(seed=0, rows=30, size=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, size)) + 1
    return x, x.sum(1) + 0.3 * rng.normal(size=rows)


def textbook(x, y):
    """The least-squares solution, and its covariance."""
    inverse = np.linalg.inv(np.linalg.qr(x, mode="r"))
    params = inverse @ (np.linalg.qr(x)[0].T @ y)
    return params, inverse @ inverse.T * np.sum((x @ params - y) ** 2) / (len(y) - len(params))


@given(seed=st.integers(0, 1000))
def test_float32_in_any_units(seed):
    (x, y), units = regression(seed), 10.0 ** np.random.default_rng(seed).integers(-15, 15, 4)
    params, covariance = textbook(x, y)
    scaled = map(np.float32, (params * units[:3], x * units[3] / units[:3], y * units[3]))
    found = bp.uncertainty(LINEAR, next(scaled), tuple(scaled))
    errors = np.sqrt(np.diag(covariance))
    assert_allclose(found.standard_errors, errors * units[:3], rtol=1e-4)
    assert_allclose(found.correlation, covariance / np.outer(errors, errors), atol=1e-4)
    assert not found.undetermined


@pytest.mark.parametrize(("x", "degree"), [(np.arange(2000, 2020), 1), (np.arange(280, 321), 2)])
def test_polynomials_far_from_zero_in_float32(x, degree, x32):
    y = 3 + 0.1 * (x - x.mean()) + np.random.default_rng(0).normal(0, 0.2, len(x))
    loss = bp.squared_error(lambda p, row: jnp.polyval(p, row[0]) - row[1])
    found = bp.uncertainty(loss, bp.fit(loss, np.zeros(degree + 1), (x, y)).params, (x, y))
    covariance = textbook(np.vander(x * 1.0, degree + 1), y)[1]
    assert_allclose(found.standard_errors, np.sqrt(np.diag(covariance)), rtol=0.01)
    middle = np.vander([x.mean()], degree + 1)[0]
    error = found.propagate(lambda p: jnp.polyval(p, x.mean()))
    assert_allclose(error, np.sqrt(middle @ covariance @ middle), rtol=0.01)


@pytest.mark.parametrize("rows", [30, 200_000])
def test_redundant_and_unused_parameters_are_named(rows, x32):
    x, y = regression(rows=rows, size=2)
    (first, second), covariance = textbook(x, y)
    loss = bp.squared_error(
        lambda p, row: p["a"] * p["b"] * row[0][0] + p["c"] * row[0][1] - row[1]
    )
    found = bp.uncertainty(loss, {"a": first / 3, "b": 3.0, "c": second, "d": np.ones(())}, (x, y))
    assert found.undetermined == ["params['a']", "params['b']", "params['d']"]
    assert np.isinf(found.standard_errors["a"]) and "undetermined" in repr(found)
    assert_allclose(found.standard_errors["c"], covariance[1, 1] ** 0.5, rtol=0.01)
    errors = found.propagate(lambda p: {"product": p["a"] * p["b"], "sum": p["a"] + p["b"]})
    assert_allclose(errors["product"], covariance[0, 0] ** 0.5, rtol=0.01)
    assert np.isinf(errors["sum"])


def test_groups_weights_and_decay():
    (x, y), (z, w) = regression(0), regression(1, rows=7)
    groups = {"seen": linear, "law": linear}
    loss = bp.squared_error(groups, weights={"seen": 2.0, "law": 5.0}, weight_decay=4.0)
    measured, whole = 2 * x.T @ x, 2 * x.T @ x + 5 * z.T @ z + 4 * np.eye(3)
    params = np.linalg.solve(whole, 2 * x.T @ y + 5 * z.T @ w)
    found = bp.uncertainty(loss, params, {"seen": (x, y), "law": (z, w)}, measured=["seen"])
    freedom = 30 - np.trace(np.linalg.solve(whole, measured))
    variance = 2 * np.sum((x @ params - y) ** 2) / freedom
    assert_allclose(found.covariance, variance * np.linalg.inv(whole))
    assert_allclose(found.degrees_of_freedom, freedom)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_the_reduction_changes_nothing(reduction):
    x, y = regression()
    (params, covariance), loss = textbook(x, y), bp.squared_error(linear, reduction=reduction)
    assert_allclose(bp.uncertainty(loss, params, (x, y)).covariance, covariance)
    known = bp.uncertainty(loss, params, (x, y), absolute=True)
    assert_allclose(known.covariance, np.linalg.inv(x.T @ x))


def test_a_robust_loss_has_its_reweighted_jacobian():
    (x, y), loss = regression(), bp.robust_error(linear, "cauchy", 0.3)
    params = bp.fit(loss, np.ones(3), (x, y)).params
    weights = 1 / (1 + ((x @ params - y) / 0.3) ** 2)
    expected = np.linalg.inv(x.T * weights @ x) * loss(params, (x, y)) / 27
    assert_allclose(bp.uncertainty(loss, params, (x, y)).covariance, expected)


def test_a_classifier_has_its_fisher_information():
    x, y = regression(rows=80)
    loss, params = bp.cross_entropy(lambda p, x: jnp.stack([0, x @ p])), np.array([0.3, -0.2, 0.1])
    chance = 1 / (1 + np.exp(-x @ params))
    found = bp.uncertainty(loss, params, (x, np.int32(y > 3)))
    assert_allclose(found.covariance, np.linalg.inv(x.T * chance * (1 - chance) @ x))


def test_what_is_held_counts_as_known():
    x, y = regression()
    rest, covariance = textbook(x[:, :2], y - 0.5 * x[:, 2])
    params, expected = np.append(rest, 0.5), np.pad(covariance, (0, 1))
    for options in ({"trainable": [True, True, False]}, {"bounds": (None, [9, 9, 0.5])}):
        found = bp.uncertainty(LINEAR, params, (x, y), **options)
        assert_allclose(found.covariance, expected)
        assert "held" in repr(found)
    loss = bp.squared_error(lambda p, row: linear(jnp.append(p["w"], p["c"]), row))
    found = bp.uncertainty(
        loss, {"c": 0.5 + 0 * rest[0], "w": rest}, (x, y), trainable={"c": False, "w": True}
    )
    assert_allclose(found.covariance, covariance)
    assert found.standard_errors["c"] == 0 and found.names == ["params['w'][0]", "params['w'][1]"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_coefficient_beside_a_network(dtype):
    """The network absorbs any smooth function of t, and some of the noise and of z besides."""
    rng, net = np.random.default_rng(0), bp.models.LayeredNetwork([1, 12, 12, 1])
    t, scatter = np.linspace(-1, 1, 400), rng.normal(0, 0.2, 400)
    z = np.sin(2 * t) + scatter
    data = jax.tree.map(dtype, (t[:, None], z, 1.5 * z + np.cos(3 * t) + rng.normal(0, 0.05, 400)))
    loss = bp.squared_error(lambda p, row: net(p["net"], row[0]) + p["gain"] * row[1] - row[2])
    start = jax.tree.map(dtype, {"net": net.init(jax.random.key(0)), "gain": np.ones(())})
    found = bp.uncertainty(loss, bp.fit(loss, start, data, max_steps=15).params, data)
    assert 1 < found.standard_errors["gain"] / (0.05 / np.linalg.norm(scatter)) < 1.35
    assert found.undetermined and "params['gain']" not in found.undetermined
    assert found.covariance.shape == (len(ravel_pytree(start)[0]),) * 2
    assert len(repr(found).splitlines()) < 12


@pytest.mark.slow
def test_intervals_cover_the_truth_under_vmap(x32):
    t = np.linspace(0, 4, 12)
    ys = 2 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.03, (2000, 12))
    loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[1] * row[0]) - row[1])
    errors = lambda y: bp.uncertainty(
        loss, bp.fit(loss, np.ones(2), (t, y), max_steps=30).params, (t, y)
    )
    found = jax.jit(jax.vmap(errors))(ys)
    distances = np.abs(found.params - np.array([2, 0.7])) / found.standard_errors
    assert_allclose(np.mean(distances < stats.t.ppf(0.975, 10), 0), 0.95, atol=0.012)
    assert_allclose(found.propagate(lambda p: p[1]) ** 2, found.covariance[:, 1, 1], rtol=1e-4)
    assert_array_equal(found.undetermined, [])


def test_what_has_no_answer_is_refused():
    x, y = regression(rows=3)
    params = np.linalg.solve(x, y)
    with pytest.raises(ValueError, match="absolute=True"):
        bp.uncertainty(LINEAR, params, (x, y))
    with pytest.raises(ValueError, match="not finite"):
        bp.uncertainty(LINEAR, params, (x, y * np.nan))
    with pytest.raises(TypeError, match="needs the residuals"):
        bp.uncertainty(lambda p: p @ p, params)
    with pytest.raises(ValueError, match="measured names 'b'"):
        bp.uncertainty(bp.squared_error({"a": linear}), params, {"a": (x, y)}, measured="b")
    with pytest.raises(ValueError, match="covariance of 1,000,000 parameters"):
        bp.uncertainty(bp.squared_error(jnp.sum), np.ones(10**6))
