"""Turns x @ (W * g) into (x @ W) * g, after which W is a dense layer like any other."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._jaxprs import Kind, Operation, Program
from jaxopt_bp._trees import PyTree
from jaxopt_bp.objectives.term import Term


class _Scale(NamedTuple):
    """A value that multiplies or `divides` a matrix, and varies along at most one `axis`."""

    value: int
    axis: int | None
    divides: bool


class _Scaled(NamedTuple):
    """A matrix of parameters, perhaps transposed, under some scales."""

    leaf: int
    is_transposed: bool = False
    scales: tuple[_Scale, ...] = ()


def scaling_after_products(term: Term, num_leaves: int) -> Term:
    """The same term, with each scale of a weight matrix moved to the vectors that it meets."""
    program = term.program
    matrices = _scaled_matrices(program, num_leaves)

    def scaled_side(operation: Operation) -> int | None:
        if operation.kind is not Kind.PRODUCT:
            return None
        contracted, batched = operation.contracted_and_batched
        sides = [i for i, x in enumerate(operation.inputs) if x in matrices and matrices[x].scales]
        return sides[0] if len(sides) == len(contracted[0]) == 1 and not batched[0] else None

    if all(scaled_side(operation) is None for operation in program.operations):
        return term

    def function(leaves: list[jax.Array], example: PyTree) -> jax.Array:
        arguments = [*leaves, *jax.tree.leaves(example)]
        values = program.constants | dict(zip(program.inputs, arguments, strict=True))
        for operation in program.operations:
            if (side := scaled_side(operation)) is None:
                Program.evaluate([operation], values)
            else:
                matrix = matrices[operation.inputs[side]]
                values[operation.outputs[0]] = _product(operation, side, matrix, values)
        return values[program.outputs[0]]

    inputs = [program.types[value] for value in program.inputs]
    return term._replace(program=Program(function, inputs[:num_leaves], inputs[num_leaves:]))


def _scaled_matrices(program: Program, num_leaves: int) -> dict[int, _Scaled]:
    is_matrix = lambda value: len(program.shape(value)) == 2 and program.holds(value, jnp.floating)
    matrices = {leaf: _Scaled(leaf) for leaf in program.inputs[:num_leaves] if is_matrix(leaf)}
    # Each value that a broadcast has widened, with the one axis along which it varies, if any.
    widened: dict[int, tuple[int, int | None]] = {}

    def as_scale(value: int) -> tuple[int, int | None] | None:
        axes = [axis for axis, length in enumerate(program.shape(value)) if length > 1]
        return widened.get(value, (value, axes[0] if axes else None) if len(axes) < 2 else None)

    for operation in program.operations:
        kind, inputs, outputs, _ = operation
        if kind is Kind.BROADCAST and is_matrix(outputs[0]) and (found := as_scale(inputs[0])):
            source, axis = found
            widened[outputs[0]] = source, None if axis is None else operation.source_axes[axis]
        elif kind is Kind.TRANSPOSE and inputs[0] in matrices and operation.permutation == (1, 0):
            leaf, is_transposed, scales = matrices[inputs[0]]
            turned = [s._replace(axis=None if s.axis is None else 1 - s.axis) for s in scales]
            matrices[outputs[0]] = _Scaled(leaf, not is_transposed, tuple(turned))
        elif kind is Kind.CAST and inputs[0] in matrices:
            if program.types[inputs[0]].dtype == program.types[outputs[0]].dtype:
                matrices[outputs[0]] = matrices[inputs[0]]
        elif kind in (Kind.MULTIPLY, Kind.DIVIDE):
            for matrix, other in (inputs, inputs[::-1])[: 1 + (kind is Kind.MULTIPLY)]:
                keeps_shape = program.shape(matrix) == program.shape(outputs[0])
                if matrix in matrices and keeps_shape and (found := as_scale(other)):
                    scales = (*matrices[matrix].scales, _Scale(*found, kind is Kind.DIVIDE))
                    matrices.setdefault(outputs[0], matrices[matrix]._replace(scales=scales))
    return matrices


def _product(operation: Operation, side: int, matrix: _Scaled, values: dict[int, Any]) -> Any:
    contracted, _ = operation.contracted_and_batched
    weights, source = operation.inputs[side], operation.inputs[1 - side]

    def scaled(array: jax.Array, along: int, is_contracted: bool) -> jax.Array:
        for value, axis, divides in matrix.scales:
            if (axis == contracted[side][0]) == is_contracted:
                shape = [-1 if place == along % array.ndim else 1 for place in range(array.ndim)]
                scale = jnp.reshape(values[value], shape).astype(array.dtype)
                array = array / scale if divides else array * scale
        return array

    operands = {
        weights: values[matrix.leaf].T if matrix.is_transposed else values[matrix.leaf],
        source: scaled(jnp.asarray(values[source]), contracted[1 - side][0], True),
    }
    result = Program.evaluate([operation], operands)[operation.outputs[0]]
    return scaled(result, -side, False)
