"""A damped step, corrected for the curvature of the residuals with the same factorization."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp.curvature import Iterate, Problem, Solver
from jaxopt_bp.optimizers._least_squares import Forces

# Correcting stops once a pass adds less than this share to the gain.
_WORTHWHILE = 0.05


class Trial(NamedTuple):
    """The best step found, its loss, its merit, and the uncorrected step."""

    step: jax.Array
    loss: jax.Array
    merit: jax.Array
    plain_step: jax.Array


def corrected_step(
    problem: Problem,
    solver: Solver,
    pull: jax.Array | None,
    forces: Forces,
    corrections: Any,
) -> Trial:
    """Advances `solver` while the merit keeps falling."""

    def advance(iterate: Iterate, is_first: Any) -> tuple[Iterate, Trial]:
        step, memory = solver.advance(iterate, pull, is_first)
        loss, residuals = problem.evaluate(step)
        merit = forces.merit(loss, step)
        return Iterate(step, residuals, memory), Trial(step, loss, merit, step)

    start = solver.start(pull)
    if isinstance(corrections, int) and corrections == 0:
        return advance(start, True)[1]

    def correct(carry: tuple) -> tuple:
        count, _, iterate, best = carry
        is_first = count == 0
        iterate, trial = advance(iterate, is_first)
        trial = trial._replace(plain_step=jnp.where(is_first, trial.step, best.plain_step))
        gain = best.merit - trial.merit
        enough = _WORTHWHILE * jnp.clip(problem.loss - trial.merit, 0, trial.loss)
        best = optax.tree.where(is_first | (gain > 0), trial, best)
        return count + 1, (gain > enough) & (count < corrections), iterate, best

    infinite = jnp.full_like(problem.loss, jnp.inf)
    carry = (
        jnp.int32(0),
        ~solver.pivots.failed,
        start,
        Trial(start.step, infinite, infinite, start.step),
    )
    return jax.lax.while_loop(lambda carry: carry[1], correct, carry)[3]
