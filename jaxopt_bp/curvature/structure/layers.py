"""Finds the dense layers of a traced residual. Whatever is not certain is left out."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxopt_bp._jaxprs import Kind, Operation, Program

_PRODUCTS = (Kind.PRODUCT, Kind.CONVOLUTION)
_RESHAPING = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.CAST)
# With fewer weights, a model is fitted as a curve is.
_LEAST_WEIGHTS = 16


class Use(NamedTuple):
    """One product of a weight matrix with some vectors.

    Attributes:
      source: The value that is multiplied by the weights.
      source_axis: Its contracted axis.
      result: The product.
      result_axis: Its axis of output features.
      biased: Whether the layer's bias is added to this product.
    """

    source: int
    source_axis: int
    result: int
    result_axis: int
    biased: bool = False


class Layer(NamedTuple):
    """A parameter leaf that reaches the outputs through matrix products alone.

    Attributes:
      weight: The index of the leaf.
      input_axis: The axis of the leaf that every product contracts.
      bias: The index of a leaf that is only ever added to such products, or None.
      uses: The products.
    """

    weight: int
    input_axis: int
    bias: int | None
    uses: tuple[Use, ...]


def find_layers(program: Program, num_leaves: int) -> dict[int, Layer]:
    """The dense layers among the first `num_leaves` inputs of `program`, by weight leaf."""
    leaves = program.inputs[:num_leaves]
    additions = {i: _additions(program, leaf) for i, leaf in enumerate(leaves)}
    layers = {}
    for i, leaf in enumerate(leaves):
        products = _products(program, leaf, False) if len(program.shape(leaf)) == 2 else None
        if not products or len({axis for axis, _ in products}) > 1:
            continue
        uses = [use for _, use in products]
        results = {(use.result, use.result_axis) for use in uses}
        bias = next((j for j, added in additions.items() if added and added <= results), None)
        biased = set() if bias is None else additions[bias] or set()
        uses = [use._replace(biased=(use.result, use.result_axis) in biased) for use in uses]
        layers[i] = Layer(i, products[0][0], bias, tuple(uses))
    return layers


class Network(NamedTuple):
    """The indices of a network's leaves, and of those among them that precede its output layer."""

    leaves: frozenset[int] = frozenset()
    hidden: frozenset[int] = frozenset()


def find_network(program: Program, num_leaves: int) -> Network:
    """The weights, biases, norms and so on of a network, if `program` has one.

    A network has a matrix of weights, and a product of two things that both depend on parameters.
    This also finds those whose layers `find_layers` must leave out.
    """
    leaves = program.inputs[:num_leaves]
    sizes = [math.prod(program.shape(leaf)) for leaf in leaves]
    trained, from_example = map(program.downstream, (leaves, program.inputs[num_leaves:]))
    plain, operands, has_matrix = set(leaves), set(), False
    for operation in program.operations:
        if operation.kind in _RESHAPING and plain.issuperset(operation.inputs):
            plain.update(operation.outputs)
        elif program.contains(*_PRODUCTS, within=operation):
            weights = trained.intersection(operation.inputs)
            if operation.kind not in _PRODUCTS:  # A loop or a custom rule hides its products.
                operands |= weights and {*weights, *operation.outputs}
            elif trained.issuperset(operation.inputs):
                operands |= weights
            shapes = map(program.shape, weights - from_example)
            has_matrix |= any(len(shape) > 1 and math.prod(shape) <= sum(sizes) for shape in shapes)
    sources, deeper = program.upstream(operands), program.upstream(operands - plain)
    found = {i for i, leaf in enumerate(leaves) if leaf in sources or _additions(program, leaf)}
    if not (operands and has_matrix and sum(sizes[i] for i in found) >= _LEAST_WEIGHTS):
        return Network()
    return Network(frozenset(found), frozenset(i for i in found if leaves[i] in deeper))


def hidden_matrices(leaves: list[Any], hidden: frozenset[int]) -> list[int]:
    """Which of a network's `hidden` leaves are matrices of weights."""
    return [i for i in sorted(hidden) if leaves[i].ndim >= 2 and leaves[i].size]


def num_vectors(program: Program, layer: Layer) -> int:
    """How many vectors pass through `layer`: the rank of one row of its Jacobian, at most."""
    shapes = [(program.shape(use.source), use.source_axis) for use in layer.uses]
    return sum(math.prod(shape[:axis] + shape[axis + 1 :]) for shape, axis in shapes)


def _products(program: Program, value: int, flipped: bool) -> list[tuple[int, Use]] | None:
    """Each product with `value` and the leaf's axis that it contracts; None for any other use."""
    if value in program.outputs or not _is_real(program, value):
        return None
    found = []
    for operation in program.readers(value):
        if operation.kind is Kind.TRANSPOSE or _keeps_values(program, operation):
            flips = operation.permutation == (1, 0)
            further = _products(program, operation.outputs[0], flipped != flips)
        elif operation.kind is Kind.PRODUCT:
            further = _read_product(program, operation, value, flipped)
        else:
            further = None
        if further is None:
            return None
        found += further
    return found


def _read_product(
    program: Program, operation: Operation, weights: int, flipped: bool
) -> list[tuple[int, Use]] | None:
    contracted, batched = operation.contracted_and_batched
    side = operation.inputs.index(weights)
    source, (result,) = operation.inputs[1 - side], operation.outputs
    if batched[0] or len(contracted[0]) != 1 or source == weights or not _is_real(program, result):
        return None
    result_axis = 0 if side == 0 else len(program.shape(result)) - 1
    use = Use(source, contracted[1 - side][0], result, result_axis)
    return [(contracted[side][0] ^ flipped, use)]


def _additions(program: Program, value: int) -> set[tuple[int, int]] | None:
    """The (value, axis) pairs along which the vector `value` is added; None for any other use.

    Only a sum that alone reads its other operand counts: the two then have one sensitivity.
    """
    shape = program.shape(value)
    size = math.prod(shape)
    if value in program.outputs or size != max(shape, default=1) or not _is_real(program, value):
        return None
    found = set()
    for operation in program.readers(value):
        if operation.kind in (Kind.RESHAPE, Kind.BROADCAST) or _keeps_values(program, operation):
            (result,) = operation.outputs
            same_size = math.prod(program.shape(result)) == size
            further = _additions(program, result) if same_size else None
        elif operation.kind is Kind.ADD:
            other = operation.inputs[1 - operation.inputs.index(value)]
            wide = program.shape(other)
            alone = len(program.readers(other)) == 1 and other not in program.outputs
            fits = shape and wide == program.shape(operation.outputs[0])
            axis = shape.index(size) if size > 1 else len(shape) - 1
            further = {(other, axis)} if alone and fits and wide[axis] == size else None
        else:
            further = None
        if further is None:
            return None
        found |= further
    return found


def _keeps_values(program: Program, operation: Operation) -> bool:
    return operation.kind is Kind.CAST and _is_real(program, operation.outputs[0])


def _is_real(program: Program, value: int) -> bool:
    return program.holds(value, jnp.floating)
