"""Preconditioned conjugate gradient on Jacobian products, for systems too large to form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxopt_bp.curvature.factorization import Pivots
from jaxopt_bp.curvature.jacobian import Jacobian
from jaxopt_bp.curvature.primal import balance
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.rows import Outer, Rows, squared_columns
from jaxopt_bp.curvature.system import Iterate, Solver

# A rough solve serves a step as well as an exact one, since the next step mends its error.
_ROUGH_TOLERANCE = 0.1
_ROUGH_ITERATIONS = 20
_WIDEST_FACTOR = 4096
_NUM_PROBES = 8


class MatrixFree:
    """Preconditions each dense layer by (Σ aaᵀ) ⊗ (Σ ssᵀ), and other leaves by the diagonal."""

    sampled = False

    def __init__(self, problem: Problem, decay: jax.Array | None) -> None:
        self._problem = problem
        self._decay = jnp.zeros_like(problem.point) if decay is None else decay
        parts = problem.layout.parts
        self._layers = [
            place
            for place, part in enumerate(parts)
            if max(part.shape) <= _WIDEST_FACTOR
            and all(part.leaf in layers for layers in problem.layout.layers)
        ]
        self._diagonal, moments = problem.total(map(self._statistics, problem.jacobians))
        self.peak = jnp.max(self._diagonal)
        diagonals = problem.layout.split(self._diagonal)
        self._bases = {
            place: _kronecker_basis(inputs, sensitivities, jnp.sum(diagonals[place]))
            for place, (inputs, sensitivities) in zip(self._layers, moments, strict=True)
        }

    def factor(self, damping: jax.Array, precise: jax.Array) -> Solver:
        problem, layout = self._problem, self._problem.layout
        shift = damping + self._decay
        eps = float(jnp.finfo(layout.dtype).eps)
        exact = problem.plan.exact_cg

        def product(vector: jax.Array) -> jax.Array:
            return (
                problem.total(j.normal_product(vector) for j in problem.jacobians) + shift * vector
            )

        def solve(vector: jax.Array) -> jax.Array:
            # Unit length keeps the squared norms inside conjugate gradient from underflowing.
            size = jnp.maximum(jnp.max(jnp.abs(vector)), jnp.finfo(layout.dtype).tiny)
            solution, _ = cg(
                product,
                vector / size,
                M=self._preconditioner(shift),
                tol=10 * eps if exact else _ROUGH_TOLERANCE,
                maxiter=10 * min(layout.size, sum(problem.lengths)) + 10
                if exact
                else _ROUGH_ITERATIONS,
            )
            return size * solution

        def advance(
            iterate: Iterate, pull: jax.Array | None, is_first: Any
        ) -> tuple[jax.Array, None]:
            return iterate.step - solve(balance(problem, iterate, shift, pull, is_first)), None

        def evidence() -> tuple[jax.Array, jax.Array]:
            def probe(key: jax.Array) -> jax.Array:
                signs = jax.random.rademacher(key, shift.shape, shift.dtype)
                return signs * solve(product(signs) - shift * signs)

            keys = jax.random.split(jax.random.key(0), _NUM_PROBES)
            return jnp.mean(jax.lax.map(probe, keys), 0), jnp.full_like(damping, jnp.nan)

        return Solver(
            start=lambda pull: Iterate(jnp.zeros_like(problem.point), problem.residuals),
            advance=advance,
            diagonal=self._diagonal,
            pivots=Pivots(damping, jnp.ones_like(damping), jnp.zeros_like(damping)),
            evidence=evidence,
            is_iterative=True,
        )

    def _preconditioner(self, shift: jax.Array) -> Callable[[jax.Array], jax.Array]:
        split = self._problem.layout.split
        shifts, diagonals = split(shift), split(self._diagonal)

        def one(place: int, piece: jax.Array) -> jax.Array:
            if place not in self._bases:
                return piece / (diagonals[place] + shifts[place])
            left, right, spectrum = self._bases[place]
            least = jnp.min(shifts[place])
            # Keeps a row with a far larger shift, such as a frozen bias, from spoiling the rest.
            peak = jnp.max(spectrum)
            shrink = jnp.sqrt((least + peak) / (shifts[place] + peak))
            rotated = left.T @ (shrink * piece) @ right
            return shrink * (left @ (rotated / (spectrum + least)) @ right.T)

        return lambda vector: jnp.concatenate(
            [one(place, piece).ravel() for place, piece in enumerate(split(vector))]
        )

    def _statistics(self, jacobian: Jacobian) -> tuple[jax.Array, list]:
        """The diagonal of JᵀJ, and the second moments of each layer's two factors."""

        def of_rows(rows: Rows) -> tuple[jax.Array, list]:
            layers = [part for place in self._layers if isinstance(part := rows[place], Outer)]
            moment = lambda factor: jax.lax.collapse(factor, 1) @ jax.lax.collapse(factor, 1).T
            return squared_columns(rows), [tuple(map(moment, layer)) for layer in layers]

        if jacobian.plan.rows_fit:
            return jacobian.sum_chunks(of_rows)

        # Even one example's rows are too large, so estimate the diagonal as E[(Jᵀ·signs)²].
        def probe(key: jax.Array) -> jax.Array:
            residuals = jacobian.residuals
            return jacobian.pull(jax.random.rademacher(key, residuals.shape, residuals.dtype)) ** 2

        keys = jax.random.split(jax.random.key(0), _NUM_PROBES)
        diagonal = jnp.mean(jax.lax.map(probe, keys), 0)
        shapes = [self._problem.layout.parts[place].shape for place in self._layers]
        return diagonal, [
            tuple(jnp.zeros((d, d), diagonal.dtype) for d in shape) for shape in shapes
        ]


def _kronecker_basis(
    inputs: jax.Array, sensitivities: jax.Array, trace: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The eigenvectors of both moments, and their joint spectrum scaled to the block's `trace`."""

    def decompose(moment: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, vectors = jnp.linalg.eigh(moment)
        info = jnp.finfo(values.dtype)
        values = jnp.maximum(values, info.eps * jnp.max(values) + info.tiny**0.5)
        return values / jnp.sum(values), vectors

    (left_values, left), (right_values, right) = decompose(inputs), decompose(sensitivities)
    return left, right, trace * jnp.outer(left_values, right_values)
