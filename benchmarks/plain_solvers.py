"""The rivals that a user can write in a page of JAX: a plain LM, and dense quasi-Newton methods."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_factor, cho_solve

from benchmarks.solvers import Stepper, on_one_vector
from benchmarks.tasks import Task


def levenberg_marquardt(task: Task, corrections: int = 0, damping: float = 1.0) -> Stepper:
    """Per-example Jacobians, one Cholesky factor, and μ/3 after a gain or 4μ after none.

    With `corrections` it borrows our chief trick, and solves again with the true residuals.
    With more parameters than residuals it factors the smaller matrix, JJᵀ.
    """
    _, unravel = ravel_pytree(task.params)
    init = lambda point, _: jnp.full((), damping, point.dtype)

    def step(point: jax.Array, damping: jax.Array, data: Any) -> tuple[jax.Array, jax.Array]:
        jacobian, residuals = task.jacobian(point, data), task.residuals(unravel(point), data)
        is_wide = len(residuals) < len(point)
        gram = jacobian @ jacobian.T if is_wide else jacobian.T @ jacobian
        factor = cho_factor(gram + damping * jnp.eye(len(gram)))

        def trial(carry: tuple, _: None) -> tuple[tuple, None]:
            change, residuals, best, lowest = carry
            if is_wide:
                change = cho_solve(factor, jacobian @ change - residuals) @ jacobian
            else:
                change -= cho_solve(factor, residuals @ jacobian + damping * change)
            residuals = task.residuals(unravel(point + change), data)
            best = jnp.where(residuals @ residuals < lowest, change, best)
            return (change, residuals, best, jnp.fmin(residuals @ residuals, lowest)), None

        zero, loss = jnp.zeros_like(point), residuals @ residuals
        start = zero, residuals, zero, loss
        *_, best, lowest = jax.lax.scan(trial, start, length=1 + corrections)[0]
        return point + best, jnp.where(lowest < loss, damping / 3, 4 * damping)

    return on_one_vector(task, lambda _: Stepper(init, step))


def self_scaled(task: Task, *, broyden: bool) -> Stepper:
    """Self-scaled BFGS or Broyden (Al-Baali 1998) on a dense inverse, with Optax's zoom search."""
    search = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")

    def build(loss: Callable[..., jax.Array]) -> Stepper:
        def init(point: jax.Array, data: Any) -> Any:
            value, grad = jax.value_and_grad(loss)(point, data)
            state = search.init(point)._replace(value=value, grad=grad)
            return jnp.eye(len(point)) / jnp.linalg.norm(grad), state

        def step(point: jax.Array, carried: Any, data: Any) -> tuple[jax.Array, Any]:
            inverse, before = carried
            known = {"value": before.value, "grad": before.grad}
            value_fn = functools.partial(loss, data=data)
            change, after = search.update(
                -(inverse @ before.grad), before, point, value_fn=value_fn, **known
            )
            modelled = -after.learning_rate * (change @ before.grad)
            inverse = update_inverse(inverse, change, after.grad - before.grad, modelled, broyden)
            return point + change, (inverse, after)

        return Stepper(init, step)

    return on_one_vector(task, build)


def update_inverse(
    inverse: jax.Array, step: jax.Array, change: jax.Array, modelled: jax.Array, broyden: bool
) -> jax.Array:
    """After a `step` that made this `change` in the gradient. `modelled` is sᵀH⁻¹s."""
    image, curvature = inverse @ change, step @ change
    length = change @ image
    b, h = modelled / curvature, length / curvature
    scale, blend = jnp.minimum(1, 1 / b), 1
    if broyden:
        a = jnp.maximum(b * h - 1, 1e-14)
        rho = jnp.minimum(1, h * (1 - jnp.sqrt(a / (1 + a))))
        theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
        sigma = 1 + a * theta
        q = jnp.abs(sigma) ** (1 / (1 - len(step)))
        scale = jnp.where(
            theta <= 0, jnp.minimum(scale * q, sigma), scale * jnp.minimum(q, 1 / theta)
        )
        blend = (1 - theta) / sigma
    is_sound = (curvature > 0) & (scale > 0) & jnp.isfinite(blend / scale)
    terms = (
        (-1 / length / scale, image),
        (blend * length / scale, step / curvature - image / length),
        (1 / curvature, step),
    )
    # The test applies to the vectors, so that the matrix is read and written once.
    inverse *= jnp.where(is_sound, 1 / scale, 1)
    for weight, vector in terms:
        inverse += jnp.outer(
            jnp.where(is_sound, weight * vector, 0), jnp.where(is_sound, vector, 0)
        )
    return inverse
