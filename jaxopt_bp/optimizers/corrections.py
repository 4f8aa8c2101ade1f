"""A damped step, corrected for the curvature of the residuals with the same factorization."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp.curvature import Iterate, Problem, Solver, advance_carefully
from jaxopt_bp.optimizers.least_squares import Forces

# Correcting stops once a pass adds less than this share to the gain.
_WORTHWHILE = 0.05


class Trial(NamedTuple):
    """A step, the loss after it, and the merit that it is judged by."""

    step: jax.Array
    loss: jax.Array
    merit: jax.Array


class Outcome(NamedTuple):
    """The best trial, the uncorrected one, and whether the best is only half a step."""

    best: Trial
    plain: Trial
    halved: jax.Array


def corrected_step(
    problem: Problem, solver: Solver, pull: jax.Array | None, forces: Forces, corrections: Any
) -> Outcome:
    """Advances `solver` while the merit keeps falling.

    If that finds no descent, it aims to remove only half of the residuals: the same
    factorization serves, where a larger damping would need another.
    """

    def advance(iterate: Iterate, share: Any, is_first: Any) -> tuple[Iterate, Trial]:
        scaled_pull = None if pull is None else share * pull
        step, memory = advance_carefully(problem, solver, iterate, scaled_pull, is_first)
        loss, residuals = problem.evaluate(step)
        excess = jax.tree.map(
            lambda new, old: new - (1 - share) * old, residuals, problem.residuals
        )
        return Iterate(step, excess, memory), Trial(step, loss, forces.merit(loss, step))

    start, no = solver.start(pull), jnp.array(False)
    if isinstance(corrections, int) and corrections == 0:
        trial = advance(start, 1, True)[1]
        return Outcome(trial, trial, no)

    def correct(carry: tuple) -> tuple:
        _, count, iterate, (best, plain, halved) = carry
        share = jnp.where(halved, 0.5, 1).astype(start.step.dtype)
        iterate = optax.tree.where(count == 0, optax.tree.scale(share, start), iterate)
        is_first = (count == 0) & ~halved
        iterate, trial = advance(iterate, share, is_first)
        gain = jnp.where(count == 0, jnp.inf, best.merit - trial.merit)
        best, plain = (
            optax.tree.where(gain > 0, trial, best),
            optax.tree.where(is_first, trial, plain),
        )
        enough = _WORTHWHILE * jnp.clip(problem.loss - trial.merit, 0, trial.loss)
        goes_on = (gain > enough) & (count < corrections)
        halves = ~goes_on & ~halved & ~(best.merit < problem.loss) & (corrections > 0)
        return (
            goes_on | halves,
            jnp.where(halves, 0, count + 1),
            iterate,
            Outcome(best, plain, halved | halves),
        )

    nothing = Trial(start.step, *[jnp.full_like(problem.loss, jnp.inf)] * 2)
    carry = ~solver.pivots.failed, jnp.int32(0), start, Outcome(nothing, nothing, no)
    return jax.lax.while_loop(lambda carry: carry[0], correct, carry)[3]
