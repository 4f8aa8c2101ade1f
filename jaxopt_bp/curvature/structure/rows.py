"""Some rows of the Jacobian, kept as outer products wherever a dense layer allows.

Examples lie along the last axis and an example's outputs along the one before, since matrix
products over a contiguous last axis run fastest. Every other part is an array of size × outputs ×
examples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._derivatives import Modes, jacobian
from jaxopt_bp._trees import PyTree, contract, from_real, short_sum, to_real
from jaxopt_bp.curvature.structure.layers import Layer
from jaxopt_bp.curvature.structure.layout import Layout, Part
from jaxopt_bp.objectives.term import Term


class Outer(NamedTuple):
    """A layer's Jacobian: Σ over uses of inputs ⊗ sensitivities, plus weights ∘ radial.

    Attributes:
      inputs: inputs × uses × examples.
      sensitivities: layer outputs × uses × residuals × examples.
      radial: Twice the derivatives by the squared norm of each output's weights, if those are
        read: layer outputs × residuals × examples.
      weights: With `radial`, the layer's own matrix, which all examples share.
    """

    inputs: jax.Array
    sensitivities: jax.Array
    radial: Any = None
    weights: Any = None


type Rows = list[Outer | jax.Array]


def map_examples(function: Callable[..., jax.Array], *rows: Rows) -> Rows:
    """`jax.tree.map` over the arrays that have an axis of examples."""

    def one(*parts: Any) -> Outer | jax.Array:
        if not isinstance(parts[0], Outer):
            return function(*parts)
        mapped = jax.tree.map(function, *(part._replace(weights=None) for part in parts))
        return mapped._replace(weights=parts[0].weights)

    return [one(*parts) for parts in zip(*rows, strict=True)]


def expand(part: Outer | jax.Array) -> jax.Array:
    """The transposed Jacobian of one part, parameters × (residuals · examples)."""
    if isinstance(part, Outer):
        inputs, sensitivities, radial, weights = part
        shape = (len(inputs) * len(sensitivities), sensitivities.shape[2] * inputs.shape[2])
        uses = range(inputs.shape[1])
        products = [inputs[:, None, use, None] * sensitivities[:, use] for use in uses]
        products += [] if radial is None else [weights[:, :, None, None] * radial]
        return sum((each.reshape(shape) for each in products), jnp.zeros(shape, inputs.dtype))
    return part.reshape(len(part), part.shape[1] * part.shape[2])


def side_by_side(chunks: list[Rows]) -> Rows:
    """The rows of several terms as those of one, in which each residual is an example."""
    if len(chunks) == 1:
        return chunks[0]
    return [
        jnp.concatenate([*map(expand, parts)], 1)[:, None] for parts in zip(*chunks, strict=True)
    ]


def scale_rows(rows: Rows, factor: jax.Array) -> Rows:
    def one(part: Outer) -> Outer:
        radial = None if part.radial is None else part.radial * factor
        return part._replace(sensitivities=part.sensitivities * factor, radial=radial)

    return [one(part) if isinstance(part, Outer) else part * factor for part in rows]


def vjp(rows: Rows, residuals: jax.Array) -> jax.Array:
    """Jᵀ·residuals, for residuals of shape outputs × examples."""

    def one(part: Outer | jax.Array) -> jax.Array:
        if isinstance(part, Outer):
            product = _contract_uses(part.inputs, short_sum(part.sensitivities * residuals, 2))
            if part.radial is not None:
                product += (part.weights * jnp.tensordot(part.radial, residuals)).ravel()
            return product
        return contract(expand(part), residuals.ravel(), 1)

    return jnp.concatenate([one(part) for part in rows])


def jvp(rows: Rows, pieces: list[jax.Array]) -> jax.Array:
    """J·vector, for the vector split by part."""

    def one(part: Outer | jax.Array, piece: jax.Array) -> jax.Array:
        if isinstance(part, Outer):
            moved = jnp.tensordot(piece.T, part.inputs, 1)
            product = jnp.sum(part.sensitivities * moved[:, :, None], (0, 1))
            if part.radial is not None:
                product += jnp.tensordot(jnp.sum(part.weights * piece, 0), part.radial, 1)
            return product
        return jnp.tensordot(piece.ravel(), part, 1)

    first, *others = (one(part, piece) for part, piece in zip(rows, pieces, strict=True))
    return sum(others, first)


def squared_columns(rows: Rows) -> jax.Array:
    """The diagonal of JᵀJ."""

    def one(part: Outer | jax.Array) -> jax.Array:
        if isinstance(part, Outer) and part.radial is not None:
            inputs, sensitivities, radial, weights = part
            mixed = _contract_uses(inputs, jnp.sum(sensitivities * radial[:, None], 2))
            own = (weights**2 * jnp.sum(radial**2, (1, 2))).ravel()
            return jnp.maximum(
                one(Outer(inputs, sensitivities)) + 2 * weights.ravel() * mixed + own, 0
            )
        if isinstance(part, Outer) and part.inputs.shape[1] <= 1:
            return _contract_uses(part.inputs**2, short_sum(part.sensitivities**2, 2))
        if isinstance(part, Outer):
            inputs, sensitivities, *_ = part
            pairs = short_sum(sensitivities[:, :, None] * sensitivities[:, None], 3)
            return _contract_uses(inputs[:, :, None] * inputs[:, None], pairs)
        return jnp.sum(expand(part) ** 2, 1)

    return jnp.concatenate([one(part) for part in rows])


def _contract_uses(left: jax.Array, right: jax.Array) -> jax.Array:
    return (jax.lax.collapse(left, 1) @ jax.lax.collapse(right, 1).T).ravel()


def compute_rows(
    term: Term, layout: Layout, layers: dict[int, Layer], modes: Modes, examples: PyTree, count: int
) -> tuple[Rows, jax.Array]:
    """The Jacobian rows of `count` examples, and their outputs.

    A layer's sensitivities are derivatives with respect to zeros added to its products.
    """
    program, dtype = term.program, layout.dtype
    uses = [use for layer in layers.values() for use in layer.uses]
    loose = [
        leaf
        for part in layout.parts
        for leaf in (part.leaf, part.bias)
        if part.leaf not in layers and leaf is not None
    ]
    types = program.types
    results = [use.result for use in uses] + [v for layer in layers.values() for v in layer.norms]
    taps = {value: jnp.zeros(types[value].shape, types[value].dtype) for value in results}
    point = taps, {i: to_real(layout.leaves[i], dtype) for i in loose}

    def one(example: PyTree) -> tuple[Rows, jax.Array]:
        def tapped(point: Any) -> tuple[jax.Array, Any]:
            taps, moved = point
            leaves = [
                from_real(moved[i], leaf) if i in moved else leaf
                for i, leaf in enumerate(layout.leaves)
            ]
            sources = [use.source for use in uses]
            (outputs,), kept = program.run(term.arguments(leaves, example), taps, sources)
            return term.whiten(outputs, example), (outputs, dict(zip(sources, kept, strict=True)))

        found = jacobian(tapped, point, term.num_outputs, modes, term.repairs)
        (of_taps, of_leaves), (outputs, sources) = found
        of_leaves = {i: jnp.moveaxis(block, 0, -1) for i, block in of_leaves.items()}
        rows = [
            _outer(part, layers[part.leaf], sources, of_taps, term.num_outputs, dtype)
            if part.leaf in layers
            else layout.arrange(part, of_leaves, (term.num_outputs,)).astype(dtype)
            for part in layout.parts
        ]
        return rows, outputs

    def with_weights(part: Part, found: Outer | jax.Array) -> Outer | jax.Array:
        if not (isinstance(found, Outer) and part.has_norms):
            return found
        weights = jnp.moveaxis(layout.leaves[part.leaf], part.input_axis or 0, 0).astype(dtype)
        return found._replace(weights=jnp.pad(weights, ((0, int(part.bias is not None)), (0, 0))))

    rows, outputs = term.map(one, examples, count, -1)
    return [with_weights(*pair) for pair in zip(layout.parts, rows, strict=True)], outputs


def settled(rows: Rows) -> Rows:
    """Has XLA transpose each factor once, and not again inside each of its consumers."""
    settle = lambda x: jax.lax.optimization_barrier(jax.lax.collapse(x, 0, -1)).reshape(x.shape)
    return jax.tree.map(settle, rows)


def _outer(
    part: Part, layer: Layer, sources: dict, of_taps: dict, num_outputs: int, dtype: Any
) -> Outer:
    inputs = [jnp.zeros((part.shape[0], 0), dtype)]
    sensitivities = [jnp.zeros((part.shape[1], 0, num_outputs), dtype)]
    for use in layer.uses:
        source = jnp.moveaxis(sources[use.source], use.source_axis, 0).astype(dtype)
        source = source.reshape(len(source), -1)
        block = jnp.moveaxis(of_taps[use.result], (0, 1 + use.result_axis), (-1, 0))
        block = block.reshape(len(block), -1, num_outputs).astype(dtype)
        if use.weight_axis != layer.input_axis:
            # The two change roles, and each residual has a pair of its own.
            for_each = source[:, :, None, None] * jnp.eye(num_outputs, dtype=dtype)
            source, block = jax.lax.collapse(block, 1), jax.lax.collapse(for_each, 1, 3)
        if part.bias is not None:
            source = jnp.concatenate([source, jnp.full_like(source[:1], use.biased)])
        inputs.append(source)
        sensitivities.append(block)
    radial = None
    if part.has_norms:
        slopes = (2 * of_taps[norm].T.astype(dtype) for norm in layer.norms)
        radial = sum(slopes, jnp.zeros((part.shape[1], num_outputs), dtype))
    return Outer(jnp.concatenate(inputs, 1), jnp.concatenate(sensitivities, 1), radial)
