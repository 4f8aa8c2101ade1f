"""The m × m system, for fewer residuals than parameters."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp.curvature import factorization
from jaxopt_bp.curvature import rows as row_ops
from jaxopt_bp.curvature.plan import is_thin_in_dual
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.rows import Outer, Rows
from jaxopt_bp.curvature.system import Iterate, Residuals, Solver, first_damping


class Dual:
    """J·diag(metric)·Jᵀ, by which shift = level / metric with one number `level`.

    Where leaves differ in decay, that is the exact shift at `damping`. At any other damping all
    shifts are scaled alike, which spares a retry from building the kernel again.
    """

    sampled = False

    def __init__(
        self, problem: Problem, decay: jax.Array | None, precise: Any, damping: jax.Array
    ) -> None:
        self._problem = problem
        self._kept = [jacobian.kept or [] for jacobian in problem.jacobians]
        self._diagonal = problem.total(map(row_ops.squared_columns, self._kept))
        self.peak = jnp.max(self._diagonal)
        self._least_decay, self._metric = 0, None
        if decay is not None:
            damping = jnp.where(damping > 0, damping, first_damping(self.peak))
            self._least_decay = jnp.min(decay)
            self._metric = (damping + self._least_decay) / (damping + decay)
        if not problem.plan.always_qr:
            dtype, size = problem.layout.dtype, sum(problem.lengths)
            unused = lambda: jnp.zeros(size * size, dtype)
            self._kernel = jax.lax.cond(
                any_in_batch(precise), unused, lambda: self._accumulate(dtype)
            )

    def factor(self, damping: jax.Array, precise: jax.Array) -> Solver:
        problem, dtype = self._problem, self._problem.layout.dtype
        level = damping + self._least_decay
        metric = 1 if self._metric is None else self._metric
        size = sum(problem.lengths)

        def by_qr() -> jax.Array:
            rows = jnp.concatenate([row_ops.expand(part) for part in self._joined(dtype)])
            return factorization.absorb(jnp.sqrt(level) * jnp.eye(size, dtype=dtype), rows).ravel()

        if problem.plan.always_qr:
            upper = by_qr()
        else:
            upper = factorization.choose_factor(
                precise,
                lambda: factorization.cholesky(self._kernel, level),
                lambda: factorization.cholesky(self._accumulate(jnp.float64), level).astype(dtype),
                by_qr if problem.plan.qr_fits else None,
                dtype,
            )

        solve = factorization.solver(upper)

        # A step is metric·(Jᵀ·multipliers - pull / level); the memory holds the multipliers.
        def start(pull: jax.Array | None) -> Iterate:
            multipliers = jnp.zeros(size, dtype)
            if pull is None:
                return Iterate(jnp.zeros_like(problem.point), problem.residuals, multipliers)
            step = -metric * pull / level
            return Iterate(step, problem.predict(problem.residuals, step), multipliers)

        def advance(iterate: Iterate, pull: Any, is_first: Any) -> tuple[jax.Array, jax.Array]:
            residuals = jnp.concatenate([each.ravel() for each in iterate.residuals])
            change = -solve(residuals + level * iterate.memory)
            return iterate.step + metric * problem.pull(
                self._by_term(change)
            ), iterate.memory + change

        return Solver(
            start=start,
            advance=advance,
            diagonal=self._diagonal,
            pivots=factorization.read_pivots(upper, level)[0],
            evidence=lambda: (self._leverages(upper), factorization.log_determinant(upper, level)),
        )

    def _leverages(self, upper: jax.Array) -> jax.Array:
        """The diagonal of Jᵀ(UᵀU)⁻¹J; for a layer, averaged over the weights of each input."""
        root = factorization.inverse_factor(upper)

        def one(part: Outer | jax.Array) -> jax.Array:
            if not isinstance(part, Outer):
                return jnp.sum((row_ops.expand(part) @ root.T) ** 2, 1)
            inputs, sensitivities = part.inputs, part.sensitivities[:, :, 0]

            def of_pair(pair: jax.Array) -> jax.Array:
                first, second = jnp.divmod(pair, inputs.shape[1])
                weights = inverse * (sensitivities[:, first].T @ sensitivities[:, second])
                return jnp.sum((inputs[:, first] @ weights) * inputs[:, second], 1)

            if not inputs.shape[1]:
                return jnp.zeros(len(inputs) * len(sensitivities), upper.dtype)
            totals = jnp.sum(jax.lax.map(of_pair, jnp.arange(inputs.shape[1] ** 2)), 0)
            return jnp.repeat(totals / len(sensitivities), len(sensitivities))

        inverse = root.T @ root
        return jnp.concatenate([one(part) for part in self._joined(upper.dtype)])

    def _by_term(self, vector: jax.Array) -> Residuals:
        pieces = jnp.split(vector, list(itertools.accumulate(self._problem.lengths))[:-1])
        return [p.reshape(r.shape) for p, r in zip(pieces, self._problem.residuals, strict=True)]

    def _accumulate(self, dtype: Any) -> jax.Array:
        """Σ (AᵀA)∘(SᵀS) over layers and their pairs of uses, plus one product for the rest."""
        parts, size = self._joined(dtype), sum(self._problem.lengths)
        plain = [row_ops.expand(part) for part in parts if not isinstance(part, Outer)]
        plain = jnp.concatenate(plain) if plain else None
        layers = [part for part in parts if isinstance(part, Outer) and part.inputs.shape[1]]
        height = self._problem.plan.kernel_rows

        def stripe(start: Any) -> jax.Array:
            def inner(left: jax.Array, right: jax.Array) -> jax.Array:
                left = jax.lax.dynamic_slice_in_dim(left, start, height, 1)
                # XLA would fold the transpose into a product that runs at half the rate.
                return jax.lax.optimization_barrier(left.T) @ right

            total = jnp.zeros((height, size), dtype) if plain is None else inner(plain, plain)
            for inputs, sensitivities in layers:
                total = _add_layer(total, inner, inputs, sensitivities[:, :, 0])
            return total

        def write(index: jax.Array, kernel: jax.Array) -> jax.Array:
            start = jnp.minimum(index * height, size - height)
            return jax.lax.dynamic_update_slice_in_dim(kernel, stripe(start), start, 0)

        if height == size:
            return stripe(0).ravel()
        count = jnp.int32(math.ceil(size / height))
        return jax.lax.fori_loop(jnp.int32(0), count, write, jnp.zeros((size, size), dtype)).ravel()

    def _joined(self, dtype: Any) -> Rows:
        """All terms' rows times √metric, each residual as an example of its own."""
        layout = self._problem.layout
        metric = jnp.ones_like(self._problem.point) if self._metric is None else self._metric
        joined = []
        for place, part, root in zip(
            itertools.count(), layout.parts, layout.split(jnp.sqrt(metric))
        ):
            pieces = jax.tree.map(lambda x: x.astype(dtype), [rows[place] for rows in self._kept])
            uses = max(p.inputs.shape[1] if isinstance(p, Outer) else part.size for p in pieces)
            root = root.astype(dtype)
            if is_thin_in_dual(part.shape, uses):
                flat = [_by_residual(piece, uses) for piece in pieces]
                inputs, sensitivities = jax.tree.map(lambda *x: jnp.concatenate(x, -1), *flat)
                joined.append(Outer(inputs * root[:, :1, None], sensitivities))
            else:
                matrix = jnp.concatenate([row_ops.expand(piece) for piece in pieces], 1)
                joined.append((matrix * root.reshape(-1, 1))[:, None])
        return joined


def _by_residual(part: Outer, uses: int) -> Outer:
    padding = ((0, 0), (0, uses - part.inputs.shape[1]), (0, 0))
    inputs = jnp.tile(part.inputs, part.sensitivities.shape[2])
    sensitivities = jax.lax.collapse(part.sensitivities, 2)
    return Outer(jnp.pad(inputs, padding), jnp.pad(sensitivities, padding)[:, :, None])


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
