"""Integer inputs reach a function as floats, which cannot overflow, unless it needs integers."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._compile import Traced
from jaxopt_bp._data import check_rounding
from jaxopt_bp._jaxprs import Kind, Operation, Program
from jaxopt_bp._trees import PyTree, is_array, is_known, working_dtype

type Range = tuple[int, int]

_MOVING = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.BROADCAST, Kind.SLICE, Kind.JOIN)


def trace_on_numbers(
    function: Callable[[PyTree, PyTree, PyTree], Any],
    params: PyTree,
    data: PyTree,
    args: PyTree,
    *,
    rows: tuple[int, ...] | None = None,
    name: str = "data",
) -> Traced:
    """`function(params, data, args)` traced, with `rows` in place of the data's first axis."""
    leaves, structure = jax.tree.flatten((params, data, args))
    first, end = len(jax.tree.leaves(params)), len(jax.tree.leaves((params, data)))
    types = list(leaves)
    if rows is not None:
        cut = lambda x: jax.ShapeDtypeStruct((*rows, *x.shape[1:]), jnp.result_type(x))
        types[first:end] = map(cut, leaves[first:end])
    is_integer = lambda leaf: is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
    places = [place for place in range(first, len(leaves)) if is_integer(leaves[place])]
    trace = lambda new: Traced(
        function, *structure.unflatten(new.get(*x) for x in enumerate(types))
    )
    if not places:
        return trace({})

    dtype = working_dtype([leaf for leaf in leaves[:first] if is_array(leaf)])
    options = {place: _options(types[place], dtype) for place in places}
    paths = [path for path, _ in jax.tree.leaves_with_path((params, data, args))]
    names = {i: (name if i < end else "args") + jax.tree_util.keystr(paths[i][1:]) for i in places}
    known = {i: np.asarray(leaves[i]) for i in places if is_known(leaves[i]) and leaves[i].size}
    # A number that a float would round, such as an origin of time, stays exact while it can.
    is_rounded = lambda i: (
        known[i].ndim == 0 and known[i].astype(options[i][0].dtype).item() != known[i].item()
    )
    if exact := {place: [types[place]] for place in known if is_rounded(place)}:
        with contextlib.suppress(Exception):
            return _checked(_most_general(trace, options | exact), known, names)
    return _checked(_most_general(trace, options), known, names)


def _checked(traced: Traced, known: dict[int, np.ndarray], names: dict[int, str]) -> Traced:
    """Refuses integers that lose digits as floats, or that overflow as they are."""
    program, inputs = traced.read()
    ranges, labels = {}, {}
    for place in known.keys() & inputs.keys():
        value, array = inputs[place], known[place]
        if program.holds(value, jnp.integer):
            ranges[value], labels[value] = (int(array.min()), int(array.max())), names[place]
        elif program.readers(value):
            check_rounding(array, program.types[value].dtype, names[place])
    if (found := _overflowing(program, ranges)) is not None:
        value, (low, high) = found
        culprits = [labels[each] for each in ranges if each in program.upstream([value])]
        raise ValueError(
            f"{' and '.join(culprits)} must stay integer, as for an index, but the arithmetic on "
            f"it can reach {low} to {high}, which {program.types[value].dtype} cannot hold. Write "
            ".astype(float) where it is used as a number."
        )
    return traced


def _options(leaf: Any, dtype: np.dtype) -> list[Any]:
    """The forms in which an integer may be handed over, the most general first."""
    kind = jax.typeof(leaf)
    dtype = jnp.result_type(float) if kind.weak_type else dtype
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    floating = jax.ShapeDtypeStruct(kind.shape, dtype, sharding=sharding, weak_type=kind.weak_type)
    is_number = is_array(leaf) and not kind.shape and is_known(leaf)
    # As a Python number it can set a shape, but each value compiles anew.
    return [floating, leaf, *([int(leaf)] if is_number else [])]


def _most_general(trace: Callable[[dict], Traced], options: dict[int, list[Any]]) -> Traced:
    def attempt(chosen: dict[int, Any]) -> Traced | None:
        try:
            traced = trace(chosen)
        except Exception:  # If integers are not the cause, the last trace raises it again.
            return None
        program, inputs = traced.read()
        floats = [
            inputs[i] for i in chosen if i in inputs and program.holds(inputs[i], jnp.floating)
        ]
        return None if any(_becomes_seed(program, value) for value in floats) else traced

    if len(options) > 1 and (traced := attempt({i: forms[0] for i, forms in options.items()})):
        return traced
    chosen, traced = {place: forms[-1] for place, forms in options.items()}, None
    for place, forms in options.items():
        for form in forms[:-1]:
            if found := attempt(chosen | {place: form}):
                chosen[place], traced = form, found
                break
    return traced or trace(chosen)


def _becomes_seed(program: Program, value: int) -> bool:
    """Seeds and hashes need all their bits, and are cast to unsigned integers without a word."""
    return any(
        program.holds(reader.outputs[0], jnp.unsignedinteger)
        or _becomes_seed(program, reader.outputs[0])
        for reader in program.readers(value)
        if reader.kind in (Kind.CAST, *_MOVING)
    )


def _overflowing(program: Program, given: dict[int, Range]) -> tuple[int, Range] | None:
    """An integer that may wrap around and then serves as a number. A hash goes on to other uses."""
    ranges, wrapped = dict(given), {}
    for value, constant in program.constants.items():
        if program.holds(value, jnp.integer) and np.size(constant):
            ranges[value] = int(np.min(constant)), int(np.max(constant))
    from_given = program.downstream(given)
    for operation in program.operations:
        if not operation.inputs or not ranges.keys() >= set(operation.inputs):
            continue
        result = operation.outputs[0]
        cause = next((wrapped[each] for each in operation.inputs if each in wrapped), None)
        if operation.kind is Kind.CAST and program.holds(result, jnp.inexact) and cause:
            return cause
        found = _range_of(program, operation, [ranges[each] for each in operation.inputs])
        if found is None or not program.holds(result, jnp.integer):
            continue
        ranges[result], limits = found, jnp.iinfo(program.types[result].dtype)
        if cause or (result in from_given and not limits.min <= found[0] <= found[1] <= limits.max):
            wrapped[result] = cause or (result, found)
    return None


def _range_of(program: Program, operation: Operation, operands: list[Range]) -> Range | None:
    (low, high), (least, most) = operands[0], operands[-1]
    match operation.kind:
        case Kind.ADD:
            ends = [low + least, high + most]
        case Kind.SUBTRACT:
            ends = [low - most, high - least]
        case Kind.MULTIPLY:
            ends = [x * y for x in (low, high) for y in (least, most)]
        case Kind.NEGATE:
            ends = [-low, -high]
        case Kind.ABSOLUTE:
            ends = [abs(x) for x in (low, high, min(max(0, low), high))]
        case Kind.WHOLE_POWER:
            ends = [x**operation.exponent for x in (low, high, min(max(0, low), high))]
        case Kind.SUM:
            count = math.ceil(program.size(operation.inputs[0]) / program.size(*operation.outputs))
            ends = [count * low, count * high]
        case kind if kind in (Kind.CAST, *_MOVING):
            ends = [end for each in operands for end in each]
        case _:
            return None
    return min(ends), max(ends)
