"""Minimising along the eigenvectors of the Hessian."""

from typing import Any

import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.derivatives import second_order
from jaxopt_bp.linesearch.golden_section import check_section_options
from jaxopt_bp.optimizers.dense_hessian import check_memory, dense_hessian
from jaxopt_bp.optimizers.frozen import free_entries, free_leaves
from jaxopt_bp.optimizers.sweep import SweepState, initial_sweep, sweep


def eigenvector_descent(
    *,
    initial_step: float = 1.0,
    tolerance: float = 1e-2,
    max_trials: int = 100,
    memory_limit: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Minimises along each eigenvector of the Hessian in turn. One update is one sweep.

    In that basis a quadratic has no coupling, so one sweep solves it; on other functions each
    sweep takes a new basis. The largest eigenvalue comes first. The searches are those of
    `coordinate_descent`: they look both ways, so they leave a saddle, and the loss never rises.
    As there, the incoming updates only tell which leaves `optax.freeze` has frozen.

    `update` needs `params`, `value` and `value_fn`. Under `optax.inject_hyperparams`, list
    `memory_limit` in `static_args` if you give it.

    Args:
      initial_step: The first trial along each eigenvector in the first sweep.
      tolerance: The fraction of the located interval at which a search stops narrowing.
      max_trials: The most evaluations of the loss for one eigenvector in one sweep.
      memory_limit: Bytes for the eigendecomposition, 2 GiB by default. `init` refuses parameters
        that need more.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt, x = bp.eigenvector_descent(), jnp.zeros(2)
      >>> step, _ = opt.update(None, opt.init(x), x, value=loss(x), value_fn=loss)
      >>> print(f"{step[0]:.2f} {step[1]:.2f}")
      -1.00 0.50

    References:
      Hagan, Demuth and Beale, Neural Network Design, chapters 8 and 9.
    """
    check_section_options(initial_step, tolerance, max_trials)
    return transformation(
        "eigenvector_descent",
        _init,
        _rule,
        needs=("params", "value", "value_fn"),
        unbounded="its directions do not run along one",
        initial_step=initial_step,
        tolerance=tolerance,
        max_trials=max_trials,
        memory_limit=memory_limit,
    )


def _init(params: PyTree, *, memory_limit: int | None, **_: object) -> SweepState:
    check_memory("eigenvector_descent", params, memory_limit, "Use newton or conjugate_gradient")
    return initial_sweep(params)


def _rule(
    updates: PyTree,
    state: SweepState,
    params: PyTree,
    call: Call,
    *,
    memory_limit: int | None,
    **options: Any,
) -> tuple[PyTree, SweepState]:
    free = free_entries(free_leaves(params, updates, call.grad), params)
    hessian = dense_hessian(second_order(call, params)[2], params, free)
    _, basis = jnp.linalg.eigh(jnp.where(jnp.isfinite(hessian), hessian, 0))
    directions = jnp.where(free, basis.T[::-1], 0)
    return sweep(lambda index: directions[index], state, params, call, **options)
