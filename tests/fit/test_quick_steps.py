"""Small formulas: one pass a step, the same path through every interface, and the way out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxopt_bp as bp
from jaxopt_bp.curvature.normal import solve_normal


def peak(p, x, xp=jnp):
    return p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3]


LOSS = bp.squared_error(lambda p, row: peak(p, row[0]) - row[1])
TRUTH, START = np.array([500, 2, 0.8, 10]), np.array([450, 2.1, 0.9, 11])


def measure(rows, seed=0):
    x = np.linspace(0, 4, rows)
    return x, peak(TRUTH, x, np) + np.random.default_rng(seed).normal(0, 10, rows)


def by_scipy(x, y, **options):
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "cs"}
    return optimize.least_squares(lambda p: peak(p, x, np) - y, START, **tight, **options).x


@given(seed=st.integers(0, 1000))
def test_the_sweep_is_a_dense_solve(seed):
    rng = np.random.default_rng(seed)
    columns, shift, free = rng.normal(size=(6, 9)), rng.random(5), rng.random(5) < 0.7
    matrix = columns @ columns.T
    step, diagonal = solve_normal(jnp.asarray(matrix), jnp.asarray(shift), jnp.asarray(free))
    inverse = np.linalg.inv((matrix[:5, :5] + np.diag(shift))[np.ix_(free, free)])
    assert_allclose(step[free], -inverse @ matrix[:5, 5][free])
    assert_allclose(diagonal[free], np.diag(inverse))
    assert_array_equal(step[~free], 0)


@pytest.mark.parametrize("rows", [50, 300_001])
def test_an_easy_curve_ends_when_it_has_converged(rows, x32, compilations):
    data = measure(rows)
    result = bp.fit(LOSS, START, data)
    assert sum("run_segment" in name or "review" in name for name in compilations) == 0
    assert result.status == bp.Status.CONVERGED and result.num_steps <= 6
    assert_allclose(result.params, by_scipy(*data), rtol=1e-4)
    assert_allclose(result.loss, LOSS(result.params, data), rtol=1e-5)


def test_groups_weights_decay_and_a_robust_loss_reach_their_minimum():
    groups = {"a": LOSS.groups[0].function, "b": lambda p: p[3] - 12}
    loss = bp.robust_error(groups, "soft_l1", 20.0, weights={"b": 9.0}, weight_decay=1e-3)
    data = {"a": measure(50), "b": None}
    result = bp.fit(loss, START, data)
    assert result.at_minimum and result.state.optimizer.solver.inexact
    assert_allclose(result.loss, loss(result.params, data), rtol=1e-12)
    assert_allclose(jax.grad(loss)(result.params, data) * START / result.loss, 0, atol=1e-6)


@pytest.mark.slow
def test_every_interface_takes_the_same_steps():
    data, optimizer = measure(50), bp.levenberg_marquardt()
    whole = bp.fit(LOSS, START, data)
    losses = whole.history.loss[: whole.num_steps + 1]
    watched = bp.fit(LOSS, START, data, record_params=True)
    assert_allclose(watched.history.loss[: watched.num_steps + 1], losses, rtol=1e-12)
    rest = bp.fit(LOSS, START, data, state=bp.fit(LOSS, START, data, max_steps=2).state)
    assert_allclose(rest.history.loss[: rest.num_steps + 1], losses[2:], rtol=1e-12)
    params, state = START, optimizer.init(START)
    for expected in losses[1:]:
        updates, state = optimizer.update(None, state, params, value_fn=LOSS, data=data)
        params = optax.apply_updates(params, updates)
        assert_allclose(state.info.loss, expected, rtol=1e-12)
    assert state.info.at_minimum


def test_a_callback_another_limit_and_a_continuation_compile_nothing(compilations):
    data, seen = measure(50), []
    whole = bp.fit(LOSS, START, data)
    compilations.clear()
    first = bp.fit(LOSS, START, data, max_steps=2, callback=seen.append, callback_every=1)
    rest = bp.fit(LOSS, START, data, state=first.state)
    assert [snapshot.step for snapshot in seen] == [1, 2] and not compilations
    assert_array_equal(rest.params, whole.params)
    assert rest.state.step == whole.num_steps


@pytest.mark.slow
def test_hard_fits_of_a_vmap_go_on_alone():
    x, y = measure(50)
    starts = np.tile(START, (80, 1))
    starts[3, 3], starts[70, 0], starts[9, 1] = 1e-7, 1e-4, np.nan
    results = jax.vmap(lambda start: bp.fit(LOSS, start, (x, y), max_steps=60))(starts)
    assert_array_equal(np.flatnonzero(~results.state.optimizer.solver.inexact), [3, 70])
    assert_array_equal(np.flatnonzero(~results.success), [9])
    assert_allclose(
        abs(np.delete(results.params, 9, 0)), np.tile(by_scipy(x, y), (79, 1)), rtol=1e-6
    )
    assert_array_equal(np.isfinite(results.history.loss[3]), np.arange(61) <= results.num_steps[3])


@pytest.mark.parametrize("unit", [1e-24, 1e16])
def test_squares_beyond_float32_are_left_to_the_full_method(unit, x32):
    x, y = measure(50)
    units = np.array([unit, 1, 1, unit])
    result = bp.fit(LOSS, START * units, (x, y * unit))
    assert_allclose(result.params / units, by_scipy(x, y), rtol=1e-3)


def test_the_summary_shows_a_few_parameters():
    loss = bp.squared_error(lambda p: [p["rate"] - 0.5, p["sizes"] - jnp.arange(2, 4)])
    assert "rate = 0.5, sizes = [2, 3]" in repr(
        bp.fit(loss, {"rate": jnp.ones(()), "sizes": jnp.ones(2)})
    )
    assert "\nparams" not in repr(bp.fit(bp.squared_error(jnp.sin), jnp.ones(17), max_steps=0))
