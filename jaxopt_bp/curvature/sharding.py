"""Rows divided among devices: each works on its own, and only sums cross between them."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_bp._compile import Mixed
from jaxopt_bp._data import count_rows
from jaxopt_bp._trees import PyTree, mesh_of
from jaxopt_bp.objectives.objective import Objective


class Devices(NamedTuple):
    """The axes of the `shard_map` around the caller, and whether each group's rows are divided."""

    axes: tuple[str, ...] = ()
    divided: tuple[bool, ...] = ()

    @property
    def size(self) -> int:
        return jax.lax.axis_size(self.axes) if self.axes else 1

    def total(self, shares: Iterable[PyTree]) -> Any:
        """The sum of one pytree per term, over all devices.

        A `cond` or loop that calls this must depend on every sum before it. XLA's CPU runtime
        would otherwise run two such sums at once, and confuse their buffers.
        """
        summed = functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), shares)
        return jax.lax.psum(summed, self.axes) if self.axes else summed

    def gather(self, share: jax.Array) -> jax.Array:
        """Every device's `share`, joined along the first axis."""
        return jax.lax.all_gather(share, self.axes, tiled=True) if self.axes else share


ONE_DEVICE = Devices()


def on_devices[T](
    function: Callable[[PyTree, PyTree, Any, Devices], T],
    objective: Objective,
    params: PyTree,
    data: PyTree,
    shared: Any,
) -> T:
    """`function(params, data, shared, devices)`, on each device's rows if the inputs have a mesh.

    Its result must be the same on every device.
    """
    parts = objective.split(data)
    mesh = mesh_of((parts, params))
    if mesh is None:
        return function(params, data, shared, ONE_DEVICE)

    axes = mesh.explicit_axes or mesh.axis_names
    count = math.prod(mesh.shape[axis] for axis in axes)
    divided = tuple(
        group.per_example
        and part is not None
        and count_rows(part, group.label("data")) % count == 0
        for group, part in zip(objective.groups, parts, strict=True)
    )
    specs = [PartitionSpec(axes) if each else PartitionSpec() for each in divided], PartitionSpec()
    inputs: Any = parts, Mixed((params, shared))
    if mesh.explicit_axes:
        inputs = jax.reshard(inputs, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))

    def on_one(parts: list[PyTree], rest: Mixed) -> T:
        params, shared = rest.tree
        return function(params, objective.join(parts), shared, Devices(axes, divided))

    run = jax.shard_map(
        on_one, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )
    return run(*inputs)


def place_like(tree: PyTree, params: PyTree) -> PyTree:
    """Gives `tree` the explicit sharding of `params`, where they have one."""

    def place(leaf: jax.Array, like: jax.Array) -> jax.Array:
        sharding = jax.typeof(like).sharding
        return jax.reshard(leaf, sharding) if sharding.mesh.explicit_axes else leaf

    return jax.tree.map(place, tree, params)
