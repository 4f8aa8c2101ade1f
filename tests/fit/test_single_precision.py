"""Near the rounding floor of float32, where the loss stops telling a good step from a bad one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_bp as bp
from tests.fit.curve import EXACT, LOSS, METHODS, NOISY, START, T, curve, status

pytestmark = pytest.mark.usefixtures("x32")

REMEMBERING = {
    name: METHODS[name]
    for name in ("coordinate_descent", "eigenvector_descent", "conjugate_gradient", "newton")
}


@pytest.mark.parametrize("method", REMEMBERING)
def test_a_converged_run_wakes_on_new_data(method):
    rng = np.random.default_rng(0)
    for y in (EXACT[1], NOISY[1], EXACT[1] + 0.05 * rng.normal(size=20)):
        first = bp.fit(LOSS, START, (T, y), REMEMBERING[method]())
        second = bp.fit(LOSS, START, (T, 2 * y), REMEMBERING[method](), state=first.state)
        best = scipy.optimize.least_squares(lambda p, y=y: curve(p, T) - 2 * y, START)
        assert second.loss == pytest.approx(2 * best.cost, rel=2e-3, abs=1e-8)


X = np.linspace(-1, 1, 64)[:, None]
Y = np.sin(3 * X) + 0.05 * np.random.default_rng(0).normal(size=X.shape)
WEIGHTS = np.random.default_rng(0).normal(size=16)


def network_loss(weights):
    # JAX remembers the dtype that it gave a captured array, so each trace takes its own.
    first, bias, second, last = jnp.split(weights, [5, 10, 15])
    outputs = jnp.tanh(X.copy() * first + bias) @ second + last
    return jnp.sum((outputs - Y[:, 0]) ** 2) + 1e-4 * weights @ weights


@pytest.mark.parametrize("make", [bp.conjugate_gradient, bp.scaled_conjugate_gradient, bp.newton])
def test_rounding_never_lets_a_descent_method_rise(make):
    result = bp.fit(network_loss, WEIGHTS, optimizer=make(), max_steps=30_000)
    losses = np.asarray(result.history.loss[: result.num_steps + 1])
    assert losses[-1] < 0.2 and (np.diff(losses) <= 0).all()


@pytest.mark.slow
def test_trusting_slopes_follows_a_narrow_valley_to_its_floor():
    optimizer = bp.conjugate_gradient(linesearch=bp.scale_by_wolfe_linesearch(trust_slopes=True))
    result = bp.fit(network_loss, WEIGHTS, optimizer=optimizer, max_steps=30_000)
    with jax.enable_x64():
        exact = jax.jit(jax.value_and_grad(network_loss))
        start = np.asarray(result.params, float)
        floor = scipy.optimize.minimize(exact, start, jac=True, options={"gtol": 1e-9}).fun
    assert result.loss < 1.01 * floor
    losses = np.asarray(result.history.loss[: result.num_steps + 1])
    assert (np.diff(losses) <= 1.2e-4 * losses[:-1]).all()


def test_the_default_for_a_plain_function_is_not_put_off_by_tiny_units():
    loss = lambda x: 1e-12 * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)
    result = bp.fit(loss, np.array([-1.2, 1.0]))
    assert status(result) == "CONVERGED"
    np.testing.assert_allclose(result.params, 1, atol=1e-3)
