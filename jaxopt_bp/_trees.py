"""Pytree helpers that every layer shares."""

import functools
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

type PyTree = Any

# Up to this many numbers are cheaper as a constant of the program than as a kernel.
_MOST_CONSTANTS = 2**14
_SHORT_AXIS = 8
_BY_VALUE = (int, float, complex, str, types.NoneType, types.MethodType)


class Identity:
    """Compares by identity, and keeps the object alive so that its `id` is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def static_key(value: object) -> Hashable:
    """The type is part of the key, since 1, 1.0 and True are equal."""
    return (type(value), value) if isinstance(value, _BY_VALUE) else Identity(value)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def is_known(array: Any) -> bool:
    """Whether this process can read its values now."""
    if is_tracer(array):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def working_dtype(tree: PyTree) -> np.dtype:
    """The real dtype to compute in: the widest in `tree`, and float32 at least."""
    dtypes = [jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)]
    inexact = [jnp.finfo(dtype).dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return np.dtype(np.float64 if np.float64 in inexact else np.float32)


def to_real(leaf: jax.Array, dtype: np.dtype) -> jax.Array:
    """`leaf` in the real `dtype`; a complex one gains a leading axis for its two parts."""
    if jnp.iscomplexobj(leaf):
        leaf = jnp.stack([leaf.real, leaf.imag])
    return jnp.asarray(leaf, dtype)


def from_real(real: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `to_real`."""
    if jnp.iscomplexobj(like):
        real = jax.lax.complex(real[0], real[1])
    return real.astype(jnp.result_type(like))


def ravel_real(tree: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    """One real vector in the working dtype, and the way back to the dtypes of `tree`."""
    dtype = working_dtype(tree)
    vector, unravel = ravel_pytree(jax.tree.map(lambda leaf: to_real(leaf, dtype), tree))
    return vector, lambda vector: jax.tree.map(from_real, unravel(vector), tree)


def is_inexact_array(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def rounding_unit(tree: PyTree) -> float:
    """The machine epsilon of the coarsest floating dtype in `tree`."""
    leaves = filter(is_inexact_array, jax.tree.leaves(tree))
    return max(float(jnp.finfo(jnp.result_type(leaf)).eps) for leaf in leaves)


def reduce_together(
    maxima: Sequence[jax.Array] = (), sums: Sequence[jax.Array] = ()
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Reduces vectors of one length in one pass, which compiles to one kernel."""
    count = len(maxima)
    starts = [np.array(-np.inf, x.dtype) for x in maxima] + [np.array(0, x.dtype) for x in sums]

    def combine(left: Any, right: Any) -> list[jax.Array]:
        pairs = enumerate(zip(left, right, strict=True))
        return [jnp.maximum(a, b) if place < count else a + b for place, (a, b) in pairs]

    results = jax.lax.reduce([*maxima, *sums], starts, combine, (0,))
    return results[:count], results[count:]


def short_sum(array: jax.Array, axis: int) -> jax.Array:
    """`jnp.sum` along an axis that is often short. A CPU then adds slices many times sooner."""
    if not 0 < array.shape[axis] <= _SHORT_AXIS:
        return jnp.sum(array, axis)
    return functools.reduce(jnp.add, jnp.unstack(array, axis=axis))


def contract(matrix: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """The product along one axis of `matrix`, at full precision.

    Asked for that precision, a CPU takes five times as long. No device rounds float64 anyway.
    """
    if matrix.dtype == vector.dtype == np.float64:
        return jnp.tensordot(matrix, vector, (axis, 0), precision="default")
    return jnp.sum(matrix * jnp.expand_dims(vector, 1 - axis), axis)


def scattered_numbers(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Fixed numbers in [-1, 1] with no pattern. `jax.random` would take far longer to compile."""
    count = math.prod(shape)
    mixed = scramble(
        (np if count <= _MOST_CONSTANTS else jnp).arange(1, count + 1, dtype=np.uint32)
    )
    return jnp.asarray(((mixed >> 8).astype(dtype) * 2.0**-23 - 1).reshape(shape))


def nudges(point: jax.Array, eps: float, count: int) -> jax.Array:
    """So many steps in the last digits of a vector, which show how rounding moves a loss."""
    return 4 * eps * point[None] * jnp.sign(scattered_numbers((count, len(point)), point.dtype))


def scramble(words: Any) -> Any:
    """A hash of each unsigned 32-bit integer."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        words = (words ^ (words >> 16)) * np.uint32(multiplier)
    return words


def mesh_of(tree: PyTree) -> jax.sharding.AbstractMesh | None:
    """The mesh of several devices that arrays in `tree` live on, outside any `shard_map`."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array):
            mesh = jax.typeof(leaf).sharding.mesh
            if not mesh.empty and not mesh.manual_axes:
                return mesh
    return None


def split_leaves(
    tree: PyTree, wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[list[Any]], PyTree]]:
    """The leaves that are `wanted`, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if wanted(leaf)]

    def rebuild(replacements: list[Any]) -> PyTree:
        new = dict(zip(places, replacements, strict=True))
        return structure.unflatten([new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild


def broadcast_prefix(name: str, prefix: PyTree, params: PyTree) -> list[Any]:
    """For each leaf of `params`, the leaf of `prefix` above it, which may be None."""
    spread: list[Any] = []
    repeat = lambda value, subtree: spread.extend([value] * len(jax.tree.leaves(subtree)))
    try:
        jax.tree.map(repeat, prefix, params, is_leaf=lambda node: node is None)
    except ValueError as error:
        raise ValueError(
            f"{name} must be one value, or a pytree prefix of the parameters: {error}"
        ) from None
    return spread


def entry_name(path: Any, index: Sequence[int] = ()) -> str:
    """An element of the parameters, as the user would index it."""
    place = ", ".join(map(str, index))
    return f"params{jax.tree_util.keystr(path)}{place and f'[{place}]'}"


def one_number(value: Any, name: str, hint: str = "") -> jax.Array:
    is_number = is_array(value) or isinstance(value, int | float)
    if not is_number or jnp.shape(value) != () or jnp.iscomplexobj(value):
        found = jax.typeof(value) if is_number else f"a {type(value).__name__}"
        raise TypeError(f"{name} must return one real number, not {found}.{hint}")
    return jnp.asarray(value, working_dtype(value))
