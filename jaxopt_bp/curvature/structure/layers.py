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
      weight_axis: The contracted axis of the leaf.
      biased: Whether the layer's bias is added to this product.
    """

    source: int
    source_axis: int
    result: int
    result_axis: int
    weight_axis: int
    biased: bool = False


class Norm(NamedTuple):
    """The value that holds the squared weights, summed along one axis of the leaf."""

    result: int
    weight_axis: int


class Layer(NamedTuple):
    """A parameter leaf that reaches the outputs through matrix products and its norms alone.

    Attributes:
      weight: The index of the leaf.
      input_axis: The axis of the leaf that its norms or its first product contract. A reverse
        derivative by the inputs contracts the other.
      bias: The index of a leaf that is only ever added to such products, or None.
      uses: The products.
      norms: The values that hold the squared norm of the weights into each output.
    """

    weight: int
    input_axis: int
    bias: int | None
    uses: tuple[Use, ...]
    norms: tuple[int, ...] = ()


def find_layers(program: Program, num_leaves: int) -> dict[int, Layer | str]:
    """Each matrix among the first `num_leaves` inputs of `program` as a layer, or why not."""
    leaves = program.inputs[:num_leaves]
    additions = {i: _additions(program, leaf) for i, leaf in enumerate(leaves)}

    def read(i: int, leaf: int) -> Layer | str:
        found = _readings(program, leaf, False)
        if isinstance(found, str):
            return found
        uses = sorted((use for use in found if isinstance(use, Use)), key=lambda use: use.result)
        norms = [norm for norm in found if isinstance(norm, Norm)]
        if not uses:
            return "it is in no matrix product"
        axis = (norms or uses)[0].weight_axis
        if any(norm.weight_axis != axis for norm in norms):
            return "it has norms along both axes"
        results = {(use.result, use.result_axis) for use in uses if use.weight_axis == axis}
        bias = next((j for j, added in additions.items() if added and added <= results), None)
        biased = set() if bias is None else additions[bias] or set()
        uses = [use._replace(biased=(use.result, use.result_axis) in biased) for use in uses]
        return Layer(i, axis, bias, tuple(uses), tuple(norm.result for norm in norms))

    return {i: read(i, leaf) for i, leaf in enumerate(leaves) if len(program.shape(leaf)) == 2}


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
    """How many outer products make up an example's Jacobian by `layer`.

    In a product along its other axis, what stands for the input differs for each residual.
    """

    def count(use: Use) -> int:
        vectors = program.size(use.source) // max(program.shape(use.source)[use.source_axis], 1)
        return vectors * (1 if use.weight_axis == layer.input_axis else residuals)

    residuals = program.size(program.outputs[0])
    return sum(map(count, layer.uses))


def _readings(program: Program, value: int, flipped: bool) -> list[Use | Norm] | str:
    """Each product with `value` and each norm of it, or else what other use it has."""
    if value in program.outputs:
        return "it is itself a residual"
    if not _is_real(program, value):
        return "it is complex"
    found: list[Use | Norm] = []
    for operation in {id(each): each for each in program.readers(value)}.values():
        is_square = operation.kind is Kind.MULTIPLY and operation.inputs == (value, value)
        if operation.kind is Kind.TRANSPOSE or _keeps_values(program, operation):
            flips = operation.permutation == (1, 0)
            further = _readings(program, operation.outputs[0], flipped != flips)
        elif operation.kind is Kind.PRODUCT:
            further = _read_product(program, operation, value, flipped)
        elif is_square or (operation.kind is Kind.WHOLE_POWER and operation.exponent == 2):
            further = _read_norms(program, operation.outputs[0], flipped)
        else:
            further = f"it goes through {operation.name}, which is not a matrix product"
        if isinstance(further, str):
            return further
        found += further
    return found


def _read_product(
    program: Program, operation: Operation, weights: int, flipped: bool
) -> list[Use | Norm] | str:
    contracted, batched = operation.contracted_and_batched
    side = operation.inputs.index(weights)
    source, (result,) = operation.inputs[1 - side], operation.outputs
    if batched[0] or len(contracted[0]) != 1 or source == weights or not _is_real(program, result):
        return "one of its products is not that of a real matrix with vectors"
    result_axis = 0 if side == 0 else len(program.shape(result)) - 1
    return [
        Use(source, contracted[1 - side][0], result, result_axis, contracted[side][0] ^ flipped)
    ]


def _read_norms(program: Program, squares: int, flipped: bool) -> list[Use | Norm] | str:
    readers = program.readers(squares)
    is_norm = lambda operation: operation.kind is Kind.SUM and len(operation.summed_axes) == 1
    if squares in program.outputs or not all(map(is_norm, readers)):
        return "it is squared, and not for the norm of each output's weights"
    return [Norm(each.outputs[0], each.summed_axes[0] ^ flipped) for each in readers]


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
