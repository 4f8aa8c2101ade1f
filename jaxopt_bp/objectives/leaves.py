"""Which leaves of a model are parameters."""

import sys
from typing import Any

import jax

from jaxopt_bp._trees import PyTree, is_inexact_array


def learnable_leaves(params: PyTree) -> list[bool]:
    """For each leaf, whether it is a floating array and not, say, an NNX running mean."""
    nodes = jax.tree.leaves(params, is_leaf=is_nnx_variable)
    return [is_param(node) and is_inexact_array(x) for node in nodes for x in jax.tree.leaves(node)]


def is_nnx_variable(node: Any) -> bool:
    # Flax is no dependency, and whoever holds such a variable has imported it.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def is_param(node: Any) -> bool:
    return not is_nnx_variable(node) or isinstance(node, sys.modules["flax.nnx"].Param)
