"""Many leaves or groups take the steps of the stacked problem, from a program of about its size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from jaxopt_bp.curvature import bind
from tests.curvature.dense import (
    assert_same_step,
    dense_step,
    flat,
    misfit,
    network,
    our_step,
    rows,
)

pytestmark = pytest.mark.usefixtures("small_is_structured")

COUNT = 40
MATRIX = np.random.default_rng(0).normal(size=(90, COUNT + 6))
DATA = MATRIX, np.sin(np.arange(90.0))
OPTIMUM = np.linalg.lstsq(*DATA)[0]
LEAVES = {"a": jnp.ones((2, 2)), "b": [jnp.array(i / 9) for i in range(COUNT)], "c": jnp.ones(2)}


def linear(p, row):
    return jnp.concatenate([p["a"].ravel(), jnp.stack(p["b"]), p["c"]]) @ row[0] - row[1]


LINEAR = bp.squared_error(linear)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1), slice(1, None, 2)])
def test_a_step_on_many_leaves_with_a_decay_for_each(order):
    def residual(p, row):
        chosen = jnp.array(p["b"][order])
        return jnp.tanh(chosen @ row[0][: len(chosen)]) + jnp.sum(p["c"]) - row[1]

    rates = {"a": 0.5, "b": [i / 10 for i in range(COUNT)], "c": None}
    decay = np.concatenate([[0.5] * 4, np.arange(COUNT) / 10, [0, 0]])
    expected = dense_step(lambda p: jax.vmap(residual, (None, 0))(p, DATA), LEAVES, 50.0, decay)
    loss = bp.squared_error(residual, weight_decay=rates)
    assert_same_step(our_step(loss, LEAVES, DATA, 50.0), expected)


@pytest.mark.parametrize("loss", [LINEAR, lambda p, data: LINEAR(p, data)])
def test_a_fit_of_many_leaves_resumes_and_returns_them_as_they_were_given(loss):
    first = bp.fit(loss, LEAVES, DATA, max_steps=2, record_params=True)
    assert first.history.params["b"][7][0] == LEAVES["b"][7]
    assert jax.tree.structure(first.state.params) == jax.tree.structure(LEAVES)
    last = bp.fit(loss, LEAVES, DATA, state=first.state, record_params=True)
    assert last.history.loss[0] == pytest.approx(first.history.loss[2])
    assert jax.tree.map(jnp.shape, last.params) == jax.tree.map(jnp.shape, LEAVES)
    np.testing.assert_allclose(flat(last.params), OPTIMUM, atol=1e-6)


def test_the_state_of_such_a_fit_is_that_of_a_loop():
    optimizer, shapes = bp.levenberg_marquardt(), lambda tree: jax.tree.map(jax.typeof, tree)
    state = jax.jit(lambda: bp.fit(LINEAR, LEAVES, DATA, max_steps=2).state)()
    assert shapes(state.optimizer) == shapes(optimizer.init(state.params))


@pytest.mark.slow
def test_one_of_many_leaves_is_frozen_named_or_regularised_by_itself():
    mask = jax.tree.map(lambda leaf: leaf is LEAVES["b"][3], LEAVES)
    chain = optax.chain(optax.freeze(mask), bp.levenberg_marquardt())
    found = flat(bp.fit(LINEAR, LEAVES, DATA, chain).params)
    others = np.linalg.lstsq(np.delete(MATRIX, 7, 1), DATA[1] - MATRIX[:, 7] / 3)[0]
    np.testing.assert_allclose(found, np.insert(others, 7, 1 / 3), atol=1e-7)
    spoiled = jax.tree.map(lambda flag, leaf: leaf * np.nan if flag else leaf, mask, LEAVES)
    assert "params['b'][3] is NaN" in bp.fit(LINEAR, spoiled, DATA).message

    vector = bp.squared_error(lambda p, row: p @ row[0] - row[1])
    run = lambda loss, start: bp.fit(loss, start, DATA, bp.bayesian_regularization(), max_steps=80)
    np.testing.assert_allclose(
        flat(run(LINEAR, LEAVES).params), run(vector, flat(LEAVES)).params, atol=1e-4
    )


def global_fit(i):
    return lambda p, x: p["sizes"][i] * jnp.exp(-p["rate"] * x[0]) - (1 + i / 7) * x[1]


def unlike(i):
    return lambda p, x: (p["sizes"][i] * x[: 1 + i % 2] + p["rate"]) ** (i + 2)


def scaled_network(i):
    return lambda p, x: (2.5 + i) * misfit(p, x)


def unlike_networks(i):
    return lambda p, x: misfit(p, x) * x[0] ** (i + 2)


CURVES, LAYERS = {"sizes": jnp.arange(1.0, 7) / 9, "rate": jnp.array(0.5)}, network((2, 9, 2))
GROUPS = [
    (global_fit, CURVES, 1),
    (unlike, CURVES, 6),
    (scaled_network, LAYERS, 1),
    (unlike_networks, LAYERS, 6),
]


@pytest.mark.parametrize(("make", "params", "num_terms"), GROUPS)
@pytest.mark.parametrize(("solver", "length"), [("dense", 9), ("qr", 9), ("cg", 9), ("auto", 1)])
def test_a_step_on_many_groups(make, params, num_terms, solver, length):
    groups = {f"g{i}": make(i) for i in range(6)}
    data = {name: rows(length + i % 3, 2, i) for i, name in enumerate(groups)}
    weights = {name: i / 2 for i, name in enumerate(groups)}

    def all_residuals(p):
        each = {name: jax.vmap(groups[name], (None, 0))(p, data[name]) for name in groups}
        return [each[name] * (weights[name] / each[name].size) ** 0.5 for name in groups]

    loss = bp.squared_error(groups, weights=weights, reduction="mean")
    found = our_step(loss, params, data, 300.0, solver=solver)
    assert_same_step(found, dense_step(all_residuals, params, 300.0), 1e-7)
    assert len(bind(loss, params, data).terms) == num_terms


def test_stacked_groups_in_chunks_with_a_robust_loss():
    groups = {f"g{i}": global_fit(i) for i in range(6)}
    data = {name: rows(300, 2, i) for i, name in enumerate(groups)}
    loss = bp.robust_error(groups, "soft_l1", 0.3, weights={"g2": 5}, weight_decay=1.0)
    result = bp.fit(loss, CURVES, data, bp.levenberg_marquardt(memory_limit=2e4))
    assert result.loss == pytest.approx(float(loss(result.params, data)))
    assert np.abs(flat(jax.grad(loss)(result.params, data))).max() < 1e-4


def test_too_many_are_refused_with_the_way_out():
    with pytest.raises(ValueError, match=r"5,000 leaves.*Stack"):
        bp.fit(sum, [1.0] * 5000)
    with pytest.raises(ValueError, match=r"300 groups.*Stack"):
        bp.squared_error({f"g{i}": misfit for i in range(300)})


def test_the_memory_limit_holds_for_evaluations(x32):
    params, limit = network((4, 4000, 1), dtype="float32"), 2**26
    optimizer, loss = bp.levenberg_marquardt(memory_limit=limit), bp.squared_error(misfit)
    run = lambda data: bp.fit(loss, params, data, optimizer, validation=data, max_steps=2).loss
    compiled = jax.jit(run).lower(jax.ShapeDtypeStruct((60_000, 4), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < limit
