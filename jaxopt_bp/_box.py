"""The box that bounds the parameters, and steps that stay inside it through rounding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._packing import Packing
from jaxopt_bp._trees import (
    PyTree,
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
            return jnp.where(is_blocked(low, high, x, -slope), bound[None], unlimited(x))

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
        pieces = packing.pack([unlimited(leaf) if x is None else x for x, leaf in pairs])
        limits = [piece if keep else None for piece, keep in zip(pieces, is_bounded, strict=True)]
        return dataclasses.replace(self, limits=limits)

    def _map(self, function: Callable, *trees: PyTree, other: Callable = lambda x, *_: x) -> PyTree:
        """`function(lower, upper, *leaves)` where there are bounds, else `other(*leaves)`."""
        entries = zip(self.limits, *map(jax.tree.leaves, trees), strict=True)
        return jax.tree.structure(trees[0]).unflatten(
            other(*leaves) if limits is None else function(*limits, *leaves)
            for limits, *leaves in entries
        )


def unlimited(leaf: Any) -> np.ndarray:
    """The limits of a leaf that has none."""
    return np.stack(
        [np.full(leaf.shape, side, jnp.result_type(leaf)) for side in (-np.inf, np.inf)]
    )


def _distance(x: jax.Array, bound: jax.Array, sign: int) -> jax.Array:
    distance = bound - x
    overshoots = sign * (x + distance) > sign * bound
    return jnp.where(overshoots, distance * (1 - float(jnp.finfo(distance.dtype).eps)), distance)


def is_blocked(low: Any, high: Any, x: Any, direction: Any) -> jax.Array:
    """Whether `x` cannot move in this `direction` at all."""
    return ((x <= low) & (direction < 0)) | ((x >= high) & (direction > 0)) | (low == high)
