"""Bounds on the parameters: read from what users write, and kept through rounding."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._packing import Packing
from jaxopt_bp._trees import (
    PyTree,
    broadcast_prefix,
    entry_name,
    is_array,
    is_inexact_array,
    is_known,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """Where the parameters may lie. An element whose two bounds are equal is held.

    Attributes:
      limits: For each leaf, its lower and upper bounds stacked, or None if it has none.
      only_holds: Every element is either held or unbounded, which suits any method.
    """

    limits: list[Any]
    only_holds: bool = dataclasses.field(default=False, metadata={"static": True})

    def project(self, params: PyTree) -> PyTree:
        """The nearest point inside; NaN if there is none. Its derivative on a bound is 1."""

        def one(low: Any, high: Any, x: Any) -> Any:
            inside = jnp.where(x < low, low, jnp.where(x > high, high, x))
            return jnp.where(low <= high, inside, jnp.nan)

        return self._map(one, params)

    def fixed(self, params: PyTree) -> PyTree:
        """`params`, in which the held elements are constants."""
        return self._map(lambda low, high, x: jnp.where(low == high, low, x), params)

    def room(self, params: PyTree) -> tuple[PyTree, PyTree]:
        """The lowest and highest updates. Even rounded, their sums with `params` are inside."""

        def side(sign: int) -> PyTree:
            one = lambda low, high, x: _distance(x, high if sign > 0 else low, sign)
            return self._map(one, params, other=lambda x: jnp.full_like(x, sign * jnp.inf))

        return side(-1), side(1)

    def shortened(self, params: PyTree, updates: PyTree) -> PyTree:
        def one(low: Any, high: Any, update: Any, x: Any) -> Any:
            return jnp.clip(update, _distance(x, low, -1), _distance(x, high, 1))

        return self._map(one, updates, params)

    def moved(self, params: PyTree, updates: PyTree) -> PyTree:
        """As `optax.apply_updates`, but an update that takes all its room ends on the bound."""

        def one(low: Any, high: Any, x: Any, update: Any) -> Any:
            new = jnp.where(update >= _distance(x, high, 1), high, (x + update).astype(x.dtype))
            return jnp.where(update <= _distance(x, low, -1), low, new)

        return self._map(one, params, updates, other=lambda x, u: (x + u).astype(x.dtype))

    def inward(self, params: PyTree, vector: PyTree, sign: int = 1) -> PyTree:
        """`vector`, but zero where `sign` times it leads out of the box at once."""

        def one(low: Any, high: Any, v: Any, x: Any) -> Any:
            return jnp.where(is_blocked(low, high, x, sign * v), 0, v)

        return self._map(one, vector, params)

    def is_free(self, point: jax.Array, gradient: jax.Array) -> jax.Array:
        """For the box of one vector, where no bound blocks the descent."""
        low, high = self.limits[0]
        return ~is_blocked(low, high, point, -gradient)

    def active(self, params: PyTree, grad: PyTree) -> Box:
        """The box that holds the elements whose descent a bound blocks, and frees all others."""

        def one(limits: Any, x: Any, slope: Any) -> Any:
            low, high = limits
            bound = jnp.where(x <= low, low, high)
            unbounded = jnp.stack([jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf)])
            return jnp.where(is_blocked(low, high, x, -slope), bound[None], unbounded)

        entries = zip(self.limits, jax.tree.leaves(params), jax.tree.leaves(grad), strict=True)
        return Box([None if each[0] is None else one(*each) for each in entries], True)

    def among(self, chosen: Sequence[bool]) -> Box:
        """For the chosen leaves alone."""
        limits = [each for each, wanted in zip(self.limits, chosen, strict=True) if wanted]
        return dataclasses.replace(self, limits=limits)

    def packed(self, packing: Packing, leaves: Sequence[Any]) -> Box:
        """For `packing.pack(leaves)`."""
        pairs = list(zip(self.limits, leaves, strict=True))
        is_bounded = [any(x is not None for x, _ in run) for _, run in packing.grouped(pairs)]
        pieces = packing.pack([_limits(None, None, leaf) if x is None else x for x, leaf in pairs])
        limits = [piece if keep else None for piece, keep in zip(pieces, is_bounded, strict=True)]
        return dataclasses.replace(self, limits=limits)

    def _map(self, function: Callable, *trees: PyTree, other: Callable = lambda x, *_: x) -> PyTree:
        """`function(lower, upper, *leaves)` where there are bounds, else `other(*leaves)`."""
        entries = zip(self.limits, *map(jax.tree.leaves, trees), strict=True)
        return jax.tree.structure(trees[0]).unflatten(
            other(*leaves) if limits is None else function(*limits, *leaves)
            for limits, *leaves in entries
        )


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
            limits = _holding(_limits(None, None, leaf) if limits is None else limits, leaf, mask)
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
    faults = {"{} has a lower bound of {:g}, above its upper one of {:g}.": limits[0] > limits[1]}
    faults["{} has the bounds {:g} and {:g}. For none, write None or inf."] = np.isnan(limits).any(
        0
    )
    start = np.asarray(leaf, limits.dtype) if is_known(leaf) else limits[0]
    outside = "{0} starts at {3:.9g}, outside its bounds [{1:.9g}, {2:.9g}]."
    faults[outside] = ((start < limits[0]) | (start > limits[1])) & mask
    for message, is_wrong in faults.items():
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


def _distance(x: jax.Array, bound: jax.Array, sign: int) -> jax.Array:
    distance = bound - x
    overshoots = sign * (x + distance) > sign * bound
    return jnp.where(overshoots, distance * (1 - float(jnp.finfo(distance.dtype).eps)), distance)


def is_blocked(low: Any, high: Any, x: Any, direction: Any) -> jax.Array:
    """Whether `x` cannot move in this `direction` at all."""
    return ((x <= low) & (direction < 0)) | ((x >= high) & (direction > 0)) | (low == high)
