"""Minimising over one parameter at a time."""

from typing import Any

import jax
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.golden_section import check_section_options
from jaxopt_bp.optimizers.frozen import free_entries, free_leaves
from jaxopt_bp.optimizers.sweep import SweepState, initial_sweep, sweep


def coordinate_descent(
    *, initial_step: float = 1.0, tolerance: float = 1e-2, max_trials: int = 100
) -> optax.GradientTransformationExtraArgs:
    """Minimises over each parameter in turn, with the others held. One update is one sweep.

    Each search is that of `scale_by_golden_section`, in both directions, so the loss never rises
    and needs no derivative. A sweep costs about 15 evaluations for each parameter. One sweep
    solves a quadratic with a diagonal Hessian, while coupled parameters need many.

    The incoming updates matter only where they are zero for a whole leaf and `grad` is not, as
    after `optax.freeze`: that leaf is held. `optax.partition` holds it whatever the gradient.

    `update` needs `params`, `value` and `value_fn`. No option has to be static under
    `optax.inject_hyperparams`.

    Args:
      initial_step: The first trial along each parameter. Later sweeps begin at its last step.
      tolerance: The fraction of the located interval at which a search stops narrowing.
      max_trials: The most evaluations of the loss for one parameter in one sweep.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt, x = bp.coordinate_descent(), jnp.zeros(2)
      >>> step, _ = opt.update(None, opt.init(x), x, value=loss(x), value_fn=loss)
      >>> print(f"{step[0]:.2f} {step[1]:.2f}")
      -0.50 0.25

    References:
      Nocedal and Wright, Numerical Optimization, 2nd edition, section 9.3.
    """
    check_section_options(initial_step, tolerance, max_trials)
    return transformation(
        "coordinate_descent",
        initial_sweep,
        _rule,
        needs=("params", "value", "value_fn"),
        unbounded="its searches do not stop at one",
        initial_step=initial_step,
        tolerance=tolerance,
        max_trials=max_trials,
    )


def _rule(
    updates: PyTree, state: SweepState, params: PyTree, call: Call, **options: Any
) -> tuple[PyTree, SweepState]:
    trials = state.next_trials
    free = free_entries(free_leaves(params, updates, call.grad), params)
    axis = lambda index: free * jax.nn.one_hot(index, trials.size, dtype=trials.dtype)
    return sweep(axis, state, params, call, **options)
