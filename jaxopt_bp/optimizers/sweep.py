"""One line search along each of a set of directions, in turn."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, ravel_real, working_dtype
from jaxopt_bp.linesearch.common import SearchInfo, check_params, initial_info
from jaxopt_bp.linesearch.derivatives import value_at
from jaxopt_bp.linesearch.section import minimize
from jaxopt_bp.linesearch.vectors import moves, scalar, size, zero_unless


class SweepState(NamedTuple):
    """State of `coordinate_descent` and `eigenvector_descent`.

    Attributes:
      next_trials: For each direction, the step at which its next search begins, or 0 for
        `initial_step`.
      info: Whether the sweep moved, and the number of trials in all its searches.
    """

    next_trials: jax.Array
    info: SearchInfo

    def report(self) -> Report:
        return self.info.report()


def initial_sweep(params: PyTree, **_: object) -> SweepState:
    check_params(params)
    return SweepState(jnp.zeros(size(params), working_dtype(params)), initial_info())


def sweep(
    direction_at: Callable[[jax.Array], jax.Array],
    state: SweepState,
    params: PyTree,
    call: Call,
    *,
    initial_step: float,
    tolerance: float,
    max_trials: int,
) -> tuple[PyTree, SweepState]:
    """Searches along `direction_at(0)`, `direction_at(1)`, ..., given as `ravel_real` vectors.

    A direction of zeros is skipped.
    """
    vector, unravel = ravel_real(params)
    first_step = scalar(initial_step, vector.dtype)

    def search(carry: tuple, index_and_trial: tuple) -> tuple[tuple, tuple]:
        (shift, value), (index, trial) = carry, index_and_trial
        direction = direction_at(index)
        shifted = lambda step: optax.apply_updates(params, unravel(shift + step * direction))
        found = minimize(
            lambda step: value_at(call, shifted(step)),
            value,
            trial,
            first_step,
            tolerance,
            jnp.where(jnp.any(direction != 0), max_trials, 0),
            both_ways=True,
        )
        step = found.best.step
        # With no success, look closer next time, or further out if nothing showed at all.
        width = found.interval[1] - found.interval[0]
        retry = jnp.minimum(jnp.where(found.blind, 2 * width, width / 32), first_step)
        trial = jnp.where(step != 0, jnp.abs(step), retry)
        trial = jnp.maximum(trial, jnp.finfo(vector.dtype).eps * first_step)
        return (shift + step * direction, found.best.value), (trial, found.num_trials)

    (shift, _), (next_trials, counts) = jax.lax.scan(
        search,
        (jnp.zeros_like(vector), scalar(call.value, vector.dtype)),
        (jnp.arange(vector.size, dtype=jnp.int32), state.next_trials),
    )
    updates = unravel(shift)
    accepted = jnp.any(shift != 0) & moves(params, updates)
    info = SearchInfo(accepted, jnp.sum(counts, dtype=jnp.int32))
    return zero_unless(accepted, updates), SweepState(next_trials, info)
