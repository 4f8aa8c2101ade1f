"""`fit` under `jit`, `vmap` and differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from jaxopt_bp.fit import implicit
from tests.fit.curve import LOSS, METHODS, NOISY, OPTIMUM, START, T, assert_same, curve, status


@pytest.mark.slow
@pytest.mark.parametrize("method", ["levenberg_marquardt", "lbfgs", "momentum"])
def test_one_bad_fit_spares_the_rest_of_a_batch(method):
    ys = np.array([curve([2, k, 0.5], T) for k in np.linspace(0.3, 1, 8)])
    ys[3, 5] = np.nan
    run = lambda y: bp.fit(
        LOSS, START, (T, y), METHODS[method](), target_loss=1e-12, max_steps=9000
    )
    batch = jax.jit(jax.vmap(run))(ys)
    assert "7 CONVERGED, 1 NON_FINITE" in repr(batch)
    for index, y in enumerate(ys):
        mapped, alone = jax.tree.map(lambda x, index=index: x[index], batch), run(y)
        assert (status(mapped), mapped.num_steps) == (status(alone), alone.num_steps)
        assert_same(mapped.params, alone.params, rtol=1e-7)
        assert_same(mapped.history.loss, alone.history.loss, rtol=1e-5, atol=1e-13)


def test_learning_rates_can_be_mapped_and_each_gets_its_own_ending():
    run = lambda rate: bp.fit(LOSS, START, NOISY, optax.sgd(rate), max_steps=3000)
    batch = jax.vmap(run)(jnp.array([0.0, 0.02, 0.015, 5.0]))
    endings = [bp.Status(int(each)).name for each in batch.status]
    assert endings == ["MAX_STEPS", "CONVERGED", "CONVERGED", "NON_FINITE"]
    assert batch.num_steps[0] == 3000 > batch.num_steps[2] > batch.num_steps[1]


@pytest.mark.slow
def test_keys_can_be_mapped_and_states_continued():
    options = {"batch_size": 6, "validation": NOISY}
    run = lambda steps, **k: bp.fit(
        LOSS, START, NOISY, optax.adam(0.1), max_steps=steps, **options, **k
    )
    first = jax.vmap(lambda key: run(5, key=key))(jnp.arange(2))
    second = jax.vmap(lambda state: run(5, state=state))(first.state)
    alone = run(10, key=1)
    assert_same(second.params[1], alone.params, rtol=1e-9)
    assert second.history.loss[1, 5] == pytest.approx(alone.history.loss[10])
    assert second.loss[0] != second.loss[1]


SHIFTED = bp.squared_error(lambda p, row, power: curve(p, row[0] ** power, jnp.exp) - row[1])
Y_PUSH = np.cos(T)


def solve(y, power, start=START, optimizer=None):
    result = bp.fit(SHIFTED, start, (T + 0.1, y), optimizer, args=power)
    return jnp.append(result.params, result.loss)


@pytest.fixture(scope="module")
def differences():
    """Of the parameters and the loss: along `Y_PUSH` in the data, and in `args`."""
    y, h = NOISY[1], 1e-3
    by_data = solve(y + h * Y_PUSH, 1.0) - solve(y - h * Y_PUSH, 1.0)
    return np.array([by_data, solve(y, 1 + h) - solve(y, 1 - h)]) / (2 * h)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "optimizer"), [(jax.jacfwd, None), (jax.jacrev, None), (jax.jacrev, optax.lbfgs())]
)
def test_derivatives_match_differences_from_cold_and_converged_starts(mode, optimizer, differences):
    starts = np.array([START, solve(NOISY[1], 1.0)[:3]])
    derive = lambda start: mode(solve, (0, 1, 2))(NOISY[1], 1.0, start, optimizer)
    by_data, by_args, by_start = jax.jit(jax.vmap(derive))(starts)
    for index in range(2):
        assert_same(np.array([by_data[index] @ Y_PUSH, by_args[index]]), differences, 1e-3, 1e-4)
    assert not by_start.any()


def test_derivatives_pass_through_jit_and_ignore_infinite_slopes_of_fixed_inputs():
    loss = bp.squared_error(lambda p, x, aim: p * jnp.sqrt(x) - aim**2)
    solve = jax.jit(lambda aim, x: bp.fit(loss, 0.0, x, optax.sgd(0.1), args=aim).params)
    x = np.array([0.0, 1, 4])
    assert jax.grad(solve)(3.0, x) == pytest.approx(2 * 3 * 3 / 5)
    assert jax.hessian(solve)(3.0, x) == pytest.approx(2 * 3 / 5)


@pytest.mark.parametrize("most_dense", [0, 100])
def test_derivatives_in_weight_decay_with_redundant_parameters(most_dense, monkeypatch):
    monkeypatch.setattr(implicit, "_MOST_DENSE_PARAMETERS", most_dense)
    residual = lambda p: (p["a"] + p["b"].sum() - 6, p["b"].sum())

    def total(weight):
        loss = bp.squared_error(residual, weight_decay={"a": weight, "b": 0})
        return bp.fit(loss, {"a": np.zeros(()), "b": np.zeros(2)}, None, optax.sgd(0.1)).params["a"]

    # a = 6 / (1 + 2·weight)
    assert jax.grad(total)(1.0) == pytest.approx(-12 / 9)


def test_a_method_with_a_hidden_penalty_refuses_to_be_differentiated():
    solve = lambda y: bp.fit(LOSS, OPTIMUM, (T, y), bp.bayesian_regularization()).loss
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(solve), NOISY[1])


LINE = bp.squared_error(lambda p, row: p["offset"] + p["slope"] * row[0] - row[1])
YEARS = np.arange(2015.0, 2025)
LEVELS = 3 + 0.5 * (YEARS - 2015) + np.sin(YEARS)
ZEROS = {"offset": 0.0, "slope": 0.0}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_the_derivative_of_a_slope_over_calendar_years_in_float32(mode, x32):
    slope = lambda y: bp.fit(LINE, ZEROS, (YEARS, y)).params["slope"]
    np.testing.assert_allclose(mode(slope)(np.float32(LEVELS)), (YEARS - 2019.5) / 82.5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_derivatives_do_not_depend_on_units(unit, x32):
    slope = lambda y: bp.fit(LINE, ZEROS, (unit * (YEARS - 2015), y)).params["slope"] * unit
    np.testing.assert_allclose(
        jax.grad(slope)(np.float32(LEVELS)), (YEARS - 2019.5) / 82.5, atol=1e-5
    )


@pytest.mark.slow
def test_a_frozen_leaf_does_not_move_with_the_data():
    chain = optax.chain(optax.freeze({"offset": True, "slope": False}), bp.levenberg_marquardt())
    x = YEARS - 2015
    found = jax.jacrev(lambda y: bp.fit(LINE, ZEROS, (x, y), chain).params)(LEVELS)
    assert_same(found, {"offset": np.zeros(10), "slope": x / (x @ x)}, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 2},
        {"target_loss": 0.1},
        {"validation": (T, 0.7 * NOISY[1])},
        {"optimizer": optax.chain(optax.add_decayed_weights(1.0), bp.levenberg_marquardt())},
    ],
)
def test_a_fit_that_ends_elsewhere_than_a_stationary_point_has_no_derivative(options):
    rate = lambda y, **more: bp.fit(LOSS, START, (T, y), **options, **more).params[1]
    assert np.isnan(jax.grad(rate)(NOISY[1])).all()
    if "max_steps" in options:
        point = bp.fit(LOSS, START, NOISY, **options).params
        mixed = jax.jacfwd(lambda y: jax.grad(LOSS)(point, (T, y)))(NOISY[1])
        expected = -np.linalg.solve(jax.hessian(LOSS)(point, NOISY), mixed)[1]
        assert_same(jax.grad(rate)(NOISY[1], assume_stationary=True), expected, atol=1e-8)


@pytest.mark.slow
def test_a_tight_target_is_stationary_enough():
    rate = lambda y, target: bp.fit(LOSS, START, (T, y), target_loss=target).params[1]
    exact = curve([2, 0.7, 0.5], T)
    assert_same(jax.grad(rate)(exact, 1e-14), jax.grad(rate)(exact, None), atol=1e-5)
