"""Minimising a function of one number from its values: locate an interval, then narrow it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp.linesearch.rounding import rounding_error
from jaxopt_bp.linesearch.vectors import scalar

_SHORT = (3 - 5**0.5) / 2  # The smaller part of a golden section, 1 − τ.

type LineFunction = Callable[[jax.Array], jax.Array]


class Sample(NamedTuple):
    step: jax.Array
    value: jax.Array


class Minimum(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
      best: The lowest point seen; its step is 0 if none was below the start.
      interval: The ends of the located interval.
      unfinished: The trials ran out while every one was still too long.
      blind: The trials ran out while every one was still too short to show in the function.
      num_trials: The number of evaluations.
    """

    best: Sample
    interval: jax.Array
    unfinished: jax.Array
    blind: jax.Array
    num_trials: jax.Array


def minimize(
    function: LineFunction,
    value: jax.Array,
    last_step: jax.Array,
    initial_step: jax.typing.ArrayLike,
    tolerance: jax.typing.ArrayLike,
    max_trials: jax.typing.ArrayLike,
    *,
    both_ways: bool = False,
) -> Minimum:
    """Minimises `function`, which is `value` at 0, over positive steps or `both_ways`.

    The first trial is `last_step`, from an earlier search, or `initial_step` if that is 0.
    """

    def sample(step: jax.Array) -> Sample:
        found = function(step)
        return Sample(step, jnp.where(jnp.isfinite(found), found, jnp.inf))

    origin = Sample(jnp.zeros_like(value), value)
    initial_step = scalar(initial_step, value.dtype)
    first_step = jnp.where(last_step > 0, last_step, initial_step)
    located = _locate(sample, origin, first_step, initial_step, max_trials, both_ways)
    ordered = located.behind.step < located.ahead.step
    low = optax.tree.where(ordered, located.behind, located.ahead)
    high = optax.tree.where(ordered, located.ahead, located.behind)
    best, count = _narrow(sample, low, high, located, scalar(tolerance, value.dtype), max_trials)
    cut_short = ~located.done & (best.step == 0)
    unfinished, blind = cut_short & located.turned, cut_short & ~located.turned
    return Minimum(best, jnp.stack([low.step, high.step]), unfinished, blind, count)


class _Location(NamedTuple):
    behind: Sample
    best: Sample
    ahead: Sample  # The last trial that failed to fall.
    next_step: jax.Array
    turned: jax.Array  # A trial has risen before any fell: now shrinking, or going backwards.
    num_trials: jax.Array
    done: jax.Array


def _locate(
    sample: Callable[[jax.Array], Sample],
    origin: Sample,
    first_step: jax.Array,
    initial_step: jax.Array,
    max_trials: jax.typing.ArrayLike,
    both_ways: bool,
) -> _Location:
    """Doubles the step until the value fails to fall. If it rises at once, halves or reverses."""

    def try_step(at: _Location) -> _Location:
        trial = sample(at.next_step)
        fell, has_fallen = trial.value < at.best.value, at.best.step != 0
        # A tie before any fall may be a step too short to show, so it keeps growing.
        tied = trial.value == at.best.value
        # A step left over from convergence is so short that rounding would fake a minimum.
        is_short = ~has_fallen & ~at.turned & (trial.step < initial_step)
        tied |= is_short & (jnp.abs(trial.value - origin.value) <= rounding_error(origin.value))
        fell &= ~tied
        turns = ~fell & ~tied & ~has_fallen & ~at.turned
        behind = optax.tree.where(fell, at.best, at.behind)
        if both_ways:
            ahead = trial
            behind = optax.tree.where(turns, trial, behind)
            done = ~fell & (has_fallen | at.turned)
            next_step = trial.step * jnp.where(turns, -1, 2)
        else:
            ahead = optax.tree.where(fell & at.turned, at.ahead, trial)
            done = jnp.where(at.turned, fell | tied, has_fallen & ~fell)
            next_step = jnp.where(turns | at.turned, trial.step / 2, trial.step * 2)
        best = optax.tree.where(fell, trial, at.best)
        done |= ~jnp.isfinite(4 * next_step)
        return _Location(behind, best, ahead, next_step, turns | at.turned, at.num_trials + 1, done)

    count = jnp.zeros((), jnp.int32)
    hopeless = ~jnp.isfinite(origin.value)
    at = _Location(origin, origin, origin, first_step, jnp.asarray(False), count, hopeless)
    return jax.lax.while_loop(lambda at: ~at.done & (at.num_trials < max_trials), try_step, at)


class _Section(NamedTuple):
    low: Sample
    inner: Sample
    high: Sample
    best: Sample
    num_trials: jax.Array
    done: jax.Array


def _narrow(
    sample: Callable[[jax.Array], Sample],
    low: Sample,
    high: Sample,
    located: _Location,
    tolerance: jax.Array,
    max_trials: jax.typing.ArrayLike,
) -> tuple[Sample, jax.Array]:
    """Golden section, closed by one trial at the vertex of the parabola through the last points."""
    goal = (high.step - low.step) * jnp.maximum(tolerance, 16 * jnp.finfo(tolerance.dtype).eps)

    def try_step(at: _Section) -> _Section:
        width = at.high.step - at.low.step
        first, last = at.num_trials == located.num_trials, width < goal
        goes_right = ~first & (at.inner.step < at.low.step + width / 2)
        golden = jnp.where(goes_right, at.high.step - _SHORT * width, at.low.step + _SHORT * width)
        trial = sample(jnp.where(last, _vertex(at.low, at.inner, at.high), golden))

        left = optax.tree.where(goes_right, at.inner, trial)
        right = optax.tree.where(goes_right, trial, at.inner)
        # Between two points outside the function's domain, retreat towards the start.
        keep_left = jnp.where(
            jnp.isinf(left.value) & jnp.isinf(right.value), left.step > 0, left.value < right.value
        )
        narrowed = optax.tree.where(keep_left, (at.low, left, right), (left, right, at.high))
        low, inner, high = optax.tree.where(first, (at.low, trial, at.high), narrowed)
        best = optax.tree.where(trial.value < at.best.value, trial, at.best)
        return _Section(low, inner, high, best, at.num_trials + 1, last)

    at = _Section(low, low, high, located.best, located.num_trials, ~(goal > 0))
    at = jax.lax.while_loop(lambda at: ~at.done & (at.num_trials < max_trials), try_step, at)
    return at.best, at.num_trials


def _vertex(low: Sample, inner: Sample, high: Sample) -> jax.Array:
    width = high.step - low.step
    before, after = (inner.step - low.step) / width, (high.step - inner.step) / width
    left, right = after * (low.value - inner.value), before * (high.value - inner.value)
    convex = (left + right > 0) & jnp.isfinite(left + right)
    shift = (after * left - before * right) / jnp.where(convex, 2 * (left + right), 1)
    return jnp.clip(inner.step + width * jnp.where(convex, shift, 0), low.step, high.step)
