"""Sigmoid networks on a directed acyclic graph."""

import collections
import graphlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_bp.models._inputs import as_floats, as_network_input, check_shapes, map_arrays, shaped
from jaxopt_bp.models._stages import Parents, evaluate, make_plan


@jax.tree_util.register_static
class SigmoidGraph:
    """A network of sigmoid units wired in any way that has no cycle.

    Unit j returns sigmoid(b_j + Σ w_hj·f_h), summed over its parents h, which are inputs or other
    units. The parameters are `{"w": a weight per edge, "b": a bias per unit}`, in the order of
    `edges` and `units`. `graph(params, x)` takes one example, or a batch along any leading axes.
    Compile time grows at most with the graph's depth, and memory with its edges.

    Args:
        inputs: The names of the inputs, in the order of the last axis of `x`.
        parents: For each unit, in any order, the names of its parents.
        outputs: The names whose values are returned; by default, the units that feed no other.

    Attributes:
        inputs: The names of the inputs.
        units: The names of the units, in the order of `parents`.
        edges: The `(parent, unit)` pairs, in the order of `parents`.
        outputs: The names of the outputs.
        depth: The number of units on the longest path.

    Examples:
        >>> from jaxopt_bp.models import SigmoidGraph
        >>> graph = SigmoidGraph(["x"], {"hidden": ["x"], "out": ["hidden", "x"]})
        >>> graph.edges
        (('x', 'hidden'), ('hidden', 'out'), ('x', 'out'))
        >>> graph({"w": [1, 3, 1], "b": [-2, -3.5]}, [2]).tolist()
        [0.5]
    """

    def __init__(
        self,
        inputs: Iterable[Hashable],
        parents: Mapping[Any, Iterable[Hashable]],
        outputs: Iterable[Hashable] | None = None,
    ) -> None:
        if not isinstance(parents, Mapping) or not parents:
            raise ValueError("parents must map one or more units to their parents: {'y': ['x']}.")
        wiring = {unit: _names(f"The parents of {unit!r}", each) for unit, each in parents.items()}
        self.inputs = _names("inputs", inputs)
        self.units = tuple(wiring)
        self.edges = tuple((parent, unit) for unit in wiring for parent in wiring[unit])
        if outputs is None:
            feeding = {parent for parent, _ in self.edges}
            outputs = [unit for unit in wiring if unit not in feeding]
        self.outputs = _names("outputs", outputs, distinct=False)
        self._check_names()
        levels = _levels(wiring)
        self.depth = len(levels)
        self._fan_in = np.array([len(each) for each in wiring.values()])
        self._plan = make_plan(self.inputs, wiring, levels, self.outputs)

    def __call__(self, params: Mapping[str, Any], x: Any) -> jax.Array:
        """The outputs, with shape `(..., len(outputs))`, for `x` of shape `(..., len(inputs))`."""
        params = map_arrays(as_floats, "params", params)
        check_shapes("params", params, {"w": shaped(len(self.edges)), "b": shaped(len(self.units))})
        return evaluate(self._plan, params["w"], params["b"], as_network_input(x, len(self.inputs)))

    def init(self, key: jax.Array, dtype: DTypeLike = float) -> dict[str, jax.Array]:
        """Each unit's weights and bias, drawn uniformly from ±2/√(its number of parents)."""
        bounds = 2 / np.sqrt(np.maximum(self._fan_in, 1))
        bounds = jnp.asarray(np.concatenate([np.repeat(bounds, self._fan_in), bounds]), dtype)
        drawn = jax.random.uniform(key, bounds.shape, dtype, -bounds, bounds)
        w, b = jnp.split(drawn, [len(self.edges)])
        return {"w": w, "b": b}

    def __repr__(self) -> str:
        parts = ("inputs", "units", "edges", "outputs")
        counts = ", ".join(f"{len(getattr(self, part))} {part}" for part in parts)
        return f"<SigmoidGraph: {counts}, depth {self.depth}>"

    def _check_names(self) -> None:
        known = set(self.units)
        for name in self.inputs:
            if name in known:
                raise ValueError(f"{name!r} is both an input and a unit; rename one of them.")
        known.update(self.inputs)
        advice = "add it to inputs, or give it an entry in parents."
        for parent, unit in self.edges:
            if parent not in known:
                raise ValueError(f"Unit {unit!r} has the unknown parent {parent!r}; {advice}")
        for name in self.outputs:
            if name not in known:
                raise ValueError(f"The output {name!r} is unknown; {advice}")


def _names(what: str, names: Any, distinct: bool = True) -> tuple[Hashable, ...]:
    # A set's order changes between runs, and the meaning of saved parameters would change with it.
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must be a list of names, not {names!r}.")
    names = tuple(names)
    if distinct and len(set(names)) < len(names):
        [(repeated, _)] = collections.Counter(names).most_common(1)
        raise ValueError(f"{what} list {repeated!r} more than once.")
    return names


def _levels(parents: Parents) -> list[tuple[Hashable, ...]]:
    """The units, grouped by their longest distance from the inputs."""
    sorter = graphlib.TopologicalSorter(
        {unit: [each for each in parents[unit] if each in parents] for unit in parents}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        path = [repr(unit) for unit in error.args[1]]
        path = path if len(path) <= 20 else [*path[:10], "...", *path[-10:]]
        raise ValueError(
            f"The graph has a cycle: {' -> '.join(path)}. Remove one of these edges."
        ) from None
    levels = []
    while sorter.is_active():
        levels.append(sorter.get_ready())
        sorter.done(*levels[-1])
    return levels
