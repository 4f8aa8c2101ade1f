"""Pytree helpers that every layer shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

type PyTree = Any


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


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
