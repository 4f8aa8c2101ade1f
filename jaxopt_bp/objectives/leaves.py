"""Which leaves of a model are parameters."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from jaxopt_bp._compile import Traced
from jaxopt_bp._trees import PyTree, is_array, is_inexact_array

# Traces each function of a loss, on these parameters.
type Tracing = Callable[[PyTree], Sequence[Traced]]


def learnable_leaves(params: PyTree) -> list[bool]:
    """For each leaf, whether it is a floating array and not, say, an NNX running mean."""
    nodes = jax.tree.leaves(params, is_leaf=is_nnx_variable)
    return [is_param(node) and is_inexact_array(x) for node in nodes for x in jax.tree.leaves(node)]


def misread_starts(
    params: PyTree, allowed: Sequence[bool], trace: Tracing, had_arrays: bool = True
) -> list[int]:
    """The leaves that would not be trained, though the loss uses them as it does any parameter.

    An index, a count, a flag and a leaf that is never read are no such leaves.
    """
    leaves, structure = jax.tree.flatten(params)

    def in_use(places: list[int]) -> list[int]:
        floats = {
            i: jax.ShapeDtypeStruct(jnp.shape(leaves[i]), jnp.result_type(float)) for i in places
        }
        try:
            traces = trace(structure.unflatten(floats.get(*each) for each in enumerate(leaves)))
        except Exception:  # One of them must be an integer, or the fault shows in the real trace.
            halves = places[: len(places) // 2], places[len(places) // 2 :]
            return [] if len(places) == 1 else in_use(halves[0]) + in_use(halves[1])
        used = set()
        for program, inputs in (traced.read() for traced in traces):
            sources = program.upstream(program.outputs, through=jnp.inexact)
            used |= {place for place in places if inputs[place] in sources}
        return sorted(used)

    doubtful = [
        i for i, each in enumerate(_could_be_starts(params, had_arrays)) if each and allowed[i]
    ]
    return in_use(doubtful) if doubtful else []


def refuse_start(params: PyTree, place: int, way_to_hold: str) -> NoReturn:
    path, leaf = jax.tree.leaves_with_path(params)[place]
    kind, fix = f"an array of {getattr(leaf, 'dtype', '')}", "use .astype(float)"
    if not is_array(leaf):
        kind, fix = f"a Python {type(leaf).__name__}", f"write jnp.asarray({leaf * 1.0})"
    raise ValueError(
        f"params{jax.tree_util.keystr(path)} is {kind}, which is not trained, yet the loss uses it "
        f"as a number. To train it, {fix}; to hold it fixed, {way_to_hold}."
    )


def is_nnx_variable(node: Any) -> bool:
    return _is_instance(node, "flax.nnx", "Variable")


def is_param(node: Any) -> bool:
    return not is_nnx_variable(node) or _is_instance(node, "flax.nnx", "Param")


def _could_be_starts(params: PyTree, had_arrays: bool) -> list[bool]:
    """Integer arrays and Python's numbers. To Equinox the latter are settings, beside arrays."""
    is_model = lambda node: had_arrays and _is_instance(node, "equinox", "Module")

    def could_be(node: Any, leaf: Any) -> bool:
        if is_array(leaf):
            return is_param(node) and jnp.issubdtype(leaf.dtype, jnp.integer)
        return is_param(node) and type(leaf) in (int, float, complex) and not is_model(node)

    nodes = jax.tree.leaves(params, is_leaf=lambda node: is_nnx_variable(node) or is_model(node))
    return [could_be(node, leaf) for node in nodes for leaf in jax.tree.leaves(node)]


def _is_instance(node: Any, library: str, name: str) -> bool:
    # These libraries are no dependencies, and whoever holds their objects has imported them.
    return library in sys.modules and isinstance(node, getattr(sys.modules[library], name))
