"""Integer inputs reach a function as floats, which cannot overflow, unless it needs integers."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import prng_key

from jaxopt_bp._compile import Traced
from jaxopt_bp._data import check_rounding
from jaxopt_bp._jaxprs import Kind, Operation, Program
from jaxopt_bp._trees import PyTree, is_array, is_known, working_dtype

type Range = tuple[int, int]

_MOVING = (Kind.RESHAPE, Kind.TRANSPOSE, Kind.BROADCAST, Kind.SLICE, Kind.JOIN)
_PASSING = (*_MOVING, Kind.CAST, Kind.ADD, Kind.SUBTRACT)
# JAX lets a negative index count from the end by a selection.
_CHOOSING = (Kind.CAST, Kind.RESHAPE, Kind.BROADCAST, Kind.SELECT)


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
    # Numbers that a float would round, such as dates, stay exact if their arithmetic allows.
    is_rounded = lambda i: np.any(known[i].astype(options[i][0].dtype) != known[i].astype(float))
    if exact := {place: options[place][1:2] for place in known if is_rounded(place)}:
        with contextlib.suppress(Exception):
            return _checked(_most_general(trace, options | exact), known, names)
    return _checked(_most_general(trace, options), known, names)


def _options(leaf: Any, dtype: np.dtype) -> list[Any]:
    """The forms in which an integer may be handed over, the most general first."""
    kind = jax.typeof(leaf)
    sharding = None if kind.sharding.mesh.empty else kind.sharding
    form = functools.partial(
        jax.ShapeDtypeStruct, kind.shape, sharding=sharding, weak_type=kind.weak_type
    )
    wider = [form(np.int32)] if kind.dtype.itemsize < 4 else []
    # As a Python number it can set a shape, but each value compiles anew.
    number = [int(leaf)] if is_array(leaf) and not kind.shape and is_known(leaf) else []
    return [form(jnp.result_type(float) if kind.weak_type else dtype), *wider, leaf, *number]


def _most_general(trace: Callable[[dict], Traced], options: dict[int, list[Any]]) -> Traced:
    def attempt(chosen: dict[int, Any]) -> Traced | None:
        try:
            traced = trace(chosen)
        except Exception:  # If integers are not the cause, the last trace raises it again.
            return None
        program, inputs = traced.read()
        for place in chosen.keys() & inputs.keys():
            if program.holds(inputs[place], jnp.floating) and _needs_integer(
                program, inputs[place]
            ):
                return None
            # A loop of a known length has a reverse derivative too.
            is_count = any(each.is_loop for each, _ in _uses(program, inputs[place], _PASSING))
            if is_count and isinstance(options[place][-1], int):
                return None
        return traced

    if len(options) > 1 and (traced := attempt({i: forms[0] for i, forms in options.items()})):
        return traced
    chosen, traced = {place: forms[-1] for place, forms in options.items()}, None
    for place, forms in options.items():
        for form in forms[:-1]:
            if found := attempt(chosen | {place: form}):
                chosen[place], traced = form, found
                break
    return traced or trace(chosen)


def _needs_integer(program: Program, value: int) -> bool:
    """Uses that take a float without a word: a seed loses bits, and 0ⁿ its derivatives."""
    varying = program.downstream(program.inputs)
    is_bits = lambda v: program.holds(v, jnp.unsignedinteger) or program.holds(v, prng_key)
    return any(
        any(map(is_bits, reader.outputs))
        or (reader.is_power and place == 1 and reader.inputs[0] in varying)
        for reader, place in _uses(program, value, _PASSING)
    )


def _uses(program: Program, value: int, through: tuple[Kind, ...]) -> list[tuple[Operation, int]]:
    """Each operation that reads `value`, or what the kinds in `through` make of it, and where."""
    reached, found, varying = {value}, [], program.downstream(program.inputs)
    for operation in program.operations:
        places = [place for place, each in enumerate(operation.inputs) if each in reached]
        found += [(operation, place) for place in places]
        is_pure = all(each in reached or each not in varying for each in operation.inputs)
        if places and operation.kind in through and (is_pure or operation.kind in _CHOOSING):
            reached.update(operation.outputs)
    return found


def _checked(traced: Traced, known: dict[int, np.ndarray], names: dict[int, str]) -> Traced:
    """Refuses integers that lose digits as floats, that overflow, or that count from 1."""
    program, inputs = traced.read()
    given, labels = {}, {}
    for place in known.keys() & inputs.keys():
        value, array = inputs[place], known[place]
        if program.holds(value, jnp.integer):
            given[value], labels[value] = (int(array.min()), int(array.max())), names[place]
        elif program.readers(value):
            check_rounding(array, program.types[value].dtype, names[place])
    for value, (low, high) in given.items():
        lookups = _uses(program, value, _CHOOSING) if low == 1 else []
        if any(program.indexed_length(*use) == high for use in lookups):
            raise ValueError(
                f"{labels[value]} runs from 1 to {high}, and indexes an axis of that length. "
                "Indices count from 0, and JAX would take the last entry twice. Subtract 1."
            )
    name = lambda value: " and ".join(labels[v] for v in given if v in program.upstream([value]))
    for value, (low, high), is_wrapped, dtype in _as_numbers(program, given):
        if is_wrapped:
            raise ValueError(
                f"{name(value)} must stay integer, as for an index, but the arithmetic on it can "
                f"reach {low} to {high}, which {program.types[value].dtype} cannot hold. Write "
                ".astype(float) where it is used as a number."
            )
        check_rounding(np.array([low, high]), dtype, name(value))
    return traced


def _as_numbers(
    program: Program, given: dict[int, Range]
) -> Iterator[tuple[int, Range, bool, Any]]:
    """Each integer from those `given` that becomes a float, with its range and that dtype.

    If it may have wrapped around, which a hash may do on its way to other uses, this gives the
    integer that did so first, and True.
    """
    ranges, wrapped = dict(given), {}
    for value, constant in program.constants.items():
        if program.holds(value, jnp.integer) and np.size(constant):
            ranges[value] = int(np.min(constant)), int(np.max(constant))
    from_given = program.downstream(given)
    for operation in program.operations:
        if not (operation.inputs and operation.outputs and ranges.keys() >= set(operation.inputs)):
            continue
        source, result = operation.inputs[0], operation.outputs[0]
        cause = next((wrapped[each] for each in operation.inputs if each in wrapped), None)
        if operation.kind is Kind.CAST and program.holds(result, jnp.inexact):
            if source in from_given:
                value = source if cause is None else cause
                yield value, ranges[value], cause is not None, program.types[result].dtype
            continue
        found = _range_of(program, operation, [ranges[each] for each in operation.inputs])
        if found is None or not program.holds(result, jnp.integer):
            continue
        ranges[result], limits = found, jnp.iinfo(program.types[result].dtype)
        if cause is not None:
            wrapped[result] = cause
        elif result in from_given and not limits.min <= found[0] <= found[1] <= limits.max:
            wrapped[result] = result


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
