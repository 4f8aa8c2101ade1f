"""Møller's scaled conjugate gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.common import SearchInfo, check_budget, initial_info, state_scalar
from jaxopt_bp.linesearch.derivatives import second_order, value_at
from jaxopt_bp.linesearch.vectors import along, dot, moves, scalar, scaled_update, zero_unless
from jaxopt_bp.optimizers.conjugate_directions import (
    Products,
    ScaleByConjugateGradientState,
    initial_directions,
    turn,
)


class ScaledConjugateGradientState(NamedTuple):
    """State of `scaled_conjugate_gradient`.

    Attributes:
      directions: The last direction and gradient.
      damping: λ for the next update.
      learning_rate: The last step α, which is 0 after a rejection.
      info: Whether a step was taken, and the number of trials.
    """

    directions: ScaleByConjugateGradientState
    damping: jax.Array
    learning_rate: jax.Array
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report(
            damping=self.damping, learning_rate=self.learning_rate, full_batch_only=True
        )


def scaled_conjugate_gradient(
    *, initial_damping: float = 5e-7, max_trials: int = 20
) -> optax.GradientTransformationExtraArgs:
    """Conjugate gradient with a damped step in place of a line search. For the full batch only.

    Along each direction p it tries α = −gᵀp / (pᵀAp + λpᵀp). The damping λ falls when the loss
    drops as that parabola predicts, and rises when it does not; a failed step is retried within
    the update, so the loss never rises. Møller estimates Ap from a
    difference of gradients. Here it is exact, so his σ is not needed. MATLAB calls the method
    `trainscg`.

    `update` needs `params` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`.

    Args:
      initial_damping: The first λ.
      max_trials: The most steps to try in one update.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt, x = bp.scaled_conjugate_gradient(), jnp.array([0.5, 0.5])
      >>> state = opt.init(x)
      >>> for _ in range(2):
      ...     step, state = opt.update(jax.grad(loss)(x), state, x, value_fn=loss)
      ...     x += step
      >>> print(f"{x[0]:.3f} {x[1]:.3f}")
      -1.000 0.500

    References:
      Møller, A scaled conjugate gradient algorithm for fast supervised learning, 1993.
    """
    check_range("initial_damping", initial_damping, 0)
    check_budget("max_trials", max_trials)
    return transformation(
        "scaled_conjugate_gradient",
        _init,
        _rule,
        needs=("params", "value_fn"),
        unbounded="a step that is cut short at one spoils its conjugate directions",
        initial_damping=initial_damping,
        max_trials=max_trials,
    )


def _init(params: PyTree, *, initial_damping: float, **_: object) -> ScaledConjugateGradientState:
    return ScaledConjugateGradientState(
        initial_directions(params),
        state_scalar(initial_damping, params),
        state_scalar(1, params),
        initial_info(),
    )


def _moller_beta(of: Products) -> tuple[jax.Array, jax.Array]:
    return of.square - of.overlap, -of.last_slope


class _Trial(NamedTuple):
    step: jax.Array
    damping: jax.Array
    fell: jax.Array
    futile: jax.Array  # No shorter step could show in the loss.
    num_trials: jax.Array


def _rule(
    updates: PyTree,
    state: ScaledConjugateGradientState,
    params: PyTree,
    call: Call,
    *,
    initial_damping: float,
    max_trials: int,
) -> tuple[PyTree, ScaledConjugateGradientState]:
    directions = turn(updates, state.directions, _moller_beta)
    direction, descent = directions.direction, -directions.last_slope
    value, _, hessian_times = second_order(call, params)
    limits = jnp.finfo(value.dtype)
    square = dot(direction, direction)
    searchable = (descent > 0) & (square > 0) & jnp.isfinite(value)
    square = jnp.where(searchable, square, 1)
    unit = optax.tree.scale(jax.lax.rsqrt(square), direction)
    curvature = dot(unit, hessian_times(unit))
    curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
    # Without curvature to go by, a vanishing λ would send the step beyond the retries' reach.
    damping = jnp.where(curvature == 0, scalar(initial_damping, value.dtype), 0)
    damping = jnp.maximum(state.damping, damping)
    damping = jnp.where(curvature + damping > 0, damping, -2 * curvature)
    unit_step = descent / square

    def try_step(trial: _Trial) -> _Trial:
        damped = curvature + trial.damping
        step = unit_step / damped
        predicted = step * descent / 2
        fall = value - value_at(call, along(params, step, direction))
        gain = fall / jnp.maximum(predicted, limits.tiny)
        gain = jnp.where(jnp.isfinite(gain), jnp.maximum(gain, -100), -8)
        damping = jnp.where(gain >= 0.75, trial.damping / 4, trial.damping)
        damping = jnp.where(gain < 0.25, damping + damped * (1 - gain), damping)
        damping = jnp.clip(damping, limits.tiny, limits.max)
        futile = predicted <= limits.eps * jnp.abs(value)
        return _Trial(step, damping, gain > 0, futile, trial.num_trials + 1)

    trial = jax.lax.while_loop(
        lambda trial: ~trial.fell & ~trial.futile & (trial.num_trials < max_trials),
        try_step,
        _Trial(
            jnp.zeros_like(value),
            damping,
            jnp.asarray(False),
            ~searchable,
            jnp.zeros((), jnp.int32),
        ),
    )
    updates = scaled_update(trial.step, direction, params)
    moved = moves(params, updates)
    accepted = trial.fell & moved
    # At the rounding floor the gain is noise, and heeding it would make λ run away.
    at_floor = ~accepted & (trial.futile | ~moved)
    return zero_unless(accepted, updates), ScaledConjugateGradientState(
        directions,
        jnp.where(at_floor, scalar(initial_damping, value.dtype), trial.damping),
        jnp.where(accepted, trial.step, 0),
        SearchInfo(accepted, trial.num_trials),
    )
