"""Gauss-Newton, as a method and as a preconditioner."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report, StepInfo
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature import (
    LinearModel,
    SolverState,
    System,
    initial_solver_state,
    retry,
    solver_options,
)
from jaxopt_bp.optimizers import convergence
from jaxopt_bp.optimizers.active_set import Face, Pins, no_pins
from jaxopt_bp.optimizers.corrections import Trial, evaluate
from jaxopt_bp.optimizers.least_squares import (
    FORMAT_VERSION,
    Regularization,
    initial_info,
    on_linear_model,
    read_regularization,
    unmoved_info,
)

_MOST_HALVINGS = 60


class GaussNewtonState(NamedTuple):
    """The state of `gauss_newton`.

    Attributes:
      version: The checkpoint format.
      learning_rate: The share of the full step that was last tried.
      info: What the last update found.
    """

    version: jax.Array
    learning_rate: jax.Array
    info: StepInfo

    def report(self) -> Report:
        return Report(
            searches=True,
            rejected=~self.info.accepted,
            learning_rate=self.learning_rate,
            regularized=self.info.regularized,
            info=self.info,
        )


def gauss_newton(
    *,
    safeguard: bool = True,
    solver: str = "auto",
    memory_limit: float | None = None,
    hardware: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Gauss-Newton: solves JᵀJ·d = -Jᵀr, and so a linear least-squares problem in one step.

    It stands in a chain as `levenberg_marquardt` does, takes the same keywords, and is the worse
    choice for a network. Where JᵀJ is singular it takes a step close to the shortest solution.
    Under `optax.inject_hyperparams`, a `memory_limit` belongs in `static_args`.

    Args:
      safeguard: Halve the step until the loss falls, and then try three slightly damped ones. If
        it never does, the update is zero and `state.info.accepted` is False. Without this, any
        step with a finite loss is taken.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.
      hardware: As in `levenberg_marquardt`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = bp.squared_error(lambda w, row: w[0] * row[0] + w[1] - row[1])
      >>> opt, w = bp.gauss_newton(), jnp.zeros(2)
      >>> step, _ = opt.update(None, opt.init(w), w, value_fn=loss, data=([0, 1, 2], [1, 2, 4]))
      >>> print(f"{step[0]:.3f} {step[1]:.3f}")
      1.500 0.833
    """
    options = {"safeguard": safeguard, **solver_options(solver, memory_limit, hardware)}
    return transformation("gauss_newton", _init, _rule, needs=("params", "value_fn"), **options)


def scale_by_gauss_newton(
    damping: Any = 0.0,
    *,
    solver: str = "auto",
    memory_limit: float | None = None,
    hardware: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies incoming updates by (2JᵀJ + 2μI)⁻¹, the inverse Gauss-Newton Hessian of the loss.

    Like Optax's `scale_by_*` pieces it keeps the sign, so follow it with `optax.scale(-1)` or a
    learning rate, and perhaps a line search. `update` takes the keywords of `levenberg_marquardt`.

    Args:
      damping: μ. Where the matrix is singular to the dtype's precision, more is added.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.
      hardware: As in `levenberg_marquardt`.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss, w = bp.squared_error(lambda w: jnp.array([1.0, 100.0]) * (w - 3)), jnp.zeros(2)
      >>> opt = optax.chain(bp.scale_by_gauss_newton(), optax.scale(-0.5))
      >>> step, _ = opt.update(jax.grad(loss)(w), opt.init(w), w, value_fn=loss)
      >>> print(f"{step[0]:.3f} {step[1]:.3f}")
      1.500 1.500
    """
    check_range("damping", damping, 0, closed=True)
    return transformation(
        "scale_by_gauss_newton",
        _init_nothing,
        _precondition,
        needs=("params", "value_fn"),
        unbounded="it gives a direction, and not the step",
        damping=damping,
        **solver_options(solver, memory_limit, hardware),
    )


def _init(params: PyTree, **_: Any) -> GaussNewtonState:
    info = initial_info(params)
    return GaussNewtonState(jnp.int32(FORMAT_VERSION), jnp.ones_like(info.loss), info)


def _init_nothing(params: PyTree, **_: Any) -> optax.EmptyState:
    return optax.EmptyState()


class _Search(NamedTuple):
    """The first check of the convergence test is the plain step, and the others are fallbacks."""

    course: convergence.Course
    solver: SolverState
    best: Any
    trials: Any = None
    rate: Any = None
    pins: Pins | None = None


def _rule(
    updates: PyTree, state: Any, params: PyTree, call: Call, *, safeguard: Any, **how: Any
) -> tuple[PyTree, GaussNewtonState]:
    operands = updates, call.grad, safeguard, call.hints.wanted
    return on_linear_model("gauss_newton", _step, params, call, operands, **how)


def _step(
    model: LinearModel, updates: PyTree, grad: PyTree, safeguard: Any, wanted: Any
) -> tuple[PyTree, Any]:
    regularization = read_regularization(model, updates, grad)
    is_taken = lambda gain: jnp.isfinite(gain) & ((gain > 0) | jnp.logical_not(safeguard))

    def attempt(system: System, search: _Search) -> _Search:
        test, check = (
            convergence.ConvergenceTest(model, regularization, system),
            search.course.phase,
        )
        shift = regularization.shift(system.supported(test.damping(check)))
        face = Face(model, regularization, search.pins)
        factor = system.factor(shift, face.free, search.solver.precise)
        direction = face.solve(factor, regularization.linear)
        predicted = -(regularization.gradient(model) @ direction) - face.forgone(factor, direction)
        usable = convergence.is_usable(factor.pivots, check)
        usable &= factor.precise | ~factor.pivots.ill_conditioned
        is_again, pins = (False, None) if search.pins is None else face.after(direction, usable)
        usable &= jnp.logical_not(is_again)

        def halve(carry: tuple) -> tuple:
            count, rate = carry[0] + 1, carry[1] / 2
            return count, rate, evaluate(model, regularization, rate * direction)[0]

        def goes_on(carry: tuple) -> jax.Array:
            count, rate, trial = carry
            is_promising = (count == 0) | (rate * predicted > test.rounding)
            return usable & ~is_taken(trial.gain) & is_promising & (count < _MOST_HALVINGS)

        untried = search.best._replace(gain=jnp.full_like(predicted, jnp.nan))
        count, rate, trial = jax.lax.while_loop(
            goes_on, halve, (jnp.int32(0), jnp.full_like(predicted, 2), untried)
        )
        change = jnp.where(is_taken(trial.gain), jnp.abs(trial.gain), 0)
        best = optax.tree.where(change > jnp.abs(search.best.gain), trial, search.best)
        course, solver = test.after(search.course, search.solver, factor, predicted, change)
        after = _Search(course, solver, best, search.trials + count, jnp.minimum(rate, 1), pins)
        return optax.tree.where(is_again, search._replace(pins=pins), after)

    info, one = unmoved_info(model, regularization), jnp.ones((), model.layout.dtype)
    unmoved = Trial(jnp.zeros_like(model.point), model.loss, 0 * one)
    search = _Search(
        convergence.begin(0, info.finite & wanted),
        initial_solver_state(one.dtype),
        unmoved,
        jnp.int32(0),
        one,
        no_pins(model),
    )
    search = _repeat(model, attempt, search)
    info = convergence.concluded(info, model, search.best, search.trials, search.course)
    return model.to_step(search.best.step), GaussNewtonState(
        jnp.int32(FORMAT_VERSION), search.rate, info
    )


def _repeat(model: LinearModel, attempt: Callable, search: _Search) -> _Search:
    attempts_on = lambda system: functools.partial(attempt, system)
    return retry(model, attempts_on, lambda search: search.course.goes_on, search)


def _precondition(
    updates: PyTree, state: Any, params: PyTree, call: Call, *, damping: Any, **how: Any
) -> tuple[PyTree, optax.EmptyState]:
    operands = updates, damping
    return on_linear_model("scale_by_gauss_newton", _divide, params, call, operands, **how)


def _divide(model: LinearModel, updates: PyTree, damping: Any) -> tuple[PyTree, optax.EmptyState]:
    dtype = model.layout.dtype
    given = model.from_shift(jnp.real(damping).astype(dtype))
    given = given if model.decay is None else given + model.decay
    nothing = optax.tree.zeros_like(model.residuals)

    def attempt(system: System, search: _Search) -> _Search:
        check = search.course.phase
        least = convergence.ConvergenceTest(model, Regularization(None, None), system).damping(
            check
        )
        shift = jnp.maximum(given, system.supported(least))
        factor = system.factor(shift, None, search.solver.precise)
        repeats = factor.pivots.ill_conditioned & jnp.logical_not(factor.precise)
        usable = convergence.is_usable(factor.pivots, check)
        if model.plan.form in ("dual", "cg"):
            # No pivot of these forms reveals that the step divides rounding errors by the shift.
            usable &= jnp.all(shift >= float(jnp.finfo(dtype).eps) * system.diagonal)
        phase = jnp.where(repeats, check, jnp.where(usable | (check > 0), convergence.MOVES_ON, 1))
        solver = search.solver._replace(precise=search.solver.precise | repeats)
        step = factor.solve(nothing, model.from_gradient(updates))
        return _Search(search.course._replace(phase=phase), solver, step)

    course = convergence.begin(0, jnp.array(True))
    search = _Search(course, initial_solver_state(dtype), jnp.zeros_like(model.point))
    return model.to_step(-_repeat(model, attempt, search).best), optax.EmptyState()
