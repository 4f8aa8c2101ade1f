"""The loop behind every search that uses slopes: bracket a minimum, then interpolate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.common import SearchInfo
from jaxopt_bp.linesearch.derivatives import value_and_gradient
from jaxopt_bp.linesearch.rounding import clears_rounding, rounding_error
from jaxopt_bp.linesearch.vectors import (
    along,
    cast_like,
    dot,
    moves,
    scalar,
    scaled_update,
    zero_unless,
    zeros_like,
)

_SUFFICIENT_DECREASE = 1e-4


class Point(NamedTuple):
    """A step along the line, with the loss and its slope there."""

    step: jax.Array
    value: jax.Array
    slope: jax.Array


class Found(NamedTuple):
    """The outcome of `zoom`.

    Attributes:
      updates: The scaled direction, or zeros.
      step: The step taken; if `unfinished`, the one to try next.
      value: The loss after the update; infinite if the start was not finite.
      grad: The gradient there.
      unfinished: Every trial was too long, and a shorter one may still succeed.
      info: Whether a step was taken, and the number of trials.
    """

    updates: PyTree
    step: jax.Array
    value: jax.Array
    grad: PyTree
    unfinished: jax.Array
    info: SearchInfo


class _Loop(NamedTuple):
    best: Point
    beyond: Point  # A minimum lies between it and `best`. Its step is infinite until one is found.
    next_step: jax.Array
    grad: PyTree  # At the last trial. Keeping the best one's would cost a copy in every trip.
    num_trials: jax.Array
    closing: jax.Array  # The next trip only returns to `best` for its gradient.
    done: jax.Array


def zoom(
    call: Call,
    params: PyTree,
    direction: PyTree,
    start: Point,
    start_grad: PyTree,
    first_step: jax.Array,
    curv_rtol: jax.typing.ArrayLike,
    max_trials: jax.typing.ArrayLike,
    trust_slopes: jax.typing.ArrayLike = False,
) -> Found:
    """Searches from `first_step` for the strong Wolfe conditions, or failing that a fall."""
    dtype = start.value.dtype
    limits = jnp.finfo(dtype)
    noise = limits.eps * jnp.abs(start.value)
    # In float64 little is left to gain once the loss is too coarse, so it keeps the last word.
    trusts = jnp.logical_and(trust_slopes, dtype == jnp.float32)
    finest = noise * jnp.where(trusts, float(limits.eps) ** 0.5, 1 / 16).astype(dtype)
    flat = -scalar(curv_rtol, dtype) * start.slope

    def try_step(loop: _Loop) -> _Loop:
        step = loop.next_step
        point, heading, promise = _on_path(call, params, step, direction, start, start_grad)
        value, grad = value_and_gradient(call, point)
        trial = Point(step, value, dot(heading, grad))
        bound = start.value + _SUFFICIENT_DECREASE * promise
        # A rise that rounding could explain must not overrule the slope.
        slack = jnp.where(
            -step * start.slope < rounding_error(start.value), rounding_error(start.value), 0
        )
        better = _is_finite(trial) & (value <= jnp.minimum(bound, loop.best.value) + slack)
        overshot = jnp.where(loop.beyond.step > step, trial.slope > 0, trial.slope < 0)
        best = optax.tree.where(better, trial, loop.best)
        beyond = optax.tree.where(better, optax.tree.where(overshot, loop.best, loop.beyond), trial)
        bracketed = jnp.isfinite(beyond.step)
        next_step = _interpolate(best, optax.tree.where(bracketed, beyond, loop.best), bracketed)

        count = loop.num_trials + ~loop.closing
        width = jnp.abs(beyond.step - best.step)
        unresolved = (start.slope < 0) & (-width * start.slope < finest)
        give_up = (count >= max_trials) | unresolved | (width < 1e-3 * best.step)
        done = loop.closing | (better & (jnp.abs(trial.slope) <= flat))
        if call.box is not None:  # The least loss may lie at a bend, where no slope is flat.
            has_bent = dot(heading, heading) < dot(direction, direction)
            done |= better & has_bent & (trial.slope > 0)
        done |= give_up & (better | (best.step == 0))
        next_step = jnp.where(give_up & (best.step > 0), best.step, next_step)
        return _Loop(best, beyond, next_step, grad, count, give_up, done)

    searchable = _is_finite(start) & (start.slope <= 0)
    loop = _Loop(
        best=start,
        beyond=start._replace(step=scalar(jnp.inf, dtype)),
        next_step=scalar(first_step, dtype),
        grad=zeros_like(params),
        num_trials=jnp.zeros((), jnp.int32),
        closing=jnp.asarray(False),
        done=~searchable,
    )
    loop = jax.lax.while_loop(lambda loop: ~loop.done, try_step, loop)

    best = loop.best
    updates = scaled_update(best.step, direction, params)

    def fell_by_slopes() -> jax.Array:
        """The loss stops resolving progress long before the gradient does."""
        fell = best.value == start.value
        fell &= dot(loop.grad, loop.grad) < 0.9 * dot(start_grad, start_grad)
        flatter = (start.slope < 0) & (jnp.abs(best.slope) <= flat)
        return fell | (trusts & flatter & clears_rounding(params, updates))

    accepted = (best.step > 0) & jax.lax.cond(
        best.value < start.value, lambda: moves(params, updates), fell_by_slopes
    )
    unfinished = (best.step == 0) & (loop.num_trials >= max_trials)
    unfinished &= (loop.next_step > limits.tiny) & (-loop.next_step * start.slope >= noise)
    unmoved_grad = zero_unless(_is_finite(start), cast_like(start_grad, params))
    return Found(
        updates=zero_unless(accepted, updates),
        step=jnp.where(accepted, best.step, loop.next_step),
        value=jnp.where(accepted, best.value, jnp.where(_is_finite(start), start.value, jnp.inf)),
        grad=optax.tree.where(accepted, loop.grad, unmoved_grad),
        unfinished=unfinished,
        info=SearchInfo(accepted, loop.num_trials),
    )


def _on_path(
    call: Call, params: PyTree, step: jax.Array, direction: PyTree, start: Point, start_grad: PyTree
) -> tuple[PyTree, PyTree, jax.Array]:
    """The point after `step`, the path's direction there, and the change that slopes promise."""
    if call.box is None:
        return along(params, step, direction), direction, step * start.slope
    point = call.box.moved(params, scaled_update(step, direction, params))
    promise = jnp.minimum(dot(optax.tree.sub(point, params), start_grad), 0)
    return point, call.box.inward(point, direction), promise


def _is_finite(point: Point) -> jax.Array:
    return jnp.isfinite(point.value) & jnp.isfinite(point.slope)


def _interpolate(best: Point, other: Point, bracketed: jax.Array) -> jax.Array:
    """The next trial: between the two points if they bracket a minimum, else further out."""
    span = other.step - best.step
    near, far, rise = best.slope * span, other.slope * span, other.value - best.value
    # Where the values differ by rounding alone, make them agree with the slopes.
    below_rounding = jnp.maximum(jnp.abs(rise), jnp.abs(near)) <= rounding_error(best.value)
    rise = jnp.where(below_rounding, (near + far) / 2, rise)
    fraction = _cubic_minimum(near, far, rise)

    # Against a steep wall a cubic retreats too slowly, and a parabola too fast.
    parabola = _divide(-near, 2 * (rise - near), 1)
    inside = jnp.where(jnp.isfinite(fraction), fraction, 0.5)
    inside = jnp.where(rise > 0, jnp.minimum(inside, jnp.maximum(3 * parabola, 0.1)), inside)
    inside = jnp.where(_is_finite(other), jnp.clip(inside, 1e-3, 0.9), 0.2)
    outside = jnp.where(jnp.isfinite(fraction) & (fraction < 0), fraction, -4)
    return best.step + span * jnp.where(bracketed, inside, jnp.clip(outside, -100, -0.1))


def _cubic_minimum(near: jax.Array, far: jax.Array, rise: jax.Array) -> jax.Array:
    """Where a cubic with these slopes at 0 and 1, and this rise between, is least; else inf."""
    scale = jnp.abs(near) + jnp.abs(far) + jnp.abs(rise)  # Keeps the squares from overflowing.
    near, far, rise = (_divide(each, scale, 0) for each in (near, far, rise))
    square, cube = 3 * rise - 2 * near - far, near + far - 2 * rise
    discriminant = square**2 - 3 * cube * near
    root = jnp.sqrt(jnp.maximum(discriminant, 0))
    # Two forms of one root, each free of cancellation on its side.
    minimum = jnp.where(
        square > 0,
        _divide(-near, square + root, jnp.inf),
        _divide(root - square, 3 * cube, jnp.inf),
    )
    return jnp.where(discriminant >= 0, minimum, jnp.inf)


def _divide(top: jax.Array, bottom: jax.Array, otherwise: float) -> jax.Array:
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), otherwise)
