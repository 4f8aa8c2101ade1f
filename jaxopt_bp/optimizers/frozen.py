"""Holds the leaves that `optax.freeze` froze earlier in a chain, so that no method moves them."""

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, ravel_real
from jaxopt_bp.linesearch.vectors import zero_unless


def free_leaves(params: PyTree, updates: PyTree, grad: PyTree) -> PyTree:
    """A flag for each leaf: False if an earlier link zeroed its whole gradient.

    A leaf whose gradient is zero anyway cannot be told from a frozen one, and stays free.
    """
    if updates is None or grad is None:
        return jax.tree.map(lambda _: jnp.asarray(True), params)
    return jax.tree.map(lambda new, old: jnp.any(new != 0) | jnp.all(old == 0), updates, grad)


def masked(free: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(zero_unless, free, tree)


def free_entries(free: PyTree, params: PyTree) -> jax.Array:
    """The flags in the coordinates of `ravel_real`."""
    vector, unravel = ravel_real(params)
    return ravel_real(masked(free, unravel(jnp.ones_like(vector))))[0] != 0
