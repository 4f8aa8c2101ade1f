"""Many small leaves as one vector. XLA compiles kernels for each array, however small it is."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import PyTree, is_known, mesh_of

# Fewer leaves in a row than this are left alone.
_LEAST_RUN = 33
_MOST_LEAVES = 4096


class Packing(NamedTuple):
    """Joins each long run of real leaves that are no matrices, and keeps the order of all numbers.

    Attributes:
      runs: For each piece, the shapes of the leaves in it.
    """

    runs: tuple[tuple[tuple[int, ...], ...], ...]

    @classmethod
    def of(cls, leaves: Sequence[Any]) -> Packing:
        def kind(leaf: Any) -> Any:
            is_small = (leaf.ndim < 2 or leaf.size == 1) and not jnp.iscomplexobj(leaf)
            return jnp.result_type(leaf).name if is_small else None

        runs, is_sharded = [], mesh_of(leaves) is not None
        for dtype, run in itertools.groupby(leaves, kind):
            shapes = tuple(leaf.shape for leaf in run)
            joins = dtype and len(shapes) >= _LEAST_RUN and not is_sharded
            runs += [shapes] if joins else [(shape,) for shape in shapes]
        return cls(tuple(runs))

    @property
    def joins_any(self) -> bool:
        return any(len(run) > 1 for run in self.runs)

    def pack(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves may have leading axes, which the pieces keep."""

        def join(run: tuple, members: list[Any]) -> Any:
            xp, leading = (
                _library(members),
                np.shape(members[0])[: np.ndim(members[0]) - len(run[0])],
            )
            return jnp.asarray(
                xp.concatenate([xp.asarray(x).reshape(*leading, -1) for x in members], -1)
            )

        return [join(run, each) if len(run) > 1 else each[0] for run, each in self.grouped(leaves)]

    def unpack(self, pieces: Sequence[Any]) -> list[Any]:
        """Undoes `pack`. A single number stands for each leaf of its run."""
        leaves = []
        for run, piece in zip(self.runs, pieces, strict=True):
            if len(run) == 1 or not np.ndim(piece):
                leaves += [piece] * len(run)
                continue
            xp, ends = _library([piece]), list(itertools.accumulate(map(math.prod, run)))
            parts = zip(xp.split(xp.asarray(piece), ends[:-1], -1), run, strict=True)
            found = [part.reshape(piece.shape[:-1] + shape) for part, shape in parts]
            leaves += jax.device_put(found) if xp is np else found
        return leaves

    def firsts(self, leaves: Sequence[Any]) -> list[Any]:
        """Of a number for each leaf, which is the same throughout a run, one for each piece."""
        return [members[0] for _, members in self.grouped(leaves)]

    def spread(self, numbers: Sequence[Any]) -> list[Any]:
        """A number for each leaf, as what fills each piece."""
        sizes = lambda run: np.array([math.prod(shape) for shape in run])
        fill = lambda run, members: jnp.repeat(jnp.asarray(members), sizes(run))
        return [fill(run, each) if len(run) > 1 else each[0] for run, each in self.grouped(numbers)]

    def grouped(self, leaves: Sequence[Any]) -> list[tuple[tuple, list[Any]]]:
        """Each run, with its share of `leaves`."""
        supply = iter(leaves)
        return [(run, list(itertools.islice(supply, len(run)))) for run in self.runs]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands for a pytree of floating arrays, and so in all that an optimizer makes like it."""

    pieces: list[Any]
    packing: Packing = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def check_leaf_count(params: PyTree) -> None:
    if (count := len(jax.tree.leaves(params))) > _MOST_LEAVES:
        raise ValueError(
            f"params has {count:,} leaves, and more than {_MOST_LEAVES:,} would take many minutes "
            "to compile. Stack those of one shape into an array, with jnp.stack, and index that."
        )


def packed(params: PyTree) -> PyTree:
    """`params` as a `Packed`, if that has fewer leaves."""
    leaves, structure = jax.tree.flatten(params)
    packing = Packing.of(leaves)
    return Packed(packing.pack(leaves), packing, structure) if packing.joins_any else params


def unpacked(tree: PyTree) -> PyTree:
    """`tree` with each `Packed` in it as the pytree that it stands for."""
    expand = lambda node: node.structure.unflatten(node.packing.unpack(node.pieces))
    return jax.tree.map(lambda x: expand(x) if _is_packed(x) else x, tree, is_leaf=_is_packed)


def packed_like(tree: PyTree, like: PyTree) -> PyTree:
    """Undoes `unpacked`, where `like` has a `Packed`."""

    def join(node: Packed, part: PyTree) -> Packed:
        pairs = zip(node.packing.runs, node.pieces, strict=True)
        is_per_leaf = any(len(run) > 1 and not np.ndim(piece) for run, piece in pairs)
        pack = node.packing.firsts if is_per_leaf else node.packing.pack
        return dataclasses.replace(node, pieces=pack(jax.tree.leaves(part)))

    convert = lambda node, part: join(node, part) if _is_packed(node) else part
    return jax.tree.map(convert, like, tree, is_leaf=_is_packed)


def _library(arrays: Sequence[Any]) -> Any:
    """NumPy where it can, since that compiles nothing."""
    return np if all(map(is_known, arrays)) else jnp


def _is_packed(node: object) -> bool:
    return isinstance(node, Packed)
