"""Reads and checks the bounds that users write."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._box import Box, unlimited
from jaxopt_bp._trees import (
    PyTree,
    broadcast_prefix,
    entry_name,
    is_array,
    is_inexact_array,
    is_known,
)

# Each is told the name, the two bounds and the start of an element.
_CROSSED = "{} has a lower bound of {:g}, above its upper one of {:g}."
_UNDEFINED = "{} has the bounds {:g} and {:g}. For none, write None or inf."
_OUTSIDE = "{0} starts at {3:.9g}, outside its bounds [{1:.9g}, {2:.9g}]."


def read_bounds(bounds: Any, params: PyTree, masks: Sequence[Any] | None = None) -> Box | None:
    """The box of `bounds`, a pair of prefixes of `params`, or None if it bounds nothing.

    `masks` has, for each leaf, whether it is trained, or an array that says so of each element.
    """
    entries = jax.tree.leaves_with_path(params)
    masks = [is_inexact_array(leaf) for _, leaf in entries] if masks is None else masks
    if bounds is None and not any(map(np.ndim, masks)):
        return None
    bounds = as_pair(bounds, sum(np.size(leaf) for _, leaf in entries))
    names = "The lower side of bounds", "The upper side of bounds"
    sides = (
        broadcast_prefix(name, as_prefix(side, params, is_partial=True), params)
        for name, side in zip(names, bounds, strict=True)
    )
    found, only_holds = [], True
    for (path, leaf), mask, low, high in zip(entries, masks, *sides, strict=True):
        limits = None
        if np.any(mask) and not (low is None and high is None):
            limits = _checked_limits(low, high, leaf, mask, path)
        only_holds &= limits is None
        if np.ndim(mask):
            limits = _holding(unlimited(leaf) if limits is None else limits, leaf, mask)
        found.append(limits)
    return Box(found, only_holds) if any(each is not None for each in found) else None


def as_pair(bounds: Any, size: int) -> tuple[Any, Any]:
    """The lower and the upper side, for parameters of `size` numbers."""
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb"):  # SciPy's `Bounds`.
        return np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    is_pair = isinstance(bounds, tuple | list | np.ndarray | jax.Array) and len(bounds) == 2
    # That is how `scipy.optimize.minimize` takes a pair for each parameter.
    is_by_parameter = type(bounds) is list and size == 2 and set(map(type, bounds)) == {tuple}
    if not is_pair or is_by_parameter:
        raise ValueError(
            "bounds must be a pair (lower, upper), each a number, None, or shaped like params, as "
            f"in ([0, 0], [1, None]) or ({{'rate': 0}}, None), not {bounds!r}. For a list with a "
            "pair for each parameter, pass tuple(zip(*pairs))."
        )
    return bounds[0], bounds[1]


def as_prefix(given: Any, params: PyTree, *, is_partial: bool = False) -> PyTree:
    """Lets a list stand for an array, and the reverse, and a dict for any node, such as a module.

    A dict that `is_partial` may lack keys.
    """
    again = lambda given, params: as_prefix(given, params, is_partial=is_partial)
    if isinstance(given, list | tuple) and is_array(params):
        return _Entries(given)
    if isinstance(given, Mapping) and not jax.tree_util.treedef_is_leaf(jax.tree.structure(params)):
        entries, node = jax.tree.flatten_with_path(params, is_leaf=lambda x: x is not params)
        children = {jax.tree_util.keystr(path, simple=True): child for path, child in entries}
        named = {str(key): value for key, value in given.items()}
        if is_partial and (unknown := [key for key in named if key not in children]):
            raise ValueError(f"bounds names {unknown[0]!r}, where params has {list(children)}.")
        if is_partial or named.keys() == children.keys():
            return node.unflatten(again(named.get(key), child) for key, child in children.items())
    if type(params) in (list, tuple):
        is_flat = getattr(given, "ndim", 0) == 1 and not any(getattr(x, "ndim", 0) for x in params)
        if (is_flat or type(given) in (list, tuple)) and len(given) == len(params):
            return type(params)(map(again, given, params, strict=True))
    return given


class _Entries:
    """A list that stands for one array, and so must be one leaf."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.items, dtype)


def _checked_limits(low: Any, high: Any, leaf: Any, mask: Any, path: Any) -> Any:
    name = entry_name(path)
    try:
        limits = _limits(low, high, leaf)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The bounds of {name} must be numbers, None, or arrays that broadcast to its shape "
            f"{leaf.shape}: {error}"
        ) from None
    if is_known(limits) and np.all(limits[0] == -np.inf) and np.all(limits[1] == np.inf):
        return None
    if jnp.iscomplexobj(leaf):
        raise ValueError(f"{name} is complex, and so has no order. Bound its parts as two leaves.")
    if not is_known(limits):
        return limits
    start = np.asarray(leaf, limits.dtype) if is_known(leaf) else limits[0]
    for message, is_wrong in (
        (_CROSSED, limits[0] > limits[1]),
        (_UNDEFINED, np.isnan(limits).any(0)),
        (_OUTSIDE, ((start < limits[0]) | (start > limits[1])) & mask),
    ):
        for index in np.argwhere(is_wrong)[:1].tolist():
            values = (float(each[*index]) for each in (*limits, start))
            raise ValueError(message.format(entry_name(path, index), *values))
    return limits


def _limits(low: Any, high: Any, leaf: Any) -> Any:
    """Both sides in the leaf's shape and dtype. In NumPy if they are known, to compile nothing."""
    is_none = lambda item: item is None
    pairs = (low, -np.inf), (high, np.inf)
    sides = [
        jax.tree.map(lambda x, none=none: none if x is None else x, items, is_leaf=is_none)
        for side, none in pairs
        for items in [side.items if isinstance(side, _Entries) else side]
    ]
    xp, dtype = np if all(map(is_known, jax.tree.leaves(sides))) else jnp, jnp.result_type(leaf)
    with np.errstate(over="ignore"):
        return xp.stack([xp.broadcast_to(xp.asarray(x, dtype), leaf.shape) for x in sides])


def _holding(limits: Any, leaf: Any, mask: np.ndarray) -> Any:
    xp = np if is_known(limits) and is_known(leaf) else jnp
    return xp.where(mask[None], limits, xp.asarray(leaf, limits.dtype)[None])
