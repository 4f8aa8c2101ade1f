"""Momentum with a rate that grows while the loss falls and shrinks when it jumps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.common import check_params, state_scalar
from jaxopt_bp.linesearch.derivatives import value_at
from jaxopt_bp.linesearch.vectors import cast_like, moves, scalar, zero_unless, zeros_like
from jaxopt_bp.optimizers.fixed_rate import check_fixed_rate


class VariableLearningRateInfo(NamedTuple):
    """How the last trial went.

    Attributes:
      accepted: False if the trial was rejected, or was too small to change any parameter.
      will_retry: The trial was rejected and a shorter one follows, which is normal progress.
    """

    accepted: jax.Array
    will_retry: jax.Array


class VariableLearningRateState(NamedTuple):
    """State of `variable_learning_rate`.

    Attributes:
      learning_rate: α for the next trial.
      decay: γ for the next trial.
      last_step: The last update.
      info: How the last trial went.
    """

    learning_rate: jax.Array
    decay: jax.Array
    last_step: PyTree
    info: VariableLearningRateInfo

    def report(self) -> Report:
        return Report(
            searches=True,
            rejected=~self.info.accepted & ~self.info.will_retry,
            learning_rate=self.learning_rate,
            full_batch_only=True,
            accumulates=False,
        )


def variable_learning_rate(
    learning_rate: float,
    decay: float = 0.8,
    *,
    increase_factor: float = 1.05,
    decrease_factor: float = 0.7,
    max_rise: float = 0.04,
    restore_momentum_on_rise: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Tries one step of `momentum` in each update, and adapts the rate. For the full batch only.

    If the loss falls, α grows and γ is restored. If it rises by more than `max_rise` of its size,
    or is not finite, the update is zero, α shrinks and γ becomes 0. A smaller rise is accepted
    and changes neither. MATLAB calls this `traingdx`.

    `update` needs `params`, `value` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`, but the rate in use is `state.learning_rate`: the argument is
    read only by `init`.

    Args:
      learning_rate: The first α.
      decay: The momentum γ.
      increase_factor: Multiplies α after a fall.
      decrease_factor: Multiplies α after a rejection.
      max_rise: The largest relative rise of the loss that is accepted.
      restore_momentum_on_rise: Restore γ after a small rise too, as the book below does.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxopt_bp as bp
      >>> loss, x = jnp.square, jnp.ones(())
      >>> opt = bp.variable_learning_rate(10.0)
      >>> value, grad = jax.value_and_grad(loss)(x)
      >>> step, state = opt.update(grad, opt.init(x), x, value=value, value_fn=loss)
      >>> print(step, state.info.accepted, state.learning_rate)
      0.0 False 7.0

    References:
      Vogl and others, Accelerating the convergence of the back-propagation method, 1988.
      Hagan, Demuth and Beale, Neural Network Design, chapter 12.
    """
    check_fixed_rate("variable_learning_rate", learning_rate)
    check_range("decay", decay, 0, 1, closed=True)
    check_range("increase_factor", increase_factor, 1, closed=True)
    check_range("decrease_factor", decrease_factor, 0, 1)
    check_range("max_rise", max_rise, 0, closed=True)
    return transformation(
        "variable_learning_rate",
        _init,
        _rule,
        needs=("params", "value", "value_fn"),
        learning_rate=learning_rate,
        decay=decay,
        increase_factor=increase_factor,
        decrease_factor=decrease_factor,
        max_rise=max_rise,
        restore_momentum_on_rise=restore_momentum_on_rise,
    )


def _init(
    params: PyTree, *, learning_rate: float, decay: float, **_: object
) -> VariableLearningRateState:
    check_params(params)
    return VariableLearningRateState(
        learning_rate=state_scalar(learning_rate, params),
        decay=state_scalar(decay, params),
        last_step=zeros_like(params),
        info=VariableLearningRateInfo(jnp.asarray(True), jnp.asarray(False)),
    )


def _rule(
    updates: PyTree,
    state: VariableLearningRateState,
    params: PyTree,
    call: Call,
    *,
    decay: float,
    increase_factor: float,
    decrease_factor: float,
    max_rise: float,
    restore_momentum_on_rise: bool,
    **_: object,
) -> tuple[PyTree, VariableLearningRateState]:
    dtype = working_dtype(params)
    descent = optax.tree.scale(-state.learning_rate, updates)
    step = cast_like(optax.tree.update_moment(descent, state.last_step, state.decay, 1), params)
    value, trial = scalar(call.value, dtype), value_at(call, optax.apply_updates(params, step))

    kept = jnp.isfinite(trial) & (trial <= value + scalar(max_rise, dtype) * jnp.abs(value))
    fell = kept & (trial < value)
    # Only a tie or a rejection can hide a step that moves nothing, so the usual case skips a pass.
    step, moved = jax.lax.cond(
        kept & (trial != value),
        lambda: (step, kept),
        lambda: (zero_unless(kept, step), moves(params, step)),
    )
    # A loss that is not finite where we stand, or that differs though nothing moved, says nothing
    # about the rate.
    rejected = ~kept & jnp.isfinite(value) & moved
    factor = jnp.where(rejected, scalar(decrease_factor, dtype), 1)
    factor = jnp.where(fell, scalar(increase_factor, dtype), factor)
    limits = jnp.finfo(dtype)
    rate = jnp.clip(factor * state.learning_rate, limits.tiny, limits.max)
    restored = kept & (fell | restore_momentum_on_rise)
    next_decay = jnp.where(restored, scalar(decay, dtype), jnp.where(kept, state.decay, 0))

    info = VariableLearningRateInfo(kept & moved, rejected & (rate > limits.tiny))
    return step, VariableLearningRateState(rate, next_decay, step, info)
