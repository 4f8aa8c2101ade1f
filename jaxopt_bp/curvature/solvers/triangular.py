"""Triangular factors of XXᵀ + diag(shift): by Cholesky, and more precisely where that gives out.

Forming XXᵀ squares the condition number, so rounding hides every direction below √eps of the
largest. The factor itself only needs eps, so a precise one is kept in the working dtype too.

Factors are upper triangular and travel flattened. That is LAPACK's lower factor in its column
order, and XLA, which would otherwise transpose it in every solve, has no layout to choose.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve

from jaxopt_bp._jaxprs import hoist_constants

# A Gram matrix of n columns is positive definite once this many √n·eps of its diagonal are added.
# For networks in float32, 2 is too few and 8 suffice; 40 costs no accuracy.
_ROUNDING_MARGIN = 24


def cholesky(matrix: jax.Array, shift: jax.Array) -> jax.Array:
    """The U with UᵀU = `matrix` + diag(shift), from the upper triangle; NaN on failure."""
    matrix = square(matrix)
    on_diagonal = jnp.eye(len(matrix), dtype=bool)
    shifted = matrix + jnp.where(on_diagonal, shift.astype(matrix.dtype), 0)
    return jax.lax.linalg.cholesky(shifted.T, symmetrize_input=False).T.ravel()


def cholesky_twice(
    matrix: jax.Array, shift: jax.Array, gram_of: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """The same U, about as precise as by QR, from matrix products in the working dtype alone.

    A first factor L is shifted until rounding cannot break it. The rows of L⁻¹X are then nearly
    orthogonal, so their Gram matrix has the digits that XXᵀ lost (shifted CholeskyQR, after Fukaya
    and others, 2020). `gram_of(W)` gives the upper triangle of (WX)(WX)ᵀ, flattened.
    """
    entries = diagonal(matrix)
    rounding = _ROUNDING_MARGIN * math.sqrt(len(entries)) * float(jnp.finfo(matrix.dtype).eps)
    first = square(cholesky(matrix, shift + rounding * entries))
    root = inverse_factor(first.ravel())
    inner = square(gram_of(root)) + (root * shift) @ root.T
    return (square(cholesky(inner.ravel(), jnp.zeros_like(entries))) @ first).ravel()


def absorb(upper: jax.Array, rows: jax.Array) -> jax.Array:
    """The triangular R with RᵀR = upperᵀ·upper + rowsᵀ·rows."""
    return jnp.linalg.qr(jnp.concatenate([upper, rows]), mode="r")


def in_float64[T](widened: Callable[[], T], by_qr: Callable[[], T]) -> T:
    """Runs `widened` with float64 enabled. A program that is exported to a TPU takes `by_qr`."""
    wide = _in_float64(widened)
    return jax.lax.platform_dependent(cpu=wide, cuda=wide, rocm=wide, default=by_qr)


def divider(upper: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """The product with (UᵀU)⁻¹. Inside the loops that call it, XLA would copy U to transpose it."""
    return functools.partial(cho_solve, (square(upper).T, True))


def inverse_factor(upper: jax.Array) -> jax.Array:
    """The W with WᵀW = (UᵀU)⁻¹. Solving from the right keeps W·Uᵀ close to the identity."""
    lower = square(upper).T
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return jax.lax.linalg.triangular_solve(lower, identity, lower=True)


def log_pivots(upper: jax.Array, shift: jax.Array) -> jax.Array:
    """They add up to log det(UᵀU) - Σ log(shift)."""
    return jnp.log(diagonal(upper) ** 2 / shift)


def diagonal(flat: jax.Array) -> jax.Array:
    return jax.lax.slice(flat, (0,), flat.shape, (math.isqrt(flat.size) + 1,))


def square(flat: jax.Array) -> jax.Array:
    return flat.reshape(math.isqrt(flat.size), -1)


def _in_float64[T](function: Callable[[], T]) -> Callable[[], T]:
    """`vmap` traces again outside the 64-bit context, so its rule has to enter that again."""

    def guarded(body: Callable[..., T]) -> Callable[..., T]:
        @custom_vmap
        def run(*operands: jax.Array) -> T:
            with jax.enable_x64(True):
                return body(*operands)

        @run.def_vmap
        def _(size: int, batched: list[bool], *operands: jax.Array) -> tuple[T, Any]:
            results = guarded(jax.vmap(body, [0 if b else None for b in batched]))(*operands)
            return results, jax.tree.map(lambda _: True, results)

        return run

    def call() -> T:
        with jax.enable_x64(True):
            body, constants = hoist_constants(function)
        return guarded(lambda *operands: body(operands))(*constants)

    return call
