"""The Hessian as a matrix, for methods that factor it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt_bp._checks import check_count
from jaxopt_bp._trees import PyTree, ravel_real, working_dtype
from jaxopt_bp.curvature.hessian import map_rows
from jaxopt_bp.linesearch.vectors import size, widen

_DEFAULT_MEMORY_LIMIT = 2**31
_MATRICES_HELD = 4  # The Hessian, its eigenvectors, and the eigensolver's workspace.
_COLUMNS_AT_ONCE = 32  # Each holds its own copy of the loss's intermediate values.


def dense_hessian(
    hessian_times: Callable[[PyTree], PyTree], params: PyTree, free: jax.Array
) -> jax.Array:
    """The matrix in the coordinates of `ravel_real`. Those not `free` are coupled to nothing."""
    vector, unravel = ravel_real(widen(params))
    indices = jnp.arange(vector.size, dtype=jnp.int32)

    unit = lambda index: jnp.zeros_like(vector) + (indices == index)
    product = lambda vector: ravel_real(hessian_times(unravel(vector)))[0]
    hessian = map_rows(product, unit, vector.size, _COLUMNS_AT_ONCE)
    # A diagonal of the others' size leaves the matrix no worse conditioned.
    largest = jnp.max(jnp.abs(jnp.diagonal(hessian)), where=free, initial=0)
    apart = jnp.where(largest > 0, largest, 1) * jnp.eye(vector.size, dtype=vector.dtype)
    return jnp.where(free[:, None] & free[None, :], hessian, apart)


def check_memory(
    name: str, params: PyTree, memory_limit: int | None, advice: str, copies: int = _MATRICES_HELD
) -> None:
    if memory_limit is None:
        memory_limit = _DEFAULT_MEMORY_LIMIT
    check_count("memory_limit", memory_limit, least=1)
    count = size(params)
    needed = copies * count**2 * working_dtype(params).itemsize
    if needed > memory_limit:
        raise ValueError(
            f"{name} would hold a {count:,} × {count:,} Hessian for these {count} parameters, "
            f"which takes about {needed / 2**30:.3g} GiB; memory_limit is "
            f"{memory_limit / 2**30:.3g} GiB. {advice}, or raise memory_limit (in bytes)."
        )
