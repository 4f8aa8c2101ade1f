"""The n × n system, accumulated over chunks of rows. It supports any shift and any mask."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import any_in_batch, rarely, sum_over
from jaxopt_bp.curvature.linearize import LinearModel
from jaxopt_bp.curvature.solvers import triangular
from jaxopt_bp.curvature.solvers.contract import Factor, System, read_pivots
from jaxopt_bp.curvature.structure import gram
from jaxopt_bp.curvature.structure.jacobian import Jacobian
from jaxopt_bp.curvature.structure.rows import Rows, expand, side_by_side


class Primal(System):
    """JᵀJ, from about `num_samples` residuals of a long problem if that is positive.

    The gradient always takes every row, so a sample changes the path but not where it ends.
    It is held as a matrix, as a float64 one split into two float32 ones, or as the R of J = QR.
    """

    def __init__(self, model: LinearModel, precise: Any, num_samples: Any, seed: Any) -> None:
        self._model, self._seed, dtype = model, seed, model.layout.dtype
        if model.plan.precision == "float64 if needed":
            self.can_be_precise = any_in_batch(precise)
        share = jnp.where(num_samples > 0, num_samples / float(sum(model.lengths)), 1)
        counts = [
            jnp.ceil(jnp.minimum(share, 1) * j.num_chunks).astype(jnp.int32)
            if j.plan.sampled
            else j.num_active
            for j in model.jacobians
        ]
        self._terms = list(zip(model.jacobians, counts, strict=True))
        lacks_rows = [count < j.num_chunks for j, count in self._terms if j.plan.sampled]
        self.sampled = functools.reduce(operator.or_, lacks_rows, False)
        self._work = 1 if self.sampled is False else jnp.minimum(share, 1)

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
            upper = triangle_of(model, counts, seed)
            return upper.ravel(), jnp.sum(upper**2, 0), no_remainder(upper.ravel())

        no_remainder = lambda x: jnp.zeros_like(x) if "float64" in model.plan.precision else None
        self._matrix, self.diagonal, self._remainder = self._as_held(plain, widened, by_qr)

    def factor(self, shift: jax.Array, free: Any = None, precise: Any = False) -> Factor:
        def masked(matrix: jax.Array) -> jax.Array:
            if free is None:
                return matrix
            return jnp.where(free[:, None] & free[None], triangular.square(matrix), 0).ravel()

        def widened() -> jax.Array:
            wide = self._matrix.astype(jnp.float64) + self._remainder.astype(jnp.float64)
            return triangular.cholesky(masked(wide), shift).astype(shift.dtype)

        def by_qr() -> jax.Array:
            upper = free_columns(triangular.square(self._matrix))
            return triangular.absorb(upper, jnp.diag(jnp.sqrt(shift))).ravel()

        def twice() -> jax.Array:
            gram_of = lambda root: self._accumulate(shift.dtype, free_columns(root))
            return triangular.cholesky_twice(masked(self._matrix), shift, gram_of)

        free_columns = lambda matrix: matrix if free is None else jnp.where(free[None], matrix, 0)
        plain = lambda: triangular.cholesky(masked(self._matrix), shift)
        if self._model.plan.precision == "second pass":
            upper = rarely(jnp.asarray(precise), twice, plain)
        else:
            upper, precise = self._as_held(plain, widened, by_qr), self.can_be_precise
        factor = _TriangularFactor(self._model, shift, free, upper, self.diagonal)
        factor.precise, factor.work = precise, self._work
        return factor

    def _as_held(self, plain: Any, widened: Any, by_qr: Any) -> Any:
        """Runs the one that goes with the way in which this system is held."""
        in_float64 = lambda: triangular.in_float64(widened, by_qr)
        match self._model.plan.precision:
            case "qr":
                return by_qr()
            case "float64":
                return in_float64()
            case "float64 if needed":
                return jax.lax.cond(self.can_be_precise, in_float64, plain)
        return plain()

    def _accumulate(self, dtype: Any, root: jax.Array | None = None) -> jax.Array:
        """JᵀJ, or root·JᵀJ·rootᵀ, flattened."""

        def of_terms(jacobians: list[Jacobian], count: Any) -> jax.Array:
            def blocks(index: Any) -> list[list[jax.Array]]:
                chunks = [self._model.in_own_units(j.chunk(index, self._seed)) for j in jacobians]
                rows: Rows = jax.tree.map(lambda x: x.astype(dtype), side_by_side(chunks))
                if root is not None:
                    rows = [(root @ jnp.concatenate([*map(expand, rows)]))[:, None]]
                return gram.gram_blocks(rows, any(j.plan.structured for j in jacobians))

            first = jacobians[0]
            matrix = gram.assemble(blocks(0) if first.num_chunks == 1 else sum_over(blocks, count))
            return matrix.ravel() * (first.num_active / jnp.asarray(count, dtype))

        # A portion of a boundary is too short to pay for a matrix of its own.
        portioned = [jacobian for jacobian, _ in self._terms if jacobian.plan.portions]
        sets = [
            ([jacobian], count) for jacobian, count in self._terms if not jacobian.plan.portions
        ]
        sets += [(portioned, portioned[0].num_active)] if portioned else []
        return self._model.devices.total(of_terms(*each) for each in sets)


def triangle_of(model: LinearModel, counts: list[Any], seed: Any = 0) -> jax.Array:
    """The R of J = QR, from so many chunks of each of the model's Jacobians."""
    upper = jnp.zeros((model.layout.size,) * 2, model.layout.dtype)
    for jacobian, count in zip(model.jacobians, counts, strict=True):
        weight = jnp.sqrt(jacobian.num_active / jnp.asarray(count, upper.dtype))

        def absorb(
            index: Any, upper: Any, jacobian: Jacobian = jacobian, weight: Any = weight
        ) -> Any:
            rows = model.in_own_units(jacobian.chunk(index, seed))
            return triangular.absorb(upper, weight * jnp.concatenate([*map(expand, rows)]).T)

        upper = jax.lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), absorb, upper)
    if model.devices.axes:
        return jnp.linalg.qr(model.devices.gather(upper), mode="r")
    return upper


class _TriangularFactor(Factor):
    """H = UᵀU, for a JᵀJ with this `diagonal`."""

    def __init__(
        self,
        model: LinearModel,
        shift: jax.Array,
        free: Any,
        upper: jax.Array,
        diagonal: jax.Array,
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
