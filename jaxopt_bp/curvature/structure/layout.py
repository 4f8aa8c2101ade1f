"""The order of the parameters in the vectors and matrices of a linear system."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import from_real, to_real, working_dtype
from jaxopt_bp.curvature.structure.layers import (
    Layer,
    find_layers,
    find_network,
    hidden_matrices,
    num_vectors,
)
from jaxopt_bp.objectives.term import Term

# Below this many multiplications for JᵀJ, structure saves less than it costs to compile.
_SMALL_WORK = 10**6


class Part(NamedTuple):
    """Parameters that lie side by side: one leaf, or a layer as a matrix of inputs × outputs.

    A layer's bias is the last row of its matrix. It `has_norms` if a term normalises it, and
    `is_bounded` if single entries may be held.
    """

    leaf: int
    shape: tuple[int, ...]
    input_axis: int | None = None
    bias: int | None = None
    has_norms: bool = False
    is_bounded: bool = False

    @property
    def size(self) -> int:
        return self.shape[0] * (self.shape[1] if self.is_layer else 1)

    @property
    def is_layer(self) -> bool:
        return self.input_axis is not None


class Layout:
    """Lays `leaves` out as one real vector, largest layer first.

    Attributes:
      parts: The stretches of the vector.
      layers: For each term, the parts that it has as dense layers, by weight leaf.
      is_small: The problem is too small for layers to be worth finding.
      network: The leaves that belong to a network.
      hidden: Those of them that precede its output layer.
    """

    def __init__(
        self, leaves: list[jax.Array], terms: Sequence[Term], bounded: Collection[int] = ()
    ) -> None:
        self.leaves = leaves
        self.dtype = working_dtype(leaves)
        sizes = [leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in leaves]
        self.size = sum(sizes)
        lengths = [term.num_rows * term.num_outputs for term in terms]
        self.is_small = sum(lengths) * self.size * min(sum(lengths), self.size) <= _SMALL_WORK
        matrices = [{} if self.is_small else self.read_matrices(term) for term in terms]
        found = [{i: x for i, x in each.items() if isinstance(x, Layer)} for each in matrices]
        normed = {i for layers in found for i, layer in layers.items() if layer.norms}

        parts: list[Part] = []
        free = set(range(len(leaves)))
        for place in sorted(range(len(terms)), key=lambda place: -lengths[place]):
            for layer in found[place].values():
                if layer.weight in free:
                    layer = _fullest(terms[place], layer, found)
                    part = self._layer_part(layer, layer.bias in free)
                    is_bounded = part.leaf in bounded or part.bias in bounded
                    parts.append(
                        part._replace(has_norms=part.leaf in normed, is_bounded=is_bounded)
                    )
                    free -= {layer.weight, layer.bias}
        parts.sort(key=lambda part: -part.size)
        self.parts = parts + [Part(i, (sizes[i],)) for i in sorted(free)]
        self.layers = [self._matching(t, layers) for t, layers in zip(terms, found, strict=True)]
        networks = [find_network(term.program, len(leaves)) for term in terms]
        self.network = frozenset().union(*(network.leaves for network in networks))
        self.hidden = frozenset().union(*(each.hidden for each in networks))
        self._output = self.network - self.hidden
        if self.network:
            self.network |= {i for i in range(len(leaves)) if all(_is_unused(t, i) for t in terms)}

    @property
    def is_network(self) -> bool:
        """Whether the model is a network, perhaps with some other parameters beside it."""
        return bool(self.network)

    @property
    def in_network(self) -> np.ndarray:
        return self._by_part([part.leaf in self.network for part in self.parts])

    @property
    def in_output_layer(self) -> np.ndarray:
        return self._by_part([part.leaf in self._output for part in self.parts])

    @property
    def in_layers(self) -> np.ndarray:
        return self._by_part([part.is_layer for part in self.parts])

    def hidden_layers(self, vector: jax.Array) -> list[jax.Array]:
        """The stretch of `vector` for each weight matrix of a network but the last."""
        pairs = zip(self.parts, self.split(vector), strict=True)
        matrices = hidden_matrices(self.leaves, self.hidden)
        return [piece for part, piece in pairs if part.leaf in matrices]

    def flatten(self, leaves: Sequence[jax.Array]) -> jax.Array:
        real = [to_real(leaf, self.dtype) for leaf in leaves]
        return jnp.concatenate([self.arrange(part, real) for part in self.parts])

    def spread(self, numbers: Sequence[Any]) -> jax.Array:
        """The vector that holds one of `numbers`, broadcast, at the coordinates of each leaf."""
        pairs = zip(self.leaves, numbers, strict=True)
        real = [jnp.full_like(to_real(leaf, self.dtype), number) for leaf, number in pairs]
        return jnp.concatenate([self.arrange(part, real) for part in self.parts])

    def arrange(self, part: Part, real: Any, trailing: tuple[int, ...] = ()) -> jax.Array:
        """The stretch for `part`, from arrays shaped like the real leaves plus `trailing` axes."""
        values = real[part.leaf]
        if part.input_axis == 1:
            values = jnp.swapaxes(values, 0, 1)
        if part.bias is not None:
            bias = real[part.bias].reshape(1, part.shape[1], *trailing)
            values = jnp.concatenate([values, bias])
        return values.reshape(part.size, *trailing)

    def split(self, vector: jax.Array) -> list[jax.Array]:
        """One array per part, in its shape."""
        ends = list(itertools.accumulate(part.size for part in self.parts))
        pieces = jnp.split(vector, ends[:-1])
        return [piece.reshape(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]

    def leaf_sums(self, vector: jax.Array) -> jax.Array:
        real = self._by_leaf(vector)
        return jnp.stack([jnp.sum(real[i]) for i in range(len(self.leaves))])

    def unflatten(self, vector: jax.Array) -> list[jax.Array]:
        real = self._by_leaf(vector)
        return [
            from_real(real[i].reshape((2,) * jnp.iscomplexobj(leaf) + leaf.shape), leaf)
            for i, leaf in enumerate(self.leaves)
        ]

    def to_leaf_order(self, vector: jax.Array) -> jax.Array:
        """The same numbers leaf after leaf, an order that does not depend on the data."""
        real = self._by_leaf(vector)
        return jnp.concatenate([real[i].ravel() for i in range(len(self.leaves))])

    def from_leaf_order(self, vector: jax.Array) -> jax.Array:
        shapes = [(2,) * jnp.iscomplexobj(leaf) + leaf.shape for leaf in self.leaves]
        pieces = jnp.split(vector, list(itertools.accumulate(map(math.prod, shapes)))[:-1])
        real = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
        return jnp.concatenate([self.arrange(part, real) for part in self.parts])

    def read_matrices(self, term: Term) -> dict[int, Layer | str]:
        """Each matrix as a layer whose factors take no more room than its Jacobian, or why not."""

        def if_thin(layer: Layer) -> Layer | str:
            rows, columns = self.leaves[layer.weight].shape
            count = num_vectors(term.program, layer)
            if rows and columns and 0 < count * (rows + columns) <= (rows + 1) * (columns + 1):
                return layer
            return (
                f"it is small beside the {count} vectors that pass through it, so this is cheaper"
            )

        found = find_layers(term.program, len(self.leaves))
        return {i: if_thin(x) if isinstance(x, Layer) else x for i, x in found.items()}

    def _by_part(self, flags: list[bool]) -> np.ndarray:
        return np.repeat(flags, [part.size for part in self.parts])

    def _by_leaf(self, vector: jax.Array) -> dict[int, jax.Array]:
        real = {}
        for part, values in zip(self.parts, self.split(vector), strict=True):
            if part.bias is not None:
                values, real[part.bias] = values[:-1], values[-1]
            real[part.leaf] = values.T if part.input_axis == 1 else values
        return real

    def _layer_part(self, layer: Layer, with_bias: bool) -> Part:
        shape = self.leaves[layer.weight].shape
        matrix = (shape[layer.input_axis] + with_bias, shape[1 - layer.input_axis])
        return Part(layer.weight, matrix, layer.input_axis, layer.bias if with_bias else None)

    def _matching(self, term: Term, layers: dict[int, Layer]) -> dict[int, Layer]:
        """Keeps the layers that `term` uses as the layout has them; an unused one has no uses."""
        matching = {}
        for part in self.parts:
            if part.input_axis is None:
                continue
            absent = (
                Layer(part.leaf, part.input_axis, None, ()) if _is_unused(term, part.leaf) else None
            )
            layer = layers.get(part.leaf, absent)
            if layer is None or (layer.norms and layer.input_axis != part.input_axis):
                continue
            if layer.bias == part.bias and layer.input_axis == part.input_axis:
                matching[part.leaf] = layer
            elif _is_unused(term, part.bias):
                uses = tuple(use._replace(biased=False) for use in layer.uses)
                matching[part.leaf] = layer._replace(
                    input_axis=part.input_axis, bias=None, uses=uses
                )
        return matching


def _fullest(term: Term, layer: Layer, found: list[dict[int, Layer]]) -> Layer:
    """A derivative drops a last layer's bias and forward product, which another term may show."""
    others = (layers[layer.weight] for layers in found if layer.weight in layers)
    shows_more = lambda other: other.bias is not None and _is_unused(term, other.bias)
    return layer if layer.bias is not None else next(filter(shows_more, others), layer)


def _is_unused(term: Term, leaf: int | None) -> bool:
    value = None if leaf is None else term.program.inputs[leaf]
    return value is None or not (term.program.readers(value) or value in term.program.outputs)
