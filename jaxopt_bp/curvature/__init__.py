"""Solves (G + μI)·d = -g for an objective. Only this package knows how."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._checks import check_choice, check_range
from jaxopt_bp.curvature.dual import Dual
from jaxopt_bp.curvature.factorization import minima_and_sums
from jaxopt_bp.curvature.matrix_free import MatrixFree
from jaxopt_bp.curvature.plan import SOLVERS
from jaxopt_bp.curvature.primal import Primal
from jaxopt_bp.curvature.problem import Problem, on_problem, place_like
from jaxopt_bp.curvature.system import Iterate, Solver, System, advance_carefully, first_damping

__all__ = [
    "Iterate",
    "Problem",
    "Solver",
    "System",
    "advance_carefully",
    "build_system",
    "check_solver",
    "first_damping",
    "minima_and_sums",
    "on_problem",
    "place_like",
    "solve_once",
]


def check_solver(solver: str, memory_limit: Any) -> None:
    check_choice("solver", solver, SOLVERS)
    if isinstance(memory_limit, jax.Array):
        raise TypeError(
            "memory_limit must be a Python number of bytes. "
            "Under optax.inject_hyperparams, list 'memory_limit' in static_args."
        )
    check_range("memory_limit", memory_limit, 0)


def build_system(
    problem: Problem,
    decay: jax.Array | None,
    damping: jax.Array,
    precise: Any = False,
    num_samples: Any = 0,
    seed: Any = 0,
    rough: bool = False,
) -> System:
    """The curvature JᵀJ + diag(decay) in the form that the problem's plan chose.

    Args:
      problem: The objective at the parameters.
      decay: A number per coordinate, equal within each leaf, or None.
      damping: The damping that will be tried first; 0 stands for `first_damping`.
      precise: Every factorization will be a precise one.
      num_samples: If positive, how many residuals suffice to estimate the curvature.
      seed: Which residuals those are.
      rough: Use conjugate gradient, whatever the plan chose.
    """
    precise = jnp.asarray(precise)
    if rough or problem.plan.form == "cg":
        return MatrixFree(problem, decay)
    if problem.plan.form == "primal":
        return Primal(problem, decay, precise, num_samples, seed)
    return Dual(problem, decay, precise, damping)


def solve_once(
    problem: Problem,
    decay: jax.Array | None,
    damping: Any,
    pull: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The step -(JᵀJ + decay + damping)⁻¹(Jᵀu + pull), and the diagonal of JᵀJ.

    A system that is singular to the dtype's precision gets enough damping to solve it.
    """
    dtype = problem.layout.dtype
    limits = jnp.finfo(dtype)
    damping = jnp.maximum(jnp.asarray(damping, dtype), float(limits.tiny) ** 0.75)
    system = build_system(problem, decay, damping)
    ridge = jnp.maximum(damping, float(limits.eps) ** (2 / 3) * system.peak)
    if problem.plan.form != "primal":
        # No factorization would reveal that the step divides rounding errors by the shift.
        least_shift = damping + (0 if decay is None else jnp.min(decay))
        damping = jnp.where(least_shift < float(limits.eps) * system.peak, ridge, damping)

    def attempt(carry: tuple) -> tuple:
        count = carry[0]
        tried = jnp.where(count == 2, ridge, damping)
        # With decay, the m × m matrix is exact only at the damping that it was built for.
        is_stale = problem.plan.form == "dual" and decay is not None
        current = build_system(problem, decay, tried, count >= 1) if is_stale else system
        solver = current.factor(tried, count >= 1)
        step, _ = advance_carefully(problem, solver, solver.start(pull), pull, True)
        # A pivot this small is rounding where the true one is zero.
        singular = solver.pivots.failed | (solver.pivots.ratio < 100 * float(limits.eps) ** 1.5)
        usable = ~jnp.where(count == 0, solver.pivots.strained, singular)
        return count + 1, usable, step, solver.diagonal

    zero = jnp.zeros_like(problem.point)
    start = jnp.int32(0), jnp.array(False), zero, zero
    return jax.lax.while_loop(lambda carry: ~carry[1] & (carry[0] < 3), attempt, start)[2:]
