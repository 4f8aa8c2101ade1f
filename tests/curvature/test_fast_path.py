"""Every way to write a physics-informed network keeps its layers, and the step of a dense solve."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_bp as bp
from jaxopt_bp import curvature
from tests.curvature.dense import (
    assert_same_step,
    by_row,
    dense_step,
    forward,
    linearise,
    network,
    our_step,
    rows,
)

pytestmark = pytest.mark.usefixtures("small_is_structured")
DAMPING, WIDTH = 30.0, 16
SIZES = (2, WIDTH, WIDTH, 1)
GAINS = jnp.linspace(0.5, 1.5, WIDTH)


def around(middle, activation=jnp.tanh):
    """A network whose one square layer is `middle(weights, gains, inputs)`."""

    def model(params, x):
        (first, (weights, bias), last), gains = params
        x = activation(x @ first[0] + first[1])
        return activation(middle(weights, gains, x) + bias) @ last[0] + last[1]

    return model, (network(SIZES), GAINS)


def gated():
    def model(layers, x):
        u, v, z = (jnp.tanh(x @ w + b) for w, b in layers[:3])
        z = jnp.tanh((z * u + (1 - z) * v) @ layers[3][0] + layers[3][1])
        return forward(layers[4:], z * u + (1 - z) * v)

    return model, [network(SIZES, seed)[0] for seed in (1, 2)] + network(SIZES)


def fourier():
    features = lambda x: jnp.concatenate([f(x @ rows(2, 4)) for f in (jnp.sin, jnp.cos)])
    return lambda layers, x: forward(layers, features(x)), network((8, *SIZES[1:]))


def linen_weight_norm():
    square = nn.WeightNorm(nn.Dense(WIDTH))
    model = nn.Sequential([nn.Dense(WIDTH), nn.tanh, square, nn.tanh, nn.Dense(1)])
    params = model.init(jax.random.key(0), jnp.ones(2))
    return model.apply, jax.tree.map(lambda leaf: leaf.astype(float), params)


def equinox_weight_norm():
    mlp = eqx.nn.MLP(2, 1, WIDTH, 2, jnp.tanh, key=jax.random.key(0))
    mlp = eqx.tree_at(lambda mlp: mlp.layers[1], mlp, replace_fn=eqx.nn.WeightNorm)
    params, static = eqx.partition(mlp, eqx.is_array)
    return lambda params, x: eqx.combine(params, static)(x), params


def normalised():
    return around(lambda w, g, x: x @ (g * w / jnp.linalg.norm(w, axis=0)))


MODELS = {
    "columns": lambda: around(lambda w, g, x: x @ (w * g)),
    "rows": lambda: around(lambda w, g, x: x @ (g[:, None] * w)),
    "factorised": lambda: around(lambda w, g, x: (w * jnp.exp(g) / 3).T @ x),
    "both": lambda: around(lambda w, g, x: (w / g[:, None] * jnp.broadcast_to(g, w.shape)) @ x),
    "normalised": normalised,
    "normalised rows": lambda: around(
        lambda w, g, x: x @ (w / jnp.linalg.norm(w, axis=1)[:, None])
    ),
    "linen": linen_weight_norm,
    "equinox": equinox_weight_norm,
    "sine": lambda: around(lambda w, g, x: 3 * (x @ w), jnp.sin),
    "gated": gated,
    "fourier": fourier,
}
OPERATORS = {
    "grad": lambda u, x: jax.grad(u)(x) @ x,
    "jacrev": lambda u, x: jax.jacrev(u)(x),
    "grad of grad": lambda u, x: jax.grad(lambda x: jax.grad(u)(x)[0])(x)[0] + u(x),
    "hessian": lambda u, x: jnp.trace(jax.hessian(u)(x)),
}


def equation(model, operator):
    return lambda params, x: OPERATORS[operator](lambda x: model(params, x)[0], x) - x[0]


def assert_fast_and_right(residual, params, count, **options):
    loss, data = bp.squared_error(residual), rows(count, 2)
    layout = curvature.bind(loss, params, data).layout
    assert (WIDTH, WIDTH) in [layout.leaves[leaf].shape for leaf in layout.layers[0]]
    expected = dense_step(by_row(residual, data), params, DAMPING)
    assert_same_step(our_step(loss, params, data, DAMPING, **options), expected)


@pytest.mark.parametrize(("operator", "count"), list(zip(OPERATORS, (500, 9, 9, 500), strict=True)))
def test_reverse_derivatives(operator, count):
    assert_fast_and_right(equation(forward, operator), network(SIZES), count)


@pytest.mark.parametrize("counts", [(9, 4), (4, 9), (500, 9)])
@pytest.mark.parametrize("last", [lambda w, b, x: x @ w + b, lambda w, b, x: x @ w])
def test_groups_that_meet_a_last_layer_from_opposite_sides(last, counts):
    u = lambda p, x: last(*p[2], jnp.tanh(forward(p[:2], x)))
    groups = {"slope": lambda p, x: jax.grad(lambda x: u(p, x)[0])(x)[0] - 1, "value": u}
    params, loss = network((2, WIDTH, WIDTH, 3)), bp.squared_error(groups)
    data = {name: rows(count, 2) for name, count in zip(groups, counts, strict=True)}
    assert "params[2][0]" in bp.explain(loss, params, data).layers
    residuals = lambda p: [by_row(f, data[name])(p) for name, f in groups.items()]
    assert_same_step(our_step(loss, params, data, DAMPING), dense_step(residuals, params, DAMPING))


@pytest.mark.parametrize("name", MODELS)
def test_architectures(name):
    model, params = MODELS[name]()
    assert_fast_and_right(equation(model, "grad"), params, 9)


@pytest.mark.parametrize("options", [{}, {"solver": "cg"}, {"memory_limit": 8e6}])
def test_weight_normalisation_in_the_other_forms(options):
    model, params = normalised()
    assert_fast_and_right(equation(model, "jacrev"), params, 301, **options)


def test_weight_normalisation_has_the_dense_diagonal_and_leverages():
    (model, params), data = normalised(), rows(9, 2)
    residual = equation(model, "jacrev")

    @jax.jit
    def ours(params):
        problem = curvature.bind(bp.squared_error(residual), params, data)
        model = curvature.linearize(
            problem, curvature.make_plan(problem, curvature.find_hardware())
        )
        system = curvature.form_system(model, curvature.initial_solver_state(float))
        leverages = system.factor(jnp.full(problem.layout.size, 0.1)).leverages()
        return problem.layout.to_leaf_order(system.diagonal), jnp.sum(leverages)

    diagonal, total = ours(params)
    _, jacobian = linearise(by_row(residual, data), params)
    values = np.linalg.svd(jacobian, compute_uv=False) ** 2
    np.testing.assert_allclose(diagonal, np.sum(jacobian**2, 0), rtol=1e-8, atol=1e-14)
    np.testing.assert_allclose(total, np.sum(values / (values + 0.1)), rtol=1e-8)
