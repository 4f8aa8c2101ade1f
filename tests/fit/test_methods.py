"""What every method must do through `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from tests.fit.curve import (
    EXACT,
    LOSS,
    METHODS,
    NOISY,
    OPTIMUM,
    START,
    TRUTH,
    T,
    assert_same,
    curve,
    own_loop,
    residual,
    spoiled,
    status,
)

every_method = pytest.mark.parametrize("method", METHODS)
each_kind = pytest.mark.parametrize("method", ["levenberg_marquardt", "lbfgs", "adam"])


def run(method, data, start=START, loss=LOSS, max_steps=5000, **options):
    return bp.fit(loss, start, data, METHODS[method](), max_steps=max_steps, **options)


@every_method
def test_it_converges_and_says_so(method):
    for data, expected in ((EXACT, TRUTH), (NOISY, OPTIMUM)):
        result = run(method, data)
        assert (status(result), bool(result.success)) == ("CONVERGED", True)
        assert_same(result.params, expected, rtol=1e-4)
        assert result.loss == pytest.approx(float(LOSS(result.params, data)), rel=1e-9, abs=1e-20)


@every_method
def test_a_start_at_the_minimum_is_a_quick_success(method):
    result = run(method, (T, np.full(20, 0.5)), np.array([0, 1, 0.5]))
    assert (status(result), result.loss) == ("CONVERGED", 0)
    assert result.num_steps <= 11


@every_method
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_start_that_is_not_finite_comes_back(method, value):
    result = run(method, spoiled(value))
    assert (status(result), result.num_steps, result.success) == ("NON_FINITE", 0, False)
    assert_same(result.params, START)


@every_method
def test_a_continued_run_is_the_uninterrupted_one(method):
    whole, first = run(method, NOISY, max_steps=4), run(method, NOISY, max_steps=1)
    second = run(method, NOISY, max_steps=3, state=first.state)
    assert (status(first), first.num_steps, second.num_steps) == ("MAX_STEPS", 1, 3)
    assert_same(second.state, whole.state, rtol=1e-9, atol=1e-12)
    assert_same(second.history.loss, whole.history.loss[1:], rtol=1e-9)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "adam"])
def test_a_converged_run_continues_on_new_data(method):
    other = np.array([1.5, 0.9, 0.2])
    first = run(method, NOISY)
    second = run(method, (T, curve(other, T)), state=first.state)
    assert second.history.loss[0] == pytest.approx(LOSS(first.state.params, (T, curve(other, T))))
    assert status(second) == "CONVERGED"
    assert_same(second.params, other, rtol=1e-4)


@each_kind
def test_the_history_is_that_of_a_plain_loop(method):
    result = run(method, NOISY, max_steps=30)
    steps = int(result.num_steps)
    path = own_loop(METHODS[method](), LOSS, START, NOISY, steps)
    assert result.history.loss.shape == (31,)
    assert_same(result.history.loss[: steps + 1], np.array([LOSS(p, NOISY) for p in path]), 1e-9)
    assert np.isnan(result.history.loss[steps + 1 :]).all()

    watched = run(method, NOISY, max_steps=30, validation=EXACT, record_params=True)
    assert_same(watched.history.loss[:5], result.history.loss[:5], rtol=1e-9)
    assert_same(watched.history.params[:5], path[:5], atol=1e-9)
    assert_same(watched.history.validation[:5], np.array([LOSS(p, EXACT) for p in path[:5]]), 1e-7)


@each_kind
def test_any_pytree_takes_the_steps_of_a_vector_and_compiles_once(method, compilations):
    def on_tree(p, row):
        return residual([p["a"], p["k"][0, 0], p["c"][0][0]], row)

    loss = bp.squared_error(on_tree)
    tree = {"a": jnp.array(1.0), "k": jnp.ones((1, 1)), "c": (jnp.zeros(1),), "none": None}
    result = run(method, NOISY, tree, loss, 4)
    a, k, c = run(method, NOISY, max_steps=4).params
    assert_same(result.params, {"a": a, "k": k, "c": (c,), "none": None}, rtol=1e-5)
    assert jax.tree.map(jnp.shape, result.params) == jax.tree.map(jnp.shape, tree)
    compilations.clear()
    run(method, EXACT, result.params, loss, 7)
    assert not compilations


@pytest.mark.parametrize("method", ["levenberg_marquardt", "lbfgs", "momentum"])
def test_complex_parameters_go_downhill(method):
    loss, x = bp.squared_error(lambda z, x: z * x - (2 - 3j) * x), np.arange(1, 6) / 3
    result = run(method, x, 1 + 1j, loss)
    assert status(result) == "CONVERGED"
    assert result.params == pytest.approx(2 - 3j)
    assert result.loss.dtype == np.float64


@pytest.mark.parametrize("method", ["levenberg_marquardt", "gauss_newton", "lbfgs"])
def test_reverse_mode_alone_suffices(method):
    exp = jax.custom_vjp(lambda x: jnp.exp(x))
    exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, push: (y * push,))
    result = run(method, NOISY, loss=bp.squared_error(lambda p, r: curve(p, r[0], exp) - r[1]))
    assert status(result) == "CONVERGED"
    assert_same(result.params, OPTIMUM, rtol=1e-6)


@pytest.mark.parametrize("method", ["levenberg_marquardt", "lbfgs"])
def test_units_do_not_matter(method):
    loss = bp.squared_error(lambda p, row, units: units[0] * residual(p * units[1], row))
    tiny = np.array([1, 1e-6, 1])
    for factor, units in ((1.0, np.ones(3)), (1e-6, np.ones(3)), (1e6, np.ones(3)), (1.0, tiny)):
        result = run(method, NOISY, START / units, loss, args=(factor, units))
        assert status(result) == "CONVERGED"
        assert_same(result.params * units, OPTIMUM, rtol=1e-5)


WRAPPED = {
    "accumulated": lambda: optax.MultiSteps(optax.sgd(0.02), 25),
    "delayed": lambda: optax.sgd(lambda step: 0.02 * (step > 700)),
    "injected": lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0, 0.02, 50)),
    "plateau": lambda: optax.MultiSteps(
        optax.chain(optax.sgd(0.04), optax.contrib.reduce_on_plateau(patience=2, min_scale=0.25)), 2
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_pause_in_a_healthy_run_does_not_end_it(name):
    result = bp.fit(LOSS, START, NOISY, WRAPPED[name](), max_steps=10**5)
    assert status(result) == "CONVERGED"
    assert_same(result.params, OPTIMUM, rtol=1e-5)
    if name == "injected":
        assert result.history.learning_rate[26] == pytest.approx(0.01)
