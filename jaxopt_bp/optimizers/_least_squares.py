"""What Gauss-Newton, Levenberg-Marquardt and Bayesian regularisation share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, rounding_unit, working_dtype
from jaxopt_bp.curvature import Problem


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
    if grad is None:
        return Forces(decay, pull, None, None)
    incoming, original = problem.to_vector(updates), problem.to_vector(grad)
    pairs = zip(*map(problem.layout.unflatten, (incoming, original)), strict=True)
    # A leaf whose gradient is zero anyway cannot be told from a frozen one, and stays free.
    free = problem.layout.spread([jnp.any(new != 0) | jnp.all(old == 0) for new, old in pairs]) > 0
    tilt = jnp.where(free & (incoming != original), (incoming - original) / 2, 0)
    immovable = float(jnp.finfo(tilt.dtype).max) ** 0.75
    decay = jnp.where(free, 0 if decay is None else decay, immovable).astype(tilt.dtype)
    return Forces(decay, tilt if pull is None else pull + tilt, lambda s: 2 * (tilt @ s), free)


def loss_noise(problem: Problem, diagonal: jax.Array) -> jax.Array:
    """About how far rounding moves the loss; `diagonal` is that of JᵀJ."""
    blur = _residual_blur(problem, diagonal)
    by_residuals = jnp.sqrt(jnp.abs(problem.loss) / float(sum(problem.lengths))) * blur
    return (_eps(problem) * jnp.abs(problem.loss) + by_residuals) / 2


def is_at_minimum(problem: Problem, forces: Forces, diagonal: jax.Array) -> jax.Array:
    """Whether no single parameter can gain more than rounding. Units do not matter to this."""
    gradient, blur = forces.gradient(problem), _residual_blur(problem, diagonal)
    curvature = diagonal if forces.decay is None else diagonal + forces.decay
    matters = curvature > 0
    gain = jnp.max(
        jnp.where(matters, gradient / jnp.sqrt(jnp.where(matters, curvature, 1)), 0) ** 2
    )
    loss = jnp.abs(problem.loss)
    bound = _eps(problem) ** (2 / 3) * loss + 10 * jnp.sqrt(loss) * blur + (10 * blur) ** 2
    # Saturated units, or all-zero weights, flatten the loss far from any minimum.
    alive = curvature * jnp.maximum(problem.point**2, 1) > _eps(problem) ** 2 * loss
    is_flat = 2 * jnp.sum(alive) < alive.size
    return (gain <= bound) & (~is_flat | (loss <= (10 * blur) ** 2))


def _residual_blur(problem: Problem, diagonal: jax.Array) -> jax.Array:
    """The length by which rounding the parameters moves the residuals."""
    return _eps(problem) * jnp.linalg.norm(jnp.sqrt(diagonal) * problem.point)


def _eps(problem: Problem) -> float:
    return rounding_unit(problem.layout.leaves)
