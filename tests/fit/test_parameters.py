"""Whole models go in, and what is not trained comes back unchanged."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxopt_bp as bp
from tests.fit.curve import (
    EXACT,
    LOSS,
    NOISY,
    OPTIMUM,
    START,
    TRUTH,
    T,
    assert_same,
    residual,
    status,
)

X = np.random.default_rng(0).normal(size=(16, 2))
DATA = X, np.sin(X[:, :1]) * X[:, 1:]
BY_ROW = bp.squared_error(lambda model, row: model(row[0]) - row[1])


def test_frozen_parameters_stay_and_the_rest_reach_their_own_optimum():
    start, mask = (np.array(1.0), np.array(1.0), np.array(0.0)), (True, False, True)
    a, c = np.linalg.lstsq(np.stack([np.exp(-T), T**0], 1), EXACT[1])[0]
    for trainable in (mask, lambda params: mask):
        result = bp.fit(LOSS, start, EXACT, trainable=trainable)
        assert_same(result.params, (a, 1, c), rtol=1e-7)
        assert result.params[1] is start[1]
    decayed = bp.fit(LOSS, start, EXACT, optax.adamw(0.1, weight_decay=1), trainable=mask)
    assert decayed.state.params[1] is None


def test_a_partition_gives_each_part_its_own_method():
    parts = {"exact": bp.levenberg_marquardt(), "frozen": optax.set_to_zero()}
    optimizer = optax.partition(parts, ("exact", "frozen", "exact"))
    result = bp.fit(LOSS, (1.0, 0.7, 0.0), EXACT, optimizer)
    assert_same(result.params, tuple(TRUTH), rtol=1e-7)


@pytest.mark.parametrize("method", [bp.levenberg_marquardt, bp.gauss_newton, bp.newton])
def test_fit_plans_for_a_freeze_that_follows_the_method(method):
    a, c = np.linalg.lstsq(np.stack([np.exp(-T), T**0], 1), EXACT[1])[0]
    optimizer = optax.chain(method(), optax.freeze((False, True, False)))
    assert_same(bp.fit(LOSS, (1.0, 1.0, 0.0), EXACT, optimizer).params, (a, 1, c), rtol=1e-7)


def test_python_numbers_are_trained_where_there_are_no_arrays():
    assert_same(bp.fit(LOSS, [1, 1.0, 0], EXACT).params, list(TRUTH), rtol=1e-9)


@pytest.mark.parametrize("first", [np.int64(1), jnp.array(1), np.float64(1)])
def test_every_number_in_a_list_of_starts_is_trained(first):
    assert_same(bp.fit(LOSS, [first, 1.0, 0], EXACT).params, list(TRUTH), rtol=1e-9)


def test_a_python_float_among_single_numbers_is_trained():
    loss = bp.squared_error(lambda p, row: residual([p["a"], p["k"], p["c"]], row))
    found = bp.fit(loss, {"a": EXACT[1].max(), "k": 1.0, "c": 0.0}, EXACT).params
    assert_same(found, dict(zip("akc", TRUTH, strict=True)), rtol=1e-9)


@pytest.mark.parametrize("loose", [2, 2.0, np.int64(2), jnp.array(2), np.array([2])])
@pytest.mark.parametrize("wrap", [bp.squared_error, lambda f: lambda p: jnp.sum(f(p) ** 2)])
def test_a_number_that_would_not_be_trained_is_refused_unless_it_is_held(loose, wrap):
    loss, params = wrap(lambda p: p["a"] - p["b"]), {"a": jnp.ones(1), "b": loose}
    with pytest.raises(ValueError, match=r"params\['b'\] is .* not trained.*trainable="):
        bp.fit(loss, params)
    found = bp.fit(loss, params, None, optax.sgd(0.5), trainable={"a": True, "b": False}).params
    assert found["a"] == 2
    assert found["b"] is loose


def test_an_update_refuses_an_integer_start_too():
    params, optimizer = [jnp.array(1), jnp.array(1.0), jnp.array(0.0)], bp.levenberg_marquardt()
    with pytest.raises(ValueError, match=r"params\[0\] is an array of int64"):
        optimizer.update(None, optimizer.init(params), params, value_fn=LOSS, data=EXACT)


def test_integers_that_index_count_or_are_not_read_come_back_unchanged():
    held = {"index": jnp.array(1), "count": 2, "flag": np.int32(1), "step": jnp.array(7), "x": 0.5}

    def residual(p):
        total = sum(p["w"][p["index"]] for _ in range(p["count"]))
        return jnp.where(p["flag"] == 1, total - 6, 0)

    found = bp.fit(bp.squared_error(residual), {"w": jnp.ones(2), **held}).params
    assert_same(found["w"], np.array([1, 3]), rtol=1e-9)
    assert all(found[name] is leaf for name, leaf in held.items())


def test_a_start_that_32_bits_would_lose_is_refused(x32):
    with pytest.raises(ValueError, match=r"params\[1\] has the value 1e-50"):
        bp.fit(LOSS, [1.0, 1e-50, 0.0], EXACT)


@pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (jnp.bfloat16, None),
        (jnp.float16, optax.lbfgs()),
        (jnp.bfloat16, bp.conjugate_gradient()),
        (jnp.float32, None),
        (jnp.float32, optax.lbfgs()),
    ],
)
def test_parameters_narrower_than_the_data_keep_their_dtype(dtype, optimizer):
    result = bp.fit(LOSS, jnp.asarray(START, dtype), NOISY, optimizer)
    assert (status(result), result.params.dtype) == ("CONVERGED", dtype)
    assert_same(np.float64(result.params), OPTIMUM, atol=max(1e-4, 8 * float(jnp.finfo(dtype).eps)))


def test_an_equinox_model():
    model = eqx.nn.MLP(2, 1, 6, 1, jnp.tanh, key=jax.random.key(0))
    mask = eqx.tree_at(lambda m: m.layers[1].bias, jax.tree.map(lambda _: True, model), False)
    result = bp.fit(BY_ROW, model, DATA, trainable=mask, max_steps=60)
    assert result.params.activation is jnp.tanh
    assert result.params.layers[1].bias is model.layers[1].bias
    assert np.sum((jax.vmap(result.params)(X) - DATA[1]) ** 2) < 1e-6


def test_a_linen_model():
    net = linen.Sequential([linen.Dense(6), jnp.tanh, linen.Dense(1)])
    loss = bp.squared_error(lambda p, row: net.apply(p, row[0]) - row[1])
    result = bp.fit(loss, net.init(jax.random.key(0), X[0]), DATA, max_steps=60)
    assert np.sum((net.apply(result.params, X) - DATA[1]) ** 2) < 1e-6


@pytest.mark.parametrize("training", [False, True])
def test_an_nnx_model_keeps_its_statistics_and_random_state(training):
    rngs = nnx.Rngs(0)
    norm, dropout = nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    first, last = nnx.Linear(2, 6, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)
    model = nnx.Sequential(first, norm, jnp.tanh, dropout, last)
    (model.train if training else model.eval)()
    loss = bp.squared_error(BY_ROW.groups[0].function, per_example=not training, weight_decay=1e-6)
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    errors = nnx.clone(model)(X) - DATA[1]
    expected = np.sum(errors**2) + 1e-6 * sum(np.sum(w**2) for w in weights)

    result = bp.fit(loss, model, DATA, max_steps=30)
    assert result.history.loss[0] == pytest.approx(float(expected), abs=3e-6)
    assert result.loss < 0.01
    assert_same(jax.tree.leaves(nnx.state(model, nnx.Param)), weights)
    assert_same(result.params.layers[1].var[...], np.ones(6))
    assert result.params.layers[3].rngs.count[...] == dropout.rngs.count[...] == 0
    assert np.sum((result.params(X) - DATA[1]) ** 2) < 0.01


def test_an_nnx_variable_in_two_layers_is_not_silently_untied():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"nnx\.split"):
        bp.fit(BY_ROW, nnx.Sequential(layer, jnp.tanh, layer), DATA)
