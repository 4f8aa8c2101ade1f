"""The convergence test of the least-squares methods.

What a damped step predicts says nothing about a minimum: the damping may hide a gain, and large
residuals promise gains that are not there. So a method has stalled only once it has backtracked
along nearly undamped steps, scaled by the columns of J, and the true loss showed no gain.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._batching import shortcut
from jaxopt_bp._report import StepInfo
from jaxopt_bp._trees import nudges, reduce_together, rounding_unit
from jaxopt_bp.curvature import Factor, LinearModel, Pivots, SolverState, System
from jaxopt_bp.curvature.solvers.contract import LEAST_PIVOT
from jaxopt_bp.optimizers.corrections import Trial, evaluate
from jaxopt_bp.optimizers.least_squares import Regularization, reported_loss

# The phases of an update. From 0 on they count the test's checks, until it ends in one of two ways.
BEFORE_TEST, _NUM_CHECKS, MOVES_ON, STALLED = -1, 4, 4, 5

# A gain of this share of the loss is real, however coarse the parameters' last digits are.
_SURE_GAIN = 0.01
# A promise of so many rounding errors that the first check fails to keep is not pursued.
_SLIGHT = 30
# Within this ratio of column norms, the step of a singular system is the shortest one.
_EVEN_COLUMNS = 30.0
# A parameter is determined if doubling it costs this many rounding errors, whatever the others do.
_DETERMINED = 1e3


class Course(NamedTuple):
    """How far an update has come, and whether a stall would be a minimum beyond doubt."""

    phase: jax.Array
    determined: jax.Array

    @property
    def goes_on(self) -> jax.Array:
        return self.phase < _NUM_CHECKS

    @property
    def stalled(self) -> jax.Array:
        return self.phase == STALLED


def begin(phase: int, finite: jax.Array) -> Course:
    return Course(jnp.where(finite, phase, STALLED).astype(jnp.int32), jnp.array(False))


def loss_rounding(loss: jax.Array, last_digits: jax.Array, count: int, eps: float) -> jax.Array:
    """For `count` residuals, where the parameters' `last_digits` are worth so much of the loss."""
    # Each residual's error has its own sign, so they mostly cancel in the loss.
    error = jnp.sqrt(loss / float(count)) * jnp.sqrt(last_digits)
    return jnp.minimum((eps * loss + error) / 2, _SURE_GAIN * loss)


def is_exact(loss: jax.Array, last_digits: jax.Array) -> jax.Array:
    return loss <= 4 * last_digits


def is_slight(promise: jax.Array, rounding: jax.Array, loss: jax.Array) -> jax.Array:
    return jnp.abs(promise) <= jnp.minimum(_SLIGHT * rounding, _SURE_GAIN * loss)


class ConvergenceTest:
    """The checks on one system.

    Attributes:
      rounding: About how far rounding moves the loss. A smaller gain is not real.
    """

    def __init__(self, model: LinearModel, regularization: Regularization, system: System) -> None:
        self._model, self._regularization, self._system = model, regularization, system
        eps, self._loss = rounding_unit(model.layout.leaves), model.loss.astype(model.point.dtype)
        self._norms = jnp.sqrt(system.diagonal) * model.column_unit
        # Saturation, or weights of zero, leave a network's parameter without effect.
        effect = regularization.shift(system.diagonal) * jnp.maximum(model.point**2, 1)
        votes = jnp.where(effect <= eps**2 * self._loss, -1, 1).astype(effect.dtype)
        (self._largest,), (last_digits, self._majority) = reduce_together(
            maxima=[self._norms],
            sums=[system.diagonal * (eps * model.point) ** 2, regularization.masked(votes)],
        )
        # Behind a layer that is saturated throughout, the others still adjust a constant.
        matters = ~regularization.masked(effect <= eps * self._loss)
        self._layers_matter = [jnp.any(layer) for layer in model.layout.hidden_layers(matters)]
        self._last_digits, self._eps = last_digits, eps
        self._is_exact = is_exact(self._loss, last_digits)
        self.rounding = loss_rounding(self._loss, last_digits, sum(model.lengths), eps)

    def damping(self, check: jax.Array) -> jax.Array:
        """The damping of each coordinate in one of the checks.

        The first is the least that can be solved with, and settles most cases. The others serve a
        singular system, and a step that one weak direction would dominate.
        """
        point, diagonal = self._model.point, self._system.diagonal
        limits = jnp.finfo(point.dtype)
        eps = float(limits.eps)
        levels = np.array([LEAST_PIVOT * eps**2, eps ** (2 / 3), eps ** (4 / 3), 0.01], point.dtype)
        unused = self._largest**2 if self._model.layout.is_network else 1
        columns = jnp.where(diagonal > 0, diagonal, unused)
        even = columns * jnp.fmin(self._largest / self._norms, _EVEN_COLUMNS) ** 2
        # This keeps a parameter with almost no effect from moving by many times its size.
        bounded = jnp.maximum(columns, jnp.where(point != 0, self._loss / point**2, 0))
        scales = jnp.where(check == 1, even, jnp.where(check == 3, bounded, columns))
        damping = (
            jnp.asarray(levels).at[check].get(mode="clip", wrap_negative_indices=False) * scales
        )
        return jnp.clip(damping, 1e3 * float(limits.tiny), float(limits.max) ** 0.9)

    def after(
        self, course: Course, solver: SolverState, factor: Factor, predicted: Any, gain: Any
    ) -> tuple[Course, SolverState]:
        """After a check whose full step `predicted` a gain, and whose backtracking found `gain`."""
        check, pivots, is_inexact = course.phase, factor.pivots, self._model.plan.form == "cg"
        repeats = (pivots.ill_conditioned | is_inexact) & jnp.logical_not(factor.precise)
        # No other step can promise more than the first.
        is_hopeless = (
            (check == 0) & ~pivots.singular & is_slight(predicted, self.rounding, self._loss)
        )
        phase = jnp.where(is_hopeless | (check == _NUM_CHECKS - 1), STALLED, check + 1)
        phase = jnp.where(gain > self.rounding, MOVES_ON, jnp.where(repeats, check, phase))
        found = self._is_determined(factor, check, predicted)
        determined = jnp.where(check == 0, found, course.determined)
        return Course(phase, determined), solver._replace(precise=solver.precise | repeats)

    def _is_determined(self, factor: Factor, check: jax.Array, predicted: Any) -> jax.Array:
        model, regularization = self._model, self._regularization

        def each_matters() -> jax.Array:
            curvatures = regularization.shift(1 / factor.inverse_diagonal() - factor.shift)
            is_weak = ~(curvatures * model.point**2 > _DETERMINED * self.rounding)
            # Where a parameter has lost its effect, its step is long enough to meet any bound.
            is_weak |= False if factor.free is None else ~factor.free
            is_weak, is_regular = regularization.masked(is_weak), ~factor.pivots.singular
            if model.problem.objective.criterion.is_general:
                is_due = is_regular & (check == 0) & is_slight(predicted, self.rounding, self._loss)
                is_weak = self._without_walls(factor, is_weak, is_due)
            return ~jnp.any(is_weak) & is_regular

        if model.layout.is_network:
            # Some units of a good network are idle, but not most, and no whole layer.
            determined = functools.reduce(operator.and_, self._layers_matter, self._majority >= 0)
        elif model.plan.form in ("dense", "primal"):
            is_cheap = model.plan.form == "dense" and model.plan.straight
            determined = shortcut(check == 0, each_matters, lambda: False, straight=is_cheap)
            # If it stalls after a large promise, that is a kink or a loss that rounding has ruined.
            determined &= jnp.abs(predicted) <= _SURE_GAIN * self._loss
        else:
            determined = False
        determined |= self._is_exact
        if model.problem.objective.criterion.is_general:
            # A network's ending gets no closer look, and a learnt variance is always indefinite.
            determined &= ~model.is_flat & (model.layout.is_network | ~model.hides_saddles)
            # With `predicted` in it, the branch comes after every other sum over devices.
            is_due, straight = (check == 0) & ~jnp.isnan(predicted), model.plan.straight
            determined &= shortcut(is_due, self._is_sound, lambda: False, straight=straight)
        return determined | regularization.is_outside

    def _without_walls(self, factor: Factor, is_weak: jax.Array, is_due: jax.Array) -> jax.Array:
        """Clears the weak parameters, up to one on whose two sides the loss does not rise as said.

        Most regressions have a coefficient near zero, which would otherwise cost them the verdict.
        """
        model, wall = self._model, _DETERMINED * self.rounding
        nothing, places = optax.tree.zeros_like(model.residuals), jnp.arange(len(is_weak))

        def try_next(carry: tuple) -> tuple:
            is_weak, side, _ = carry
            is_moved = places == jnp.argmax(is_weak)
            # The others adapt, so that this is the cheapest way to move that parameter.
            step = factor.solve(nothing, -is_moved.astype(wall.dtype))
            step *= side * jnp.sqrt(wall / jnp.sum(step, where=is_moved))
            rise = -evaluate(model, self._regularization, jnp.nan_to_num(step))[0].gain
            is_wall = (rise > wall / 2) & (rise < 2 * wall)
            return is_weak & ~(is_moved & is_wall & (side < 0)), -side, is_wall

        goes_on = lambda carry: carry[2] & jnp.any(carry[0])
        return jax.lax.while_loop(goes_on, try_next, (is_weak, jnp.ones_like(wall), is_due))[0]

    def _is_sound(self) -> jax.Array:
        """Whether more than rounding has stopped a `convex_loss`, which may have no lower bound.

        A variance may have shrunk to nothing, or the formula's terms may have lost all digits. An
        exact fit is rough too, but has next to nothing left to gain, or a loss of next to zero.
        """
        model, eps, level = self._model, self._eps, self._model.to_loss(self._model.loss)
        loss = level + model.offset
        is_negligible = level <= eps**0.5 * jnp.abs(loss)
        is_fitted = is_negligible | ((loss >= 0) & (loss <= 10 * level))
        noise = jnp.abs(model.evaluate(nudges(model.point, eps, 1)[0])[0] - model.origin)
        is_fine = self._last_digits <= eps ** (2 / 3) * self._loss
        return jnp.where(is_fine, noise <= _SURE_GAIN * self._loss, is_fitted)


def concluded(
    info: StepInfo, model: LinearModel, best: Trial, attempts: jax.Array, course: Course
) -> StepInfo:
    """The findings of an update that began with `info` and takes the step of `best`."""
    accepted = best.gain != 0
    return info._replace(
        loss=jnp.where(accepted, reported_loss(model, best.loss), info.loss),
        accepted=accepted,
        attempts=attempts,
        stalled=course.stalled,
        at_minimum=course.stalled & course.determined,
    )


def is_usable(pivots: Pivots, phase: jax.Array) -> jax.Array:
    """With next to no damping, a singular system would divide rounding errors by each other."""
    return ~jnp.where(phase == 0, pivots.singular, pivots.failed)
