"""An objective bound to its parameters and data: traced, but not yet evaluated."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._box import Box
from jaxopt_bp._packing import Packing
from jaxopt_bp._trees import PyTree, is_inexact_array, mesh_of, split_leaves
from jaxopt_bp.curvature.sharding import ONE_DEVICE, Devices
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.curvature.structure.rescaling import scaling_after_products
from jaxopt_bp.curvature.structure.stacking import stack_like_terms
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.term import Term


class Problem(NamedTuple):
    """All that a plan is made from.

    Attributes:
      objective: The objective.
      params: The parameters that are trained.
      complete: Makes the objective's full parameters from the layout's leaves.
      packing: How those come from the floating leaves of `params`.
      terms: The objective's groups, those that are alike as one, on this device's rows.
      layout: The order of the parameters in a vector.
      devices: Where the other rows are.
      box: The bounds on the layout's leaves, or None.
    """

    objective: Objective
    params: PyTree
    complete: Callable[[list[jax.Array]], PyTree]
    packing: Packing
    terms: list[Term]
    layout: Layout
    devices: Devices
    box: Box | None

    def flatten(self, tree: PyTree) -> jax.Array:
        """A tree like `params` as a vector."""
        return self.layout.flatten(self.packing.pack(self.floating_leaves(tree)))

    def spread(self, numbers: list[Any]) -> jax.Array:
        """The vector that holds one of `numbers` at every coordinate of each floating leaf."""
        return self.layout.spread(self.packing.spread(numbers))

    def floating_leaves(self, tree: PyTree) -> list[jax.Array]:
        """The leaves of a tree like `params` that stand where it has floating arrays."""
        pairs = zip(jax.tree.leaves(self.params), jax.tree.leaves(tree), strict=True)
        return [leaf for like, leaf in pairs if is_inexact_array(like)]

    def tree_of(self, leaves: list[jax.Array], other: Callable = jnp.zeros_like) -> PyTree:
        """A tree like `params` from the layout's leaves, and `other(leaf)` where none is."""
        supply = iter(self.packing.unpack(leaves))
        fill = lambda like: next(supply) if is_inexact_array(like) else other(like)
        return jax.tree.map(fill, self.params)

    def moved(self, changes: list[jax.Array]) -> list[jax.Array]:
        """The layout's leaves after these changes, added as `fit` will add them."""
        if self.box is not None:
            return self.box.moved(self.layout.leaves, changes)
        return [leaf + change for leaf, change in zip(self.layout.leaves, changes, strict=True)]

    def vector_box(self) -> Box | None:
        """The bounds on the layout's vector, if there are any."""
        if (box := self.box) is None:
            return None

        def side(place: int, none: float) -> jax.Array:
            return self.layout.spread([none if x is None else x[place] for x in box.limits])

        return Box([jnp.stack([side(0, -jnp.inf), side(1, jnp.inf)])], box.only_holds)

    def room(self) -> tuple[jax.Array, jax.Array] | None:
        """The lowest and the highest step that the bounds allow, if there are any."""
        if self.box is None:
            return None
        low, high = ([*map(jnp.real, side)] for side in self.box.room(self.layout.leaves))
        return self.layout.spread(low), self.layout.spread(high)

    def decay(self) -> jax.Array | None:
        """The objective's weight decay at each coordinate, if it has any."""
        if self.objective.weight_decay is None:
            return None
        dtype = self.layout.dtype

        # Its gradient carries each rate back through `complete`, whatever that rearranges.
        def total(leaves: list[jax.Array]) -> jax.Array:
            pairs = self.objective.decays(self.complete(leaves))
            terms = (jnp.asarray(rate, dtype) * jnp.sum(x.real.astype(dtype)) for x, rate in pairs)
            return sum(terms, jnp.zeros((), dtype))

        zeros = [jnp.zeros(leaf.shape, dtype) for leaf in self.layout.leaves]
        return self.layout.spread(jax.grad(total)(zeros))


def bind(
    objective: Objective,
    params: PyTree,
    data: PyTree = None,
    args: PyTree = None,
    complete: Callable[[PyTree], PyTree] = lambda params: params,
    devices: Devices = ONE_DEVICE,
    drawn: Collection[int] = (),
    box: Box | None = None,
) -> Problem:
    """`complete` puts back whatever the objective takes and `params` leave out.

    `drawn` has the places of the groups whose rows come from a sampler.
    """
    leaves, rebuild = split_leaves(params, is_inexact_array)
    if not sum(leaf.size for leaf in leaves):
        raise ValueError("There is nothing to train: params holds no floating-point array.")
    packing = Packing.of(leaves)
    if box is not None:
        box = box.among([*map(is_inexact_array, jax.tree.leaves(params))]).packed(packing, leaves)
    leaves = packing.pack(leaves)
    from_leaves = lambda leaves: complete(rebuild(packing.unpack(leaves)))
    parts = objective.split(data)
    objective = objective.traced(complete(params), parts, args)
    terms = objective.bind(from_leaves, leaves, parts, args)
    terms = [
        scaling_after_products(term, len(leaves))._replace(is_drawn=place in drawn)
        for place, term in enumerate(terms)
    ]
    if not devices.axes and mesh_of((leaves, parts)) is None:
        terms = stack_like_terms(terms, leaves)
    bounded = [] if box is None else [i for i, each in enumerate(box.limits) if each is not None]
    layout = Layout(leaves, terms, bounded)
    return Problem(objective, params, from_leaves, packing, terms, layout, devices, box)
