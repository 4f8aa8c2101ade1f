"""Preconditioned conjugate gradient on Jacobian products, for systems too large to form.

It supports any shift and any mask. Its leverages are estimates, and it has no determinant.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxopt_bp.curvature.linearize import LinearModel
from jaxopt_bp.curvature.solvers.contract import Factor, Iterate, Pivots, System
from jaxopt_bp.curvature.structure.jacobian import Jacobian
from jaxopt_bp.curvature.structure.rows import Outer, Rows, squared_columns

# An inexact solve serves a step as well as an exact one, since the next step mends its error.
_INEXACT_TOLERANCE = 0.1
_INEXACT_ITERATIONS = 20
# Where a product is costly, even a precise solve has to end.
_PRECISE_ITERATIONS = 200
_NUM_PROBES = 8


class ConjugateGradient(System):
    """Preconditions each dense layer by (Σ aaᵀ) ⊗ (Σ ssᵀ), and other leaves by the diagonal."""

    def __init__(self, model: LinearModel) -> None:
        self._model, self._layers = model, model.plan.preconditioned
        self.diagonal, moments = model.devices.total(map(self._statistics, model.jacobians))
        diagonals = model.layout.split(self.diagonal)
        self._bases = {
            place: _kronecker_basis(inputs, sensitivities, jnp.sum(diagonals[place]))
            for place, (inputs, sensitivities) in zip(self._layers, moments, strict=True)
        }

    def factor(self, shift: jax.Array, free: Any = None, precise: Any = False) -> Factor:
        precise = self._model.plan.exact_cg or precise
        return _IterativeFactor(self._model, shift, free, self._preconditioner(shift), precise)

    def _preconditioner(self, shift: jax.Array) -> Callable[[jax.Array], jax.Array]:
        split = self._model.layout.split
        shifts, diagonals = split(shift), split(self.diagonal)

        def one(place: int, piece: jax.Array) -> jax.Array:
            if place not in self._bases:
                return piece / (diagonals[place] + shifts[place])
            left, right, spectrum = self._bases[place]
            least = jnp.min(shifts[place])
            # Keeps a row with a far larger shift, such as a decaying bias, from spoiling the rest.
            largest = jnp.max(spectrum)
            shrink = jnp.sqrt((least + largest) / (shifts[place] + largest))
            rotated = left.T @ (shrink * piece) @ right
            return shrink * (left @ (rotated / (spectrum + least)) @ right.T)

        return lambda vector: jnp.concatenate(
            [one(place, piece).ravel() for place, piece in enumerate(split(vector))]
        )

    def _statistics(self, jacobian: Jacobian) -> tuple[jax.Array, list]:
        """The diagonal of JᵀJ, and the second moments of each layer's two factors."""

        def of_rows(rows: Rows) -> tuple[jax.Array, list]:
            rows = self._model.in_own_units(rows)
            layers = [part for place in self._layers if isinstance(part := rows[place], Outer)]
            moment = lambda factor: jax.lax.collapse(factor, 1) @ jax.lax.collapse(factor, 1).T
            return squared_columns(rows), [tuple(map(moment, layer[:2])) for layer in layers]

        if jacobian.plan.rows_fit:
            return jacobian.sum_chunks(of_rows)

        # Even one example's rows are too large, so estimate the diagonal as E[(Jᵀ·signs)²].
        def probe(key: jax.Array) -> jax.Array:
            signs = jax.random.rademacher(key, jacobian.outputs.shape, self._model.layout.dtype)
            return (jacobian.vjp(signs) / self._model.column_unit) ** 2

        keys = jax.random.split(jax.random.key(0), _NUM_PROBES)
        diagonal = jnp.mean(jax.lax.map(probe, keys), 0)
        shapes = [self._model.layout.parts[place].shape for place in self._layers]
        return diagonal, [
            tuple(jnp.zeros((d, d), diagonal.dtype) for d in shape) for shape in shapes
        ]


class _IterativeFactor(Factor):
    is_iterative = True

    def __init__(
        self, model: LinearModel, shift: jax.Array, free: Any, precondition: Callable, precise: Any
    ) -> None:
        super().__init__(model, shift, free)
        self._precondition, self.precise = precondition, precise
        one = jnp.ones((), shift.dtype)
        self.pivots = Pivots(one, 0 * one)

    def advance(
        self, iterate: Iterate, linear: jax.Array | None, share: Any = 0
    ) -> tuple[jax.Array, Any]:
        return self._newton(iterate, self.model.vjp(iterate.residuals), linear)

    def leverages(self) -> jax.Array:
        def probe(key: jax.Array) -> jax.Array:
            signs = self.masked(jax.random.rademacher(key, self.shift.shape, self.shift.dtype))
            return signs * self._divide(self.masked(self.model.normal_product(signs)))

        return jnp.mean(jax.lax.map(probe, jax.random.split(jax.random.key(0), _NUM_PROBES)), 0)

    def log_determinant(self) -> jax.Array:
        return jnp.full((), jnp.nan, self.shift.dtype)

    def _divide(self, vector: jax.Array) -> jax.Array:
        model, limits = self.model, jnp.finfo(vector.dtype)
        most = 10 * min(model.layout.size, sum(model.lengths)) + 10
        most = most if model.plan.exact_cg else _PRECISE_ITERATIONS
        # Unit length keeps the squared norms inside conjugate gradient from underflowing.
        size = jnp.maximum(jnp.max(jnp.abs(vector)), limits.tiny)
        solution, _ = cg(
            lambda vector: self.masked(model.normal_product(vector) + self.shift * vector),
            vector / size,
            M=lambda vector: self.masked(self._precondition(vector)),
            tol=jnp.where(self.precise, 10 * limits.eps, _INEXACT_TOLERANCE),  # pyright: ignore
            maxiter=jnp.where(self.precise, most, _INEXACT_ITERATIONS),
        )
        return size * solution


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
