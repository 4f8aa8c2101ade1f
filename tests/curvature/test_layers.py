import jax
import jax.numpy as jnp
import pytest

from jaxopt_bp._jaxprs import Program
from jaxopt_bp.curvature.structure.layers import find_layers, num_vectors

W, B, X = jnp.ones((3, 3)), jnp.ones(3), jnp.ones(3)


def found(function):
    program = Program(function, W, B, X)
    layer = find_layers(program, 2)[0]
    if isinstance(layer, str):
        return layer
    return layer.input_axis, layer.bias, num_vectors(program, layer)


def second_derivative(w, b, x):
    f = lambda x: jnp.tanh(x @ w + b)
    return jax.jvp(lambda x: jax.jvp(f, (x,), (X,))[1], (x,), (X,))[1]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, b, x: x @ w + b, (0, 1, 1)),
        (lambda w, b, x: b + w @ x, (1, 1, 1)),
        (lambda w, b, x: x @ w.T + b.reshape(3), (1, 1, 1)),
        (lambda w, b, x: jnp.einsum("oi,i->o", w, x), (1, None, 1)),
        (lambda w, b, x: jax.jit(jax.checkpoint(lambda w: x @ w))(w) + b, (0, 1, 1)),
        (lambda w, b, x: jnp.stack([x, x * x]) @ w + b, (0, 1, 2)),
        (lambda w, b, x: jnp.tanh(x @ w + b) @ w, (0, 1, 2)),
        # Along the other axis, there is a vector for each of the three outputs.
        (lambda w, b, x: (x @ w + b) @ w.T, (0, 1, 4)),
        (lambda w, b, x: (x @ w) / jnp.linalg.norm(w, axis=0), (0, None, 1)),
        # The repeated tangent product is merged.
        (second_derivative, (0, 1, 2)),
        # The bias runs along the other axis, is scaled, is used twice, or shares its product.
        (lambda w, b, x: jnp.outer(x, x) @ w + b[:, None], (0, None, 3)),
        (lambda w, b, x: x @ w + 2 * b, (0, None, 1)),
        (lambda w, b, x: (x @ w + b) * b, (0, None, 1)),
        (lambda w, b, x: (x @ w + b) * (x @ w), (0, None, 1)),
    ],
)
def test_dense_layers_are_found(function, expected):
    assert found(function) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda w, b, x: (x @ w) / jnp.linalg.norm(w),
        lambda w, b, x: (x / jnp.linalg.norm(w, axis=1)) @ w / jnp.linalg.norm(w, axis=0),
        lambda w, b, x: x @ (w @ w),
        lambda w, b, x: x @ (2 * w),
        lambda w, b, x: x @ w + w[0],
        lambda w, b, x: x @ w.reshape(9)[::-1].reshape(3, 3),
        lambda w, b, x: (x @ w, w),
        lambda w, b, x: jnp.einsum("ij,i->i", w, x),
        lambda w, b, x: jax.lax.scan(lambda h, _: (h @ w, None), x, length=2)[0],
        lambda w, b, x: jax.lax.cond(x[0] > 0, lambda: x @ w, lambda: x),
        lambda w, b, x: x @ jax.lax.stop_gradient(w),
        lambda w, b, x: (1j * x) @ w,
    ],
)
def test_any_other_use_falls_back(function):
    assert isinstance(found(function), str)
