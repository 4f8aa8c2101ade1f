"""Anderson's acceleration of a fixed-point iteration, x ← g(x)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A difference that adds less than this many eps² to the earlier ones is rounding.
_LEAST_NEW = 1e4


class Mixing(NamedTuple):
    """What the earlier rounds showed. Each vector is an error, g(x) - x, followed by its g(x).

    Attributes:
      last: That of the last round.
      differences: Those between rounds, combined so that their errors are orthonormal.
    """

    last: jax.Array
    differences: jax.Array


def start_mixing(error_size: int, size: int, depth: int, dtype: jnp.dtype) -> Mixing:
    length = error_size + size
    return Mixing(jnp.zeros(length, dtype), jnp.zeros((depth, length), dtype))


def mix(
    mixing: Mixing, rounds: jax.Array, error: jax.Array, image: jax.Array
) -> tuple[jax.Array, Mixing]:
    """The combination of `image` and those of the last `rounds` rounds that has the least error."""
    size, (depth, _) = len(error), mixing.differences.shape
    current, places = jnp.concatenate([error, image]), jnp.arange(depth)
    is_next = places == (rounds - 1) % depth
    earlier = jnp.where(((places < rounds - 1) & ~is_next)[:, None], mixing.differences, 0)

    change = current - mixing.last
    overlaps, shares = jnp.stack([change[:size], error]) @ earlier[:, :size].T
    new = change - overlaps @ earlier
    squared, share = jnp.stack([new[:size], error]) @ new[:size]
    least = _LEAST_NEW * float(jnp.finfo(error.dtype).eps) ** 2 * (overlaps @ overlaps)
    is_new = (rounds > 0) & (squared > least) & jnp.isfinite(squared)
    scale = jnp.where(is_new, jax.lax.rsqrt(squared), 0)
    differences = jnp.where(is_next[:, None], jnp.where(is_new, scale * new, 0), earlier)
    shares = jnp.where(is_next, jnp.where(is_new, scale * share, 0), shares)
    return image - (shares @ differences)[size:], Mixing(current, differences)
