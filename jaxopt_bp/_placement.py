"""Which device a call runs on."""

import contextlib
from typing import Any

import jax

from jaxopt_bp._trees import PyTree, is_tracer


def default_device() -> Any:
    """It is part of the key of every trace, so code under `jit` may plan for it."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def committed_leaf(tree: PyTree) -> jax.Array | None:
    """An array in `tree` that decides where a computation runs. A tracer has no device."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not is_tracer(x))
    return next((array for array in arrays if array.committed), None)


def beside(tree: PyTree, others: PyTree) -> PyTree:
    """`tree`, committed where the results of a program on it and `others` will be."""
    placed = committed_leaf((tree, others))
    return tree if placed is None else jax.device_put(tree, placed.sharding)


def is_spread(tree: PyTree) -> bool:
    """Whether any array in `tree` lives on a mesh, or on several devices."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    is_on_one = lambda x: len(x.sharding.device_set) == 1 and jax.typeof(x).sharding.mesh.empty
    return not (all(map(is_on_one, arrays)) and jax.sharding.get_abstract_mesh().empty)


def on_device_of(tree: PyTree) -> contextlib.AbstractContextManager:
    """Makes the device that `tree` is committed to the default."""
    leaf = committed_leaf(tree)
    devices = set() if leaf is None else leaf.sharding.addressable_devices
    if not devices or default_device() in devices:
        return contextlib.nullcontext()
    return jax.default_device(min(devices, key=lambda device: device.id))
