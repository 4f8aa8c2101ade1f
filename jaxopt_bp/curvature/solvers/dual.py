"""The m × m system, for fewer residuals than parameters.

A dense layer enters it through its inputs and sensitivities, so the weights that leave one input
must share their shift, and be free or held together. Other parameters may have any, and so may a
layer with bounds, which enters through its columns.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import rarely
from jaxopt_bp.curvature.linearize import LinearModel, Residuals
from jaxopt_bp.curvature.plan import is_thin_in_dual
from jaxopt_bp.curvature.solvers import triangular
from jaxopt_bp.curvature.solvers.contract import Factor, Iterate, System, read_pivots
from jaxopt_bp.curvature.structure import rows as row_ops
from jaxopt_bp.curvature.structure.rows import Outer, Rows


class Dual(System):
    """Keeps the rows of J. The matrix depends on the shift, so each factor forms its own."""

    def __init__(self, model: LinearModel) -> None:
        self._model = model
        kept = [model.in_own_units(jacobian.kept or []) for jacobian in model.jacobians]
        self.diagonal = model.devices.total(map(row_ops.squared_columns, kept))
        # All terms' rows, with each residual as an example of its own.
        self._rows: Rows = []
        for part, *pieces in zip(model.layout.parts, *kept, strict=True):
            uses = max(p.inputs.shape[1] if isinstance(p, Outer) else part.size for p in pieces)
            if is_thin_in_dual(part, uses):
                flat: list[Rows] = [[_by_residual(piece, uses)] for piece in pieces]
                self._rows += row_ops.map_examples(lambda *x: jnp.concatenate(x, -1), *flat)
            else:
                self._rows.append(jnp.concatenate([*map(row_ops.expand, pieces)], 1)[:, None])

    def supported(self, shift: jax.Array) -> jax.Array:
        pairs = zip(self._rows, self._model.layout.split(shift), strict=True)
        by_input = lambda piece: jnp.broadcast_to(jnp.max(piece, 1, keepdims=True), piece.shape)
        pieces = [by_input(piece) if isinstance(part, Outer) else piece for part, piece in pairs]
        return jnp.concatenate([piece.ravel() for piece in pieces])

    def factor(self, shift: jax.Array, free: Any = None, precise: Any = False) -> Factor:
        return _DualFactor(self, self._model, self._rows, shift, free, jnp.asarray(precise))


class _DualFactor(Factor):
    """UᵀU = J·diag(metric)·Jᵀ + level·I, where shift = level / metric with one number `level`.

    A step is metric·(Jᵀ·multipliers - linear / level), and an iterate's memory is the multipliers.
    """

    def __init__(
        self,
        system: Dual,
        model: LinearModel,
        rows: Rows,
        shift: jax.Array,
        free: Any,
        precise: Any,
    ) -> None:
        super().__init__(model, shift, free)
        dtype = model.layout.dtype
        self._level = level = jnp.min(shift, where=free, initial=jnp.finfo(dtype).max)
        self._metric = self.masked(level / shift)
        self._rows = rows
        self._upper, self.precise = self._factorize(precise)
        self._divider = triangular.divider(self._upper)
        entries = jnp.sum(triangular.square(self._upper) ** 2, 0) - level
        pivots = read_pivots(triangular.diagonal(self._upper) ** 2, entries, level)
        is_supported = jnp.all(system.supported(self._metric) <= 1.00001 * self._metric)
        ratio = jnp.where(is_supported, pivots.ratio, jnp.nan)
        self.pivots = pivots._replace(ratio=ratio)

    def start(self, residuals: Residuals, linear: jax.Array | None) -> Iterate:
        multipliers = jnp.zeros(sum(self.model.lengths), self.shift.dtype)
        if linear is None:
            return Iterate(jnp.zeros_like(self.shift), residuals, multipliers)
        step = -self._metric * linear / self._level
        return Iterate(step, self.model.predict(residuals, step), multipliers)

    def _newton(self, iterate: Iterate, gradient: Any, linear: Any) -> tuple[jax.Array, Any]:
        residuals = jnp.concatenate([each.ravel() for each in iterate.residuals])
        change = -self._divider(residuals + self._level * iterate.memory)
        pieces = jnp.split(change, list(itertools.accumulate(self.model.lengths))[:-1])
        by_term = [p.reshape(r.shape) for p, r in zip(pieces, iterate.residuals, strict=True)]
        return iterate.step + self._metric * self.model.vjp(by_term), iterate.memory + change

    def leverages(self) -> jax.Array:
        """For a dense layer, the mean over the weights that leave each input."""
        root = triangular.inverse_factor(self._upper)

        def one(part: Outer | jax.Array) -> jax.Array:
            if not isinstance(part, Outer):
                return jnp.sum((row_ops.expand(part) @ root.T) ** 2, 1)
            inputs, sensitivities = part.inputs, part.sensitivities[:, :, 0]

            def of_pair(pair: jax.Array) -> jax.Array:
                first, second = jnp.divmod(pair, inputs.shape[1])
                weights = inverse * (sensitivities[:, first].T @ sensitivities[:, second])
                return jnp.sum((inputs[:, first] @ weights) * inputs[:, second], 1)

            if not inputs.shape[1]:
                return jnp.zeros(len(inputs) * len(sensitivities), root.dtype)
            totals = jnp.sum(jax.lax.map(of_pair, jnp.arange(inputs.shape[1] ** 2)), 0)
            if part.radial is not None:
                radial = part.radial[:, 0]
                divided = radial @ inverse
                mixed = jnp.tensordot(inputs, sensitivities * divided[:, None], ((1, 2), (1, 2)))
                own = part.weights * jnp.sum(divided * radial, 1)
                totals += jnp.sum(part.weights * (2 * mixed + own), 1)
            return jnp.repeat(totals / len(sensitivities), len(sensitivities))

        inverse = root.T @ root
        return jnp.concatenate([one(part) for part in self._weighted(root.dtype)])

    def log_determinant(self) -> jax.Array:
        return jnp.sum(triangular.log_pivots(self._upper, self._level))

    def _factorize(self, precise: jax.Array) -> tuple[jax.Array, Any]:
        """U, and whether it is precise."""
        dtype, plan, level = self.shift.dtype, self.model.plan, self._level
        transposed = lambda: jnp.concatenate([*map(row_ops.expand, self._weighted(dtype))])

        def by_cholesky(wide: Any) -> jax.Array:
            return triangular.cholesky(self._accumulate(wide), level).astype(dtype)

        def by_qr() -> jax.Array:
            identity = jnp.eye(sum(self.model.lengths), dtype=dtype)
            return triangular.absorb(jnp.sqrt(level) * identity, transposed()).ravel()

        def gram_of(root: jax.Array) -> jax.Array:
            rows = root @ transposed().T
            return (rows @ rows.T).ravel()

        plain, widened = lambda: by_cholesky(dtype), lambda: by_cholesky(jnp.float64)
        in_float64 = lambda: triangular.in_float64(widened, by_qr if plan.qr_fits else plain)
        twice = lambda: triangular.cholesky_twice(self._accumulate(dtype), level, gram_of)
        if plan.precision in ("second pass", "float64 if needed"):
            costly = twice if plan.precision == "second pass" else in_float64
            return rarely(precise, costly, plain), precise
        return {"qr": by_qr, "float64": in_float64, "none": plain}[plan.precision](), True

    def _accumulate(self, dtype: Any) -> jax.Array:
        """Σ (AᵀA)∘(SᵀS) over layers and their pairs of uses, plus one product for the rest."""
        parts, size = self._weighted(dtype), sum(self.model.lengths)
        plain = [row_ops.expand(part) for part in parts if not isinstance(part, Outer)]
        plain = jnp.concatenate(plain) if plain else None
        layers = [part for part in parts if isinstance(part, Outer) and part.inputs.shape[1]]
        normalised = [_radial_factors(layer) for layer in layers if layer.radial is not None]
        height = self.model.plan.kernel_rows

        def stripe(start: Any) -> jax.Array:
            def inner(left: jax.Array, right: jax.Array) -> jax.Array:
                left = jax.lax.dynamic_slice_in_dim(left, start, height, 1)
                # XLA would fold the transpose into a product that runs at half the rate.
                return jax.lax.optimization_barrier(left.T) @ right

            total = jnp.zeros((height, size), dtype) if plain is None else inner(plain, plain)
            for inputs, sensitivities, *_ in layers:
                total = _add_layer(total, inner, inputs, sensitivities[:, :, 0])
            for along, radial in normalised:
                total += inner(along, radial) + inner(radial, along)
            return total

        def write(index: jax.Array, kernel: jax.Array) -> jax.Array:
            start = jnp.minimum(index * height, size - height)
            return jax.lax.dynamic_update_slice_in_dim(kernel, stripe(start), start, 0)

        if height == size:
            return stripe(0).ravel()
        count = jnp.int32(math.ceil(size / height))
        return jax.lax.fori_loop(jnp.int32(0), count, write, jnp.zeros((size, size), dtype)).ravel()

    def _weighted(self, dtype: Any) -> Rows:
        """The rows times √metric."""
        rows = jax.tree.map(lambda factor: factor.astype(dtype), self._rows)
        roots = self.model.layout.split(jnp.sqrt(self._metric).astype(dtype))

        def one(part: Outer | jax.Array, root: jax.Array) -> Outer | jax.Array:
            if not isinstance(part, Outer):
                return part * root.reshape(-1, 1, 1)
            weights = None if part.weights is None else part.weights * root[:, :1]
            return part._replace(inputs=part.inputs * root[:, :1, None], weights=weights)

        return [one(*pair) for pair in zip(rows, roots, strict=True)]


def _by_residual(part: Outer, uses: int) -> Outer:
    padding = ((0, 0), (0, uses - part.inputs.shape[1]), (0, 0))
    inputs = jnp.tile(part.inputs, part.sensitivities.shape[2])
    sensitivities = jax.lax.collapse(part.sensitivities, 2)
    radial = None if part.radial is None else jax.lax.collapse(part.radial, 1)[:, None]
    factors = jnp.pad(inputs, padding), jnp.pad(sensitivities, padding)[:, :, None]
    return Outer(*factors, radial, part.weights)


def _radial_factors(layer: Outer) -> tuple[jax.Array, jax.Array]:
    """The A and B for which a layer's norms add AᵀB + BᵀA to JJᵀ."""
    inputs, sensitivities, radial, weights = layer
    along = jnp.sum(jnp.tensordot(weights.T, inputs, 1) * sensitivities[:, :, 0], 1)
    return along + jnp.sum(weights**2, 0)[:, None] / 2 * radial[:, 0], radial[:, 0]


def _add_layer(
    total: jax.Array, inner: Callable, inputs: jax.Array, sensitivities: jax.Array
) -> jax.Array:
    uses = inputs.shape[1]

    def add(pair: Any, total: jax.Array) -> jax.Array:
        of_pair = lambda factor: inner(factor[:, pair // uses], factor[:, pair % uses])
        return total + of_pair(inputs) * of_pair(sensitivities)

    if uses == 1:
        return add(0, total)
    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(uses**2), add, total)
