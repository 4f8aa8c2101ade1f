"""Turns what users pass (lists, pandas objects, integers) into arrays, or says why it cannot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxopt_bp._trees import PyTree

type Array = jax.Array | np.ndarray


def as_array(name: str, value: Any) -> Array:
    """A numeric array. Host data stays on the host, with all its digits."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and _holds_tracer(value):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
        # A table whose columns differ in type arrives as objects.
        array = array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "USMm":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}; encode it as numbers.")
    return array


def _holds_tracer(value: list | tuple) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value))


def as_floats(name: str, value: Any) -> Array:
    array = as_array(name, value)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def map_arrays(convert: Any, name: str, tree: PyTree) -> PyTree:
    """Converts each leaf of `tree`, where a list counts as one array."""
    return jax.tree.map(lambda leaf: convert(name, leaf), tree, is_leaf=lambda x: type(x) is list)


def as_network_input(x: Any, width: int) -> jax.Array:
    """`x` with a last axis of `width` inputs. A scalar is one example of a single input."""
    array = jnp.asarray(as_floats("x", x))
    shape = array.shape or (1,)
    if shape[-1] != width:
        hint = " For a batch of single numbers, pass x.reshape(-1, 1)." if width == 1 else ""
        raise ValueError(
            f"The network takes {width} input(s) along the last axis of x, "
            f"but x has shape {array.shape}.{hint}"
        )
    return array.reshape(shape)


def check_finite(name: str, array: Array) -> None:
    if isinstance(array, Tracer):
        return
    finite = np.isfinite(np.asarray(array))
    if not finite.all():
        row = np.argwhere(~np.atleast_1d(finite))[0, 0]
        raise ValueError(f"{name} has a NaN or infinity in row {row}; drop or fill in such rows.")


def check_shapes(name: str, tree: PyTree, expected: PyTree) -> None:
    """Requires the structure and shapes of `expected`, since broadcasting would hide a mistake."""
    found, wanted = jax.tree.map(np.shape, tree), jax.tree.map(np.shape, expected)
    if found != wanted:
        raise ValueError(
            f"{name} must have the shapes {wanted}, not {found}. Check the width of the inputs, "
            f"and that {name} come from this model's init."
        )


def shaped(*shape: int) -> jax.ShapeDtypeStruct:
    """A stand-in for an array, for `check_shapes`."""
    return jax.ShapeDtypeStruct(shape, np.float32)
