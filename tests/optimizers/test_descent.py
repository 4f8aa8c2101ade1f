"""What every method that searches must do on awkward problems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.optimizers.scalar_cases import DESCENT_METHODS, accepted, assert_no_nan, descend

pytestmark = pytest.mark.parametrize("method", DESCENT_METHODS)

# One program for each method serves every test: the data choose the loss, and carry its numbers.
LOSSES = {
    "parabola": lambda x, a, b: a * jnp.sum((x - b) ** 2),
    "logarithm": lambda x, a, b: jnp.sum((jnp.log(x) - jnp.log(b)) ** 2),
    "rosenbrock": lambda x, a, b: a * (x[1] - x[0] ** 2) ** 2 + (b - x[0]) ** 2,
    "ripples": lambda x, a, b: x @ x + a * jnp.sin(b * x[0]) * jnp.cos(x[1]) - 3,
}
STEPS = 2100


def chosen_loss(x, data):
    return jax.lax.switch(data[0], list(LOSSES.values()), x, *data[1:])


@functools.cache
def program(method):
    def run(start, batches, max_trials):
        opt = DESCENT_METHODS[method](max_trials=max_trials)
        return descend(opt, chosen_loss, start, STEPS, batches)

    return jax.jit(run)


def run(method, loss, start, a=1.0, b=1.0, max_trials=None):
    if max_trials is None:
        max_trials = 100 if method.endswith(("section", "descent")) else 20
    batches = np.full(STEPS, list(LOSSES).index(loss)), np.full(STEPS, a), np.full(STEPS, b)
    return jax.device_get(program(method)(np.array(start, float), batches, max_trials))


def assert_descends(path, start, first_loss):
    assert_no_nan(path)
    # The test evaluates the loss again, and may round differently.
    assert (np.diff(path.losses, prepend=first_loss) <= 1e-14 * (1 + np.abs(path.losses))).all()
    moved = np.diff(path.params, axis=0, prepend=[start]).any(axis=1)
    assert (moved == accepted(path.states)).all()


def test_retreats_from_a_trial_that_is_not_finite(method):
    path = run(method, "logarithm", [1.0, 1.0], b=0.01)
    assert_allclose(path.params[100], 0.01, rtol=1e-6)
    assert_no_nan(path)


def test_does_not_repeat_a_failed_trial(method):
    path = run(method, "logarithm", [1.0, 1.0], b=0.01, max_trials=2)
    assert_allclose(path.params[-1], 0.01, rtol=1e-3)


def test_two_trials_never_raise_the_loss(method):
    path = run(method, "rosenbrock", [-1.5, 2.0], a=100.0, max_trials=2)
    assert_descends(path, [-1.5, 2.0], 12.5)
    assert path.losses[50] < 7


@pytest.mark.parametrize("scale", [1e8, 1e-6])
def test_the_step_both_shrinks_and_grows(method, scale):
    assert_allclose(run(method, "parabola", [0, 0], scale, 3.0).params[4], 3, atol=1e-3)


@pytest.mark.parametrize("switch", [2, 2000])
def test_follows_a_new_batch_however_long_it_has_rested(method, switch):
    targets = np.where(np.arange(STEPS) < switch, 1.1, 100.0)
    path = run(method, "parabola", [0, 0], b=targets)
    assert_allclose(path.params[switch - 1], 1.1, rtol=1e-6)
    assert_allclose(path.params[switch + 2], 100, rtol=1e-3)


def test_comes_to_rest_and_wakes_after_a_noisy_minimum(method):
    path = run(method, "ripples", [2, 1], b=np.where(np.arange(STEPS) < 2000, 1.0, -1.0))
    assert not accepted(path.states)[1000:2000].any()
    assert_allclose(path.params[1999], [-0.4501836, 0], atol=1e-6)  # 2x + cos x = 0
    assert_allclose(path.params[2050], [0.4501836, 0], atol=1e-6)
    assert_no_nan(path)


@pytest.mark.parametrize("scale", [1.0, 0.0, np.nan, np.inf])
def test_stays_put_at_a_minimum_on_a_plateau_or_with_no_finite_loss(method, scale):
    path = run(method, "parabola", [3, 3], scale, 3.0)
    assert (path.params == 3).all() and not accepted(path.states).any()
    assert_no_nan(path.states)


numbers = st.floats(-5, 5).map(lambda number: round(number, 3))


@given(start=st.tuples(numbers, numbers), a=numbers, b=numbers, max_trials=st.integers(1, 30))
def test_the_loss_never_rises(method, start, a, b, max_trials):
    path = run(method, "ripples", start, a, b, max_trials)
    assert_descends(path, start, LOSSES["ripples"](np.array(start), a, b))
