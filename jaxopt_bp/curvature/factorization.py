"""Triangular factors of XXᵀ + diag(shift): by Cholesky, and more precisely where that gives out.

Forming XXᵀ squares the condition number, so rounding hides every direction below √eps of the
largest. The factor itself only needs eps, so a precise one is kept in the working dtype too.

Factors are upper triangular and travel flattened. That is LAPACK's lower factor in its column
order, and XLA, which would otherwise transpose it in every solve, has no layout to choose.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxopt_bp._batching import any_in_batch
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
    """The U with UᵀU = `matrix` + diag(shift), from the upper triangle; NaN on failure."""
    matrix = _square(matrix)
    on_diagonal = jnp.eye(len(matrix), dtype=bool)
    shifted = matrix + jnp.where(on_diagonal, shift.astype(matrix.dtype), 0)
    return jax.lax.linalg.cholesky(shifted.T, symmetrize_input=False).T.ravel()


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

    return jax.lax.cond(any_in_batch(precise), precisely, plain)


def read_pivots(upper: jax.Array, shift: jax.Array) -> tuple[Pivots, jax.Array]:
    """The pivots of a factor, and the diagonal of the matrix before its `shift`."""
    pivots, shifted = diagonal(upper) ** 2, jnp.sum(_square(upper) ** 2, 0)
    (least, ratio), (rank,) = minima_and_sums([pivots, pivots / shifted], [1 - shift / pivots])
    # What is left of a zero column is the rounding of its shift.
    is_zero = shifted - shift <= 4 * jnp.finfo(upper.dtype).eps * shift
    return Pivots(least, ratio, rank), jnp.where(is_zero, 0, shifted - shift)


def minima_and_sums(
    minimised: list[jax.Array], summed: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Reduces vectors of one length and dtype in one pass, which compiles to one kernel."""
    count, dtype = len(minimised), summed[0].dtype
    starts = [np.array(np.inf, dtype)] * count + [np.array(0, dtype)] * len(summed)

    def combine(left: Any, right: Any) -> list[jax.Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [jnp.minimum(a, b) if place < count else a + b for place, (a, b) in pairs]

    results = jax.lax.reduce([*minimised, *summed], starts, combine, (0,))
    return results[:count], results[count:]


def solver(upper: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Multiplication by (UᵀU)⁻¹."""
    return functools.partial(cho_solve, (_square(upper).T, True))


def inverse_factor(upper: jax.Array) -> jax.Array:
    """The W with WᵀW = (UᵀU)⁻¹."""
    lower = _square(upper).T
    return solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)


def log_determinant(upper: jax.Array, shift: jax.Array) -> jax.Array:
    """log det(UᵀU) - log det(diag(shift))."""
    return jnp.sum(jnp.log(diagonal(upper) ** 2 / shift))


def diagonal(flat: jax.Array) -> jax.Array:
    return jax.lax.slice(flat, (0,), flat.shape, (math.isqrt(flat.size) + 1,))


def _square(flat: jax.Array) -> jax.Array:
    return flat.reshape(math.isqrt(flat.size), -1)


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
