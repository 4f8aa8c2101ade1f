"""What the three ways to solve (JᵀJ + diag(shift))·step = -gradient have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp.curvature.factorization import Pivots
from jaxopt_bp.curvature.problem import Problem

type Residuals = list[jax.Array]


class Iterate(NamedTuple):
    """A step, the residuals that it leads to, and whatever else the solver carries along."""

    step: jax.Array
    residuals: Residuals
    memory: Any = None


class Solver(NamedTuple):
    """A system at one damping, ready to solve F(s) = Jᵀu(s) + shift·s + pull = 0.

    Here u(s) are the true residuals after the step s, while J stays that of the start. The first
    Newton step on F is the Levenberg-Marquardt step, and the later ones are its corrections.

    Attributes:
      start: `start(pull)` is the iterate to advance from; `pull` may be None.
      advance: `advance(iterate, pull, is_first)` returns the next step and memory.
      diagonal: The diagonal of JᵀJ.
      pivots: What the factorization says about the system.
      evidence: `evidence()` returns the diagonal of (JᵀJ + D)⁻¹JᵀJ for D = diag(shift), exact in
        its sum over each leaf, and log det(I + D⁻¹JᵀJ), or NaN where that is unknown.
      is_iterative: It forms no matrix.
    """

    start: Callable[[jax.Array | None], Iterate]
    advance: Callable[[Iterate, jax.Array | None, Any], tuple[jax.Array, Any]]
    diagonal: jax.Array
    pivots: Pivots
    evidence: Callable[[], tuple[jax.Array, jax.Array]]
    is_iterative: bool = False


def advance_carefully(
    problem: Problem, solver: Solver, iterate: Iterate, pull: jax.Array | None, is_first: Any
) -> tuple[jax.Array, Any]:
    """`solver.advance`, and where the system is strained, once more on what that leaves over.

    Rounding in Jᵀu is magnified by the square of the condition number. The second pass sees only
    the small remainder of u, which makes the result as accurate as a solve by QR.
    """
    if solver.is_iterative:
        return solver.advance(iterate, pull, is_first)
    passes = 1 + any_in_batch(solver.pivots.strained).astype(jnp.int32)

    def one_pass(index: jax.Array, iterate: Iterate) -> Iterate:
        step, memory = solver.advance(iterate, pull, is_first & (index == 0))
        predicted = lambda: problem.predict(iterate.residuals, step - iterate.step)
        residuals = jax.lax.cond(index + 1 < passes, predicted, lambda: iterate.residuals)
        return Iterate(step, residuals, memory)

    step, _, memory = jax.lax.fori_loop(jnp.int32(0), passes, one_pass, iterate)
    return step, memory


class System(Protocol):
    """The curvature of a problem, computed once and solved with at any damping.

    Attributes:
      peak: The largest diagonal entry of JᵀJ; unknown if the system was built as precise.
      sampled: The curvature was estimated from some of the rows.
    """

    peak: jax.Array
    sampled: Any

    def factor(self, damping: jax.Array, precise: jax.Array) -> Solver:
        """The solver for shift = damping + decay. Once `precise`, a system must stay so."""
        ...


def first_damping(peak: jax.Array) -> jax.Array:
    """Where the damping starts unless the user says otherwise."""
    return 1e-3 * peak
