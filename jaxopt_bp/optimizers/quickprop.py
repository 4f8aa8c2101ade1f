"""Fahlman's Quickprop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, from_real, is_array, to_real, working_dtype
from jaxopt_bp.linesearch.common import check_params
from jaxopt_bp.linesearch.vectors import cast_like, scalar, zeros_like
from jaxopt_bp.optimizers.fixed_rate import check_fixed_rate


class QuickpropState(NamedTuple):
    """State of `quickprop`.

    Attributes:
      last_params: The parameters at the last update. The last step is measured from them, so it
        is right even if a later link of a chain altered it.
      last_slope: The gradient there, weight decay included; zeros before the first update.
    """

    last_params: PyTree
    last_slope: PyTree

    def report(self) -> Report:
        return Report(full_batch_only=True)


def quickprop(
    learning_rate: float, *, max_growth: float = 1.75, weight_decay: float = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Moves each weight to the bottom of its own parabola. For the full batch only.

    From a weight's slope g, last slope g′ and last step d, the step is d·g/(g′−g), but at most
    `max_growth` times d. The gradient step −εg is added while the slope still points the way of
    d, and stands alone when d is 0. Steps are not tested, so the loss can rise; where weights
    are strongly coupled, lower the rate or `max_growth`.

    `update` needs `params`. No option has to be static under `optax.inject_hyperparams`.

    Args:
      learning_rate: ε.
      max_growth: The limit on a step relative to the one before, Fahlman's μ.
      weight_decay: This times the weight is added to its slope. Fahlman used 1e-4.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> opt, w = bp.quickprop(0.75), jnp.ones(())
      >>> state = opt.init(w)
      >>> for _ in range(2):
      ...     step, state = opt.update(2 * w, state, w)  # The loss is w².
      ...     w += step
      ...     print(f"{abs(w):.3f}")
      0.500
      0.000

    References:
      Fahlman, An empirical study of learning speed in back-propagation networks, 1988.
    """
    check_fixed_rate("quickprop", learning_rate)
    check_range("max_growth", max_growth, 0)
    check_range("weight_decay", weight_decay, 0, closed=True)
    return transformation(
        "quickprop",
        _init,
        _rule,
        needs=("params",),
        learning_rate=learning_rate,
        max_growth=max_growth,
        weight_decay=weight_decay,
    )


def _init(params: PyTree, **_: object) -> QuickpropState:
    check_params(params)
    return QuickpropState(zeros_like(params), zeros_like(params))


def _rule(
    updates: PyTree,
    state: QuickpropState,
    params: PyTree,
    call: Call,
    *,
    learning_rate: float,
    max_growth: float,
    weight_decay: float,
) -> tuple[PyTree, QuickpropState]:
    dtype = working_dtype(params)
    rate, growth = scalar(learning_rate, dtype), scalar(max_growth, dtype)

    def step(*leaves: jax.Array) -> jax.Array:
        weight, slope, last_weight, last_slope = (to_real(leaf, dtype) for leaf in leaves)
        last_step = weight - last_weight
        # Slopes are measured towards what was uphill. Limiting this one limits the growth.
        uphill, was = lambda x: jnp.where(last_slope < 0, -x, x), jnp.abs(last_slope)
        now = jnp.minimum(uphill(slope), growth / (1 + growth) * was)
        # The rule never steps uphill. If another link did, growing that step would diverge.
        went_down = (uphill(last_step) < 0) & (was > 0) & (was - now > 0)
        jump = jnp.where(went_down, now / jnp.where(went_down, was - now, 1) * last_step, 0)
        descent = jnp.where(went_down & (now < 0), 0, rate * slope)
        return from_real(jump - descent, leaves[0])

    if is_array(weight_decay) or weight_decay > 0:
        updates = optax.tree.add_scale(updates, scalar(weight_decay, dtype), params)
    slopes = cast_like(updates, params)
    steps = jax.tree.map(step, params, slopes, state.last_params, state.last_slope)
    # Keeping `params` itself would cost copies, since a compiled loop overwrites them with the
    # next ones. Recovering them from those lets every buffer be updated in place.
    steps, slopes = jax.lax.optimization_barrier((steps, slopes))
    reached = jax.lax.optimization_barrier(optax.apply_updates(params, steps))
    finite = jax.tree.map(lambda slope: jnp.where(jnp.isfinite(slope), slope, 0), slopes)
    return steps, QuickpropState(optax.tree.sub(reached, steps), finite)
