"""Interval location and golden section: a line search that needs no slopes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.common import SearchInfo, check_budget, check_params, initial_info
from jaxopt_bp.linesearch.derivatives import value_at
from jaxopt_bp.linesearch.section import minimize
from jaxopt_bp.linesearch.vectors import along, moves, scalar, scaled_update, widen, zero_unless


class ScaleByGoldenSectionState(NamedTuple):
    """State of `scale_by_golden_section`.

    Attributes:
      learning_rate: The last step α, which is 0 after a rejection.
      next_trial: The step at which the next search begins, or 0 for `initial_step`.
      interval: The two ends of the interval that the last search located.
      info: Whether a step was taken, and the number of trials.
    """

    learning_rate: jax.Array
    next_trial: jax.Array
    interval: jax.Array
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report(learning_rate=self.learning_rate)


def scale_by_golden_section(
    *, initial_step: float = 1.0, tolerance: float = 1e-3, max_trials: int = 100
) -> optax.GradientTransformationExtraArgs:
    """Scales a direction to the minimum of the loss along it, using values of the loss alone.

    It doubles the step until the loss fails to fall, or, if the first trial rises, halves it
    until the loss falls. Golden section then narrows that interval by 0.618 with each trial.
    A last trial at the vertex of a parabola makes the result exact on a quadratic. If no trial
    improved, the update is zero and `state.info.accepted` is False: the loss never rises.

    `update` needs `params`, `value` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`.

    Args:
      initial_step: The first trial of the first search. Later ones begin at the last step.
      tolerance: The fraction of the located interval at which narrowing stops.
      max_trials: The most evaluations of the loss in one update.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + x[0] * x[1] + x[1] ** 2
      >>> opt = optax.chain(optax.scale(-1), bp.scale_by_golden_section(initial_step=0.075))
      >>> x = jnp.array([0.8, -0.25])
      >>> value, grad = jax.value_and_grad(loss)(x)
      >>> _, (_, state) = opt.update(grad, opt.init(x), x, value=value, value_fn=loss)
      >>> print(state.interval, f"{state.learning_rate:.3f}")
      [0.15 0.6 ] 0.413

    References:
      Hagan, Demuth and Beale, Neural Network Design, chapter 12.
    """
    check_section_options(initial_step, tolerance, max_trials)
    return transformation(
        "scale_by_golden_section",
        _init,
        _rule,
        needs=("params", "value", "value_fn"),
        initial_step=initial_step,
        tolerance=tolerance,
        max_trials=max_trials,
    )


class GoldenSectionTrials(NamedTuple):
    """Every point that one search evaluated.

    Attributes:
      steps: The trials in order, beginning with 0.
      values: The function at each.
      interval: The two ends of the located interval.
      best_step: The step that the search returns.
    """

    steps: jax.Array
    values: jax.Array
    interval: jax.Array
    best_step: jax.Array


def golden_section_trials(
    function: Callable[[jax.Array], jax.Array],
    *,
    initial_step: float = 1.0,
    tolerance: float = 1e-3,
    max_trials: int = 100,
) -> GoldenSectionTrials:
    """Runs the search of `scale_by_golden_section` uncompiled and records it, as for a plot.

    Args:
      function: The loss along the line, as a function of the step.
      initial_step: The first trial.
      tolerance: The fraction of the located interval at which narrowing stops.
      max_trials: The most evaluations, apart from the one at 0.

    Examples:
      >>> import jaxopt_bp as bp
      >>> trials = bp.golden_section_trials(lambda step: (step - 2.5) ** 2)
      >>> print(trials.steps[:4], trials.interval)
      [0. 1. 2. 4.] [1. 4.]
    """
    check_section_options(initial_step, tolerance, max_trials)
    steps, values = [], []

    def record(step: jax.Array) -> jax.Array:
        steps.append(step)
        values.append(jnp.asarray(function(step), step.dtype))
        return values[-1]

    zero = jnp.zeros((), float)
    with jax.disable_jit():
        found = minimize(record, record(zero), zero, initial_step, tolerance, max_trials)
    return GoldenSectionTrials(jnp.stack(steps), jnp.stack(values), found.interval, found.best.step)


def check_section_options(initial_step: float, tolerance: float, max_trials: int) -> None:
    check_range("initial_step", initial_step, 0)
    check_range("tolerance", tolerance, 0, 1)
    check_budget("max_trials", max_trials)


def _init(params: PyTree, **_: object) -> ScaleByGoldenSectionState:
    check_params(params)
    dtype = working_dtype(params)
    return ScaleByGoldenSectionState(
        jnp.ones((), dtype), jnp.zeros((), dtype), jnp.zeros(2, dtype), initial_info()
    )


def _rule(
    updates: PyTree,
    state: ScaleByGoldenSectionState,
    params: PyTree,
    call: Call,
    *,
    initial_step: float,
    tolerance: float,
    max_trials: int,
) -> tuple[PyTree, ScaleByGoldenSectionState]:
    dtype = working_dtype(params)
    direction = widen(updates)
    found = minimize(
        lambda step: value_at(call, along(params, step, direction)),
        scalar(call.value, dtype),
        state.next_trial,
        initial_step,
        tolerance,
        max_trials,
    )
    step = found.best.step
    updates = scaled_update(step, direction, params)
    accepted = (step > 0) & moves(params, updates)
    resume = jnp.where(found.unfinished, found.interval[1] / 2, 0)
    return zero_unless(accepted, updates), ScaleByGoldenSectionState(
        learning_rate=jnp.where(accepted, step, 0),
        next_trial=jnp.where(accepted, step, resume),
        interval=found.interval,
        info=SearchInfo(accepted, found.num_trials),
    )
