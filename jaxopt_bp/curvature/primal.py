"""The n × n system, accumulated over chunks of rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp.curvature import factorization, gram
from jaxopt_bp.curvature.jacobian import Jacobian
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.rows import Rows, expand, squared_columns
from jaxopt_bp.curvature.system import Iterate, Solver


class Primal:
    """JᵀJ + diag(decay), from about `num_samples` residuals of a long problem if that is positive.

    The gradient always takes every row, so a sample changes the path but not where it ends.
    """

    def __init__(
        self, problem: Problem, decay: jax.Array | None, precise: Any, num_samples: Any, seed: Any
    ) -> None:
        self._problem, self._seed = problem, seed
        self._decay = jnp.zeros_like(problem.point) if decay is None else decay
        share = jnp.where(num_samples > 0, num_samples / float(sum(problem.lengths)), 1)
        self._counts = [
            jnp.ceil(jnp.minimum(share, 1) * j.num_chunks).astype(jnp.int32)
            if j.kept is None and j.num_chunks > 1
            else j.num_chunks
            for j in problem.jacobians
        ]
        self._terms = list(zip(problem.jacobians, self._counts, strict=True))
        self.sampled = functools.reduce(jnp.logical_or, [c < j.num_chunks for j, c in self._terms])
        dtype, size = problem.layout.dtype, problem.layout.size
        if problem.plan.always_qr:
            self.peak = jnp.max(
                problem.total(j.sum_chunks(squared_columns) for j in problem.jacobians)
            )
        else:
            unused = lambda: jnp.zeros(size * size, dtype)
            own = jax.lax.cond(any_in_batch(precise), unused, lambda: self._accumulate(dtype))
            self._gram = problem.total([own])
            self.peak = jnp.max(factorization.diagonal(self._gram))

    def factor(self, damping: jax.Array, precise: jax.Array) -> Solver:
        problem, dtype = self._problem, self._problem.layout.dtype
        shift = damping + self._decay

        def by_cholesky(matrix: jax.Array) -> jax.Array:
            return factorization.cholesky(matrix, shift).astype(dtype)

        if problem.plan.always_qr:
            upper = self._by_qr(shift)
        else:
            upper = factorization.choose_factor(
                precise,
                lambda: by_cholesky(self._gram),
                lambda: by_cholesky(problem.total([self._accumulate(jnp.float64)])),
                lambda: self._by_qr(shift),
                dtype,
            )
        solve = factorization.solver(upper)
        pivots, diagonal = factorization.read_pivots(upper, shift)

        def advance(
            iterate: Iterate, pull: jax.Array | None, is_first: Any
        ) -> tuple[jax.Array, None]:
            excess = balance(problem, iterate, shift, pull, is_first)
            return iterate.step - solve(excess), None

        def evidence() -> tuple[jax.Array, jax.Array]:
            variances = jnp.sum(factorization.inverse_factor(upper) ** 2, 0)
            return 1 - shift * variances, factorization.log_determinant(upper, shift)

        return Solver(
            start=lambda pull: Iterate(jnp.zeros_like(problem.point), problem.residuals),
            advance=advance,
            diagonal=diagonal,
            pivots=pivots,
            evidence=evidence,
        )

    def _accumulate(self, dtype: Any) -> jax.Array:
        """This device's share of JᵀJ, flattened."""

        def one(jacobian: Jacobian, count: Any) -> jax.Array:
            def blocks(rows: Rows) -> list[list[jax.Array]]:
                rows = jax.tree.map(lambda factor: factor.astype(dtype), rows)
                return gram.gram_blocks(rows, jacobian.plan.structured)

            matrix = gram.assemble(jacobian.sum_chunks(blocks, count, self._seed))
            return matrix.ravel() * (jacobian.num_chunks / jnp.asarray(count, dtype))

        return functools.reduce(jnp.add, (one(*term) for term in self._terms))

    def _by_qr(self, shift: jax.Array) -> jax.Array:
        problem = self._problem
        upper = jnp.zeros((problem.layout.size,) * 2, shift.dtype)
        if not problem.is_divided:
            upper = jnp.diag(jnp.sqrt(shift))
        for jacobian, count in self._terms:
            weight = jnp.sqrt(jacobian.num_chunks / jnp.asarray(count, shift.dtype))

            def absorb(
                index: Any, upper: Any, jacobian: Jacobian = jacobian, weight: Any = weight
            ) -> Any:
                rows = jnp.concatenate([expand(part) for part in jacobian.chunk(index, self._seed)])
                return factorization.absorb(upper, weight * rows.T)

            upper = jax.lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), absorb, upper)
        if problem.is_divided:
            upper = factorization.absorb(jnp.diag(jnp.sqrt(shift)), problem.gather(upper))
        return upper.ravel()


def balance(
    problem: Problem, iterate: Iterate, shift: jax.Array, pull: jax.Array | None, is_first: Any
) -> jax.Array:
    """F(s) of `Solver`, for an iteration that starts from the zero step."""
    gradient = problem.gradient
    if is_first is not True:
        later = lambda: problem.pull(iterate.residuals) + shift * iterate.step
        gradient = jax.lax.cond(is_first, lambda: problem.gradient, later)
    return gradient if pull is None else gradient + pull
