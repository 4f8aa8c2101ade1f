"""Derivatives of a minimum with respect to whatever the loss depends on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.scipy.sparse.linalg import cg

from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import PyTree, ravel_real

_MOST_DENSE_PARAMETERS = 2000
_COLUMNS_AT_ONCE = 32


def without_derivatives[T](function: Callable[[], T]) -> T:
    """`function()`, with everything that it captures held constant."""
    hoisted, constants = hoist_constants(function)
    return hoisted(jax.lax.stop_gradient(constants))


def attach_derivatives(
    loss_fn: Callable[[PyTree], jax.Array], params: PyTree, loss: jax.Array, *, is_minimiser: bool
) -> tuple[PyTree, jax.Array]:
    """Returns the minimum `params` and its `loss` unchanged, but implicitly differentiable.

    Nothing of the derivative is traced unless it is asked for.
    """
    point, unravel = ravel_real(params)
    function, constants = hoist_constants(lambda point: loss_fn(unravel(point)), point)

    @jax.custom_jvp
    def minimum(point: jax.Array, loss: jax.Array, constants: list) -> tuple[jax.Array, jax.Array]:
        return point, loss

    def minimum_jvp(primals: tuple, tangents: tuple) -> tuple:
        if not is_minimiser:
            raise TypeError(
                "This optimizer does not minimise the loss alone, so fit cannot be differentiated. "
                "Put the weight decay that it found in the objective, and use levenberg_marquardt."
            )
        (point, _, constants), pushes = primals, tangents[2]
        # A constant with an infinite slope, such as the root of a zero, would make 0·inf.
        varied = [i for i, push in enumerate(pushes) if not isinstance(push, SymbolicZero)]

        def implicitly(changed: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
            inputs = [changed.get(i, constant) for i, constant in enumerate(constants)]
            gradient = jax.grad(lambda point: function(inputs, point))
            root = jax.lax.custom_root(gradient, point, lambda _, root: root, _solve)
            return root, function(inputs, root)

        pick = lambda values: ({i: values[i] for i in varied},)
        return minimum(*primals), jax.jvp(implicitly, pick(constants), pick(pushes))[1]

    minimum.defjvp(minimum_jvp, symbolic_zeros=True)
    point, loss = minimum(point, loss, constants)
    return unravel(point), loss


def _solve(hessian_product: Callable[[jax.Array], jax.Array], vector: jax.Array) -> jax.Array:
    """The Hessian is singular where parameters are redundant; any solution then serves."""
    size, eps = len(vector), float(jnp.finfo(vector.dtype).eps)
    with jax.default_matmul_precision("highest"):
        if size > _MOST_DENSE_PARAMETERS:
            # On its own, `cg` cannot be transposed in its right-hand side.
            iterate = lambda product, vector: cg(product, vector, tol=eps ** (2 / 3))[0]
            return jax.lax.custom_linear_solve(hessian_product, vector, iterate, symmetric=True)
        basis = jnp.eye(size, dtype=vector.dtype)
        hessian = jax.lax.map(hessian_product, basis, batch_size=_COLUMNS_AT_ONCE)
        diagonal = jnp.abs(jnp.diagonal(hessian))
        scale = jnp.where(diagonal > 0, jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 0)
        inverse = jnp.linalg.pinv(
            scale[:, None] * hessian * scale[None], rtol=10 * eps, hermitian=True
        )
        return scale * (inverse @ (scale * vector))
