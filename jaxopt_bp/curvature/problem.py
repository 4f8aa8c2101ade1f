"""An objective bound to its parameters and data: traced, but not yet evaluated."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, is_inexact_array, split_leaves
from jaxopt_bp.curvature.sharding import ONE_DEVICE, Devices
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.term import Term


class Problem(NamedTuple):
    """All that a plan is made from.

    Attributes:
      objective: The objective.
      params: The parameters that are trained.
      complete: Makes the objective's full parameters from their floating leaves.
      terms: The objective's groups, on this device's rows.
      layout: The order of the parameters in a vector.
      devices: Where the other rows are.
    """

    objective: Objective
    params: PyTree
    complete: Callable[[list[jax.Array]], PyTree]
    terms: list[Term]
    layout: Layout
    devices: Devices

    def floating_leaves(self, tree: PyTree) -> list[jax.Array]:
        """The leaves of a tree like `params` that stand where it has floating arrays."""
        pairs = zip(jax.tree.leaves(self.params), jax.tree.leaves(tree), strict=True)
        return [leaf for like, leaf in pairs if is_inexact_array(like)]

    def tree_of(self, leaves: list[jax.Array], other: Callable = jnp.zeros_like) -> PyTree:
        """Undoes `floating_leaves`, with `other(leaf)` for the leaves that are not floating."""
        supply = iter(leaves)
        fill = lambda like: next(supply) if is_inexact_array(like) else other(like)
        return jax.tree.map(fill, self.params)


def bind(
    objective: Objective,
    params: PyTree,
    data: PyTree = None,
    args: PyTree = None,
    complete: Callable[[PyTree], PyTree] = lambda params: params,
    devices: Devices = ONE_DEVICE,
) -> Problem:
    """`complete` puts back whatever the objective takes and `params` leave out."""
    leaves, rebuild = split_leaves(params, is_inexact_array)
    if not sum(leaf.size for leaf in leaves):
        raise ValueError("There is nothing to train: params holds no floating-point array.")
    from_leaves = lambda leaves: complete(rebuild(leaves))
    parts = objective.split(data)
    objective = objective.traced(complete(params), parts, args)
    terms = objective.bind(from_leaves, leaves, parts, args)
    return Problem(objective, params, from_leaves, terms, Layout(leaves, terms), devices)
