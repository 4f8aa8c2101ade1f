"""Triangular factors of XXᵀ + diag(shift): by Cholesky, and more precisely where that gives out.

Forming XXᵀ squares the condition number, so rounding hides every direction below √eps of the
largest. The factor itself only needs eps, so a precise one is kept in the working dtype too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxopt_bp._batching import any_lane
from jaxopt_bp._jaxprs import hoist_constants

# Pivots within this many rounding units of their diagonal entry have too few digits.
_STRAIN = {4: 200, 8: 20}
_BREAKDOWN = 100


class Pivots(NamedTuple):
    """What the squared diagonal of a factor says about its system.

    Attributes:
      least: The smallest pivot.
      ratio: The smallest pivot relative to its diagonal entry, whatever the units.
      rank: A rough count of the directions that rise above the shift.
    """

    least: jax.Array
    ratio: jax.Array
    rank: jax.Array

    @property
    def strained(self) -> jax.Array:
        """The normal equations have too few digits left in the working dtype."""
        return ~(
            self.ratio > _STRAIN[self.ratio.dtype.itemsize] * float(jnp.finfo(self.ratio.dtype).eps)
        )

    @property
    def failed(self) -> jax.Array:
        return ~(self.ratio > _BREAKDOWN * float(jnp.finfo(self.ratio.dtype).eps) ** 2)


def cholesky(matrix: jax.Array, shift: jax.Array) -> jax.Array:
    """The lower factor of `matrix` + diag(shift), from its lower triangle; NaN on failure."""
    on_diagonal = jnp.eye(len(matrix), dtype=bool)
    shifted = matrix + jnp.where(on_diagonal, shift.astype(matrix.dtype), 0)
    return jax.lax.linalg.cholesky(shifted, symmetrize_input=False)


def absorb(upper: jax.Array, rows: jax.Array) -> jax.Array:
    """The triangular R with RᵀR = upperᵀ·upper + rowsᵀ·rows."""
    return jnp.linalg.qr(jnp.concatenate([upper, rows]), mode="r")


def choose_factor(
    precise: jax.Array,
    plain: Callable[[], jax.Array],
    widened: Callable[[], jax.Array],
    by_qr: Callable[[], jax.Array] | None,
    dtype: Any,
) -> jax.Array:
    """Runs one of three ways to the same factor. `widened` runs with float64 enabled.

    A float64 Gram matrix costs a fraction of a QR, so QR serves where there is no wider dtype.
    """
    fallback = by_qr or plain

    def precisely() -> jax.Array:
        if dtype == jnp.float64:
            return fallback()
        return jax.lax.platform_dependent(
            cpu=(wide := _in_float64(widened)), cuda=wide, rocm=wide, default=fallback
        )

    return jax.lax.cond(any_lane(precise), precisely, plain)


def read_pivots(lower: jax.Array, shift: jax.Array) -> Pivots:
    pivots = jnp.diagonal(lower) ** 2
    ratio = jnp.min(pivots / jnp.sum(lower**2, 1))
    return Pivots(jnp.min(pivots), ratio, jnp.sum(1 - shift / pivots))


def solve(lower: jax.Array, vector: jax.Array) -> jax.Array:
    return cho_solve((lower, True), vector)


def inverse_diagonal(lower: jax.Array) -> jax.Array:
    """The diagonal of (LLᵀ)⁻¹."""
    inverse = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
    return jnp.sum(inverse**2, 0)


def _in_float64(function: Callable[[], jax.Array]) -> Callable[[], jax.Array]:
    """`vmap` traces again outside the 64-bit context, so its rule has to enter that again."""

    def guarded(body: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        @custom_vmap
        def run(*operands: jax.Array) -> jax.Array:
            with jax.enable_x64(True):
                return body(*operands)

        @run.def_vmap
        def _(size: int, batched: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
            return guarded(jax.vmap(body, [0 if b else None for b in batched]))(*operands), True

        return run

    def call() -> jax.Array:
        with jax.enable_x64(True):
            body, constants = hoist_constants(function)
        return guarded(lambda *operands: body(operands))(*constants)

    return call
