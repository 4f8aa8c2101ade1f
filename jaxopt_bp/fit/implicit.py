"""Derivatives of a minimum with respect to whatever the loss depends on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.scipy.sparse.linalg import gmres

from jaxopt_bp._compile import full_precision
from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import PyTree, ravel_real, rounding_unit
from jaxopt_bp.curvature import hessian as hessians

_MOST_DENSE_PARAMETERS = 2000
_COLUMNS_AT_ONCE = _KRYLOV_VECTORS = 32
# A point is stationary if Newton's step changes no parameter by more than this share.
_NEAR = 1e-4


def without_derivatives[T](function: Callable[[], T]) -> T:
    """`function()`, with everything that it captures held constant."""
    hoisted, constants = hoist_constants(function)
    return hoisted(jax.lax.stop_gradient(constants))


def attach_derivatives(
    loss_fn: Callable[[PyTree, PyTree], jax.Array],
    params: PyTree,
    loss: jax.Array,
    *,
    is_stationary: Any,
    is_minimiser: bool,
    has_weights: bool,
) -> tuple[PyTree, jax.Array]:
    """Returns the minimum `params` and its `loss` unchanged, but implicitly differentiable.

    Unless the point `is_stationary`, Newton's step decides that, and if not the derivatives are
    NaN. Nothing of them is traced until they are asked for. The second argument of `loss_fn` is
    the point at which any weights under `stop_gradient` are taken.
    """
    point, unravel = ravel_real(params)
    function, constants = hoist_constants(lambda *both: loss_fn(*map(unravel, both)), point, point)

    @jax.custom_jvp
    def minimum(point: jax.Array, loss: jax.Array, is_stationary: Any, constants: list) -> tuple:
        return point, loss

    def minimum_jvp(primals: tuple, tangents: tuple) -> tuple:
        if not is_minimiser:
            raise TypeError(
                "This optimizer does not minimise the loss alone, so fit cannot be differentiated. "
                "Put the weight decay that it found in the objective, and use levenberg_marquardt."
            )
        point, _, is_stationary, constants = primals
        # A constant with an infinite slope, such as the root of a zero, would make 0·inf.
        varied = [i for i, each in enumerate(tangents[3]) if not isinstance(each, SymbolicZero)]
        here, loss, fixed = jax.lax.stop_gradient((point, primals[1], constants))

        def implicitly(changed: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
            inputs = [changed.get(i, constant) for i, constant in enumerate(constants)]
            gradient = lambda at: hessians.gradient_of(lambda x: function(inputs, x, at), at)(at)
            solve = (_unsymmetric if has_weights else _symmetric)(divide)
            root = jax.lax.custom_root(gradient, point, lambda _, root: root, solve)
            return root, function(inputs, root, root)

        with full_precision():
            divide, is_near = _solver(
                lambda x: function(fixed, x, here), here, loss, rounding_unit(params)
            )
            pick = lambda values: ({i: values[i] for i in varied},)
            changes = jax.jvp(implicitly, pick(constants), pick(tangents[3]))[1]
        valid = jnp.where(is_stationary | is_near, 1, jnp.nan)
        return minimum(*primals), tuple(valid.astype(each.dtype) * each for each in changes)

    minimum.defjvp(minimum_jvp, symbolic_zeros=True)
    point, loss = minimum(point, loss, jnp.asarray(is_stationary), constants)
    return unravel(point), loss


def _solver(
    loss_fn: hessians.Function, point: jax.Array, loss: jax.Array, eps: float
) -> tuple[Callable, jax.Array]:
    """Division by the Hessian, and whether `point` is near enough to stationary."""
    gradient, product = hessians.derivatives(loss_fn, point)
    if len(point) <= _MOST_DENSE_PARAMETERS:
        hessian = hessians.dense_hessian(product, point, _COLUMNS_AT_ONCE)
    else:
        hessian = hessians.iterative_hessian(product, point, 10 * len(point))

    def divide(_: Any, vector: jax.Array) -> jax.Array:
        solution, is_found = hessian.solve(vector)
        return jnp.where(is_found, solution, jnp.nan)

    step, size = hessian.descend(gradient), hessians.sizes_of(point)
    # A parameter whose minimum is at zero is measured by the effect that the others have.
    effects = jnp.sqrt(jnp.abs(hessian.diagonal))
    is_zero = (jnp.abs(point + step) <= size / 4) & (
        effects * size <= _NEAR * jnp.max(effects * size)
    )
    is_short = jnp.all((jnp.abs(step) <= _NEAR * size) | is_zero)
    is_near = is_short | (-(gradient @ step) <= 100 * eps * jnp.abs(loss))
    # Along a direction with no curvature Newton's step is zero, whatever the slope.
    unexplained = jnp.abs(gradient + product(step)) * size
    is_near &= jnp.sum(unexplained) <= _NEAR * (
        jnp.abs(loss) + jnp.sum((effects * size) ** 2) * _NEAR
    )
    return divide, is_near


def _symmetric(divide: Callable) -> Callable:
    """The `tangent_solve` of `custom_root`."""
    return lambda product, vector: jax.lax.custom_linear_solve(
        product, vector, divide, symmetric=True
    )


def _unsymmetric(divide: Callable) -> Callable:
    """The same at a fixed point, where the weights move too. The Hessian preconditions it."""

    def solve(product: Callable, vector: jax.Array) -> jax.Array:
        eps, size = float(jnp.finfo(vector.dtype).eps), min(len(vector), _KRYLOV_VECTORS)
        precondition = lambda vector: divide(None, vector)
        found, _ = gmres(product, vector, M=precondition, tol=10 * eps, restart=size, maxiter=10)
        error = precondition(product(found) - vector)
        return jnp.where(
            jnp.linalg.norm(error) <= eps**0.5 * jnp.linalg.norm(found), found, jnp.nan
        )

    return lambda product, vector: jax.lax.custom_linear_solve(product, vector, solve, solve)
