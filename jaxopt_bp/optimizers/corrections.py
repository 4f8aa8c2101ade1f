"""A step from one factorization: corrected for the curvature of the residuals, and shortened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxopt_bp.curvature import Factor, Iterate, LinearModel
from jaxopt_bp.optimizers.active_set import Face
from jaxopt_bp.optimizers.anderson import Mixing, mix, start_mixing
from jaxopt_bp.optimizers.least_squares import Regularization

# The most corrections that pay without mixing, and with it in a program that cannot skip any.
_PLAIN_CORRECTIONS, _STRAIGHT_CORRECTIONS = 4, 10
# How many earlier corrections are mixed into the next, and how many may fail to add to the gain.
MIXING_DEPTH, MISSES = 6, 1
# Mixing pays for its compilation where a trial costs less than this share of a factor.
_CHEAP_TRIAL = 0.25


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
    """The trial of `step`, cut short at any bounds, and the residuals after it."""
    step = model.inside(step)
    loss, residuals = model.evaluate(step)
    gain = model.origin - regularization.merit(loss, step)
    return Trial(step, loss, gain.astype(step.dtype)), residuals


class _Round(NamedTuple):
    """What one trial hands to the next.

    Attributes:
      goes_on: There is a next one.
      count: Trials so far with this fraction of the step.
      misses: Those of them that were no better than the best before.
      times: How often the step has been shortened.
    """

    goes_on: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    misses: jax.Array
    times: jax.Array
    iterate: Iterate
    mixing: Mixing | None
    proposal: Proposal


def corrected_step(
    factor: Factor,
    regularization: Regularization,
    face: Face,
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
    linear = regularization.linear_with(momentum)
    start = factor.start(face.residuals, linear)
    if face.move is not None:
        start = start._replace(step=start.step + face.move)
    damping = factor.shift - regularization.shift(jnp.zeros_like(factor.shift))
    slope = regularization.gradient(model) - (0 if momentum is None else momentum)
    corrections, mixing = _effort(factor, start, corrections)
    # A loop of known length never stops for the host. A trial by conjugate gradient does anyway.
    run = 1
    if model.plan.straight and not factor.is_iterative:
        run += corrections if isinstance(corrections, int) else _PLAIN_CORRECTIONS

    def try_next(last: _Round) -> _Round:
        (best, fraction, predicted, uncorrected), is_first = last.proposal, last.count == 0
        iterate = optax.tree.where(is_first, optax.tree.scale(fraction, start), last.iterate)
        share = jnp.where(is_first & face.is_unmoved, fraction, 0)
        found = factor.advance(iterate, optax.tree.scale(fraction, linear), share)
        (step, memory), mixing = _mixed(last, factor.shift, iterate.step, found)
        if run > 1:  # A spare trial must not hand the user's code a step that is not finite.
            step = jnp.where(last.goes_on, step, 0)
        trial, residuals = evaluate(model, regularization, step)
        excess = optax.tree.add_scale(residuals, fraction - 1, model.residuals)

        first = step @ (damping * step - slope) - face.forgone(factor, step, momentum), trial.gain
        predicted, uncorrected = optax.tree.where(
            is_first & (last.times == 0), first, (predicted, uncorrected)
        )
        improves = is_first | (trial.gain > best.gain)
        misses = jnp.where(is_first, 0, last.misses + ~improves)
        pays = improves
        if mixing is not None:
            has_slowed = ~is_first & _has_slowed(factor, best.gain, trial.gain)
            pays = jnp.where(improves, ~has_slowed, misses <= MISSES)
        best = optax.tree.where(improves, trial, best)

        is_promising = fraction * jnp.abs(predicted) > rounding
        corrects = is_promising & pays & jnp.isfinite(trial.gain) & (last.count < corrections)
        fails = ~corrects & ~(best.gain > backtracking.least_gain)
        shortens = fails & is_promising & (last.times < backtracking.times)
        fraction = jnp.where(shortens, fraction * backtracking.factor, fraction).astype(dtype)
        return _Round(
            goes_on=corrects | shortens,
            count=jnp.where(shortens, 0, last.count + 1),
            misses=last.misses if mixing is None else misses,
            times=last.times + shortens.astype(jnp.int32),
            iterate=Iterate(trial.step, excess, memory),
            mixing=mixing,
            proposal=Proposal(best, fraction, predicted, uncorrected),
        )

    def try_several(last: _Round) -> _Round:
        try_or_keep = lambda _, last: optax.tree.where(last.goes_on, try_next(last), last)
        last = jax.lax.fori_loop(0, run, try_or_keep, last)
        # A long run has corrected even a shortened step enough.
        suffices = run > _STRAIGHT_CORRECTIONS and last.proposal.best.gain > backtracking.least_gain
        return last._replace(goes_on=last.goes_on & jnp.logical_not(suffices))

    worst, zero = jnp.array(-jnp.inf, dtype), jnp.int32(0)
    nothing = Proposal(Trial(start.step, model.loss, worst), jnp.ones((), dtype), -worst, worst)
    before = _Round(wanted, zero, zero, zero, start, mixing, nothing)
    body = try_several if run > 1 else try_next
    return jax.lax.while_loop(lambda last: last.goes_on, body, before).proposal


def _effort(factor: Factor, start: Iterate, corrections: Any) -> tuple[Any, Mixing | None]:
    """The most corrections, and their mixing for a network whose factor costs many trials."""
    plan = factor.model.plan
    is_factored = plan.form in ("primal", "dual") and not factor.is_iterative
    mixes = is_factored and factor.model.layout.is_network and plan.trial_cost < _CHEAP_TRIAL
    mixes &= MIXING_DEPTH > 0
    if plan.straight or not mixes:
        most = _STRAIGHT_CORRECTIONS if mixes else _PLAIN_CORRECTIONS
        corrections = (min if isinstance(corrections, int) else jnp.minimum)(corrections, most)
    if not mixes or (isinstance(corrections, int) and corrections < 2):
        return corrections, None
    size = optax.tree.size((start.step, start.memory))
    return corrections, start_mixing(len(start.step), size, MIXING_DEPTH, start.step.dtype)


def _mixed(last: _Round, shift: jax.Array, before: jax.Array, found: tuple) -> tuple[tuple, Any]:
    """Corrections are a fixed-point iteration, which unmixed diverges for a long step."""
    if last.mixing is None:
        return found, None
    image, unravel = ravel_pytree(found)
    # The first trial solves the linear model, which is another iteration.
    image, mixing = mix(last.mixing, last.count - 1, jnp.sqrt(shift) * (found[0] - before), image)
    return unravel(image), mixing


def _has_slowed(factor: Factor, before: jax.Array, gain: jax.Array) -> jax.Array:
    """Whether the last trial took a smaller share off the loss, for its cost, than the step."""
    loss = factor.model.loss.astype(gain.dtype)
    trial = factor.model.plan.trial_cost
    cost = trial / (trial + factor.work)
    return (gain - before) / (loss - gain) < cost * gain / (loss - gain / 2)
