"""The first steps of Levenberg-Marquardt on a small formula, which finish most curve fits.

Each attempt is one pass over the data: that judges the trial, and gives the system for the next.
There are no corrections and no precise factor. At the first sign that it needs them, a fit goes
on with the full method for good.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._batching import any_in_batch, in_blocks
from jaxopt_bp._box import Box
from jaxopt_bp._trees import PyTree, reduce_together, rounding_unit
from jaxopt_bp.curvature.normal import NormalEquations, diagonal_of, solve_normal
from jaxopt_bp.curvature.plan import Plan
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.solvers.contract import Pivots
from jaxopt_bp.optimizers import convergence
from jaxopt_bp.optimizers import damping as rules

# A fit is handed on after so many steps, or so many rejections in a row.
MOST_STEPS, MOST_REJECTIONS = 30, 4
# A pass holds about so many copies of its rows.
_COPIES = 16
# What the loop does next.
_GOES_ON, _PAUSES, _CONVERGED, _HANDS_ON = range(4)
# The system counts as undamped if the damping hides less than this share of its promise.
_LITTLE_HIDDEN = 1 / 4
# The damping's factor after a step too short for the loss to judge.
_FALL_WHEN_LOST = 1e-4


class Descent(NamedTuple):
    """Where the quick steps have led.

    Attributes:
      point: The parameters, as the layout's vector.
      step: The last update.
      loss: That of `point`.
      damping: The μ to try next.
      columns: The largest norm so far of each column of J.
      steps: Updates made.
      attempts: How many the last update took.
      history: The loss and the damping at the start and after each update, as two rows.
      outcome: Why the loop ended.
    """

    point: jax.Array
    step: jax.Array
    loss: jax.Array
    damping: jax.Array
    columns: jax.Array
    steps: jax.Array
    attempts: jax.Array
    history: jax.Array
    outcome: jax.Array

    @property
    def has_converged(self) -> jax.Array:
        return self.outcome == _CONVERGED

    @property
    def hands_on(self) -> jax.Array:
        return self.outcome == _HANDS_ON


class _Attempt(NamedTuple):
    """A step to try from a point whose normal equations are `matrix`.

    Attributes:
      predicted: The gain that they predict for it.
      hidden: A bound on the share of the undamped step's promise that the damping hides.
      is_lost: The loss is too coarse to show that gain.
      slack: For a last step that only sets the digits, the rise that is put down to rounding.
      rejections: Attempts that failed since the last update, or -1 before the first pass.
    """

    matrix: jax.Array
    step: jax.Array
    predicted: jax.Array
    hidden: jax.Array
    is_lost: jax.Array
    slack: jax.Array
    rejections: jax.Array


class _Signs(NamedTuple):
    """What a solve says of its point.

    Attributes:
      first_damping: The μ to begin with here.
      last_digits: The loss that the parameters' last digits are worth.
      inflation: The most that the others inflate a parameter's variance; infinite if the quick
        steps should not go on.
      stride: The largest change of a parameter, for its size.
      hidden: As in `_Attempt`.
      promise: With `hidden`, a bound on what an undamped step would predict.
      predicted: As in `_Attempt`.
    """

    first_damping: jax.Array
    last_digits: jax.Array
    inflation: jax.Array
    stride: jax.Array
    hidden: jax.Array
    promise: jax.Array
    predicted: jax.Array


def quick_or_full(
    full_step: Callable,
    problem: Problem,
    plan: Plan,
    updates: PyTree,
    grad: PyTree,
    state: Any,
    settings: Any,
) -> tuple[PyTree, Any]:
    """A quick step, unless the fit is past those or an earlier link has changed the gradient."""
    is_quick = state.is_quick & settings.is_default & settings.wanted
    if updates is not None and grad is not None:
        is_quick &= jnp.all(problem.flatten(updates) == problem.flatten(grad))
    found = descend(problem, plan, state, 1, wanted=is_quick)
    state = optax.tree.where(is_quick, after_descent(problem, state, found), state)
    is_needed, quick = found.steps == 0, (state.last_step, state)

    def in_full() -> tuple[PyTree, Any]:
        inexact = state.solver.inexact & (is_quick | ~state.is_quick)
        before = state._replace(solver=state.solver._replace(inexact=inexact))
        wanted = settings._replace(wanted=settings.wanted & is_needed)
        return optax.tree.where(is_needed, full_step(updates, grad, before, wanted), quick)

    return jax.lax.cond(any_in_batch(is_needed & settings.wanted), in_full, lambda: quick)


def after_descent(problem: Problem, state: Any, found: Descent) -> Any:
    """The state after quick steps. The solver's is `inexact` for as long as they go on."""
    layout, has_stepped = problem.layout, found.steps > 0
    info = state.info._replace(
        loss=found.loss,
        accepted=jnp.any(found.step != 0),
        attempts=found.attempts,
        stalled=found.has_converged,
        at_minimum=found.has_converged,
    )
    columns = jnp.where(has_stepped, layout.to_leaf_order(found.columns), state.scaling.columns)
    after = state._replace(
        count=state.count + found.steps,
        damping=found.damping,
        last_step=problem.tree_of(layout.unflatten(found.step)),
        scaling=state.scaling._replace(columns=columns),
        solver=state.solver._replace(inexact=~found.hands_on),
        info=info,
    )
    # A batch with a NaN must leave no trace.
    return optax.tree.where(jnp.isfinite(found.loss), after, state)


def descend(
    problem: Problem, plan: Plan, state: Any, max_steps: Any, target: Any = None, wanted: Any = True
) -> Descent:
    """Takes up to `max_steps` from a `LevenbergMarquardtState`, or until the loss is at `target`.

    One call for many steps and many calls for one take the same path.
    """
    layout, equations = problem.layout, NormalEquations(problem, plan)
    point, start = layout.flatten(layout.leaves), jnp.abs(problem.flatten(state.scaling.start))
    rule = _Rule(equations, problem.vector_box(), start, state.count, max_steps, target)
    zero, vector = jnp.zeros((), point.dtype), jnp.zeros_like(point)
    first = Descent(
        point=point,
        step=vector,
        loss=zero,
        damping=state.damping,
        columns=layout.from_leaf_order(state.scaling.columns),
        steps=jnp.int32(0),
        attempts=jnp.int32(0),
        history=jnp.zeros((2, MOST_STEPS + 1), point.dtype),
        outcome=jnp.where(wanted, np.int32(_GOES_ON), np.int32(_HANDS_ON)),
    )
    matrix = jnp.zeros((len(point) + 1,) * 2, point.dtype)
    attempt = _Attempt(matrix, vector, zero, zero, jnp.array(False), zero, jnp.int32(-1))
    goes_on = lambda carry: carry[0].outcome == _GOES_ON
    loop = lambda: jax.lax.while_loop(goes_on, lambda carry: rule.next(*carry), (first, attempt))[0]
    # Under `vmap`, a slow fit holds up only those that share the cache with it.
    at_once = max(1, plan.cached_numbers // (_COPIES * equations.held))
    return in_blocks(loop, min(at_once, plan.fits_at_once or at_once))


class _Rule(NamedTuple):
    """One attempt. `start` has the sizes of the first parameters, and `count` their age."""

    equations: NormalEquations
    box: Box | None
    start: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    max_steps: Any
    target: Any

    def next(self, last: Descent, tried: _Attempt) -> tuple[Descent, _Attempt]:
        now, matrix, moved = self._judge(last, tried)
        is_first, rejections = tried.rejections < 0, jnp.where(moved, 0, tried.rejections + 1)
        now, step, signs = self._propose(now, matrix)
        attempt, converged, is_sound = self._test(now, signs, tried, rejections)

        counts = (moved & ~is_first) | converged
        steps = last.steps + counts
        hands_on = ~is_sound | (rejections > MOST_REJECTIONS) | (self.count + steps >= MOST_STEPS)
        pauses = (steps >= self.max_steps) | (self.target is not None and now.loss <= self.target)
        outcome = jnp.where(hands_on, _HANDS_ON, jnp.where(pauses, _PAUSES, _GOES_ON))
        places = np.arange(last.history.shape[1], dtype=np.int32)[None]
        is_written = ((places == steps) & counts) | ((places == 0) & is_first)
        # The full method begins with a cautious damping, which it chooses itself at the start.
        anew = jnp.where(self.count + steps > 0, signs.first_damping, 0)
        damping = jnp.where(hands_on & ~converged, anew, now.damping)
        entry = jnp.stack([now.loss, jnp.where(counts, damping, last.damping)])[:, None]
        now = now._replace(
            step=jnp.where(counts, jnp.where(moved, tried.step, 0), last.step),
            damping=damping,
            steps=steps,
            attempts=jnp.where(counts, tried.rejections + 1, last.attempts),
            history=jnp.where(is_written, entry, last.history),
            outcome=jnp.where(converged, _CONVERGED, outcome).astype(jnp.int32),
        )
        return now, attempt._replace(matrix=matrix, step=step)

    def _judge(self, last: Descent, tried: _Attempt) -> tuple[Descent, jax.Array, jax.Array]:
        """Evaluates the trial, moves there if it gains, and adapts the damping."""
        trial = (jnp.add if self.box is None else self.box.moved)(last.point, tried.step)
        found, is_first = self.equations(trial), tried.rejections < 0
        gain = tried.matrix[-1, -1] - found[-1, -1]
        moved = is_first | ((gain > -tried.slack) & jnp.isfinite(jnp.sum(diagonal_of(found))))
        ratio = gain / tried.predicted
        down = rules.after_success("gain_ratio", None, ratio, ratio < 1.25, False)
        up = rules.after_rejection("gain_ratio", None, tried.rejections + 2)
        # Attempts are cheap, so μ falls twice as fast. It must grow until it changes the step.
        change = jnp.where(moved, jnp.minimum(down, down**2), jnp.maximum(up, 1 / tried.hidden))
        change = jnp.where(is_first, 1, jnp.where(tried.is_lost, _FALL_WHEN_LOST, change))
        point, matrix = optax.tree.where(moved, (trial, found), (last.point, tried.matrix))
        loss = jnp.minimum(matrix[-1, -1], jnp.where(is_first, jnp.inf, last.loss))
        damping = change.astype(loss.dtype) * last.damping
        return last._replace(point=point, loss=loss, damping=damping), matrix, moved

    def _propose(self, now: Descent, matrix: jax.Array) -> tuple[Descent, jax.Array, _Signs]:
        """The next step, and what solving for it showed."""
        point, diagonal, gradient = now.point, diagonal_of(matrix), matrix[-1, :-1]
        columns = jnp.maximum(now.columns, jnp.sqrt(diagonal))
        sizes, eps = jnp.maximum(jnp.abs(point), self.start), rounding_unit(point)
        (reach,), (effect,) = reduce_together([columns * sizes], [diagonal * point**2])
        first = rules.cautious_share(now.loss, reach**2)
        damping = jnp.where(now.damping > 0, jnp.maximum(now.damping, eps**2), first)
        # A start of zero is no guess at a size, and to damp it as a small one costs several steps.
        scales = jnp.where(self.start > 0, rules.relative_scales(columns, sizes, reach), columns)
        shift = damping * scales**2

        free = None if self.box is None else self.box.is_free(point, gradient)
        masked = lambda x: x if free is None else jnp.where(free, x, 0)
        step, inverse = solve_normal(matrix, shift, free)
        inside, curved = step, shift * step + gradient
        if self.box is not None:
            inside = self.box.shortened(point, step)
            curved = -jnp.sum(matrix[:-1, :-1] * inside[None], 1)
        # From a start that is far too small, the full method finds the better minimum.
        is_faint = (self.start > 0) & (columns * self.start * rules.RELATIVE_RANGE < reach)
        has_digits = (diagonal > _least(point)) & (inverse > 0) & ~(is_faint & (now.damping == 0))
        inflations = masked(jnp.where(has_digits, diagonal * inverse, jnp.inf))
        maxima, sums = reduce_together(
            [inflations, jnp.where(step == 0, 0, jnp.abs(step) / sizes)],
            [masked(shift * inverse), -gradient * step, inside * (curved - 2 * gradient)],
        )
        signs = _Signs(first, eps**2 * effect, *maxima, *sums)
        return now._replace(damping=damping, columns=columns), inside, signs

    def _test(
        self, now: Descent, signs: _Signs, tried: _Attempt, rejections: jax.Array
    ) -> tuple[_Attempt, jax.Array, jax.Array]:
        """How to judge the next trial, whether this is a minimum, and whether to trust that."""
        loss, eps, count = now.loss, rounding_unit(now.point), self.equations.num_residuals
        rounding = convergence.loss_rounding(loss, signs.last_digits, count, eps)
        is_sound = ~Pivots(1 / signs.inflation, signs.hidden).ill_conditioned
        is_sound &= jnp.isfinite(signs.promise + rounding) & (
            loss + signs.last_digits > _least(loss)
        )
        is_slight = convergence.is_slight(signs.promise, rounding, loss)
        is_exact = convergence.is_exact(loss, signs.last_digits)
        # A parameter that has lost its effect promises little too, but only by a long step.
        is_undamped, is_short = signs.hidden < _LITTLE_HIDDEN, signs.stride < 1 / 2
        is_level = is_undamped & is_short & (signs.promise <= rounding)
        has_failed = (rejections > 0) & is_undamped & ((is_short & is_slight) | is_exact)
        attempt = tried._replace(
            predicted=signs.predicted,
            hidden=signs.hidden,
            is_lost=is_slight | is_exact,
            slack=jnp.where(is_level, 4 * rounding, 0),
            rejections=rejections,
        )
        return attempt, is_sound & ((is_level & (tried.slack > 0)) | has_failed), is_sound


def _least(like: jax.Array) -> float:
    """A smaller sum of squares has lost digits to underflow."""
    limits = jnp.finfo(like.dtype)
    return float(limits.tiny) / float(limits.eps) ** 2
