"""The first steps of Levenberg-Marquardt on a small formula, which finish most curve fits.

Each attempt is one pass over the data: that judges the trial, and gives the system for the next.
There are no corrections and no precise factor. At the first sign that it needs them, a fit goes
on with the full method for good.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._batching import in_blocks
from jaxopt_bp._bounds import Box
from jaxopt_bp._trees import reduce_together
from jaxopt_bp.curvature.normal import NormalEquations, diagonal_of, solve_normal
from jaxopt_bp.curvature.plan import Plan
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.solvers.contract import Pivots
from jaxopt_bp.optimizers import convergence
from jaxopt_bp.optimizers import damping as rules

# A fit is handed on after so many steps, or so many rejections in a row.
MOST_STEPS, MOST_REJECTIONS = 30, 4
# What the loop does next.
_GOES_ON, _PAUSES, _CONVERGED, _HANDS_ON = range(4)
FALL, FIRST = 2, 1.0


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


def descend(
    problem: Problem, plan: Plan, state: Any, max_steps: int, target: Any = None, wanted: Any = True
) -> Descent:
    """Takes up to `max_steps` from a `LevenbergMarquardtState`, or until the loss is at `target`.

    One call for many steps and many calls for one take the same path.
    """
    layout, equations = problem.layout, NormalEquations(problem, plan)
    point, start = layout.flatten(layout.leaves), jnp.abs(problem.flatten(state.scaling.start))
    rule = _Rule(equations, problem.vector_box(), start, state.count, max_steps, target)
    zero, vector = np.zeros((), point.dtype), np.zeros(point.shape, point.dtype)
    first = Descent(
        point=point,
        step=vector,
        loss=zero,
        damping=state.damping,
        columns=layout.from_leaf_order(state.scaling.columns),
        steps=np.int32(0),
        attempts=np.int32(0),
        history=np.zeros((2, min(max_steps, MOST_STEPS) + 1), point.dtype),
        outcome=jnp.where(wanted, np.int32(_GOES_ON), np.int32(_HANDS_ON)),
    )
    matrix = np.zeros((len(point) + 1,) * 2, point.dtype)
    attempt = _Attempt(matrix, vector, zero, zero, np.False_, zero, np.int32(-1))
    goes_on = lambda carry: carry[0].outcome == _GOES_ON
    loop = lambda: jax.lax.while_loop(goes_on, lambda carry: rule.next(*carry), (first, attempt))[0]
    # Under `vmap`, a slow fit holds up only those that share the cache with it.
    return in_blocks(
        loop, max(1, min(plan.cached_numbers // (16 * equations.held), plan.fits_at_once or 2**30))
    )


class _Rule(NamedTuple):
    """One attempt. `start` has the sizes of the first parameters, and `count` their age."""

    equations: NormalEquations
    box: Box | None
    start: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    max_steps: int
    target: Any

    def next(self, last: Descent, tried: _Attempt) -> tuple[Descent, _Attempt]:
        now, matrix, moved = self._judge(last, tried)
        is_first, rejections = tried.rejections < 0, jnp.where(moved, 0, tried.rejections + 1)
        now, attempt, converged, is_sound = self._propose(now, matrix, rejections, tried.slack > 0)

        counts = (moved & ~is_first) | converged
        steps = last.steps + counts
        hands_on = ~is_sound | (rejections > MOST_REJECTIONS) | (self.count + steps >= MOST_STEPS)
        pauses = steps >= self.max_steps
        if self.target is not None:
            pauses |= now.loss <= self.target
        outcome = jnp.where(hands_on, _HANDS_ON, jnp.where(pauses, _PAUSES, _GOES_ON))
        # The full method chooses its own first damping.
        damping = jnp.where(hands_on & ~converged, 0, now.damping)
        entry = jnp.stack([now.loss, now.damping])[:, None]
        places = np.arange(last.history.shape[1], dtype=np.int32)[None]
        is_written = ((places == steps) & counts) | ((places == 0) & is_first)
        now = now._replace(
            step=jnp.where(counts, jnp.where(moved, tried.step, 0), last.step),
            damping=damping,
            steps=steps,
            attempts=jnp.where(counts, tried.rejections + 1, last.attempts),
            history=jnp.where(is_written, entry, last.history),
            outcome=jnp.where(converged, _CONVERGED, outcome).astype(jnp.int32),
        )
        return now, attempt

    def _judge(self, last: Descent, tried: _Attempt) -> tuple[Descent, jax.Array, jax.Array]:
        """Evaluates the trial, moves there if it gains, and adapts the damping."""
        trial = (
            last.point + tried.step if self.box is None else self.box.moved(last.point, tried.step)
        )
        found, is_first = self.equations(trial), tried.rejections < 0
        gain = tried.matrix[-1, -1] - found[-1, -1]
        moved = is_first | ((gain > -tried.slack) & jnp.isfinite(jnp.sum(diagonal_of(found))))
        ratio = gain / tried.predicted
        down = rules.after_success("gain_ratio", None, ratio, ratio < 1.25, False)
        down = jnp.minimum(down, down**FALL)
        # A damping that hides next to nothing must grow until it does, to change the step at all.
        up = jnp.maximum(
            rules.after_rejection("gain_ratio", None, tried.rejections + 2), 1 / tried.hidden
        )
        change = jnp.where(tried.is_lost, 1e-4, jnp.where(moved, down, up))
        damping = jnp.where(is_first, 1, change).astype(gain.dtype) * last.damping
        point, matrix = optax.tree.where(moved, (trial, found), (last.point, tried.matrix))
        loss = jnp.minimum(matrix[-1, -1], jnp.where(is_first, jnp.inf, last.loss))
        return last._replace(point=point, loss=loss, damping=damping), matrix, moved

    def _propose(
        self, now: Descent, matrix: jax.Array, rejections: jax.Array, is_polished: jax.Array
    ) -> tuple[Descent, _Attempt, jax.Array, jax.Array]:
        """The next attempt, whether this point is a minimum, and whether the system has digits."""
        point, loss, limits = now.point, now.loss, jnp.finfo(now.point.dtype)
        diagonal, gradient, eps = diagonal_of(matrix), matrix[-1, :-1], float(limits.eps)
        columns, sizes = (
            jnp.maximum(now.columns, jnp.sqrt(diagonal)),
            jnp.maximum(jnp.abs(point), self.start),
        )
        (reach,), (effect,) = reduce_together([columns * sizes], [diagonal * point**2])
        scales = rules.relative_scales(columns, sizes, reach) ** 2
        first = FIRST * rules.cautious_share(loss, reach**2)
        damping = jnp.where(now.damping > 0, jnp.maximum(now.damping, eps**2), first)

        free = None if self.box is None else self.box.is_free(point, gradient)
        masked = lambda x: x if free is None else jnp.where(free, x, jnp.zeros_like(x))
        shift = damping * scales
        step, inverse = solve_normal(matrix, shift, free)
        inside = step if self.box is None else self.box.shortened(point, step)
        curved = (
            shift * step + gradient
            if self.box is None
            else -jnp.sum(matrix[:-1, :-1] * inside[None], 1)
        )
        least = float(limits.tiny) / eps**2
        (inflation, stride), (hidden, promise, predicted) = reduce_together(
            [
                masked(jnp.where((diagonal > least) & (inverse > 0), diagonal * inverse, jnp.inf)),
                jnp.where(step == 0, 0, jnp.abs(step) / sizes),
            ],
            [masked(shift * inverse), -gradient * step, inside * (curved - 2 * gradient)],
        )

        last_digits = eps**2 * effect
        rounding = convergence.loss_rounding(loss, last_digits, self.equations.num_residuals, eps)
        is_sound = ~Pivots(1 / inflation, hidden).ill_conditioned & jnp.isfinite(promise + rounding)
        is_sound &= loss + last_digits > least
        # From a start that is far too small, the full method finds the better minimum.
        is_faint = (self.start > 0) & (columns * self.start * rules.RELATIVE_RANGE < reach)
        is_sound &= ~(jnp.any(masked(is_faint)) & (now.damping == 0))
        is_slight, is_exact = (
            convergence.is_slight(promise, rounding, loss),
            convergence.is_exact(loss, last_digits),
        )
        # A parameter that has lost its effect promises little too, but only by a long step.
        is_undamped, is_short = hidden < 1 / 4, stride < 1 / 2
        is_level = is_undamped & is_short & (promise <= rounding)
        has_failed = (rejections > 0) & is_undamped & ((is_short & is_slight) | is_exact)
        converged = is_sound & (has_failed | (is_level & (is_polished | (stride < eps**0.75))))
        slack = jnp.where(is_level, 4 * rounding, 0)
        attempt = _Attempt(
            matrix, inside, predicted, hidden, is_slight | is_exact, slack, rejections
        )
        return now._replace(damping=damping, columns=columns), attempt, converged, is_sound
