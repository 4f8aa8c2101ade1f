"""Control flow that stays cheap under `jax.vmap`, and the spreading of rows over batches."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import PyTree, mesh_of, scramble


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


def shortcut[T](
    is_needed: Any, general: Callable[[], T], quick: Callable[[], T], *, straight: bool
) -> T:
    """`general()`, which is always right, or else `quick()`. A `straight` program has no branch."""
    return general() if straight else jax.lax.cond(any_in_batch(is_needed), general, quick)


def rarely[T](
    flag: jax.Array,
    costly: Callable[[], T],
    usual: Callable[[], T],
    least_block: int = 1,
    most_blocks: int = 16,
) -> T:
    """`lax.cond`. Under `vmap` the flagged elements are gathered, so a few cost the rest little."""
    (rare, own), (common, others) = hoist_constants(costly), hoist_constants(usual)

    @custom_vmap
    def run(flag: jax.Array, own: list, others: list) -> T:
        return jax.lax.cond(flag, lambda: rare(own), lambda: common(others))

    @run.def_vmap
    def _(size: int, batched: Any, flags: jax.Array, own: list, others: list) -> tuple[T, Any]:
        on_all = lambda body, mapped, inputs: _mapped(body, mapped, size)(inputs)
        block = max(least_block, size // most_blocks)

        def next_block(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
            flags, results = carry
            if size <= block or mesh_of((flags, own)) is not None:
                results = jax.vmap(optax.tree.where)(flags, on_all(rare, batched[1], own), results)
                return jnp.zeros_like(flags), results
            (places,) = jnp.nonzero(flags, size=block, fill_value=size)
            found = _mapped(rare, batched[1], block)(_take(own, batched[1], places))
            put = lambda array, block: array.at[places].set(block, mode="drop")
            return put(flags, False), jax.tree.map(put, results, found)

        start = flags if batched[0] else jnp.full(size, flags), on_all(common, batched[2], others)
        _, results = jax.lax.while_loop(lambda carry: jnp.any(carry[0]), next_block, start)
        return results, jax.tree.map(lambda _: True, results)

    return run(flag, own, others)


def in_blocks[T](function: Callable[[], T], most: int) -> T:
    """`function()`, of which any `vmap`s run at `most` so many elements at once, unless sharded."""

    def limited(body: Callable[[list], T], most: int) -> Callable[[list], T]:
        run = custom_vmap(body)

        @run.def_vmap
        def _(size: int, batched: Any, constants: list) -> tuple[T, Any]:
            (mapped,) = batched
            if size <= most or mesh_of(constants) is not None:
                results = limited(_mapped(body, mapped, size), max(most // max(size, 1), 1))(
                    constants
                )
            elif most == 1:
                results = jax.lax.map(lambda i: run(_take(constants, mapped, i)), jnp.arange(size))
            else:
                # The last block repeats an element, where a shorter one would compile again.
                count = math.ceil(size / most)
                places = jnp.arange(count * math.ceil(size / count)).reshape(count, -1)
                on_block = limited(_mapped(body, mapped, places.shape[1]), 1)
                results = jax.lax.map(lambda i: on_block(_take(constants, mapped, i)), places)
                results = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:size], results)
            return results, jax.tree.map(lambda _: True, results)

        return run

    # As one call, it is not traced again by each layer around it.
    body, constants = hoist_constants(jax.jit(function))
    return limited(body, most)(constants)


def fits_last(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """`function`, to which a `vmap` hands its axis last, so that short vectors fill a register."""
    run = custom_vmap(function)

    @run.def_vmap
    def _(size: int, batched: Any, arrays: jax.Array) -> tuple[jax.Array, bool]:
        results = fits_last(function)(jnp.moveaxis(arrays, 0, -1))
        return jnp.moveaxis(results, -1, 0), True

    return run


def sum_over[T](function: Callable[[jax.Array], T], count: Any) -> T:
    """The sum of `function(index)` over the first `count` indices."""
    # Under `jit`, the trace that finds the shapes serves the loop too.
    term = jax.jit(function, inline=True)
    zero = jax.tree.map(jnp.zeros_like, term.eval_shape(jnp.int32(0)))
    add = lambda index, total: jax.tree.map(jnp.add, total, term(index))
    return jax.lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), add, zero)


def _mapped[T](body: Callable[[list], T], mapped: list[bool], size: int) -> Callable[[list], T]:
    return jax.vmap(body, ([0 if each else None for each in mapped],), axis_size=size)


def _take(arrays: list, mapped: list[bool], places: jax.Array) -> list:
    take = lambda array: jnp.take(array, places, 0, mode="clip")
    return [take(x) if varies else x for x, varies in zip(arrays, mapped, strict=True)]


def scattered_rows(batch: Any, num_batches: int, size: int, seed: Any) -> jax.Array:
    """Batch number `batch` of a seeded partition of `range(num_batches * size)`.

    Each batch takes one row from every run of `num_batches` neighbours, so it covers sorted or
    gridded data evenly. No permutation is drawn or stored.
    """
    run = jnp.arange(size, dtype=jnp.uint32)
    mixed = scramble(run + jnp.asarray(seed).astype(jnp.uint32) * jnp.uint32(0x9E3779B9))
    place = ((mixed >> 8) + jnp.asarray(batch).astype(jnp.uint32)) % num_batches
    return (run * num_batches + place).astype(jnp.int32)


def take_rows(table: PyTree, places: jax.Array) -> PyTree:
    """These rows of each column, on every device of a mesh with explicit axes."""
    mesh = mesh_of(table)
    sharding = NamedSharding(mesh, PartitionSpec()) if mesh and mesh.explicit_axes else None
    take = lambda column: column.at[places].get(mode="promise_in_bounds", out_sharding=sharding)
    return jax.tree.map(take, table)


def covering_rows(batch: Any, num_batches: int, size: int, count: int, seed: Any) -> jax.Array:
    """The same among `count` rows. The seed decides which come twice, or are left out."""
    turn = jnp.asarray(seed).astype(jnp.uint32) * jnp.uint32(0x9E3779B9) % count
    return (scattered_rows(batch, num_batches, size, seed) + turn.astype(jnp.int32)) % count


def block_of_rows(index: Any, size: int, count: int) -> tuple[jax.Array, jax.Array]:
    """A block's first row, and which of its rows are new: the last block overlaps its neighbour."""
    first = jnp.asarray(index, jnp.int32) * size
    start = jnp.minimum(first, count - size)
    return start, start + jnp.arange(size, dtype=jnp.int32) >= first


def window(array: jax.Array, start: Any, size: int, axis: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
