"""What Gauss-Newton, Levenberg-Marquardt and Bayesian regularisation share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, rounding_unit, working_dtype
from jaxopt_bp.curvature import Problem, minima_and_sums


class StepInfo(NamedTuple):
    """What the last update found.

    Attributes:
      loss: The loss after the update, on the data that it was given. Infinite before the first.
      accepted: A step lowered the loss. If not, the update was zero.
      attempts: How many steps were tried.
      stalled: No step can lower the loss by more than its rounding error.
      at_minimum: The gradient is zero as far as the dtype can tell, and not merely because most
        parameters have no effect.
      finite: The loss and its gradient were finite.
    """

    loss: jax.Array
    accepted: jax.Array
    attempts: jax.Array
    stalled: jax.Array
    at_minimum: jax.Array
    finite: jax.Array


def initial_info(params: PyTree) -> StepInfo:
    loss = jnp.array(jnp.inf, working_dtype(params))
    flag = lambda value: jnp.array(value, bool)
    return StepInfo(loss, flag(True), jnp.int32(0), flag(False), flag(False), flag(True))


class Forces(NamedTuple):
    """What acts on the parameters besides the residuals. Each may be None.

    Attributes:
      decay: Weight decay, for the diagonal of the system. Enormous where a leaf is frozen.
      pull: Half the gradient of the weight decay, and of what earlier links of a chain added.
      push: `push(step)` is the change in everything that is descended besides the loss.
      free: False where an earlier link zeroed a leaf's whole gradient, as `optax.freeze` does.
    """

    decay: Any
    pull: Any
    push: Any
    free: Any

    def gradient(self, problem: Problem) -> jax.Array:
        """Half the gradient that the step descends."""
        return self.confine(problem.gradient if self.pull is None else problem.gradient + self.pull)

    def merit(self, loss: jax.Array, step: jax.Array) -> jax.Array:
        """What a step with this loss is judged by."""
        return loss if self.push is None else loss + (self.push(step)).astype(loss.dtype)

    def with_decay(self, decay: jax.Array, point: jax.Array) -> "Forces":
        """Adds weight decay that is no part of the loss."""
        plus = lambda old, new: new if old is None else old + new
        return self._replace(
            decay=plus(self.decay, decay),
            pull=plus(self.pull, decay * point),
            push=lambda step: self.merit(decay @ (step * (2 * point + step)), step),
        )

    def confine(self, vector: jax.Array) -> jax.Array:
        return vector if self.free is None else jnp.where(self.free, vector, 0)


def read_forces(problem: Problem, updates: PyTree, grad: PyTree) -> Forces:
    """Lets earlier links act: the step descends the loss plus (updates - grad)·step."""
    decay = problem.decay
    pull = None if decay is None else decay * problem.point
    if grad is None or updates is None:
        return Forces(decay, pull, None, None)
    layout, point = problem.layout, problem.point
    incoming, original = problem.to_vector(updates), problem.to_vector(grad)
    tilt = jnp.where(incoming != original, (incoming - original) / 2, 0)
    measures = [jnp.abs(incoming), jnp.abs(original), tilt * point, tilt**2, point**2]
    new, old, overlap, tilt_square, point_square = jax.vmap(layout.leaf_sums)(jnp.stack(measures))
    # A leaf whose gradient is zero anyway cannot be told from a frozen one, and stays free.
    free = layout.spread(list((new != 0) | (old == 0))) > 0
    tilt = jnp.where(free, tilt, 0)
    # A tilt along the parameters is weight decay, and without its curvature the steps diverge.
    slope = overlap / point_square
    stiffness = layout.spread(list(jnp.where(overlap > 0, slope**2 * overlap / tilt_square, 0)))
    stiffness = jnp.where(free & jnp.isfinite(stiffness), stiffness, 0)
    immovable = float(jnp.finfo(tilt.dtype).max) ** 0.75
    decay = jnp.where(free, stiffness if decay is None else decay + stiffness, immovable)
    push = lambda step: step @ (2 * tilt + stiffness * step)
    return Forces(decay, tilt if pull is None else pull + tilt, push, free)


class Gauge(NamedTuple):
    """What the gradient and the diagonal of JᵀJ say about a point, whatever the units.

    Attributes:
      noise: About how far rounding moves the loss.
      at_minimum: No single parameter can gain much more than that.
      least_curvature: The smallest positive entry of the diagonal.
    """

    noise: jax.Array
    at_minimum: jax.Array
    least_curvature: jax.Array


def gauge(problem: Problem, forces: Forces, diagonal: jax.Array) -> Gauge:
    eps, loss = rounding_unit(problem.layout.leaves), jnp.abs(problem.loss).astype(diagonal.dtype)
    curvature = diagonal if forces.decay is None else diagonal + forces.decay
    gains = (
        forces.gradient(problem) * jax.lax.rsqrt(jnp.where(curvature > 0, curvature, jnp.inf))
    ) ** 2
    # Saturated units, or all-zero weights, flatten the loss far from any minimum.
    is_dead = curvature * jnp.maximum(problem.point**2, 1) <= eps**2 * loss
    (least, loss_change), (reach, dead) = minima_and_sums(
        [jnp.where(diagonal > 0, diagonal, jnp.inf), -gains],
        [diagonal * problem.point**2, is_dead.astype(diagonal.dtype)],
    )
    blur = eps * jnp.sqrt(reach)  # How far rounding the parameters moves the residuals.
    noise = (eps * loss + jnp.sqrt(loss / float(sum(problem.lengths))) * blur) / 2
    is_level = -loss_change <= eps ** (2 / 3) * loss + 10 * jnp.sqrt(loss) * blur + (10 * blur) ** 2
    is_flat = (2 * dead > diagonal.size) & (loss > (10 * blur) ** 2)
    return Gauge(noise, is_level & ~is_flat, least)


def is_finite(problem: Problem, forces: Forces) -> jax.Array:
    _, (total,) = minima_and_sums([], [forces.gradient(problem)])
    return jnp.isfinite(problem.loss) & jnp.isfinite(total)
