"""Refuses losses that run but cannot mean what their author intended."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxopt_bp._compile import Traced
from jaxopt_bp._data import WHICH_AXIS
from jaxopt_bp._jaxprs import Kind, Operation, Program
from jaxopt_bp._trees import PyTree

_COMPARING = (Kind.ADD, Kind.SUBTRACT)
_ARITHMETIC = (*_COMPARING, Kind.MULTIPLY, Kind.DIVIDE)
_SHAPING = (Kind.CAST, Kind.RESHAPE, Kind.TRANSPOSE, Kind.JOIN, Kind.BROADCAST)
_REDUCING = (Kind.SUM, Kind.EXTREME)
# What stands between a difference and a sum of squares, and besides that in a residual.
_SQUARING = (*_ARITHMETIC, *_SHAPING, Kind.NEGATE, Kind.WHOLE_POWER, Kind.ROOT, Kind.SUM)
_WEIGHING = (*_SQUARING, Kind.ABSOLUTE, Kind.SELECT)
_ELEMENTWISE = (*_WEIGHING, Kind.SINGULAR, Kind.REGULAR, Kind.EXTREME)
# With fewer rows than this, a constant may be as long as the data by chance.
_LEAST_ROWS = 8
# Pairs of shorter vectors that both depend on parameters are taken to be meant.
_LEAST_PAIRS = 16
# JAX's words for a mistake, and the way out that it cannot know.
_ADVICE = {
    "string indexing": (
        "A DataFrame or a Series arrives as one array. For its entries by name, pass dict(frame)."
    ),
    "Indexer must have integer": (
        "A table that holds any float is all floats. Index with .astype(int), or keep the columns "
        "apart, as dict(frame) does."
    ),
    "Reverse-mode differentiation does not work": (
        "Levenberg-Marquardt can differentiate such a loop forwards: return the residuals, wrap "
        "the function in bp.squared_error, and leave the optimizer at its default."
    ),
    "TracerArrayConversionError": (
        "Write the model with jax.numpy, as in jnp.exp for np.exp, so that JAX can differentiate "
        "it. To index a NumPy table, make it jnp.asarray(table) first."
    ),
    "TracerBoolConversionError": (
        "Python's if, and, or, min and max cannot test parameters or data. Use jax.numpy: "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum."
    ),
    "ConcretizationTypeError": (
        "Parameters and data are not Python numbers here, so float() and the math module cannot "
        "take them. Write the model with jax.numpy, as in jnp.exp for math.exp."
    ),
}


@contextlib.contextmanager
def advising() -> Iterator[None]:
    """Adds a note to the errors from tracing a loss that have a remedy in this package."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        advice = next((advice for words, advice in _ADVICE.items() if words in text), None)
        if advice is not None and advice not in getattr(error, "__notes__", ()):
            error.add_note(advice)
        raise


def check_columns_read(traced: Traced, first: int, data: PyTree, num_rows: int, name: str) -> None:
    """Refuses a table with more columns than rows, if the residual reads one for each row.

    The example's leaves come after `first` others.
    """
    columns = jax.tree.leaves(data)
    is_table = data is columns[0] and data.ndim == 2
    is_flat = type(data) in (list, tuple) and len(data) == len(columns)
    is_flat = is_flat and {column.ndim for column in columns} == {1}
    width = data.shape[1] if is_table else len(columns)
    if (
        not (is_table or is_flat)
        or num_rows < 2
        or width < (2 * num_rows if is_table else num_rows + 1)
    ):
        return
    program, inputs = traced.read()
    if is_table:
        read = program.readers(inputs[first])
        if any(each.kind is not Kind.SLICE or program.size(*each.outputs) > 1 for each in read):
            return
    else:
        read = [place for place in range(width) if program.readers(inputs[first + place])]
    if len(read) == num_rows:
        raise ValueError(
            f"{name} is read as {num_rows} rows of {width} columns, of which the residual uses "
            f"only {num_rows}. {WHICH_AXIS} If it is the right way round, drop the other columns."
        )


def check_residual(program: Program, num_params: int, num_rows: int, name: str) -> None:
    """`program` maps `num_params` parameter leaves and then an example to the residuals.

    `num_rows` is 0 unless the residual is called once per example.
    """
    from_params = program.downstream(program.inputs[:num_params])
    from_example = program.downstream(program.inputs[num_params:])
    if num_rows > 1 and program.outputs[0] not in from_example:
        raise ValueError(
            f"{name} never uses its example, so every row would give the same residuals. It is "
            "called once per row of data; to close over the data instead, pass data=None."
        )

    is_long = lambda value: program.size(value) == num_rows >= _LEAST_ROWS
    from_long = program.downstream(filter(is_long, program.constants))

    def meets_all_rows(operation: Operation) -> str | None:
        if operation.kind not in _ARITHMETIC:
            return None
        own, shared = sorted(operation.inputs, key=lambda value: value not in from_example)
        is_shared = is_long(shared) and shared in from_long and shared not in from_example
        if not (is_shared and program.size(own) == 1 and own in from_example):
            return None
        return (
            f"{name} is called with one example, but combines it with an array of all "
            f"{num_rows} targets, inputs or weights. Put whatever has an entry for each row in "
            "data, as in data=(xs, ys, sigmas). If this is intended, widen the example with "
            "jnp.broadcast_to."
        )

    _check_broadcasts(program, from_params, _WEIGHING, name, meets_all_rows)


def check_plain_loss(loss_fn: Callable[[PyTree], Any], params: PyTree) -> None:
    program = Program(loss_fn, params)
    check_loss_broadcasts(program, program.inputs, "The loss")


def check_loss_broadcasts(program: Program, varied: list[int], name: str) -> None:
    """For the `program` of a scalar loss, whose `varied` inputs are not data."""
    _check_broadcasts(program, program.downstream(varied), _SQUARING, name)


class _Slip(NamedTuple):
    """A broadcast that is a mistake if it reaches the output.

    Attributes:
      message: The error.
      passes: The kinds of operation after which it is still one.
      is_summed: The pairs have been summed, as a kernel's are on the way to a prediction.
    """

    message: str
    passes: tuple[Kind, ...]
    is_summed: bool = False


def _check_broadcasts(
    program: Program,
    from_params: set[int],
    passes: tuple[Kind, ...],
    name: str,
    other_slip: Callable[[Operation], str | None] = lambda _: None,
) -> None:
    """Refuses a column against a vector, where all their pairs end up in the loss.

    Where the author made the new axis, as in `x[:, None]`, pairs are often meant. Then only a
    prediction minus a target counts, and only through operations that `passes` names.
    """
    slips: dict[int, _Slip] = {}
    # Values with an axis that the author made, that are broadcast, or that hold a target.
    made, widened, compared = set(), set(), set()
    for operation in program.operations:
        if operation.kind not in _ELEMENTWISE:
            continue
        result, operands = operation.outputs[0], operation.inputs
        fixed = [value for value in operands if value not in from_params]
        compares = operation.kind is Kind.SUBTRACT and len(fixed) == 1
        if _makes_axis(program, operation) or not made.isdisjoint(operands):
            made.add(result)
        if operation.kind is Kind.BROADCAST or widened.issuperset(operands):
            widened.add(result)
        if (compares and program.size(*fixed) > 1) or not compared.isdisjoint(operands):
            compared.add(result)

        if operation.kind in _ARITHMETIC and _meets_all_pairs(program, operation):
            is_unasked = result not in made and not widened.isdisjoint(operands)
            is_data = fixed or result in compared or program.size(operands[0]) >= _LEAST_PAIRS
            if is_unasked and is_data:
                slips[result] = _Slip(_all_pairs(program, operation, name), _ELEMENTWISE)
            elif compares:
                slips[result] = _Slip(_all_pairs(program, operation, name), passes)
        elif slip := _passed_on(program, operation, slips, widened, compares):
            slips[result] = slip
        elif result in from_params and (message := other_slip(operation)):
            slips[result] = _Slip(message, tuple(set(_ELEMENTWISE) - set(_REDUCING)))
    if slip := next((slips[value] for value in program.outputs if value in slips), None):
        raise ValueError(slip.message)


def _passed_on(
    program: Program,
    operation: Operation,
    slips: dict[int, _Slip],
    widened: set[int],
    compares: bool,
) -> _Slip | None:
    source = next((value for value in operation.inputs if value in slips), None)
    if source is None or operation.kind not in slips[source].passes:
        return None
    slip, size = slips[source], program.size(operation.outputs[0])
    if operation.kind in _REDUCING:
        is_partial = 1 < size < program.size(source)
        return None if is_partial and slip.passes != _ELEMENTWISE else slip._replace(is_summed=True)
    if slip.is_summed:
        return None if compares or (operation.kind in _COMPARING and size > 1) else slip
    # Beside a matrix of their own size, the pairs are a grid or have weights.
    others = [value for value in operation.inputs if value not in slips and value not in widened]
    is_meant = operation.kind not in _SHAPING and size in map(program.size, others)
    return None if is_meant else slip


def _makes_axis(program: Program, operation: Operation) -> bool:
    """Broadcasting adds leading axes by itself, so any other is the author's."""
    if operation.kind is Kind.BROADCAST and program.size(operation.inputs[0]) > 1:
        rank, axes = len(program.shape(operation.outputs[0])), operation.source_axes
        return axes != tuple(range(rank - len(axes), rank))
    is_turned = operation.kind in (Kind.TRANSPOSE, Kind.RESHAPE)
    return is_turned and 1 in program.shape(operation.outputs[0])[:-1]


def _meets_all_pairs(program: Program, operation: Operation) -> bool:
    left, right, result = map(program.size, (*operation.inputs, *operation.outputs))
    return left == right < result


def _all_pairs(program: Program, operation: Operation, name: str) -> str:
    left, right = map(program.shape, operation.inputs)
    return (
        f"{name} combines arrays whose shapes broadcast as {left} against {right}, so each "
        "prediction meets every target. Give both one shape, as in y.ravel() or "
        "prediction.reshape(y.shape). If all pairs are intended, say so with jnp.broadcast_to."
    )
