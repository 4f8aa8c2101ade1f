"""Levenberg-Marquardt."""

from typing import Any

import optax

from jaxopt_bp._checks import check_choice, check_count, check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree, is_array
from jaxopt_bp.curvature import Problem, check_solver, on_problem, place_like
from jaxopt_bp.optimizers.damped_search import Settings, damped_update
from jaxopt_bp.optimizers.damped_state import LevenbergMarquardtState, initial_state
from jaxopt_bp.optimizers.damping import SCHEDULES
from jaxopt_bp.optimizers.least_squares import read_forces


def levenberg_marquardt(
    *,
    damping: str = "gain_ratio",
    initial_damping: Any = None,
    damping_factor: Any = 10.0,
    corrections: Any = 4,
    max_attempts: Any = 20,
    solver: str = "auto",
    memory_limit: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt (LM), the fastest way to fit a small or medium network closely.

    LM returns a finished step, so it needs no learning rate. Links after it alter a step that
    assumed that every parameter moves: do not follow it with `optax.freeze`. Freeze with
    `fit(trainable=...)`, or with `optax.partition` and `full_params=`. LM computes its own
    gradient; links before it act through the difference between their output and `grad=`, and
    without that keyword the incoming updates are not read.

    It solves (JᵀJ + μI)·d = -Jᵀr for the residuals r and their Jacobian J, corrects d for the
    curvature of r, and retries with a larger μ until the loss falls. If no attempt succeeds the
    update is zero and `state.info.accepted` is False.

    `update` needs `params` and `value_fn`, an objective from `squared_error`, `robust_error` or
    `cross_entropy`, with its `data` and `args`. Under `optax.inject_hyperparams`, a
    `memory_limit` belongs in `static_args`.

    Args:
      damping: "gain_ratio" follows how well the last step was predicted (Nielsen). "marquardt"
        divides μ by `damping_factor` after a success and multiplies it after a failure.
      initial_damping: The first μ. By default 1e-3·max diag(JᵀJ), or 0.01 for "marquardt".
      damping_factor: The factor of "marquardt".
      corrections: The most corrections to a step. Each reuses the factorization and costs about
        one gradient. With 0, the step is the textbook one.
      max_attempts: The most dampings that one update tries.
      solver: "auto" chooses by cost and memory. "cholesky" and "qr" factor the smaller of the
        n × n and m × m systems; "cg" forms no matrix.
      memory_limit: Bytes of working memory. By default half of the device's, or 4 GiB on a CPU.

    Examples:
      >>> import jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = bp.squared_error(lambda k, row: jnp.exp(-k * row[0]) - row[1])
      >>> t = jnp.linspace(0, 2, 9)
      >>> data, k = (t, jnp.exp(-0.7 * t)), jnp.array(3.0)
      >>> opt = bp.levenberg_marquardt()
      >>> state = opt.init(k)
      >>> for _ in range(10):
      ...     step, state = opt.update(None, state, k, value_fn=loss, data=data)
      ...     k = optax.apply_updates(k, step)
      >>> print(f"{k:.4f}")
      0.7000

    References:
      Hagan and Menhaj, Training feedforward networks with the Marquardt algorithm, 1994.
    """
    check_choice("damping", damping, SCHEDULES)
    check_range("damping_factor", damping_factor, 1)
    if initial_damping is None and damping == "marquardt":
        initial_damping = 0.01
    return transformation(
        "levenberg_marquardt",
        _init,
        _rule,
        needs=("params", "value_fn"),
        settings=Settings(damping, damping_factor, corrections, max_attempts),
        **checked_options(initial_damping, corrections, max_attempts, solver, memory_limit),
    )


def checked_options(
    initial_damping: Any, corrections: Any, max_attempts: Any, solver: str, memory_limit: Any
) -> dict[str, Any]:
    check_range("initial_damping", initial_damping, 0)
    for name, count, least in (("corrections", corrections, 0), ("max_attempts", max_attempts, 1)):
        if not is_array(count):
            check_count(name, count, least)
    check_solver(solver, memory_limit)
    return {"initial_damping": initial_damping, "solver": solver, "memory_limit": memory_limit}


def _init(params: PyTree, *, initial_damping: Any, **_: Any) -> LevenbergMarquardtState:
    return initial_state(params, initial_damping)


def _rule(
    updates: PyTree,
    state: LevenbergMarquardtState,
    params: PyTree,
    call: Call,
    *,
    settings: Settings,
    initial_damping: Any,
    **how: Any,
) -> tuple[PyTree, LevenbergMarquardtState]:
    def step(
        problem: Problem, updates: PyTree, grad: PyTree, state: Any, settings: Settings
    ) -> Any:
        forces = read_forces(problem, updates, grad)
        return damped_update(problem, forces, state, settings, call.hints)

    operands = updates, call.grad, state, settings
    updates, state = on_problem("levenberg_marquardt", step, params, call, operands, **how)
    return updates, state._replace(last_step=place_like(state.last_step, params))
