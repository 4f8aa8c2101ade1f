"""Weights under `stop_gradient` hold through a step, and the fit ends at their fixed point."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.lax import stop_gradient
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from benchmarks.likelihoods import reference
from jaxopt_bp._compile import Traced
from tests.curvature.dense import forward, network

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, 500)
DATA = X, 1.0 * RNG.poisson(np.exp(-1 + 2 * X))
DESIGN = np.c_[np.ones(500), X]
MOST_LIKELY = reference("Poisson", DESIGN, DATA[1])[0]


def pearson(params, row):
    mean = jnp.exp(params[0] + params[1] * row[0])
    return (mean - row[1]) / stop_gradient(jnp.sqrt(mean))


def plain(params, data):
    return jnp.sum(pearson(params, data) ** 2)


def reweighted(mean, row):
    return (mean - row[1]) ** 2 / stop_gradient(mean)


SQUARES = bp.squared_error(pearson)
CONVEX = bp.convex_loss(lambda p, row: jnp.exp(p[0] + p[1] * row[0]), reweighted)


@pytest.mark.parametrize(
    ("loss", "optimizer"),
    [
        (SQUARES, None),
        (SQUARES, bp.gauss_newton()),
        (SQUARES, optax.lbfgs()),
        (CONVEX, None),
        (CONVEX, bp.newton()),
        (plain, None),
        (plain, optax.sgd(1e-3)),
    ],
)
def test_reweighted_squares_reach_the_maximum_likelihood(loss, optimizer):
    result = bp.fit(loss, jnp.zeros(2), DATA, optimizer)
    assert result.success
    assert_allclose(result.params, MOST_LIKELY, atol=1e-6)
    assert result.loss == pytest.approx(plain(result.params, DATA))
    assert result.loss > np.nanmin(result.history.loss)


def test_float32_reaches_it_too(x32):
    result = bp.fit(bp.squared_error(pearson), jnp.zeros(2), DATA)
    assert result.success
    assert_allclose(result.params, MOST_LIKELY, atol=1e-3)


@pytest.mark.parametrize(("loss", "opt"), [(SQUARES, bp.levenberg_marquardt()), (plain, bp.bfgs())])
def test_a_loop_of_ones_own_reaches_it(loss, opt):
    def step(_, carry):
        params, state = carry
        stores = optax.tree.get(state, "value") is not None
        value, grad = (
            optax.value_and_grad_from_state(loss)(params, state=state, data=DATA)
            if stores
            else jax.value_and_grad(loss)(params, DATA)
        )
        updates, state = opt.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, data=DATA
        )
        return params + updates, state

    params, _ = jax.lax.fori_loop(0, 30, step, (jnp.zeros(2), opt.init(jnp.zeros(2))))
    assert_allclose(params, MOST_LIKELY, atol=1e-6)


@pytest.mark.slow
def test_derivatives_are_those_of_the_fixed_point():
    information = DESIGN.T @ (DESIGN * np.exp(DESIGN @ MOST_LIKELY)[:, None])
    found = jax.jacrev(lambda y: bp.fit(SQUARES, jnp.zeros(2), (X, y)).params)(DATA[1])
    assert_allclose(found, np.linalg.solve(information, DESIGN.T), atol=1e-8)


def test_causal_weights_solve_an_equation():
    u = lambda layers, t: 1 + t * forward(layers, t[None] - 1)[0]

    def residuals(layers, times):
        misfit = lambda t: jax.grad(u, 1)(layers, t) + 3 * jnp.sin(3 * t)
        errors = jax.vmap(misfit)(times)
        return errors * stop_gradient(jnp.exp(errors**2 - jnp.cumsum(errors**2)))

    loss = bp.squared_error(residuals, per_example=False)
    result = bp.fit(loss, network((1, 8, 1)), np.linspace(0, 2, 30), max_steps=200)
    assert u(result.params, jnp.array(2.0)) == pytest.approx(np.cos(6), abs=1e-4)


def test_causal_weights_in_a_plain_function(x32):
    def loss(values):
        values = jnp.append(0.1, values)
        squares = (jnp.diff(values) - 0.2 * values[:-1] * (1 - values[:-1])) ** 2 * 100
        return stop_gradient(jnp.exp(100 * (squares - jnp.cumsum(squares)))) @ squares

    expected = list(
        itertools.accumulate(range(40), lambda u, _: u + 0.2 * u * (1 - u), initial=0.1)
    )
    assert_allclose(bp.fit(loss, jnp.zeros(40)).params, expected[1:], atol=1e-5)


@pytest.mark.parametrize(
    ("function", "has_weights"),
    [
        (jax.nn.softmax, False),
        (jax.nn.log_softmax, False),
        (jax.jit(jax.vmap(lambda x: jax.nn.logsumexp(x * jnp.arange(3)))), False),
        (lambda x: jnp.exp(x - stop_gradient(x.max(keepdims=True))), False),
        (lambda x: jnp.interp(x[0], jnp.arange(3.0), x), False),
        (lambda x: jax.scipy.linalg.solve(jnp.diag(x), x, assume_a="pos"), False),
        (lambda x: jax.scipy.special.betaln(x, x), False),
        (lambda x: x * stop_gradient(jnp.arange(3.0)), False),
        (lambda x: x / stop_gradient(x.max()), True),
        (lambda x: x * jax.tree.map(stop_gradient, [x])[0], True),
        (jax.jit(jax.vmap(lambda x: x * stop_gradient(x))), True),
        (lambda x: x * stop_gradient(jax.nn.softmax(x)), True),
    ],
)
def test_only_what_changes_the_function_is_a_weight(function, has_weights):
    x = jnp.array([1.0, 2.0, 4.0])
    traced = Traced(function, x)
    assert traced.has_weights == has_weights
    assert np.allclose(traced.anchored(2 * x)(x), function(x)) != has_weights


def test_a_parameter_that_is_frozen_by_it_is_no_weight():
    assert not Traced(lambda p: p[0] * stop_gradient(p[1]), (jnp.ones(2), jnp.ones(2))).has_weights
