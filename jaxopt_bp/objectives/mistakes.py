"""Refuses residuals that run but cannot mean what their author intended."""

import math

from jaxopt_bp._jaxprs import Operation, Program

# Operations that may stand between a difference and the residual that is returned.
_SCALING = ("mul", "div", "neg", "abs", "select_n", "convert_element_type")
_PASSING = (*_SCALING, "reshape", "squeeze", "transpose", "concatenate")
# With fewer rows than this, a constant may be as long as the data by chance.
_FEW_ROWS = 16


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
    for operation in _final_differences(program, from_params):
        predicted, target = sorted(operation.inputs, key=lambda value: value not in from_params)
        if target in from_params:
            continue
        shapes = program.shape(predicted), program.shape(target)
        sizes = [math.prod(shape) for shape in shapes]
        if sizes[0] == sizes[1] < math.prod(program.shape(operation.outputs[0])):
            raise ValueError(
                f"{name} compares a prediction with a target whose shapes broadcast as "
                f"{shapes[0]} against {shapes[1]}, so each prediction meets every target. Give "
                "both one shape, as in prediction.reshape(target.shape). If all pairs are "
                "intended, say so with jnp.broadcast_to."
            )
        if sizes == [1, num_rows] and sizes[1] >= _FEW_ROWS and target not in from_example:
            raise ValueError(
                f"{name} is called with one example, but compares its prediction with all "
                f"{num_rows} targets. Put the targets in data, as in data=(xs, ys). If this is "
                "intended, widen the prediction with jnp.broadcast_to."
            )


def _final_differences(program: Program, from_params: set[int]) -> list[Operation]:
    final, found = set(program.outputs), []
    for operation in reversed(program.operations):
        if final.isdisjoint(operation.outputs) or from_params.isdisjoint(operation.outputs):
            continue
        if operation.name == "sub":
            found.append(operation)
        elif operation.name in _PASSING:
            final.update(operation.inputs)
    return found
