"""One Levenberg-Marquardt update: try a damping, judge the step, and try again if need be."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_in_batch, is_mapped
from jaxopt_bp._contract import Hints
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature import Problem, Solver, System, build_system, first_damping
from jaxopt_bp.optimizers import damping as _damping
from jaxopt_bp.optimizers.corrections import corrected_step
from jaxopt_bp.optimizers.damped_state import LEAST_OVERSAMPLING, LevenbergMarquardtState, Retry
from jaxopt_bp.optimizers.least_squares import (
    Forces,
    StepInfo,
    gauge,
    is_finite,
)

_NOISE_ALLOWANCE = 100
# The share of the last step that the damping pulls towards.
_MOMENTUM = 0.5


class Settings(NamedTuple):
    schedule: str
    factor: Any
    corrections: Any
    max_attempts: Any


class _Search(NamedTuple):
    damping: jax.Array
    precise: jax.Array
    retry: Retry
    step: jax.Array
    rank: jax.Array
    info: StepInfo
    done: jax.Array


def damped_update(
    problem: Problem,
    forces: Forces,
    state: LevenbergMarquardtState,
    settings: Settings,
    hints: Hints,
) -> tuple[PyTree, LevenbergMarquardtState]:
    """Starts a large problem on cheap, inexact steps, for as long as they gain more per second."""
    exactly = lambda: search_damping(problem, forces, state, settings, hints)[:2]
    cost, is_textbook = problem.plan.rough_cost, _is_zero(settings.corrections)
    if cost is None or is_textbook or hints.minibatch:
        return exactly()

    def roughly() -> tuple[PyTree, LevenbergMarquardtState]:
        updates, after, _ = search_damping(problem, forces, state, settings, hints, rough=True)
        # An exact step halves the loss at best.
        pays = after.info.loss < (1 - cost / 2) * problem.loss
        return updates, after._replace(
            rough=pays | (after.retry.attempts > 0), precise=state.precise
        )

    return jax.lax.cond(any_in_batch(~state.rough | (settings.corrections == 0)), exactly, roughly)


def search_damping(
    problem: Problem,
    forces: Forces,
    state: LevenbergMarquardtState,
    settings: Settings,
    hints: Hints,
    rough: bool = False,
) -> tuple[PyTree, LevenbergMarquardtState, System]:
    dtype = problem.layout.dtype
    damping, last_step = state.damping, problem.to_vector(state.last_step)
    # Without corrections the step is the textbook one: it carries nothing over and takes every row.
    carried = jnp.where(settings.corrections > 0, _MOMENTUM, 0).astype(dtype) * last_step
    if _is_zero(settings.corrections):
        carried = None
    if hints.minibatch:
        earlier_loss, _ = problem.evaluate(-last_step)
        damping *= _damping.after_fresh_batch(earlier_loss, problem.loss, state.count).astype(dtype)
        carried = _MOMENTUM * last_step
        settings = settings._replace(schedule="minibatch", corrections=0)
    precise = state.precise & (damping > 0)
    samples = jnp.where(settings.corrections > 0, state.rank * state.oversampling, 0)
    system = build_system(problem, forces.decay, damping, precise, samples, state.count, rough)
    damping = _in_range(jnp.where(damping > 0, damping, first_damping(system.peak)))

    finite = is_finite(problem, forces)
    is_new = state.retry.attempts == 0
    origin = jnp.where(system.peak > 0, damping, state.damping)
    retry = state.retry._replace(origin=jnp.where(is_new & finite, origin, state.retry.origin))
    no = jnp.array(False)
    loss = jnp.where(jnp.isnan(problem.loss), jnp.inf, problem.loss).astype(dtype)
    info = StepInfo(loss, no, retry.attempts, ~finite, no, finite)
    search = _Search(
        damping, precise, retry, jnp.zeros_like(problem.point), state.rank, info, ~finite
    )

    # Under `vmap` every lane would wait for the one with the most retries.
    pauses = is_mapped(finite) if hints.may_pause else no

    def attempt(search: _Search) -> _Search:
        solver = system.factor(search.damping, search.precise)
        return _attempt(problem, forces, carried, settings, solver, search)

    def goes_on(search: _Search) -> jax.Array:
        return ~search.done & (~pauses | (search.retry.attempts == retry.attempts))

    search = jax.lax.while_loop(goes_on, attempt, search)
    updates = problem.to_tree(forces.confine(search.step))
    return updates, _next_state(state, search, updates, rough or system.sampled), system


def _attempt(
    problem: Problem,
    forces: Forces,
    carried: jax.Array | None,
    settings: Settings,
    solver: Solver,
    search: _Search,
) -> _Search:
    damping, retry, pull = search.damping, search.retry, forces.pull
    anchor, is_plain = 0, True
    if carried is not None:
        anchor = jnp.where(retry.attempts == 0, forces.confine(carried), 0)
        pull = -damping * anchor if pull is None else pull - damping * anchor
        is_plain = anchor @ anchor == 0
    trial, plain, halved = corrected_step(problem, solver, pull, forces, settings.corrections)
    gain, usable = problem.loss - trial.merit, ~solver.pivots.failed
    predicted = plain.step @ (damping * (plain.step - anchor) - forces.gradient(problem))
    accepted = (gain > 0) & jnp.isfinite(gain) & jnp.isfinite(predicted) & usable
    noise, at_minimum, least = gauge(problem, forces, solver.diagonal)
    faint = (jnp.abs(predicted) <= noise) & usable

    # A faint step fails through rounding alone. If the damping is what holds it back, as it is
    # for a parameter in tiny units, lower that; otherwise nothing is left to gain.
    eps = float(jnp.finfo(damping.dtype).eps)
    holds_back = (damping > 0.01 * solver.pivots.least) & (damping > 1e3 * eps * least)
    probes = faint & holds_back & (retry.growth == 2)
    stalled = faint & is_plain & ~probes & ~accepted

    # Near the rounding floor the prediction includes noise that no step can really remove.
    ratio = jnp.where(faint, 1, (gain + _NOISE_ALLOWANCE * noise) / jnp.abs(predicted)).astype(
        damping.dtype
    )
    is_easy = faint | ((problem.loss - plain.merit > 0.75 * predicted) & (settings.corrections > 0))
    down = _damping.after_success(
        settings.schedule, settings.factor, ratio, is_easy, halved & ~faint
    )
    up = _damping.after_rejection(settings.schedule, settings.factor, retry.growth)
    change = jnp.where(accepted, down, jnp.where(probes, _damping.PROBE, up))
    floor = jnp.where(jnp.isfinite(least), eps**2 * least, 0)
    attempts = retry.attempts + 1
    done = accepted | stalled | (attempts >= settings.max_attempts)
    return _Search(
        damping=_in_range(jnp.maximum(damping * change.astype(damping.dtype), floor)),
        precise=solver.pivots.strained | (search.precise & ~done),
        retry=Retry(attempts, jnp.where(probes, 2, 2 * retry.growth), retry.origin),
        step=jnp.where(accepted, trial.step, 0),
        rank=jnp.where(accepted, solver.pivots.rank, 0),
        info=search.info._replace(
            loss=jnp.where(accepted, trial.loss.astype(damping.dtype), search.info.loss),
            accepted=accepted,
            attempts=attempts,
            stalled=stalled,
            at_minimum=at_minimum & usable,
        ),
        done=done,
    )


def _next_state(
    state: LevenbergMarquardtState, search: _Search, updates: PyTree, sampled: Any
) -> LevenbergMarquardtState:
    info, done = search.info, search.done
    # The probes of a stalled search must not linger, or run away over later updates.
    damping = jnp.where(info.stalled, search.retry.origin, search.damping)
    damping = jnp.where(info.finite, damping, state.damping)
    struggled = sampled & ((info.attempts > 1) | (search.damping > search.retry.origin / 2))
    oversampling = jnp.clip(
        state.oversampling * jnp.where(struggled, 2, 0.9), LEAST_OVERSAMPLING, 1e6
    )
    fresh = Retry(jnp.int32(0), jnp.full_like(damping, 2), search.retry.origin)
    return LevenbergMarquardtState(
        count=jnp.where(done, optax.safe_increment(state.count), state.count),
        damping=damping,
        precise=jnp.where(info.stalled, state.precise, search.precise),
        rough=jnp.array(False),
        rank=search.rank,
        oversampling=oversampling,
        last_step=updates,
        retry=optax.tree.where(done, fresh, search.retry),
        info=info._replace(stalled=info.stalled & ~jnp.asarray(sampled)),
    )


def _is_zero(count: Any) -> bool:
    return isinstance(count, int) and count == 0


def _in_range(damping: jax.Array) -> jax.Array:
    limits = jnp.finfo(damping.dtype)
    return jnp.clip(damping, 1e3 * float(limits.tiny), 1e-3 * float(limits.max))
