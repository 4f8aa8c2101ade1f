"""The n × n system, accumulated over chunks of rows. It supports any shift and any mask."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp.curvature.linearize import LinearModel
from jaxopt_bp.curvature.solvers import triangular
from jaxopt_bp.curvature.solvers.contract import Factor, System, read_pivots
from jaxopt_bp.curvature.structure import gram
from jaxopt_bp.curvature.structure.jacobian import Jacobian
from jaxopt_bp.curvature.structure.rows import Rows, expand


class Primal(System):
    """JᵀJ, from about `num_samples` residuals of a long problem if that is positive.

    The gradient always takes every row, so a sample changes the path but not where it ends.
    A precise system is held as the R of J = QR, or as a float64 matrix split into two float32 ones.
    """

    def __init__(self, model: LinearModel, precise: Any, num_samples: Any, seed: Any) -> None:
        self._model, self._seed, self.precise = model, seed, model.plan.always_qr or precise
        share = jnp.where(num_samples > 0, num_samples / float(sum(model.lengths)), 1)
        counts = [
            jnp.ceil(jnp.minimum(share, 1) * j.num_chunks).astype(jnp.int32)
            if j.kept is None and j.num_chunks > 1
            else j.num_chunks
            for j in model.jacobians
        ]
        self._terms = list(zip(model.jacobians, counts, strict=True))
        self.sampled = functools.reduce(operator.or_, [c < j.num_chunks for j, c in self._terms])
        dtype = model.layout.dtype

        def plain() -> tuple[jax.Array, jax.Array, Any]:
            matrix = self._accumulate(dtype)
            return matrix, triangular.diagonal(matrix), no_remainder(matrix)

        def widened() -> tuple[jax.Array, jax.Array, Any]:
            wide = self._accumulate(jnp.float64)
            # XLA may drop a conversion to float32 and back, but not this.
            rounded = jax.lax.reduce_precision(wide, exponent_bits=8, mantissa_bits=23)
            matrix = rounded.astype(dtype)
            return matrix, triangular.diagonal(matrix), (wide - rounded).astype(dtype)

        def by_qr() -> tuple[jax.Array, jax.Array, Any]:
            upper = self._triangle()
            return upper.ravel(), jnp.sum(upper**2, 0), no_remainder(upper.ravel())

        no_remainder = lambda matrix: None if dtype == jnp.float64 else jnp.zeros_like(matrix)
        self._matrix, self.diagonal, self._remainder = self._choose(plain, widened, by_qr)

    def factor(self, shift: jax.Array, free: jax.Array | None = None) -> Factor:
        def by_cholesky(matrix: jax.Array) -> jax.Array:
            if free is not None:
                matrix = jnp.where(free[:, None] & free[None], triangular.square(matrix), 0)
            return triangular.cholesky(matrix, shift).astype(shift.dtype)

        def by_qr() -> jax.Array:
            upper = triangular.square(self._matrix)
            upper = upper if free is None else jnp.where(free[None], upper, 0)
            return triangular.absorb(upper, jnp.diag(jnp.sqrt(shift))).ravel()

        upper = self._choose(
            lambda: by_cholesky(self._matrix),
            lambda: by_cholesky(
                self._matrix.astype(jnp.float64) + self._remainder.astype(jnp.float64)
            ),
            by_qr,
        )
        return _TriangularFactor(self._model, shift, free, upper, self.diagonal)

    def _choose(self, plain: Any, widened: Any, by_qr: Any) -> Any:
        if self._model.plan.always_qr:
            return by_qr()
        precisely = lambda: triangular.precisely(widened, by_qr, self._model.layout.dtype)
        return jax.lax.cond(self.precise, precisely, plain)

    def _accumulate(self, dtype: Any) -> jax.Array:
        """JᵀJ, flattened."""

        def one(jacobian: Jacobian, count: Any) -> jax.Array:
            def blocks(rows: Rows) -> list[list[jax.Array]]:
                rows = jax.tree.map(lambda x: x.astype(dtype), self._model.in_own_units(rows))
                return gram.gram_blocks(rows, jacobian.plan.structured)

            matrix = gram.assemble(jacobian.sum_chunks(blocks, count, self._seed))
            return matrix.ravel() * (jacobian.num_chunks / jnp.asarray(count, dtype))

        return self._model.devices.total(one(*term) for term in self._terms)

    def _triangle(self) -> jax.Array:
        model = self._model
        upper = jnp.zeros((model.layout.size,) * 2, model.layout.dtype)
        for jacobian, count in self._terms:
            weight = jnp.sqrt(jacobian.num_chunks / jnp.asarray(count, upper.dtype))

            def absorb(
                index: Any, upper: Any, jacobian: Jacobian = jacobian, weight: Any = weight
            ) -> Any:
                rows = model.in_own_units(jacobian.chunk(index, self._seed))
                return triangular.absorb(upper, weight * jnp.concatenate([*map(expand, rows)]).T)

            upper = jax.lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), absorb, upper)
        if model.devices.axes:
            return jnp.linalg.qr(model.devices.gather(upper), mode="r")
        return upper


class _TriangularFactor(Factor):
    """H = UᵀU, for a JᵀJ with this `diagonal`."""

    def __init__(
        self, model: LinearModel, shift: jax.Array, free: Any, upper: jax.Array, diagonal: jax.Array
    ) -> None:
        super().__init__(model, shift, free)
        self._upper, self._divider = upper, triangular.divider(upper)
        self.pivots = read_pivots(triangular.diagonal(upper) ** 2, self.masked(diagonal), shift)

    def inverse_diagonal(self) -> jax.Array:
        return self.masked(jnp.sum(triangular.inverse_factor(self._upper) ** 2, 0))

    def log_determinant(self) -> jax.Array:
        return jnp.sum(self.masked(triangular.log_pivots(self._upper, self.shift)))

    def _divide(self, vector: jax.Array) -> jax.Array:
        return self._divider(vector)
