"""Every product that we trace is at full precision, which only a lowered program shows on a CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp

pytestmark = pytest.mark.usefixtures("x32")

W, X = np.eye(3, dtype="f4"), np.random.default_rng(0).normal(size=(12, 3)).astype("f4")


def layer(kind):
    """Made anew each time, since JAX remembers what a rule traced."""
    product = lambda x, w: x @ w
    if kind == "jvp":
        product = jax.custom_jvp(product)
        product.defjvp(lambda xs, ts: (product(*xs), ts[0] @ xs[1] + xs[0] @ ts[1]))
    elif kind != "plain":
        product = jax.custom_vjp(product)
        backward = lambda xs, g: (xs[1] @ g, xs[0][:, None] @ g[None])
        product.defvjp(lambda *xs: (product(*xs), xs), backward)
    return jax.jit(product) if kind == "jitted vjp" else product


def objective(product):
    return bp.squared_error(lambda w, x: jnp.tanh(product(x, w)) - 0.1)


def function(product):
    return lambda w, data: jnp.sum((jnp.tanh(jax.vmap(product, (0, None))(data, w)) - 0.1) ** 2)


def fitted(loss, *optimizer, **options):
    return lambda w, xs: bp.fit(loss, w, xs, *optimizer, **options).params.sum()


def updated(loss, optimizer):
    keywords = lambda w, xs: {"value": 1.0, "grad": w, "value_fn": loss, "data": xs}
    return lambda w, xs: optimizer.update(w, optimizer.init(w), w, **keywords(w, xs))


CALLS = {
    "gradient": lambda f: jax.grad(objective(f), (0, 1)),
    "gradient of a term": lambda f: jax.grad(lambda *a: objective(f).terms(*a)["loss"]),
    "second derivative": lambda f: jax.grad(lambda *a: jax.grad(objective(f))(*a).sum()),
    "adam": lambda f: fitted(objective(f), optax.adam(0.1)),
    "optax.lbfgs": lambda f: fitted(function(f), optax.lbfgs()),
    "validation": lambda f: fitted(
        objective(f), validation=lambda w: function(f)(w, 1 * jnp.array(X))
    ),
    "update": lambda f: updated(function(f), bp.conjugate_gradient()),
    "gradient of a fit": lambda f: jax.grad(fitted(objective(f)), 1),
    "gradient of a plain fit": lambda f: jax.grad(fitted(function(f)), 1),
}


@pytest.mark.parametrize("kind", ["plain", "jvp", "vjp", "jitted vjp"])
@pytest.mark.parametrize("call", CALLS)
def test_no_product_is_left_at_the_default_precision(call, kind):
    text = jax.jit(CALLS[call](layer(kind))).lower(W, X).as_text()
    products = re.findall(r"dot_general.*", text)
    assert products and [each for each in products if "HIGHEST" not in each] == []


def test_a_fit_says_when_rounded_products_would_spoil_its_predictions():
    """A CPU rounds its products only when it is told to, as a GPU does by default."""
    data = X, X @ np.float32([0.7, -1.3, 0.4])
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    with jax.default_matmul_precision("BF16_BF16_F32"):
        with pytest.warns(UserWarning, match="jax_default_matmul_precision"):
            result = bp.fit(loss, jnp.zeros(3), data)
        assert result.loss < 1e-10 and "before you predict" in repr(result)
        noisy = bp.fit(loss, jnp.zeros(3), (X, data[1] + np.cos(np.arange(12))))
        careful = lambda w, row: jnp.dot(row[0], w, precision="highest") - row[1]
        assert "predict" not in repr(noisy) + repr(bp.fit(bp.squared_error(careful), W[0], data))
    assert "predict" not in repr(bp.fit(loss, jnp.zeros(3), data))
