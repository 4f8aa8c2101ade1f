"""Control flow that stays cheap under `jax.vmap`, and the spreading of rows over batches."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


@custom_vmap
def any_lane(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds anywhere: a `cond` on this runs one branch."""
    return flag


@any_lane.def_vmap
def _any_lane_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(jnp.any(flag)), False


@custom_vmap
def is_mapped(flag: jax.Array) -> jax.Array:
    """Whether `flag` differs by lane of a `vmap`."""
    return jnp.zeros_like(flag)


@is_mapped.def_vmap
def _is_mapped_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return jnp.asarray(True), False


def scattered_rows(batch: Any, num_batches: int, size: int, seed: Any) -> jax.Array:
    """Batch number `batch` of a seeded partition of `range(num_batches * size)`.

    Each batch takes one row from every run of `num_batches` neighbours, so it covers sorted or
    gridded data evenly. No permutation is drawn or stored.
    """
    run = jnp.arange(size, dtype=jnp.uint32)
    mixed = run + jnp.asarray(seed).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(multiplier)
    place = ((mixed >> 8) + jnp.asarray(batch).astype(jnp.uint32)) % num_batches
    return (run * num_batches + place).astype(jnp.int32)
