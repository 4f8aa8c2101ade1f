"""Every path gives the step of a dense solve."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_bp as bp
from jaxopt_bp.curvature import bind, find_hardware, make_plan
from tests.curvature.dense import (
    assert_same_step,
    by_row,
    dense_step,
    flat,
    forward,
    linearise,
    misfit,
    network,
    our_step,
    rows,
)

pytestmark = pytest.mark.usefixtures("small_is_structured")
DAMPING = 30.0
KEY = jax.random.key(0)


def wide(tree):
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)


def plain():
    return misfit, network((3, 7, 6, 2))


def linen():
    model = nn.Sequential([nn.Dense(7), nn.LayerNorm(), nn.gelu, nn.Dense(6), nn.relu, nn.Dense(1)])
    return model.apply, wide(model.init(KEY, jnp.ones(3)))


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 7, rngs=rngs), nnx.tanh, nnx.Linear(7, 6, rngs=rngs)
    graph, state = nnx.split(nnx.Sequential(*layers))
    return lambda state, x: nnx.merge(graph, state)(x)[:2], wide(state)


def equinox():
    params, static = eqx.partition(eqx.nn.MLP(3, "scalar", 7, 2, jnp.tanh, key=KEY), eqx.is_array)
    return lambda params, x: eqx.combine(params, static)(x) - 1, params


def laplacian():
    value = lambda layers, x: forward(layers, x)[0]
    return lambda layers, x: jnp.trace(jax.hessian(value, 1)(layers, x)) - 1, network((3, 9, 9, 1))


def slope():
    residual = lambda layers, x: jax.jvp(lambda x: forward(layers, x), (x,), (x,))[1] - 1
    return residual, network((3, 12, 12, 1))


def tied():
    def residual(layers, x):
        (w, b), (_, c) = layers
        return jnp.tanh(x @ w + b) @ w.T + c - x

    return residual, network((3, 9, 3))


def convolution():
    flatten = lambda x: jnp.tanh(x).ravel()
    model = nn.Sequential([lambda x: x[:, None], nn.Conv(4, (2,)), flatten, nn.Dense(5)])
    return lambda p, x: model.apply(p, x)[:2], wide(model.init(KEY, jnp.ones(3)))


def plan_of(loss, params, data, *options):
    return make_plan(bind(loss, params, data), find_hardware(), *options)


@pytest.mark.parametrize(("count", "form"), [(300, "primal"), (9, "dual")])
@pytest.mark.parametrize(
    ("make", "num_layers"),
    [
        (plain, 3),
        (linen, 3),
        (nnx_model, 2),
        (equinox, 3),
        (laplacian, 1),
        (slope, 3),
        (tied, 0),
        (convolution, 1),
    ],
)
def test_models(make, num_layers, count, form):
    (residual, params), data = make(), rows(count, 3)
    loss = bp.squared_error(residual)
    assert plan_of(loss, params, data).form == form
    layout = bind(loss, params, data).layout
    assert len(layout.layers[0]) == num_layers and layout.in_network.all()
    expected = dense_step(by_row(residual, data), params, DAMPING)
    assert_same_step(our_step(loss, params, data, DAMPING), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("solver", "count", "limit"),
    [
        ("auto", 8, None),
        ("qr", 8, None),
        ("dense", 60, None),
        ("auto", 1001, 6e5),
        ("qr", 1001, 6e5),
        ("cg", 60, None),
        ("auto", 1001, 1e5),
    ],
)
def test_weighted_groups_with_decay_by_leaf(solver, count, limit):
    params = {"net": network((3, 7, 6, 2)), "extra": jnp.array([0.3, -0.2])}
    groups = {
        "fit": lambda p, x: misfit(p["net"], x) * p["extra"],
        "edge": lambda p, x: jnp.tanh(x @ p["net"][0][0])[:2],
        "prior": lambda p: p["extra"] - 1,
        "whole": lambda p, xs: jnp.diff(forward(p["net"], xs)[:, 0]),
    }
    data = {"fit": rows(count, 3), "edge": rows(5, 3, 2), "prior": None, "whole": rows(4, 3, 3)}
    decay = {"net": [(0.5, 0.0), 0.1, (0.0, 2.0)], "extra": 0.0}
    loss = bp.squared_error(
        groups, weights={"edge": 4.0}, weight_decay=decay, per_example={"whole": False}
    )
    assert limit is None or not plan_of(loss, params, data, solver, limit).terms[0].keep_rows

    def all_residuals(p):
        per_row = [by_row(groups[name], data[name])(p) for name in ("fit", "edge")]
        return per_row[0], 2 * per_row[1], groups["prior"](p), groups["whole"](p, data["whole"])

    rates = flat(jax.tree.map(jnp.full_like, params, jax.tree.broadcast(decay, params)))
    found = our_step(loss, params, data, 100.0, solver=solver, memory_limit=limit)
    assert_same_step(found, dense_step(all_residuals, params, 100.0, rates))


@pytest.mark.parametrize(
    ("count", "options"), [(6, {}), (500, {"memory_limit": 3e5}), (40, {"solver": "cg"})]
)
def test_cross_entropy_takes_the_generalised_gauss_newton_step(count, options):
    params, x, labels = network((3, 8, 4)), rows(count, 3), np.arange(count) % 4
    logits, jacobian = linearise(by_row(forward, x), params)
    jacobian, p = jacobian.reshape(count, 4, -1), np.asarray(jax.nn.softmax(logits.reshape(-1, 4)))
    hessians = p[:, :, None] * (np.eye(4) - p[:, None])
    matrix = np.einsum("qki,qkl,qlj->ij", jacobian, hessians, jacobian, optimize=True)
    gradient = np.einsum("qki,qk->i", jacobian, p - np.eye(4)[labels])
    expected = -np.linalg.solve(matrix + 2 * DAMPING * np.eye(len(matrix)), gradient)
    assert_same_step(
        our_step(bp.cross_entropy(forward), params, (x, labels), DAMPING, **options), expected
    )


@jax.custom_vjp
def reverse_only(x):
    return jnp.tanh(x)


reverse_only.defvjp(lambda x: jax.vjp(jnp.tanh, x), lambda pullback, g: pullback(g))


def forward_only(x):
    return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, jnp.tanh(c[1])), (0, x))[1]


@pytest.mark.parametrize("options", [{}, {"solver": "cg", "memory_limit": 2e4}])
@pytest.mark.parametrize("transfer", [reverse_only, forward_only])
def test_a_residual_with_one_mode_of_differentiation(transfer, options):
    params, data = network((3, 4)), rows(301, 3)
    residual = lambda transfer: lambda p, x: transfer(forward(p, x)) - x[0]
    expected = dense_step(by_row(residual(jnp.tanh), data), params, DAMPING)
    found = our_step(bp.squared_error(residual(transfer)), params, data, DAMPING, **options)
    assert_same_step(found, expected)


@pytest.mark.parametrize(("count", "limit"), [(150, None), (150, 3e5), (20, 2e5), (150, 1e4)])
def test_a_whole_batch_residual(count, limit):
    params, data = network((3, 8, 1)), rows(count, 3)
    residual = lambda p, xs: jnp.cumsum(forward(p, xs)[:, 0]) / count - 1
    found = our_step(
        bp.squared_error(residual, per_example=False), params, data, DAMPING, memory_limit=limit
    )
    assert_same_step(found, dense_step(lambda p: residual(p, data), params, DAMPING))


@jax.custom_jvp
def custom_product(h, w):
    return h @ w


custom_product.defjvp(lambda xs, ts: (xs[0] @ xs[1], ts[0] @ xs[1] + xs[0] @ ts[1]))

BLOCKS = [
    lambda h, w, b: h @ w + b,
    lambda h, w, b: w.T @ h,
    lambda h, w, b: b + jnp.einsum("oi,i->o", w, h),
    lambda h, w, b: h + jnp.tanh(h @ w + b) @ w,
    lambda h, w, b: jnp.tanh(h @ w) @ w.T + b,
    lambda h, w, b: (jnp.stack([h, h * h]) @ w + b).prod(0),
    lambda h, w, b: (w @ jnp.stack([h, -h], 1) + b[:, None]).prod(1),
    lambda h, w, b: jax.lax.scan(lambda h, _: (jnp.sin(h @ w + b), None), h, length=2)[0],
    lambda h, w, b: jax.checkpoint(lambda h: h @ w + b)(h),
    lambda h, w, b: custom_product(h, w) + b,
    lambda h, w, b: jax.jit(lambda w: jax.jit(jnp.matmul)(h, w.T))(w) * b,
]


@pytest.mark.slow
@settings(max_examples=16)
@given(
    blocks=st.lists(st.tuples(st.sampled_from(BLOCKS), st.integers(0, 2)), min_size=1, max_size=4),
    outputs=st.integers(1, 3),
    count=st.sampled_from([5, 23, 419]),
    solver=st.sampled_from(["auto", "cholesky", "qr", "cg"]),
    spare_bytes=st.integers(3 * 10**4, 10**6),
)
def test_random_networks(blocks, outputs, count, solver, spare_bytes):
    params, data = network((6, 6, 6, 6)), rows(count, 6)

    def residual(params, h):
        for block, layer in blocks:  # A layer drawn twice has tied weights.
            h = jnp.tanh(block(h, *params[layer]))
        return h[:outputs] - 0.5

    limit = 8 * 7 * 126**2 + spare_bytes
    found = our_step(
        bp.squared_error(residual), params, data, 300.0, solver=solver, memory_limit=limit
    )
    assert_same_step(found, dense_step(by_row(residual, data), params, 300.0))


def test_a_group_that_reads_no_trained_leaf_and_a_layer_of_no_size():
    params, data = [network((3, 12))[0][0], jnp.zeros((0, 12))], rows(50, 3)
    residual = lambda p, x: jnp.tanh(x @ p[0] + x[:0] @ p[1]) - 1
    expected = dense_step(by_row(residual, data), params, DAMPING)
    assert_same_step(our_step(bp.squared_error(residual), params, data, DAMPING), expected)
    loss = bp.squared_error({"a": lambda w, x: jnp.tanh(x @ w) - 1, "b": lambda w, x: x})
    assert_same_step(our_step(loss, params[0], {"a": data, "b": data}, DAMPING), expected)
