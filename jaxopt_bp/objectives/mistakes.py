"""Refuses losses that run but cannot mean what their author intended."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from jaxopt_bp._jaxprs import Operation, Program
from jaxopt_bp._trees import PyTree

# Operations that may stand between a difference and the residual that is returned.
_SCALING = ("mul", "div", "neg", "abs", "select_n", "convert_element_type")
_PASSING = (*_SCALING, "reshape", "squeeze", "transpose", "concatenate")
_SUMMING = ("reduce_sum", "add", "square", "reshape", "convert_element_type")
# With fewer rows than this, a constant may be as long as the data by chance.
_FEW_ROWS = 16
# JAX's words for a mistake, and the way out that it cannot know.
_ADVICE = {
    "string indexing": "A DataFrame arrives as one array. For columns by name, pass dict(frame).",
    "Reverse-mode differentiation does not work": (
        "Levenberg-Marquardt can differentiate such a loop forwards: return the residuals, wrap "
        "the function in bp.squared_error, and leave the optimizer at its default."
    ),
}


@contextlib.contextmanager
def advising() -> Iterator[None]:
    """Adds a note to the errors from tracing a loss that have a remedy in this package."""
    try:
        yield
    except Exception as error:
        for words, advice in _ADVICE.items():
            if words in str(error) and advice not in getattr(error, "__notes__", ()):
                error.add_note(advice)
        raise


def check_residual(program: Program, num_params: int, num_rows: int | None, name: str) -> None:
    """`program` maps `num_params` parameter leaves and then an example to the residuals.

    `num_rows` is None unless the residual is called once per example.
    """
    from_params = program.downstream(program.inputs[:num_params])
    from_example = program.downstream(program.inputs[num_params:])
    (output,) = program.outputs
    if num_rows is not None and num_rows > 1 and output not in from_example:
        raise ValueError(
            f"{name} never uses its example, so every row would give the same residuals. It is "
            "called once per row of data; to close over the data instead, pass data=None."
        )
    passes = lambda operation: operation.name in _PASSING
    for predicted, target in _checked_differences(program, from_params, passes, name):
        sizes = [math.prod(program.shape(value)) for value in (predicted, target)]
        if sizes == [1, num_rows] and sizes[1] >= _FEW_ROWS and target not in from_example:
            raise ValueError(
                f"{name} is called with one example, but compares its prediction with all "
                f"{num_rows} targets. Put the targets in data, as in data=(xs, ys). If this is "
                "intended, widen the prediction with jnp.broadcast_to."
            )


def check_plain_loss(loss_fn: Callable[[PyTree], Any], params: PyTree) -> None:
    """Looks at plain sums of squares alone, since weighted pairs or their distances make sense."""
    program = Program(loss_fn, params)

    def passes(operation: Operation) -> bool:
        if operation.name in ("mul", "div"):
            return any(program.shape(value) == () for value in operation.inputs)
        return operation.name in _SUMMING or (
            operation.name == "integer_pow" and operation.settings["y"] == 2
        )

    _checked_differences(program, program.downstream(program.inputs), passes, "The loss")


def _checked_differences(
    program: Program, from_params: set[int], passes: Callable[[Operation], bool], name: str
) -> list[tuple[int, int]]:
    """The predictions and targets whose differences reach the output. Refuses all pairs."""
    final, found = set(program.outputs), []
    for operation in reversed(program.operations):
        if final.isdisjoint(operation.outputs) or from_params.isdisjoint(operation.outputs):
            continue
        if passes(operation):
            final.update(operation.inputs)
        elif operation.name == "sub" and not from_params.issuperset(operation.inputs):
            predicted, target = sorted(operation.inputs, key=lambda value: value not in from_params)
            shapes = [program.shape(value) for value in (predicted, target, *operation.outputs)]
            if math.prod(shapes[0]) == math.prod(shapes[1]) < math.prod(shapes[2]):
                raise ValueError(
                    f"{name} compares a prediction with a target whose shapes broadcast as "
                    f"{shapes[0]} against {shapes[1]}, so each prediction meets every target. Give "
                    "both one shape, as in prediction.reshape(target.shape). If all pairs are "
                    "intended, say so with jnp.broadcast_to."
                )
            found.append((predicted, target))
    return found
