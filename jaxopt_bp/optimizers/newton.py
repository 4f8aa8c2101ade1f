"""Newton's method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_choice
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, ravel_real
from jaxopt_bp.linesearch.common import (
    SearchInfo,
    check_budget,
    check_params,
    initial_info,
    state_scalar,
)
from jaxopt_bp.linesearch.derivatives import second_order
from jaxopt_bp.linesearch.vectors import cast_like, dot, moves, norm, size, widen, zero_unless
from jaxopt_bp.linesearch.zoom import Point, zoom
from jaxopt_bp.optimizers.dense_hessian import check_memory, dense_hessian
from jaxopt_bp.optimizers.frozen import free_entries, free_leaves, masked
from jaxopt_bp.optimizers.newton_steps import dense_direction, truncated_direction

_DENSE_UP_TO = 64
_PURE_DENSE_UP_TO = 2000  # Pure Newton solves to full accuracy, where iterating saves less.


class NewtonState(NamedTuple):
    """State of `newton`.

    Attributes:
      learning_rate: The fraction of the last direction that was taken; 0 after a rejection.
      radius: The limit on the length of the next direction, or 0 for none.
      gradient_norm: The norm of the gradient at the last update.
      info: Whether a step was taken, and the number of trials.
    """

    learning_rate: jax.Array
    radius: jax.Array
    gradient_norm: jax.Array
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report(learning_rate=self.learning_rate)


def newton(
    *,
    safeguard: bool = True,
    solver: str = "auto",
    max_trials: int = 20,
    memory_limit: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Steps by −A⁻¹g, for the Hessian A of `value_fn` and the incoming gradient g.

    By default it only goes downhill. Where A is singular or indefinite it follows the negative
    curvature, also from a saddle at which g is zero, and a line search checks every step,
    beginning with the full one. If no trial improved, the update is zero and
    `state.info.accepted` is False.

    Under `optax.MultiSteps`, A and the search would see the last batch alone, so `fit` refuses it.

    A leaf that `optax.freeze` has frozen earlier in a chain is left out of A, unless its gradient
    is zero anyway. `optax.partition` holds it whatever the gradient.

    `update` needs `params` and `value_fn`. Under `optax.inject_hyperparams`, list `memory_limit`
    in `static_args` if you give it.

    Args:
      safeguard: False gives pure Newton-Raphson, which seeks any stationary point and may go
        uphill. Its update is zero only if the step is not finite, as when A is singular.
      solver: `"dense"` factors A. `"cg"` never forms it: it iterates on Hessian-vector products,
        more precisely as the minimum nears (Newton-CG). `"auto"` is dense for up to 64
        parameters, or 2,000 without the safeguard.
      max_trials: The most steps to try in one update.
      memory_limit: Bytes for the dense solver, 2 GiB by default. `init` refuses parameters that
        need more.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt, x = bp.newton(), jnp.array([0.5, 0.5])
      >>> step, _ = opt.update(jax.grad(loss)(x), opt.init(x), x, value_fn=loss)
      >>> x += step
      >>> print(f"{x[0]:.3f} {x[1]:.3f}")
      -1.000 0.500

    References:
      Nocedal and Wright, Numerical Optimization, 2nd edition, sections 3.4 and 7.1.
    """
    check_choice("solver", solver, ("auto", "dense", "cg"))
    check_budget("max_trials", max_trials)
    return transformation(
        "newton",
        _init,
        _safeguarded_rule if safeguard else _pure_rule,
        needs=("params", "value_fn"),
        unbounded="its step need not descend once it is cut short at one",
        dense_up_to={"dense": None, "cg": 0}.get(
            solver, _DENSE_UP_TO if safeguard else _PURE_DENSE_UP_TO
        ),
        max_trials=max_trials,
        memory_limit=memory_limit,
    )


def _is_dense(params: PyTree, dense_up_to: int | None) -> bool:
    return dense_up_to is None or size(params) <= dense_up_to


def _init(
    params: PyTree, *, dense_up_to: int | None, memory_limit: int | None, **_: object
) -> NewtonState:
    check_params(params)
    if _is_dense(params, dense_up_to):
        check_memory("newton", params, memory_limit, 'Use solver="cg"')
    return NewtonState(
        state_scalar(1, params), state_scalar(0, params), state_scalar(0, params), initial_info()
    )


def _pure_rule(
    updates: PyTree,
    state: NewtonState,
    params: PyTree,
    call: Call,
    *,
    dense_up_to: int | None,
    **_: object,
) -> tuple[PyTree, NewtonState]:
    value, grad, hessian_times = second_order(call, params)
    free = free_leaves(params, updates, grad if call.grad is None else call.grad)
    gradient, unravel = ravel_real(widen(updates))
    if _is_dense(params, dense_up_to):
        hessian = dense_hessian(hessian_times, params, free_entries(free, params))
        step = jnp.linalg.solve(hessian, -gradient)
    else:
        product = lambda vector: ravel_real(masked(free, hessian_times(unravel(vector))))[0]
        tolerance = 10 * float(jnp.finfo(value.dtype).eps)
        # The stabilised form, since plain conjugate gradient needs a positive definite matrix.
        step, _info = jax.scipy.sparse.linalg.bicgstab(product, -gradient, tol=tolerance)
    updates = cast_like(unravel(step), params)
    accepted = jnp.all(jnp.isfinite(step)) & moves(params, updates)
    return zero_unless(accepted, updates), state._replace(
        learning_rate=accepted.astype(value.dtype), info=state.info._replace(accepted=accepted)
    )


def _safeguarded_rule(
    updates: PyTree,
    state: NewtonState,
    params: PyTree,
    call: Call,
    *,
    dense_up_to: int | None,
    max_trials: int,
    **_: object,
) -> tuple[PyTree, NewtonState]:
    value, grad, hessian_times = second_order(call, params)
    free = free_leaves(params, updates, grad if call.grad is None else call.grad)
    gradient = widen(cast_like(updates, params))
    gradient_norm = norm(gradient)
    radius = jnp.where(state.radius > 0, state.radius, jnp.inf)
    eps, params_norm = jnp.finfo(value.dtype).eps, norm(params)
    longest = (1 + params_norm) / eps  # A Hessian that is almost zero must not cause an overflow.
    if _is_dense(params, dense_up_to):
        vector, unravel = ravel_real(gradient)
        hessian = dense_hessian(hessian_times, params, free_entries(free, params))
        direction = unravel(dense_direction(hessian, vector, value, longest))
    else:
        gave_up = ~state.info.accepted & (state.radius == 0)
        stuck = (gradient_norm == 0) | (gave_up & (gradient_norm == state.gradient_norm))
        tolerance = _forcing_term(gradient_norm, state.gradient_norm)
        product = lambda vector: masked(free, hessian_times(masked(free, vector)))
        direction = truncated_direction(product, gradient, tolerance, radius, longest, stuck)

    direction = masked(free, direction)
    length = norm(direction)
    start = Point(jnp.zeros_like(value), value, dot(direction, grad))
    first_step = jnp.minimum(1, radius / length)
    found = zoom(call, params, direction, start, grad, first_step, 0.9, max_trials)

    accepted, distance = found.info.accepted, found.step * length
    next_radius = jnp.where(found.step < first_step, distance, jnp.maximum(radius, 2 * distance))
    # Steps lost in rounding must not limit the steps on the next batch.
    floor = jnp.sqrt(eps) * params_norm
    next_radius = jnp.where(accepted, jnp.maximum(next_radius, floor), distance)
    bounded = (accepted | found.unfinished) & jnp.isfinite(next_radius)
    return found.updates, NewtonState(
        learning_rate=jnp.where(accepted, found.step, 0),
        radius=jnp.where(bounded, next_radius, 0),
        gradient_norm=jnp.where(jnp.isfinite(gradient_norm), gradient_norm, 0),
        info=found.info,
    )


def _forcing_term(gradient_norm: jax.Array, last_norm: jax.Array) -> jax.Array:
    """Eisenstat and Walker's tolerance for the solve: tighter as the gradient falls faster."""
    ratio = jnp.where(last_norm > 0, gradient_norm / jnp.where(last_norm > 0, last_norm, 1), 1)
    return jnp.clip(0.9 * ratio**2, 1e-3, 0.5)
