"""A step from one factorization: corrected for the curvature of the residuals, and shortened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp.curvature import Factor, Iterate, LinearModel
from jaxopt_bp.optimizers.least_squares import Regularization


class Trial(NamedTuple):
    """A step, the loss after it, and how much it lowers all that is descended."""

    step: jax.Array
    loss: jax.Array
    gain: jax.Array


class Proposal(NamedTuple):
    """What one factorization gave.

    Attributes:
      best: The best trial.
      fraction: The share of the full step that the last trial took.
      predicted: What the linear model expected of the full, uncorrected step.
      uncorrected: What that step really gained.
    """

    best: Trial
    fraction: jax.Array
    predicted: jax.Array
    uncorrected: jax.Array


class Backtracking(NamedTuple):
    """A step is shortened by `factor`, up to `times`, until it gains more than `least_gain`."""

    factor: Any
    times: Any
    least_gain: Any


def evaluate(
    model: LinearModel, regularization: Regularization, step: jax.Array
) -> tuple[Trial, list[jax.Array]]:
    """The trial of `step`, and the residuals after it."""
    loss, residuals = model.evaluate(step)
    gain = model.loss - regularization.merit(loss, step)
    return Trial(step, loss, gain.astype(step.dtype)), residuals


def corrected_step(
    factor: Factor,
    regularization: Regularization,
    momentum: jax.Array | None,
    corrections: Any,
    backtracking: Backtracking,
    rounding: jax.Array,
    wanted: jax.Array,
) -> Proposal:
    """Solves, evaluates, and solves again with the true residuals while that adds to the gain.

    A shorter step aims to remove only a fraction of the residuals, so the same factorization
    serves. `momentum` is a linear term that the step descends, but is not judged by. Nothing more
    is tried once the gain at stake is below `rounding`, and nothing at all unless it is `wanted`.
    """
    model, dtype = factor.model, factor.shift.dtype
    terms = [term for term in (regularization.linear, momentum) if term is not None]
    linear = sum(terms[1:], terms[0]) if terms else None
    start = factor.start(model.residuals, linear)
    damping = factor.shift - regularization.shift(jnp.zeros_like(factor.shift))

    def try_next(carry: tuple) -> tuple:
        _, count, times, iterate, (best, fraction, predicted, uncorrected) = carry
        iterate = optax.tree.where(count == 0, optax.tree.scale(fraction, start), iterate)
        share = jnp.where(count == 0, fraction, 0)
        step, memory = factor.advance(iterate, optax.tree.scale(fraction, linear), share)
        trial, residuals = evaluate(model, regularization, step)
        excess = optax.tree.add_scale(residuals, fraction - 1, model.residuals)

        slope = regularization.gradient(model) - (0 if momentum is None else momentum)
        first = jnp.sum(step * (damping * step - slope)), trial.gain
        predicted, uncorrected = optax.tree.where(
            (count == 0) & (times == 0), first, (predicted, uncorrected)
        )
        improves = (count == 0) | (trial.gain > best.gain)
        best = optax.tree.where(improves, trial, best)

        is_promising = fraction * jnp.abs(predicted) > rounding
        corrects = is_promising & improves & jnp.isfinite(trial.gain) & (count < corrections)
        fails = ~corrects & ~(best.gain > backtracking.least_gain)
        shortens = fails & is_promising & (times < backtracking.times)
        fraction = jnp.where(shortens, fraction * backtracking.factor, fraction).astype(dtype)
        return (
            corrects | shortens,
            jnp.where(shortens, 0, count + 1),
            times + shortens.astype(jnp.int32),
            Iterate(step, excess, memory),
            Proposal(best, fraction, predicted, uncorrected),
        )

    worst, zero = jnp.array(-jnp.inf, dtype), jnp.int32(0)
    nothing = Proposal(Trial(start.step, model.loss, worst), jnp.ones((), dtype), -worst, worst)
    return jax.lax.while_loop(
        lambda carry: carry[0], try_next, (wanted, zero, zero, start, nothing)
    )[4]
