"""Weights under `stop_gradient`: finding them in a program, and running it with them held.

The gradient of such a program is that of another function, in which the weights are constants. A
trial step must be judged by that function, or else it contradicts the slope that proposed it.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

from jaxopt_bp._jaxprs.program import Kind, Operation, Program

# These stop gradients to give a function its true derivative, as with the factor in a solve.
_LIBRARIES = ("jax", "optax", "flax", "equinox", "lineax", "optimistix", "diffrax")
_RESHAPING = (Kind.BROADCAST, Kind.RESHAPE, Kind.CAST)


def find_weights(program: Program, params: Sequence[int]) -> list[Operation]:
    """The operations that stop the gradient of something which a step in `params` would change."""
    stops = [each for each in program.operations if each.name == "stop_gradient"]
    stops = [each for each in stops if not (_is_in_library(each) or _is_shift(program, each))]
    # A parameter that is read through such operations alone is frozen.
    reached = set(program.outputs)
    for operation in reversed(program.operations):
        if operation.name != "stop_gradient" and not reached.isdisjoint(operation.outputs):
            reached.update(operation.inputs)
    moving = program.downstream(reached.intersection(params))
    return [each for each in stops if each.inputs[0] in moving]


def run_holding(
    program: Program, weights: list[Operation], anchor: Sequence[Any], arguments: Sequence[Any]
) -> list[Any]:
    """The outputs for `arguments`, with the `weights` of `anchor`. Both have derivatives."""
    held = {each.outputs[0] for each in weights}
    needed = program.upstream(held)
    values = program.constants | dict(zip(program.inputs, anchor, strict=True))
    for operation in program.operations:
        if not held.isdisjoint(operation.outputs):
            values[operation.outputs[0]] = values[operation.inputs[0]]
        elif not needed.isdisjoint(operation.outputs):
            Program.evaluate([operation], values)
    values |= dict(zip(program.inputs, arguments, strict=True))
    Program.evaluate((each for each in program.operations if held.isdisjoint(each.outputs)), values)
    return [values[value] for value in program.outputs]


def _is_in_library(stop: Operation) -> bool:
    frames = getattr(stop.equation.source_info.traceback, "frames", [])
    calls = [place for place, frame in enumerate(frames) if frame.function_name == "stop_gradient"]
    callers = (frame.file_name for frame in frames[max(calls, default=-1) + 1 :])
    is_tree_map = lambda file: os.path.basename(file) in ("tree.py", "tree_util.py")
    caller = next((file for file in callers if not is_tree_map(file)), "")
    folders = (
        path for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ())
    )
    return caller.startswith(tuple(folder + os.sep for folder in folders))


def _is_shift(program: Program, stop: Operation) -> bool:
    """Whether it is a maximum that is only subtracted or added, as a softmax does for safety."""
    makers = {value: each for each in program.operations for value in each.outputs}
    source = makers.get(stop.inputs[0])
    while source is not None and source.kind in _RESHAPING:
        source = makers.get(source.inputs[0])

    def only_shifts(value: int) -> bool:
        return all(
            only_shifts(each.outputs[0])
            if each.kind in _RESHAPING
            else each.kind in (Kind.ADD, Kind.SUBTRACT)
            for each in program.readers(value)
        )

    return source is not None and source.kind is Kind.EXTREME and only_shifts(stop.outputs[0])
