"""Data, starts and `args` as users hold them, turned into arrays or refused with the cause."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_bp._trees import PyTree, is_array

# Rounding to 32 bits may move a column by this share of its spread.
_TOLERATED_BLUR = 1e-3
# In a matrix of fewer rows, some column is nearly constant by chance.
_LEAST_ROWS = 4
WHICH_AXIS = (
    "Which axis holds the rows? Pass columns as a tuple of arrays, (xs, ys), and rows as one "
    "array, np.array(rows)."
)


def as_array(leaf: Any, where: str, *, is_column: bool = True) -> Any:
    """The one conversion. Only in what `is_column` do the differences between entries count."""
    if isinstance(leaf, jax.Array):
        return leaf
    if any(isinstance(item, jax.Array) for item in jax.tree.leaves(leaf)):
        return jnp.asarray(leaf)
    array = _to_numpy(leaf, where)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.size and array.dtype.kind in "iu":
        limits = np.iinfo(narrow)
        if limits.min <= array.min() and array.max() <= limits.max:
            return array
        if array.dtype.kind == "u":  # It may be a seed, which a float would not keep.
            raise _too_wide(where, array.min(), array.max())
        array, narrow = array.astype(float), np.dtype(np.float32)
    if narrow != array.dtype:
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            check_rounding(part if is_column else part.reshape(1, -1), part.dtype, where)
    return array


def as_arrays(data: PyTree, name: str = "data", *, by_row: bool = False) -> PyTree:
    """Converts lists of numbers, pandas objects and the like; the pytree around them stays."""
    if by_row:
        check_orientation(data, name)
    check_indexes(data, name)
    convert = lambda path, leaf: as_array(leaf, name + keystr(path))
    return jax.tree.map_with_path(convert, data, is_leaf=_is_list_of_numbers)


def as_traced(args: PyTree, name: str = "args", *, is_column: bool = True) -> PyTree:
    """Turns numbers and array-likes into arrays, so that new values compile nothing."""

    def convert(path: Any, leaf: Any) -> Any:
        is_number = isinstance(leaf, numbers.Number) and not isinstance(leaf, bool | np.generic)
        if isinstance(leaf, jax.Array) or not (is_number or hasattr(leaf, "__array__")):
            return leaf
        array = as_array(leaf, name + keystr(path), is_column=is_column)
        # As in JAX, a Python number takes the dtype of what it meets.
        return jnp.asarray(array.item()) if is_number else array

    return jax.tree.map_with_path(convert, args)


def count_rows(data: PyTree, name: str = "data") -> int:
    """The length of the leading axis that all leaves share."""
    shapes = {name + keystr(path): np.shape(x) for path, x in jax.tree.leaves_with_path(data)}
    lengths = {shape[:1] for shape in shapes.values()}
    listing = ", ".join(f"{where} has shape {shape}" for where, shape in list(shapes.items())[:8])
    if not shapes or lengths == {(0,)}:
        raise ValueError(f"{name} is empty. Pass at least one row, or None for no data.")
    if len(lengths) > 1 or lengths == {()}:
        raise ValueError(
            f"Every leaf of {name} needs one row per example, so the same length along its first "
            f"axis, but {listing}. Turn a list of rows into columns, with np.stack or "
            "dict(pd.DataFrame(records)), and pass what all examples share as args=."
        )
    return lengths.pop()[0]


def check_orientation(data: PyTree, name: str) -> None:
    """Refuses a sequence of sequences that could as well be rows as columns."""
    if type(data) not in (list, tuple) or len(data) < 2:
        return
    is_sequence = lambda item: type(item) in (list, tuple) or getattr(item, "ndim", 0) == 1
    if not all(map(is_sequence, data)) or len(lengths := set(map(len, data))) > 1:
        return
    count, length = len(data), lengths.pop()
    if not length or not all(_is_number(next(iter(item))) for item in data if not is_array(item)):
        return
    if _is_list_of_numbers(data):  # These would be read as rows, and any other as columns.
        is_doubtful = count <= length
    else:
        is_doubtful = count >= length and (type(data) is list or type(data[0]) is tuple)
    if is_doubtful:
        raise ValueError(
            f"{name} is a {type(data).__name__} of {count} sequences of {length} numbers. "
            + WHICH_AXIS
        )


def check_indexes(data: PyTree, name: str) -> None:
    """Rows are matched by position, where pandas would match them by label."""
    is_labelled = lambda leaf: hasattr(leaf, "iloc")
    leaves = jax.tree.leaves_with_path(data, is_leaf=_is_list_of_numbers)
    indexes = [(name + keystr(path), leaf.index) for path, leaf in leaves if is_labelled(leaf)]
    for (first, mine), (second, theirs) in itertools.pairwise(
        sorted(indexes, key=lambda x: len(x[1]))
    ):
        if len(mine) == len(theirs) and not mine.equals(theirs) and mine.isin(theirs).any():
            raise ValueError(
                f"{first} and {second} have pandas indexes that disagree, so their rows may not "
                "belong together. Match them by label with a.align(b), or by position with "
                ".to_numpy()."
            )


def check_same_columns(data: PyTree, validation: PyTree) -> None:
    """A DataFrame becomes one array, whose columns are known by their position alone."""
    leaves = lambda tree: jax.tree.leaves(tree, is_leaf=_is_list_of_numbers)
    for first, second in zip(leaves(data), leaves(validation), strict=False):
        mine, theirs = (list(getattr(frame, "columns", ())) for frame in (first, second))
        if mine != theirs and set(mine) == set(theirs):
            raise ValueError(
                f"data has the columns {mine}, but validation has them as {theirs}. Put them in "
                "one order."
            )


def check_rounding(array: np.ndarray, dtype: Any, where: str) -> None:
    """Refuses values that JAX would ruin without a word, in making them floats of this `dtype`."""
    limits = jnp.finfo(jax.dtypes.canonicalize_dtype(dtype))
    if limits.bits > 32 or array.size == 0:
        return
    table = np.atleast_1d(array)
    low, high = table.min(0).astype(float), table.max(0).astype(float)
    if not np.isfinite(np.stack([low, high])).all():  # Such entries are located by the fit.
        finite = np.where(np.isfinite(table), table, np.nan)
        low, high = (np.nan_to_num(each.reduce(finite)) for each in (np.fmin, np.fmax))
    size, spread = np.maximum(abs(low), abs(high)), high - low
    # A spread at the rounding level of float64 is a constant column.
    ruined = (size * float(limits.eps) / 2 > _TOLERATED_BLUR * spread) & (spread > 1e-13 * size)
    ruined &= table.ndim == 1 or len(table) >= _LEAST_ROWS
    if array.dtype.kind != "f":
        ruined &= size > 2 / float(limits.eps)
    is_tiny = (size > 0) & (size < float(limits.tiny))
    ruined |= (size > float(limits.max)) | (is_tiny & (np.max(size) < float(limits.tiny)))
    if np.any(ruined):
        column = np.argmax(ruined)
        raise _too_wide(where, low.flat[column], high.flat[column])


def _too_wide(where: str, low: Any, high: Any) -> ValueError:
    values = f"the value {low:.15g}" if low == high else f"values from {low:.15g} to {high:.15g}"
    return ValueError(
        f"{where} has {values}, which JAX would cut to 32 bits and so lose. Centre and scale "
        "first, or use float64, with jax.config.update('jax_enable_x64', True) at the start."
    )


def _is_number(item: Any) -> bool:
    return isinstance(item, numbers.Number | str) or (is_array(item) and item.ndim == 0)


def _is_list_of_numbers(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return type(node) is list
    if _is_number(node[0]) or (node[0] is None and any(map(_is_number, node))):
        # A tuple of a number and an array is a pytree.
        return type(node) is list or all(np.ndim(item) == 0 for item in node)
    return type(node) is list and type(node[0]) in (list, tuple) and _is_list_of_numbers(node[0])


def _to_numpy(leaf: Any, where: str) -> np.ndarray:
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise ValueError(f"{where} has masked entries. Drop or fill those rows first.")
    if getattr(getattr(leaf, "dtype", None), "names", None):
        raise ValueError(f"{where} has named fields. Pass {{k: a[k] for k in a.dtype.names}}.")
    if callable(leaf):
        raise ValueError(
            f"{where} is a function. A sampler is all of fit's data or all of one group's, and may "
            "return a tuple or a dict. Elsewhere, as for validation, call it and pass its rows."
        )
    if not (hasattr(leaf, "__array__") or isinstance(leaf, Sequence | numbers.Number)):
        raise ValueError(
            f"{where} is a {type(leaf).__name__}. Pass arrays or lists, in a tuple or a dict."
        )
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
    array = array.astype(float if is_extended else array.dtype.newbyteorder("="), copy=False)
    # JAX reuses what it once made of an array object, even after a change in place or of dtype.
    return array.view()
