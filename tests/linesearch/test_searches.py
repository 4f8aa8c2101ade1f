import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import X0, descend, descending, quadratic, rosenbrock

SEARCHES = {
    "golden": bp.scale_by_golden_section(),
    "exact": bp.scale_by_exact_linesearch(),
    "wolfe": bp.scale_by_wolfe_linesearch(),
}
BOOK_START = np.array([0.8, -0.25])


def book_loss(x):
    """Problem 12.4 of Hagan, Demuth and Beale."""
    return x[0] ** 2 + x[0] * x[1] + x[1] ** 2


@pytest.mark.parametrize("name", SEARCHES)
def test_each_search_is_exact_on_a_quadratic(name):
    params, _, states = descend(descending(SEARCHES[name]), quadratic, X0, 2)
    assert_allclose(params, [[-0.1, -0.1], [-0.7, 0.5]])
    assert_allclose(states[1].learning_rate, [0.2, 1])


def test_golden_section_locates_the_books_interval():
    opt = descending(bp.scale_by_golden_section(initial_step=0.075))
    params, _, (_, state) = descend(opt, book_loss, BOOK_START, 1)
    assert_allclose(state.interval, [[0.15, 0.6]])
    assert_allclose(state.learning_rate, 0.412621, atol=1e-6)
    assert_allclose(params, [[0.242961, -0.373786]], atol=1e-6)


def test_golden_section_evaluates_the_books_points():
    line = lambda step: book_loss(BOOK_START - step * np.array([1.35, 0.3]))
    trials = bp.golden_section_trials(line, initial_step=0.075)
    steps = [0, 0.075, 0.15, 0.3, 0.6, 0.3219, 0.4281, 0.4938, 0.3876]
    values = [0.5025, 0.3721, 0.2678, 0.1373, 0.1893, 0.1270, 0.1085, 0.1232, 0.1094]
    assert_allclose(trials.steps[:9], steps, atol=1e-4)
    assert_allclose(trials.values[:9], values, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_golden_section_agrees_with_scipy(scale):
    line = lambda step: np.exp(np.minimum(step / scale, 500)) - 5 * step / scale
    expected = scipy.optimize.minimize_scalar(line, (0, scale), method="golden").x
    assert_allclose(bp.golden_section_trials(line).best_step, expected, rtol=1e-5)


def test_golden_section_caps_its_doublings():
    trials = bp.golden_section_trials(lambda step: -step, max_trials=5)
    assert trials.steps.tolist() == [0, 1, 2, 4, 8, 16] and trials.best_step == 16


@pytest.mark.parametrize("name", ["golden", "wolfe"])
def test_an_uphill_direction_is_rejected(name):
    params, _, state = descend(SEARCHES[name], quadratic, X0, 1)
    assert (params == X0).all() and not state.info.accepted


def test_the_exact_step_is_negative_along_an_uphill_direction():
    assert_allclose(descend(SEARCHES["exact"], quadratic, X0, 1).states.learning_rate, -0.2)


def test_the_exact_search_goes_downhill_where_the_curvature_is_negative():
    assert_allclose(descend(descending(SEARCHES["exact"]), jnp.cos, 0.1, 6).losses[-1], -1)


@jax.jit
def first_wolfe_step(start):
    return descend(descending(SEARCHES["wolfe"]), rosenbrock, start, 1)


@given(st.lists(st.floats(-3, 0.9), min_size=3, max_size=3))
def test_the_wolfe_conditions_hold(start):
    start = np.array(start)
    params, losses, (_, state) = first_wolfe_step(start)
    before, after = scipy.optimize.rosen_der(start), scipy.optimize.rosen_der(np.array(params[0]))
    assert losses[0] <= scipy.optimize.rosen(start) - 1e-4 * state.learning_rate * (before @ before)
    assert abs(after @ before) <= 0.1 * (before @ before)
    assert_allclose(state.grad[0], after, atol=1e-9)


@pytest.mark.parametrize(
    "search", [*SEARCHES.values(), bp.scale_by_wolfe_linesearch(curv_rtol=0.9, first_trial="one")]
)
def test_each_search_works_inside_optax_lbfgs(search):
    path = descend(optax.lbfgs(linesearch=search), rosenbrock, np.array([-1.2, 1.0]), 60)
    assert_allclose(path.params[-1], 1, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.scale_by_golden_section(initial_step=0), "initial_step must lie in"),
        (lambda: bp.scale_by_golden_section(tolerance=2), "tolerance must lie in"),
        (lambda: bp.scale_by_exact_linesearch(max_trials=0), "max_trials must be at least 1"),
        (lambda: bp.scale_by_wolfe_linesearch(first_trial="keep"), "'estimate'"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_loss_that_is_not_a_scalar_is_named():
    search = SEARCHES["golden"]
    with pytest.raises(TypeError, match="one real number"):
        search.update(X0, search.init(X0), X0, value=1.0, value_fn=jnp.square)
