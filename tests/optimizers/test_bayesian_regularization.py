import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import BayesianRidge

import jaxopt_bp as bp
from jaxopt_bp.curvature.structure import layout
from tests.curvature.dense import by_row, flat, forward, linearise, network, rows

LINEAR = bp.squared_error(lambda w, row: row[0] @ w - row[1])


def noisy_plane(count, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, size)) * 0.8 ** np.arange(size)
    return x, x @ rng.normal(size=size) + 0.5 * rng.normal(size=count)


@pytest.mark.parametrize(("count", "size", "reduction"), [(80, 10, "sum"), (25, 40, "mean")])
def test_a_linear_model_ends_at_bayesian_ridge_regression(count, size, reduction):
    x, y = noisy_plane(count, size)
    flat_priors = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-12, max_iter=5000, **flat_priors).fit(x, y)
    loss = bp.squared_error(LINEAR.groups[0].function, reduction=reduction)
    result = bp.fit(loss, jnp.zeros(size), (x, y), bp.bayesian_regularization())
    found, decay = result.state.optimizer, peer.lambda_ / peer.alpha_
    assert result.status == bp.Status.CONVERGED and result.num_steps < 200
    np.testing.assert_allclose(result.params, peer.coef_, atol=1e-4)
    assert found.noise == pytest.approx(peer.alpha_**-0.5, rel=1e-3)
    assert found.weight_decay * (count if reduction == "mean" else 1) == pytest.approx(
        decay, rel=1e-3
    )
    squares = np.linalg.svd(x, compute_uv=False) ** 2
    assert found.effective_parameters == pytest.approx(
        np.sum(squares / (squares + decay)), rel=1e-3
    )


@pytest.mark.parametrize("count", [80, 25])
def test_a_masked_offset_is_not_shrunk(count):
    x, y = noisy_plane(count, 40)
    loss = bp.squared_error(lambda p, row: row[0] @ p["w"] + p["b"] - row[1])
    optimizer, start = (
        bp.bayesian_regularization({"w": True, "b": False}),
        {"w": jnp.zeros(40), "b": jnp.array(0.0)},
    )
    near, far = (bp.fit(loss, start, (x, y + shift), optimizer).params for shift in (0, 5))
    np.testing.assert_allclose(far["w"], near["w"], atol=5e-3)
    assert far["b"] - near["b"] == pytest.approx(5, abs=5e-3)


@pytest.mark.parametrize("count", [20, 150])
def test_each_layer_follows_mackays_update(count, monkeypatch):
    monkeypatch.setattr(layout, "_SMALL_WORK", 0)
    params, x = network((5, 7, 6, 2)), rows(count, 5)
    residual = lambda p, x: forward(p, x) - x[0]
    optimizer = bp.bayesian_regularization()
    residuals, jacobian = linearise(by_row(residual, x), params)
    classes = flat([(jnp.full_like(w, 1 + i), 0 * b) for i, (w, b) in enumerate(params)]).astype(
        int
    )
    gram, point, rates = jacobian.T @ jacobian, flat(params), np.ones(4)
    for _ in range(30):  # At fixed weights, so that no limit on the change applies below.
        used = rates
        shares = np.bincount(classes, np.diag(np.linalg.solve(gram + np.diag(used[classes]), gram)))
        variance = residuals @ residuals / (len(residuals) - shares.sum())
        rates = shares * variance / np.bincount(classes, point**2)
    stored = [(jnp.array(1.05 * used[1 + i]), jnp.array(1.05 * used[0])) for i in range(3)]
    shares = np.bincount(
        classes, np.diag(np.linalg.solve(gram + np.diag(1.05 * used[classes]), gram))
    )
    variance = residuals @ residuals / (len(residuals) - shares.sum())
    state = optimizer.init(params)._replace(weight_decay=stored)
    _, state = optimizer.update(None, state, params, value_fn=bp.squared_error(residual), data=x)
    found = [state.weight_decay[0][1], *(w for w, _ in state.weight_decay)]
    np.testing.assert_allclose(found, shares * variance / np.bincount(classes, point**2), rtol=1e-4)


def test_a_large_network_does_not_overfit_a_small_noisy_table(x32):
    x, y = load_diabetes(return_X_y=True)
    x, z = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    loss = bp.squared_error(lambda p, row: forward(p, row[0])[0] - row[1])
    start = network((10, 12, 1), dtype="float32")
    result = bp.fit(loss, start, (x[:250], z[:250]), bp.bayesian_regularization())
    error = y.std() * np.sqrt(loss(result.params, (x[250:], z[250:])) / len(z[250:]))
    # Predicting the mean scores 78, and linear regression 54.
    assert error < 60 and result.success and result.num_steps < 300


def test_a_classifier_of_separable_data_keeps_finite_weights():
    x = rows(60, 2)
    loss, data = bp.cross_entropy(lambda w, x: x @ w), (x, (x[:, 0] > 0).astype(int))
    result = bp.fit(loss, jnp.zeros((2, 2)), data, bp.bayesian_regularization())
    assert result.success and 1 < jnp.abs(result.params).max() < 100
    assert jnp.mean(jax.vmap(jnp.argmax)(x @ result.params) == data[1]) > 0.95


XS = np.linspace(-1, 1, 100)[:, None]
NET = bp.models.LayeredNetwork([1, 20, 1])
ON_NET = bp.squared_error(lambda params, row: NET(params, row[0]) - row[1])


@pytest.mark.parametrize("unit", [1, 1e3, 1e-3])
@pytest.mark.parametrize("curve", [np.sin(6 * XS), np.cos(6 * XS), np.sin(9 * XS), 3 + np.abs(XS)])
def test_it_finds_the_noise_of_a_curve_in_any_units_and_does_not_collapse(curve, unit, x32):
    for seed in range(3):
        ys = unit * (curve + 0.1 * np.random.default_rng(seed).normal(size=XS.shape))
        start = NET.init(jax.random.key(seed))
        result = bp.fit(ON_NET, start, (XS, ys), bp.bayesian_regularization())
        assert result.state.optimizer.noise / unit == pytest.approx(0.1, rel=0.25)
        assert np.std(NET(result.params, XS) / unit - curve) < 0.07


def test_pure_noise_gets_a_flat_line(x32):
    ys = 0.1 * np.random.default_rng(0).normal(size=XS.shape)
    result = bp.fit(ON_NET, NET.init(jax.random.key(0)), (XS, ys), bp.bayesian_regularization())
    assert result.success and np.std(NET(result.params, XS)) < 0.04
