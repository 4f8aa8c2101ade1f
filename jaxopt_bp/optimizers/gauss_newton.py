"""Gauss-Newton, as a method and as a preconditioner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature import Problem, check_solver, on_problem, solve_once
from jaxopt_bp.optimizers.least_squares import (
    StepInfo,
    gauge,
    initial_info,
    is_finite,
    read_forces,
)

_MOST_HALVINGS = 40


class GaussNewtonState(NamedTuple):
    """The state of `gauss_newton`: the share of the full step last tried, and what it found."""

    learning_rate: jax.Array
    info: StepInfo


def gauss_newton(
    *, safeguard: bool = True, solver: str = "auto", memory_limit: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Gauss-Newton: solves JᵀJ·d = -Jᵀr, and so a linear least-squares problem in one step.

    It stands in a chain as `levenberg_marquardt` does, takes the same keywords, and is the worse
    choice for a network. Where JᵀJ is singular it takes a step close to the shortest solution.
    Under `optax.inject_hyperparams`, a `memory_limit` belongs in `static_args`.

    Args:
      safeguard: Halve the step until the loss falls. If it never does, the update is zero and
        `state.info.accepted` is False. Without this, any step with a finite loss is taken.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = bp.squared_error(lambda w, row: w[0] * row[0] + w[1] - row[1])
      >>> opt, w = bp.gauss_newton(), jnp.zeros(2)
      >>> step, _ = opt.update(None, opt.init(w), w, value_fn=loss, data=([0, 1, 2], [1, 2, 4]))
      >>> print(f"{step[0]:.3f} {step[1]:.3f}")
      1.500 0.833
    """
    check_solver(solver, memory_limit)
    options = {"safeguard": safeguard, "solver": solver, "memory_limit": memory_limit}
    return transformation("gauss_newton", _init, _rule, needs=("params", "value_fn"), **options)


def scale_by_gauss_newton(
    damping: Any = 0.0, *, solver: str = "auto", memory_limit: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """Multiplies incoming updates by (2JᵀJ + 2μI)⁻¹, the inverse Gauss-Newton Hessian of the loss.

    Like Optax's `scale_by_*` pieces it keeps the sign, so follow it with `optax.scale(-1)` or a
    learning rate, and perhaps a line search. `update` takes the keywords of `levenberg_marquardt`.

    Args:
      damping: μ. Where the matrix is singular to the dtype's precision, more is added.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss, w = bp.squared_error(lambda w: jnp.array([1.0, 100.0]) * (w - 3)), jnp.zeros(2)
      >>> opt = optax.chain(bp.scale_by_gauss_newton(), optax.scale(-0.5))
      >>> step, _ = opt.update(jax.grad(loss)(w), opt.init(w), w, value_fn=loss)
      >>> print(f"{step[0]:.3f} {step[1]:.3f}")
      1.500 1.500
    """
    check_range("damping", damping, 0, closed=True)
    check_solver(solver, memory_limit)
    return transformation(
        "scale_by_gauss_newton",
        _init_nothing,
        _precondition,
        needs=("params", "value_fn"),
        damping=damping,
        solver=solver,
        memory_limit=memory_limit,
    )


def _init(params: PyTree, **_: Any) -> GaussNewtonState:
    info = initial_info(params)
    return GaussNewtonState(jnp.ones_like(info.loss), info)


def _init_nothing(params: PyTree, **_: Any) -> optax.EmptyState:
    return optax.EmptyState()


def _rule(
    updates: PyTree, state: Any, params: PyTree, call: Call, *, safeguard: Any, **how: Any
) -> tuple[PyTree, GaussNewtonState]:
    return on_problem("gauss_newton", _step, params, call, (updates, call.grad, safeguard), **how)


def _step(problem: Problem, updates: PyTree, grad: PyTree, safeguard: Any) -> tuple[PyTree, Any]:
    forces = read_forces(problem, updates, grad)
    direction, diagonal = solve_once(problem, forces.decay, 0.0, forces.pull)
    direction, finite = forces.confine(direction), is_finite(problem, forces)
    slope = -2 * (forces.gradient(problem) @ direction)
    noise, at_minimum, _ = gauge(problem, forces, diagonal)

    def halve(carry: tuple) -> tuple:
        attempts, rate, _, _ = carry
        loss, _ = problem.evaluate(rate / 2 * direction)
        falls = forces.merit(loss, rate / 2 * direction) < problem.loss
        return (
            attempts + 1,
            rate / 2,
            loss,
            jnp.isfinite(loss) & (falls | jnp.logical_not(safeguard)),
        )

    def goes_on(carry: tuple) -> jax.Array:
        attempts, rate, _, accepted = carry
        promising = (attempts == 0) | (rate * slope > noise)
        return finite & ~accepted & promising & (attempts < _MOST_HALVINGS)

    start = jnp.int32(0), jnp.array(2, direction.dtype), problem.loss, jnp.array(False)
    attempts, rate, loss, accepted = jax.lax.while_loop(goes_on, halve, start)
    accepted &= jnp.all(jnp.isfinite(direction))
    loss = jnp.nan_to_num(jnp.where(accepted, loss, problem.loss), nan=jnp.inf, posinf=jnp.inf)
    info = StepInfo(loss.astype(rate.dtype), accepted, attempts, ~accepted, at_minimum, finite)
    return problem.to_tree(jnp.where(accepted, rate * direction, 0)), GaussNewtonState(rate, info)


def _precondition(
    updates: PyTree, state: Any, params: PyTree, call: Call, *, damping: Any, **how: Any
) -> tuple[PyTree, optax.EmptyState]:
    def solve(problem: Problem, updates: PyTree, damping: Any) -> tuple[PyTree, Any]:
        pull = problem.to_vector(updates) / 2
        step, _ = solve_once(problem.without_residuals(), problem.decay, damping, pull)
        return problem.to_tree(-step), optax.EmptyState()

    return on_problem("scale_by_gauss_newton", solve, params, call, (updates, damping), **how)
