"""The loss and its derivatives in working precision, conjugated as Optax expects."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.vectors import cast_like, widen


def value_at(call: Call, params: PyTree) -> jax.Array:
    value = call.loss(params)
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise TypeError(f"value_fn must return one real number, not {jax.typeof(value)}.")
    return jnp.asarray(value, working_dtype(params))


def value_and_gradient(call: Call, params: PyTree) -> tuple[jax.Array, PyTree]:
    value, grad = jax.value_and_grad(lambda params: value_at(call, params))(params)
    return value, optax.tree.conj(grad)


def second_order(
    call: Call, params: PyTree
) -> tuple[jax.Array, PyTree, Callable[[PyTree], PyTree]]:
    """The loss, its gradient, and the product of its Hessian with a vector.

    Both passes are in reverse mode, which is all that a `jax.custom_vjp` in the loss allows.
    """

    def gradient(params: PyTree) -> tuple[PyTree, jax.Array]:
        value, grad = value_and_gradient(call, params)
        return grad, value

    grad, pull_back, value = jax.vjp(gradient, params, has_aux=True)

    def product(vector: PyTree) -> PyTree:
        (image,) = pull_back(optax.tree.conj(cast_like(vector, params)))
        return widen(optax.tree.conj(image))

    return value, grad, product
