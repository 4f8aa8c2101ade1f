"""Bounds, and elements that `trainable` holds."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxopt_bp as bp

TS = np.linspace(0, 4, 30)
SHAPE = np.exp(-0.7 * TS)
DATA = TS, 2 * SHAPE - 0.3
DECAY = bp.squared_error(lambda p, row: p[0] * jnp.exp(-0.7 * row[0]) + p[1] - row[1])
START = np.array([1.0, 0.2])
LINEAR = bp.squared_error(lambda p, row: row[0] @ p - row[1])
LM = bp.levenberg_marquardt


def best_size(offset):
    return SHAPE @ (DATA[1] - offset) / (SHAPE @ SHAPE)


def guarded(function, low, high):
    """`function`, and a list of the parameters outside the box that it was evaluated at."""
    outside = []

    def note(params):
        if np.any(np.asarray(params) < low) or np.any(np.asarray(params) > high):
            outside.append(params)

    def watched(params, *rest):
        jax.debug.callback(note, params)
        return function(params, *rest)

    return watched, outside


@pytest.mark.parametrize(
    "optimizer",
    [None, LM(solver="dense"), LM(solver="cholesky"), LM(solver="cg"), bp.gauss_newton()],
)
def test_the_others_adapt_to_a_parameter_on_its_bound(optimizer, x32):
    result = bp.fit(DECAY, START, DATA, optimizer, bounds=(0, None))
    assert_allclose(result.params[0], 1.45756, rtol=1e-5)
    assert result.params[1] == 0
    assert result.status == bp.Status.CONVERGED and result.at_minimum


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        optax.adam(0.03),
        bp.variable_learning_rate(0.01),
        bp.quickprop(0.01),
        bp.momentum(0.01),
    ],
)
def test_a_plain_function_is_evaluated_only_inside(optimizer):
    loss, outside = guarded(lambda p, data: DECAY(p, data), 0.01, 5)
    result = bp.fit(loss, START, DATA, optimizer, bounds=(0.01, 5))
    assert_allclose(result.params, [best_size(0.01), 0.01], rtol=1e-5)
    assert result.success and not outside


@functools.cache
def linear_problem(seed, rows, size):
    """Columns that are far from orthogonal, and a box that cuts off most of the solution."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(rows, size)) + 2 * rng.normal(size=(rows, 1))
    targets = matrix @ rng.normal(size=size) + rng.normal(size=rows)
    bounds = -rng.uniform(0, 1, size), np.where(rng.random(size) < 0.3, np.inf, rng.random(size))
    best = optimize.lsq_linear(matrix, targets, bounds, method="bvls", tol=1e-14).x
    return (matrix, targets), bounds, best


@pytest.mark.parametrize(
    ("optimizer", "size"),
    [(None, 5), (None, 60), (bp.gauss_newton(), 25), (LM(solver="cg"), 25), ("plain", 60)],
)
@given(seed=st.integers(0, 1000), decades=st.integers(-6, 6))
def test_random_boxes_agree_with_scipy(optimizer, size, seed, decades):
    (matrix, targets), bounds, best = linear_problem(seed, 90, size)
    loss, unit = LINEAR, 10.0**decades
    if optimizer == "plain":
        loss, optimizer, unit = lambda p, data: LINEAR(p, data), None, 1
    bounds = tuple(unit * side for side in bounds)
    result = bp.fit(loss, np.zeros(size), (matrix / unit, targets), optimizer, bounds=bounds)
    assert_allclose(result.params / unit, best, atol=1e-6)
    assert result.success and np.all((bounds[0] <= result.params) & (result.params <= bounds[1]))


def test_a_fit_that_needs_a_verdict_stays_inside():
    """The two factors are redundant, so that the ending is probed far both ways."""
    curve = lambda p, data: p[0] * p[1] * SHAPE + p[2] - data[1]
    residual, outside = guarded(curve, 0, 4)
    loss = bp.squared_error(residual, per_example=False)
    result = bp.fit(loss, np.array([1.0, 0.5, 0.2]), DATA, bounds=(0, 4))
    assert_allclose(result.params[0] * result.params[1], best_size(0), rtol=1e-7)
    assert result.success and not outside


def test_a_plateau_inside_the_bounds_is_no_success():
    box = bp.squared_error(lambda p, row: p[0] * (1 - jnp.exp(-p[1] * row[0])) - row[1])
    table = [1, 2, 3, 5, 7, 10], [109, 149, 149, 191, 213, 224]
    result = bp.fit(box, [170.0, 900.0], table, bp.gauss_newton(), bounds=(0, 1000))
    assert not result.success or abs(result.params[1] - 0.5472) < 1e-3


def test_a_minimum_where_the_slope_is_infinite():
    loss = bp.squared_error(lambda p, row: p[0] * row[0] + jnp.sqrt(p[1]) - row[1])
    result = bp.fit(loss, np.ones(2), (SHAPE, DATA[1]), bounds=(0, None))
    assert_allclose(result.params, [best_size(0), 0], atol=1e-6)
    assert result.success


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["cholesky", "cg"])
@pytest.mark.parametrize("bounded", ["gain", "weights"])
def test_bounds_beside_and_in_a_wide_layer(solver, bounded):
    """With weight decay this is a linear problem of more parameters than rows."""
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(size=(8, 60)), rng.normal(size=(8, 20)), rng.normal(size=(8, 20))
    residual = lambda p, row: row[0] @ p["weights"] + p["gain"] * row[1] - row[2]
    loss, data = bp.squared_error(residual, weight_decay=3.0), (x, z, y - 2 * z)
    start, optimizer = {"gain": jnp.array(1.0), "weights": jnp.zeros((60, 20))}, LM(solver=solver)
    options = {"bounds": ({bounded: 0}, None)}
    plan = bp.explain(loss, start, data, optimizer, **options)
    assert plan.solver == {"cholesky": "dual"}.get(solver, solver) and plan.layers

    result = bp.fit(loss, start, data, optimizer, **options)
    slopes = jax.grad(loss)(result.params, data)
    is_held = (result.params[bounded] == 0) & (slopes[bounded] > 0)
    slopes[bounded] = jnp.where(is_held, 0, slopes[bounded])
    assert is_held.any() and result.params[bounded].min() == 0 and result.success
    assert optax.tree.norm(slopes, ord="inf") < 1e-4


def test_an_update_ends_inside_whatever_the_rounding(x32):
    low, params, optimizer = np.float32([0, 1e-20]), jnp.float32(START), LM()
    state, extra = optimizer.init(params), {"value_fn": DECAY, "data": DATA, "bounds": (low, None)}
    for _ in range(8):
        updates, state = optimizer.update(None, state, params, **extra)
        params = optax.apply_updates(params, updates)
        assert np.all(params >= low)
    assert_allclose(params, [best_size(0), 0], atol=1e-5)
    assert state.info.at_minimum


@pytest.mark.slow
def test_each_fit_of_a_vmap_has_its_bounds_and_their_derivatives():
    def fitted(low, ys):
        bounds = jnp.stack([-jnp.inf, low]), None
        result = bp.fit(DECAY, START, (TS, ys), bounds=bounds, max_steps=30)
        return result.params, result

    slopes = jax.vmap(jax.jacfwd(fitted, (0, 1), has_aux=True), (0, None))
    (by_bound, by_data), results = slopes(jnp.array([-1.0, 0.1, 0.5]), DATA[1])
    assert results.success.all()
    assert_allclose(results.params[0], [2, -0.3], rtol=1e-9)
    assert_allclose(results.params[2], [best_size(0.5), 0.5], rtol=1e-9)  # It began outside.
    assert_array_equal(by_bound[0], 0)
    assert_allclose(by_bound[1], [best_size(1) - best_size(0), 1], rtol=1e-8)
    assert_allclose(by_data[1], [SHAPE / (SHAPE @ SHAPE), 0 * SHAPE], atol=1e-10)


def test_bounds_as_users_write_them():
    named = bp.squared_error(
        lambda p, row: p["size"] * jnp.exp(-0.7 * row[0]) + p["offset"] - row[1]
    )
    ways = [
        (DECAY, START, ([None, 0], [np.inf, None])),
        (DECAY, [1.0, 0.2], (np.zeros(2), np.full(2, 9))),
        (DECAY, (1.0, 0.2), ([0, 0], 9)),
        (named, {"size": 1.0, "offset": 0.2}, ({"offset": 0}, None)),
    ]
    for loss, start, bounds in ways:
        found = jax.tree.leaves(bp.fit(loss, start, DATA, bounds=bounds).params)
        assert_allclose(np.sort(np.ravel(found)), [0, best_size(0)], rtol=1e-9)


class Decay(eqx.Module):
    size: jax.Array
    offset: jax.Array


class NnxDecay(nnx.Module):
    def __init__(self, size, offset):
        self.size, self.offset = nnx.Param(size), nnx.Param(offset)


@pytest.mark.parametrize("module", [Decay, NnxDecay])
def test_a_dict_names_the_attributes_of_a_module(module):
    residual = lambda p, row: p.size[...] * jnp.exp(-0.7 * row[0]) + p.offset[...] - row[1]
    problem = bp.squared_error(residual), module(*jnp.asarray(START)), DATA
    found = bp.fit(*problem, bounds=({"offset": 0}, None)).params
    assert_allclose([found.size[...], found.offset[...]], [best_size(0), 0], rtol=1e-9)
    with pytest.raises(ValueError, match="names 'offest', where params has"):
        bp.fit(*problem, bounds=({"offest": 0}, None))


def test_many_scalar_leaves_keep_their_own_bounds():
    start = {f"p{i:02}": jnp.array(0.0) for i in range(40)}
    loss = bp.squared_error(lambda p: jnp.stack(list(p.values())) - 1)
    found = bp.fit(loss, start, bounds=(None, {"p07": 0.5})).params
    assert_allclose(list(found.values()), np.where(np.arange(40) == 7, 0.5, 1))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(LM(), optax.freeze([False, False, True])),
        optax.partition({"fit": LM(), "hold": optax.set_to_zero()}, ["fit", "fit", "hold"]),
    ],
)
def test_bounds_beside_a_frozen_leaf(optimizer):
    loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[2] * row[0]) + p[1] - row[1])
    result = bp.fit(loss, [1.0, 0.2, 0.7], DATA, optimizer, bounds=(0, None))
    assert_allclose(result.params, [best_size(0), 0, 0.7], rtol=1e-7)


def test_a_continued_fit_takes_new_bounds():
    first = bp.fit(DECAY, START, DATA)
    second = bp.fit(DECAY, START, DATA, state=first.state, bounds=(0, None))
    assert_allclose(second.params, [best_size(0), 0], rtol=1e-9)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (([0, 0.5], None), r"params\[1\] starts at 0.2, outside its bounds \[0.5, inf\]"),
        (([3, 0], [2, 1]), r"params\[0\] has a lower bound of 3, above its upper one of 2"),
        ((np.nan, None), "For none, write None"),
        (([0, 0, 0], None), r"broadcast to its shape \(2,\)"),
        ([(0, 1)] * 3, r"a pair \(lower, upper\)"),
        ([(0, 2), (0, 5)], r"tuple\(zip\(\*pairs\)\)"),
        (({"rate": 0}, None), "The lower side of bounds"),
    ],
)
def test_faulty_bounds_are_named(bounds, message):
    with pytest.raises(ValueError, match=message):
        bp.fit(DECAY, START, DATA, bounds=bounds)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(9)),
        bp.newton(),
        bp.conjugate_gradient(),
        bp.scaled_conjugate_gradient(),
        bp.coordinate_descent(),
        bp.bayesian_regularization(),
    ],
)
def test_other_methods_refuse_bounds_with_the_reason(optimizer):
    with pytest.raises(ValueError, match="takes no bounds, since"):
        bp.fit(DECAY, START, DATA, optimizer, bounds=(0, None))


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        bp.gauss_newton(),
        bp.newton(),
        optax.lbfgs(),
        optax.adamw(0.03, 0.5, weight_decay=1e-7),
    ],
)
def test_a_single_element_is_held(optimizer):
    result = bp.fit(DECAY, START, DATA, optimizer, trainable=np.array([True, False]))
    assert_allclose(result.params[0], best_size(0.2), rtol=1e-5)
    assert result.params[1] == 0.2 and result.success


def test_bayesian_regularization_holds_an_element():
    options = {"trainable": [True, False]}
    result = bp.fit(DECAY, START, DATA, bp.bayesian_regularization(), **options)
    assert_allclose(result.params, [best_size(0.2), 0.2], rtol=0.05)
    assert result.params[1] == 0.2


@pytest.mark.slow
def test_a_held_element_passes_its_derivative_on():
    fitted = lambda start: bp.fit(DECAY, start, DATA, trainable=[True, False], max_steps=30).params
    assert_allclose(
        jax.jacrev(fitted)(START), [[0, best_size(1) - best_size(0)], [0, 1]], atol=1e-9
    )


@pytest.mark.parametrize("mask", [np.array([True, False, True]), np.array([0, 1])])
def test_a_mask_must_be_booleans_shaped_like_its_leaf(mask):
    with pytest.raises(ValueError, match=r"booleans of shape \(2,\)"):
        bp.fit(DECAY, START, DATA, trainable=mask)
