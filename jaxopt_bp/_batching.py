"""Control flow that stays cheap under `jax.vmap`, and the spreading of rows over batches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import custom_vmap

from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import mesh_of, scramble

_LEAST_BLOCK = 64


@custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds anywhere: a `cond` on this runs one branch."""
    return flag


@any_in_batch.def_vmap
def _any_in_batch_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(jnp.any(flag)), False


@custom_vmap
def is_mapped(flag: jax.Array) -> jax.Array:
    """Whether `flag` differs among the elements of a `vmap`."""
    return jnp.zeros_like(flag)


@is_mapped.def_vmap
def _is_mapped_mapped(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return jnp.asarray(True), False


def only_where[T](flag: jax.Array, function: Callable[[T], T], operand: T) -> T:
    """`function(operand)` if `flag` holds, and otherwise `operand`.

    Under `vmap` the flagged elements are gathered into blocks, so a few cost the rest little.
    """
    hoisted, constants = hoist_constants(lambda: function(operand))

    @custom_vmap
    def run(flag: jax.Array, operand: T, constants: list) -> T:
        return jax.lax.cond(flag, lambda: hoisted(constants), lambda: operand)

    @run.def_vmap
    def _(size: int, batched: Any, *inputs: Any) -> tuple[T, Any]:
        widen = lambda x, mapped: x if mapped else jnp.broadcast_to(x, (size, *x.shape))
        flags, operand = jax.tree.map(widen, inputs[:2], tuple(batched[:2]))
        constants, axes = inputs[2], [0 if mapped else None for mapped in batched[2]]
        on_all = jax.vmap(hoisted, (axes,), axis_size=size)

        def next_block(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            flags, results = carry
            if size <= _LEAST_BLOCK or mesh_of(inputs) is not None:
                results = jax.vmap(optax.tree.where)(flags, on_all(constants), results)
                return jnp.zeros_like(flags), results
            (places,) = jnp.nonzero(flags, size=max(_LEAST_BLOCK, size // 16), fill_value=size)
            take = lambda x, axis: x if axis is None else x.at[places].get(mode="clip")
            found = jax.vmap(hoisted, (axes,), axis_size=len(places))([*map(take, constants, axes)])
            put = lambda array, block: array.at[places].set(block, mode="drop")
            return put(flags, False), jax.tree.map(put, results, found)

        _, results = jax.lax.while_loop(lambda c: jnp.any(c[0]), next_block, (flags, operand))
        return results, jax.tree.map(lambda _: True, results)

    return run(flag, operand, constants)


def one_at_a_time[T](function: Callable[[], T]) -> T:
    """`function()`, which `vmap` runs for one element after another, unless they are sharded."""
    hoisted, constants = hoist_constants(function)
    run = custom_vmap(hoisted)

    @run.def_vmap
    def _(size: int, batched: Any, constants: list) -> tuple[Any, Any]:
        (mapped,) = batched

        def one(element: list) -> Any:
            return run([x if m else c for x, m, c in zip(element, mapped, constants, strict=True)])

        elements = [x if m else None for x, m in zip(constants, mapped, strict=True)]
        if mesh_of(constants) is None:
            results = jax.lax.map(one, elements)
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
    mixed = scramble(run + jnp.asarray(seed).astype(jnp.uint32) * jnp.uint32(0x9E3779B9))
    place = ((mixed >> 8) + jnp.asarray(batch).astype(jnp.uint32)) % num_batches
    return (run * num_batches + place).astype(jnp.int32)
