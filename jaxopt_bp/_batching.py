"""Control flow that stays cheap under `jax.vmap`, and the spreading of rows over batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import mesh_of


@custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds anywhere: a `cond` on this runs one branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(jnp.any(flag)), False


@custom_vmap
def is_mapped(flag: jax.Array) -> jax.Array:
    """Whether `flag` differs by lane of a `vmap`."""
    return jnp.zeros_like(flag)


@is_mapped.def_vmap
def _is_mapped_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return jnp.asarray(True), False


def one_at_a_time[T](function: Callable[[], T]) -> T:
    """`function()`, which `vmap` will run for one lane after another, unless they are sharded."""
    hoisted, constants = hoist_constants(function)
    run = custom_vmap(hoisted)

    @run.def_vmap
    def _(size: int, batched: Any, constants: list) -> tuple[Any, Any]:
        (mapped,) = batched

        def one(lane: list) -> Any:
            return run([x if m else c for x, m, c in zip(lane, mapped, constants, strict=True)])

        lanes = [x if m else None for x, m in zip(constants, mapped, strict=True)]
        if mesh_of(constants) is None:
            results = jax.lax.map(one, lanes)
        else:
            results = jax.vmap(hoisted, ([0 if m else None for m in mapped],))(constants)
        return results, jax.tree.map(lambda _: True, results)

    return run(constants)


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
