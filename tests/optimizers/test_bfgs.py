"""BFGS and its self-scaled forms against the textbook formula, and as the default of `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from benchmarks import tasks
from jaxopt_bp.optimizers.bfgs import VARIANTS, BfgsState
from tests.optimizers.scalar_cases import descend, rosenbrock, update


def textbook(variant, inverse, s, y):
    image, curvature = inverse @ y, y @ s
    b, h = s @ np.linalg.solve(inverse, s) / curvature, y @ image / curvature
    phi, tau = 1, 1 if variant == "bfgs" else min(1, 1 / b)
    if variant == "self_scaled_broyden":
        a = b * h - 1
        rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
        theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        q = sigma ** (1 / (1 - len(s)))
        phi = (1 - theta) / sigma
        tau = min(tau * q, sigma) if theta <= 0 else tau * min(q, 1 / theta)
    v = s / curvature - image / (y @ image)
    kept = inverse - np.outer(image, image) / (y @ image) + phi * (y @ image) * np.outer(v, v)
    return kept / tau + np.outer(s, s) / curvature


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_update_is_the_textbook_one(variant):
    run = jax.jit(lambda start: descend(bp.bfgs(variant), rosenbrock, start, 12).states[0])

    @given(st.integers(0, 2**31))
    def check(seed):
        states = jax.device_get(run(np.random.default_rng(seed).normal(size=5)))
        inverses = states.factor @ states.factor.swapaxes(1, 2)
        steps, changes = np.diff(states.point, axis=0), np.diff(states.gradient, axis=0)
        for before, after, s, y in zip(inverses, inverses[1:], steps, changes, strict=False):
            assert_allclose(after @ y, s, atol=1e-9 * np.abs(s).max())
            assert_allclose(after, textbook(variant, before, s, y), atol=1e-7 * np.abs(after).max())
        assert_allclose(states.image, np.matvec(inverses, states.gradient), atol=1e-9)

    check()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("start", [[3.0], [-1.2, 1.0], [0.0] * 10])
def test_it_finds_the_minimum(variant, start):
    loss = lambda x: rosenbrock(jnp.append(x, 1))
    result = bp.fit(loss, jnp.array(start), optimizer=bp.bfgs(variant))
    assert result.success and result.num_steps < 200
    assert_allclose(jax.grad(loss)(result.params), 0, atol=1e-5)


def test_float32_goes_on_past_the_condition_that_a_stored_inverse_could_hold(x32):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]
    loss = lambda x: jnp.sum((np.logspace(0, 5, 10) * (rotation @ x)) ** 2)
    assert_allclose(descend(bp.bfgs(), loss, np.ones(10, np.float32), 150).params[-1], 0, atol=1e-6)


@pytest.mark.parametrize("spoiled", [0.0, np.nan, 1e-30])
def test_it_starts_again_from_a_spoiled_matrix(spoiled):
    opt, start = bp.bfgs(), jnp.array([-1.2, 1.0])
    state = bp.fit(rosenbrock, start, optimizer=opt, max_steps=5).state
    own, search = state.optimizer
    state = state._replace(optimizer=(own._replace(factor=spoiled * own.factor), search))
    assert_allclose(bp.fit(rosenbrock, start, optimizer=opt, state=state).params, 1, 1e-6)


def test_parameters_in_unlike_units(x32):
    units = np.array([1e-5, 1e5], np.float32)
    result = bp.fit(lambda x: rosenbrock(x / units), units * np.float32([-1.2, 1]))
    assert result.success
    assert_allclose(result.params / units, 1, 1e-3)


def test_a_later_link_may_shorten_its_steps():
    opt = optax.chain(bp.bfgs(), optax.clip(0.05))
    assert_allclose(descend(opt, rosenbrock, np.array([-1.2, 1.0]), 150).params[-1], 1, 1e-5)


def test_the_stored_value_and_gradient_are_those_of_the_new_point():
    opt, x = bp.bfgs(), jnp.array([-1.2, 1.0])
    step, state = update(opt, rosenbrock, x, opt.init(x))
    value, grad = optax.value_and_grad_from_state(lambda x: jnp.nan * x[0])(x + step, state=state)
    assert_allclose([value, *grad], [rosenbrock(x + step), *jax.grad(rosenbrock)(x + step)])


def test_a_matrix_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"100,000 × 100,000.* 149 GiB.*L-BFGS"):
        bp.bfgs().init(jnp.zeros(100_000))
    with pytest.raises(ValueError, match="variant='dfp' is unknown"):
        bp.bfgs("dfp")


@pytest.mark.parametrize(("size", "kind"), [(1500, BfgsState), (1501, optax.ScaleByLBFGSState)])
def test_fit_picks_it_by_size_and_both_defaults_take_bounds(size, kind):
    targets = np.linspace(-1, 1, size)
    loss = lambda x: jnp.sum(jnp.cosh(x - targets) - 1)
    result = bp.fit(loss, jnp.zeros(size), bounds=(-0.5, 0.25), max_steps=12)
    assert isinstance(result.state.optimizer[0], kind)
    assert_allclose(result.params, targets.clip(-0.5, 0.25), atol=1e-5)


def test_on_a_network_it_gets_much_further_than_lbfgs():
    task = tasks.ridges((2, 8, 1), 64)
    fit = lambda opt: bp.fit(task.loss, task.params, task.data, opt, max_steps=300).loss
    assert 100 * fit(None) < fit(optax.lbfgs())
