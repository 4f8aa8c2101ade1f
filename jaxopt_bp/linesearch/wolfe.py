"""A lean search for a step that meets the strong Wolfe conditions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_choice, check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.common import (
    SearchInfo,
    check_budget,
    check_params,
    initial_info,
    state_scalar,
)
from jaxopt_bp.linesearch.derivatives import value_at
from jaxopt_bp.linesearch.rounding import rounding_error
from jaxopt_bp.linesearch.vectors import along, dot, scalar, widen, zeros_like
from jaxopt_bp.linesearch.zoom import Point, zoom

# For directions that have the right length.
QUASI_NEWTON: dict[str, Any] = {
    "curv_rtol": 0.9,
    "first_trial": "one",
    "max_trials": 20,
    "trust_slopes": True,
}


class ScaleByWolfeLinesearchState(NamedTuple):
    """State of `scale_by_wolfe_linesearch`.

    Attributes:
      learning_rate: The last step; after a rejection, the step that the search would try next.
      slope: The slope at which the last search began, or 0 if there is nothing to go by.
      value: The loss after the update, for `optax.value_and_grad_from_state`.
      grad: The gradient there.
      info: Whether a step was taken, and the number of trials.
    """

    learning_rate: jax.Array
    slope: jax.Array
    value: jax.Array
    grad: PyTree
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report(
            learning_rate=self.learning_rate, value_and_grad=(self.value, self.grad)
        )


def scale_by_wolfe_linesearch(
    *,
    curv_rtol: float = 0.1,
    first_trial: str = "estimate",
    max_trials: int = 20,
    trust_slopes: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Scales a downhill direction to a step where the loss is lower and the slope flatter.

    With φ(α) the loss along the incoming updates, it looks for a step with
    φ(α) ≤ φ(0) + 1e-4·α·φ′(0) and |φ′(α)| ≤ `curv_rtol`·|φ′(0)|, by cubic interpolation.
    Out of trials, it takes the best one. If none improved, the update is zero and
    `state.info.accepted` is False: the loss never rises.

    `update` needs `params`, `value`, `grad` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`. With `bounds` the path bends along them.

    Args:
      curv_rtol: How flat the slope must become. About 0.9 suits quasi-Newton directions.
      first_trial: `"estimate"` evaluates the loss, without its gradient, at a step guessed from
        the last search, and starts at the minimum of the parabola through it; that is exact on a
        quadratic. `"one"` starts at 1, for directions that have the right length, like L-BFGS's.
      max_trials: The most gradient evaluations at new points in one update.
      trust_slopes: Where a float32 loss is too coarse to show a step's gain, let the slopes
        decide. This gets further along a narrow valley, but the loss may rise by rounding.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = lambda x: 100 * (x - 3) ** 2
      >>> opt = optax.chain(optax.scale(-1), bp.scale_by_wolfe_linesearch())
      >>> x = jnp.zeros(())
      >>> value, grad = jax.value_and_grad(loss)(x)
      >>> step, _ = opt.update(grad, opt.init(x), x, value=value, grad=grad, value_fn=loss)
      >>> print(f"{x + step:.3f}")
      3.000

    References:
      Nocedal and Wright, Numerical Optimization, 2nd edition, section 3.5.
    """
    check_range("curv_rtol", curv_rtol, 0, 1)
    check_choice("first_trial", first_trial, ("estimate", "one"))
    check_budget("max_trials", max_trials)
    return transformation(
        "scale_by_wolfe_linesearch",
        initial_state,
        search,
        needs=("params", "value", "grad", "value_fn"),
        curv_rtol=curv_rtol,
        first_trial=first_trial,
        max_trials=max_trials,
        trust_slopes=trust_slopes,
    )


def initial_state(params: PyTree, **_: object) -> ScaleByWolfeLinesearchState:
    check_params(params)
    return ScaleByWolfeLinesearchState(
        learning_rate=state_scalar(1, params),
        slope=state_scalar(0, params),
        value=state_scalar(jnp.inf, params),
        grad=zeros_like(params),
        info=initial_info(),
    )


def search(
    updates: PyTree,
    state: ScaleByWolfeLinesearchState,
    params: PyTree,
    call: Call,
    *,
    curv_rtol: float,
    first_trial: str,
    max_trials: int,
    trust_slopes: bool,
) -> tuple[PyTree, ScaleByWolfeLinesearchState]:
    dtype = working_dtype(params)
    direction = widen(updates if call.box is None else call.box.inward(params, updates))
    start = Point(scalar(0, dtype), scalar(call.value, dtype), dot(direction, call.grad))
    if first_trial == "one":
        step = jnp.where(state.info.accepted, 1, state.learning_rate)
    else:
        probe = _guess(state, start)
        step = _parabola_minimum(start, probe, value_at(call, along(params, probe, direction)))
    found = zoom(
        call, params, direction, start, call.grad, step, curv_rtol, max_trials, trust_slopes
    )
    informative = found.info.accepted | found.unfinished
    return found.updates, ScaleByWolfeLinesearchState(
        learning_rate=jnp.where(informative, found.step, 1),
        slope=jnp.where(informative, start.slope, 0),
        value=found.value,
        grad=found.grad,
        info=found.info,
    )


def _guess(state: ScaleByWolfeLinesearchState, start: Point) -> jax.Array:
    """A step that promises the decrease of the last one; at first, unit length down a gradient."""
    steepness = jnp.where(start.slope < 0, -start.slope, 1)
    like_last = state.learning_rate * jnp.clip(-state.slope / steepness, 0.1, 10)
    step = jnp.where(state.slope < 0, like_last, jax.lax.rsqrt(steepness))
    # A shorter probe would measure only the rounding error of the loss.
    return jnp.maximum(step, 4 * rounding_error(start.value) / steepness)


def _parabola_minimum(start: Point, probe: jax.Array, value: jax.Array) -> jax.Array:
    promised = -start.slope * probe
    excess = value - start.value + promised
    ratio = jnp.where(excess > 0, promised / jnp.where(excess > 0, 2 * excess, 1), 4)
    return probe * jnp.where(jnp.isfinite(value), jnp.clip(ratio, 1e-3, 1e3), 0.1)
