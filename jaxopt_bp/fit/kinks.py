"""The search for a way down from a kink, where the gradient of each side points across it."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp.curvature.hessian import Function, gradient_of, sizes_of

MOST_PARAMETERS = 2000
# The lengths of the trials, as shares of the parameters, and the most trials of each length.
_LENGTHS, _MOST_TRIALS = 16.0 ** -np.arange(1, 8), 200
# What is left of a direction in which two gradients differ.
_CONTRACTION = 0.3


def search_along_kinks(
    loss_fn: Function, point: jax.Array, goal: jax.Array, is_wanted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The last trial and its loss, which is below `goal` if it found such a point.

    Each trial follows the shortest mixture of the gradients met so far (Wolfe), in a metric that
    shrinks what they disagree on (Shor). So it turns to run along the kinks.
    """
    slope_of, size, count = gradient_of(loss_fn, point), sizes_of(point), len(point)
    each = min(4 * count + 10, _MOST_TRIALS)
    lengths = jnp.asarray(_LENGTHS[jnp.finfo(point.dtype).eps / 32 < _LENGTHS**2], point.dtype)

    def try_next(carry: tuple) -> tuple:
        index, factor, mixture, _, _ = carry
        # Each length starts with the slope at the point itself.
        is_first = index % each == 0
        factor = jnp.where(is_first, jnp.diag(size), factor)
        direction = -factor @ (mixture @ factor)
        step = lengths[index // each] * direction / jnp.max(jnp.abs(direction) / size)
        trial = point + jnp.where(is_first | ~jnp.isfinite(step), 0, step)
        slope = slope_of(trial)
        change = (slope - mixture) @ factor
        share = jnp.clip(-(mixture @ factor) @ change / (change @ change), 0, 1)
        across = change / jnp.linalg.norm(change)
        learns = ~is_first & jnp.isfinite(share + jnp.sum(across))
        factor -= jnp.where(learns, (1 - _CONTRACTION) * jnp.outer(factor @ across, across), 0)
        mixture += jnp.where(learns, share * (slope - mixture), 0)
        return index + 1, factor, jnp.where(is_first, slope, mixture), trial, loss_fn(trial)

    goes_on = lambda carry: is_wanted & (carry[0] < each * len(lengths)) & ~(carry[-1] < goal)
    start = jnp.int32(0), jnp.diag(size), size, point, jnp.full_like(goal, jnp.inf)
    return jax.lax.while_loop(goes_on, try_next, start)[-2:]
