"""The step that minimises a quadratic along a line, from one Hessian-vector product."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.common import (
    SearchInfo,
    check_budget,
    check_params,
    initial_info,
    state_scalar,
)
from jaxopt_bp.linesearch.derivatives import second_order
from jaxopt_bp.linesearch.vectors import dot, widen, zeros_like
from jaxopt_bp.linesearch.zoom import Point, zoom


class ScaleByExactLinesearchState(NamedTuple):
    """State of `scale_by_exact_linesearch`.

    Attributes:
      learning_rate: The last step α, which is 0 after a rejection.
      shortening: The fraction of the exact step to try first: 1 unless the last search ran out
        of trials.
      value: The loss after the update, for `optax.value_and_grad_from_state`.
      grad: The gradient there.
      info: Whether a step was taken, and the number of trials.
    """

    learning_rate: jax.Array
    shortening: jax.Array
    value: jax.Array
    grad: PyTree
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report(
            learning_rate=self.learning_rate, value_and_grad=(self.value, self.grad)
        )


def scale_by_exact_linesearch(*, max_trials: int = 20) -> optax.GradientTransformationExtraArgs:
    """Scales a direction p by α = −gᵀp / pᵀAp, the exact minimum along it on a quadratic.

    Elsewhere the step is checked: if it fails to lower the loss and flatten the slope, or if
    pᵀAp ≤ 0, the search goes on as `scale_by_wolfe_linesearch` does. The loss never rises.

    `update` needs `params` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`.

    Args:
      max_trials: The most steps to try in one update.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt = optax.chain(optax.scale(-1), bp.scale_by_exact_linesearch())
      >>> x = jnp.array([0.5, 0.5])
      >>> _, state = opt.update(jax.grad(loss)(x), opt.init(x), x, value_fn=loss)
      >>> print(f"{state[-1].learning_rate:.3f}")
      0.200

    References:
      Hagan, Demuth and Beale, Neural Network Design, chapter 9.
    """
    check_budget("max_trials", max_trials)
    return transformation(
        "scale_by_exact_linesearch",
        _init,
        _rule,
        needs=("params", "value_fn"),
        unbounded="it assumes a straight path",
        max_trials=max_trials,
    )


def _init(params: PyTree, **_: object) -> ScaleByExactLinesearchState:
    check_params(params)
    return ScaleByExactLinesearchState(
        learning_rate=state_scalar(1, params),
        shortening=state_scalar(1, params),
        value=state_scalar(jnp.inf, params),
        grad=zeros_like(params),
        info=initial_info(),
    )


def _rule(
    updates: PyTree,
    state: ScaleByExactLinesearchState,
    params: PyTree,
    call: Call,
    *,
    max_trials: int,
) -> tuple[PyTree, ScaleByExactLinesearchState]:
    value, grad, hessian_times = second_order(call, params)
    slope = dot(updates, grad)
    curvature = jnp.abs(dot(updates, hessian_times(updates)))
    usable = (curvature > 0) & jnp.isfinite(curvature) & (slope != 0)
    exact = jnp.where(usable, jnp.abs(slope) / jnp.where(usable, curvature, 1), 1)

    sign = jnp.where(slope > 0, -1, jnp.ones_like(slope))
    direction = optax.tree.scale(sign, widen(updates))
    start = Point(jnp.zeros_like(value), value, sign * slope)
    found = zoom(call, params, direction, start, grad, state.shortening * exact, 0.9, max_trials)
    return found.updates, ScaleByExactLinesearchState(
        learning_rate=jnp.where(found.info.accepted, sign * found.step, 0),
        shortening=jnp.where(found.unfinished, found.step / exact, 1),
        value=found.value,
        grad=found.grad,
        info=found.info,
    )
