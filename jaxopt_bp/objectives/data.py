"""Data as users hold it, turned into arrays or refused with the cause."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import PyTree, is_array

# Rounding to 32 bits may move a column by this share of its spread.
_TOLERATED_BLUR = 1e-3


def as_arrays(data: PyTree, name: str = "data") -> PyTree:
    """Converts lists of numbers, pandas objects and the like; the pytree around them stays."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        where = name + jax.tree_util.keystr(path)
        if any(isinstance(item, jax.Array) for item in jax.tree.leaves(leaf)):
            return jnp.asarray(leaf)
        array = _to_numpy(leaf, where)
        _check_narrowing(array, where)
        return array

    return jax.tree.map_with_path(convert, data, is_leaf=_is_list_of_numbers)


def as_traced(args: PyTree) -> PyTree:
    """Turns numbers and array-likes into arrays, so that new values compile nothing."""

    def convert(leaf: Any) -> Any:
        if is_array(leaf) or isinstance(leaf, bool):
            return leaf
        if isinstance(leaf, numbers.Number):
            return jnp.asarray(leaf)
        return _to_numpy(leaf, "args") if hasattr(leaf, "__array__") else leaf

    return jax.tree.map(convert, args)


def count_rows(data: PyTree, name: str = "data") -> int:
    """The length of the leading axis that all leaves share."""
    shapes = {
        name + jax.tree_util.keystr(p): np.shape(x) for p, x in jax.tree.leaves_with_path(data)
    }
    lengths = {shape[:1] for shape in shapes.values()}
    listing = ", ".join(f"{where} has shape {shape}" for where, shape in list(shapes.items())[:8])
    if not shapes or lengths == {(0,)}:
        raise ValueError(f"{name} is empty. Pass at least one row, or None for no data.")
    if len(lengths) > 1 or lengths == {()}:
        raise ValueError(
            f"Every leaf of {name} needs one row per example, so the same length along its first "
            f"axis, but {listing}. Pass what all examples share as args=."
        )
    return lengths.pop()[0]


def _is_list_of_numbers(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return type(node) is list
    first = node[0]
    if isinstance(first, numbers.Number | str) or (is_array(first) and first.ndim == 0):
        # A tuple of a number and an array is a pytree.
        return type(node) is list or all(np.ndim(item) == 0 for item in node)
    return type(node) is list and type(first) in (list, tuple) and _is_list_of_numbers(first)


def _to_numpy(leaf: Any, where: str) -> np.ndarray:
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise ValueError(f"{where} has masked entries. Drop or fill those rows first.")
    try:
        array = np.asarray(leaf)
        if array.dtype.kind in "OSU":
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{where} is not a rectangular table of numbers ({error}). "
            "Encode text columns, and drop or fill missing entries."
        ) from None
    if array.dtype.kind in "mM":
        raise ValueError(f"{where} holds dates or durations. Convert them to numbers first.")
    # JAX takes neither a foreign byte order nor extended precision.
    is_extended = array.dtype.kind == "f" and array.dtype.itemsize > 8
    return array.astype(float if is_extended else array.dtype.newbyteorder("="), copy=False)


def _check_narrowing(array: np.ndarray, where: str) -> None:
    """Refuses 64-bit values that JAX's 32-bit mode would ruin without a word."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow.itemsize == array.dtype.itemsize or array.size == 0 or array.dtype.kind == "c":
        return
    table = np.atleast_1d(array)
    low, high = table.min(0).astype(float), table.max(0).astype(float)
    with np.errstate(invalid="ignore"):  # Infinite entries are reported by the fit.
        size, spread = np.maximum(abs(low), abs(high)), high - low
    # Signed integers reach the residual as floats too. A spread at the rounding level of float64
    # is a constant column.
    single = np.finfo(np.float32)
    blurred = (size * single.eps / 2 > _TOLERATED_BLUR * spread) & (spread > 1e-13 * size)
    if array.dtype.kind == "f":
        ruined = blurred | (np.isfinite(size) & (size > float(single.max)))
        ruined |= 0 < np.max(size) < float(single.tiny)
    else:
        is_inexact = (array.dtype.kind == "i") & (size > 2 / single.eps)
        ruined = (size > np.iinfo(narrow).max) | (blurred & is_inexact)
    if np.any(ruined):
        column = np.argmax(ruined)
        raise ValueError(
            f"{where} has values from {low.flat[column]:.15g} to {high.flat[column]:.15g}, which "
            f"JAX would cut to 32 bits and so lose. Centre and scale them first, or call "
            "jax.config.update('jax_enable_x64', True) at the start of the program."
        )
