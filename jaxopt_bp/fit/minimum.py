"""Whether a point where an optimizer has come to rest is a minimum of any scalar loss."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, ravel_real, rounding_unit

_MOST_ITERATIONS = 30
# Where the loss curves downwards, Newton's step is too short.
_NEWTON_SHARES = (1 / 64, 1 / 8, 1, 8, 64)
_SADDLE_TRIALS = 8


def is_minimum(loss_fn: Callable[[PyTree], jax.Array], params: PyTree, lenient: Any) -> jax.Array:
    """Whether no trial lowers the loss by more than rounding, and the loss is not merely flat.

    Trials go downhill, along a Newton step, which finds the floor of a narrow valley, and at
    random among the parameters that have no gradient, which finds the way off a saddle. A method
    that has given up deserves a `lenient` verdict: a digit less of the loss then suffices.
    """
    eps = rounding_unit(params)
    point, unravel = ravel_real(params)
    flat_loss = lambda point: loss_fn(unravel(point))
    loss, slope = jax.value_and_grad(flat_loss)(point)
    # Neither measure of a parameter suits all: it may be small by its units, or by chance.
    own, unit = jnp.abs(point), jnp.maximum(jnp.abs(point), 1)
    downhill = jnp.where(slope > 0, -1, 1).astype(point.dtype)
    newton_step = lambda scale: _newton_step(flat_loss, point, slope, scale, eps**0.5)
    newton = jax.lax.map(newton_step, jnp.stack([own, unit]))
    chance = jax.random.normal(jax.random.key(0), (_SADDLE_TRIALS, len(point)), point.dtype)

    def rises(steps: Any) -> jax.Array:
        losses = jax.lax.map(lambda step: flat_loss(point + step), steps)
        return jnp.where(jnp.isnan(losses), jnp.inf, losses - loss)

    lengths = [4 * eps * own, eps ** (2 / 3) * own, *(each * unit for each in (eps**0.25, 0.1, 1))]
    sides = jnp.stack([sign * length * downhill for length in lengths for sign in (1, -1)])
    trials = jnp.concatenate(
        [
            downhill[None] * jnp.stack([eps**0.5 * own, eps**0.5 * unit, eps**0.25 * unit]),
            *(share * newton for share in _NEWTON_SHARES),
            chance * jnp.where(slope == 0, eps**0.25 * unit, 0)[None],
        ]
    )
    on_sides, on_trials = jnp.split(rises(jnp.concatenate([sides, trials])), [len(sides)])
    blurs, walls = jnp.split(on_sides.reshape(-1, 2), [2])

    # Parameters are known to a few digits short of all, which excuses a short trial's gain.
    fine, coarse = jnp.max(blurs, axis=1, where=jnp.isfinite(blurs), initial=0)
    is_short = jnp.all(jnp.abs(trials) <= eps ** (1 / 3) * unit[None], axis=1)
    digits = jnp.where(lenient, 4 * rounding_unit(loss) ** (2 / 3), 100 * rounding_unit(loss))
    noise = digits * jnp.abs(loss) + jnp.where(is_short | lenient, coarse, fine)
    is_hollow = jnp.any(jnp.all(walls > 0, axis=1)) | (loss == 0)
    return is_hollow & jnp.all(on_trials >= -noise)


def _newton_step(
    loss_fn: Callable, point: jax.Array, slope: jax.Array, scale: jax.Array, reach: float
) -> jax.Array:
    """Conjugate gradient on gradients a `reach` apart, as a loss may lack second derivatives."""
    size = jnp.max(jnp.abs(scale * slope))

    def change_of_slope(direction: jax.Array) -> jax.Array:
        length = jnp.maximum(jnp.max(jnp.abs(direction)), jnp.finfo(point.dtype).tiny ** 0.5)
        ahead = jax.grad(loss_fn)(point + reach * scale * (direction / length))
        return scale * (ahead - slope) / size * (length / reach)

    def iterate(carry: tuple) -> tuple:
        count, step, residual, direction, _ = carry
        change = change_of_slope(direction)
        curvature, squares = jnp.sum(direction * change), jnp.sum(residual**2)
        rate = squares / jnp.abs(curvature)
        residual = residual - rate * change
        step = jnp.where(jnp.isfinite(rate), step + rate * direction, step)
        direction = residual + jnp.sum(residual**2) / squares * direction
        return count + 1, step, residual, direction, curvature > 0

    def goes_on(carry: tuple) -> jax.Array:
        count, _, residual, _, is_convex = carry
        is_unsolved = jnp.linalg.norm(residual) > reach**2
        return is_convex & is_unsolved & (count < min(2 * len(point), _MOST_ITERATIONS))

    # JAX's `cg` promises nothing where the loss curves downwards, which matters most here.
    downhill = -scale * slope / size
    first = jnp.int32(0), jnp.zeros_like(point), downhill, downhill, jnp.array(True)
    return scale * jax.lax.while_loop(goes_on, iterate, first)[1]
