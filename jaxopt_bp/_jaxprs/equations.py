"""What all reading of jaxprs shares."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# `jax.extend` loads Pallas, which would double the time that importing this package takes.
lazy from jax.extend import core, source_info_util


def evaluate_equation(equation: Any, *inputs: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def nested_equations(equations: Iterable[Any]) -> Iterator[Any]:
    pending = list(equations)
    while pending:
        yield (equation := pending.pop())
        for body in core.jaxprs_in_params(equation.params):
            pending.extend(body.eqns)
