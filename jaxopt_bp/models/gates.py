"""Logic gates made of one sigmoid unit each, and circuits of them."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp.models._inputs import as_floats
from jaxopt_bp.models.graph import SigmoidGraph

# With this weight, a gate's output on inputs of 0 and 1 is within sigmoid(-5) = 0.0067 of 0 or 1.
_GAIN = 10.0


def OR(*inputs: Any) -> Any:
    """sigmoid(10·Σx - 5), elementwise: near 1 when any input is 1.

    Examples:
        >>> from jaxopt_bp.models import OR
        >>> print(f"{OR(0, 1):.4f} {OR(0.1, 0.1):.4f}")
        0.9933 0.0474
    """
    return _gate("OR", inputs, _GAIN, threshold=0.5)


def AND(*inputs: Any) -> Any:
    """sigmoid(10·Σx - 10k + 5) for k inputs, elementwise: near 1 when every input is 1.

    Examples:
        >>> from jaxopt_bp.models import AND
        >>> print(f"{AND(1, 1, 0):.4f} {AND(0.9, 0.9):.4f}")
        0.0067 0.9526
    """
    return _gate("AND", inputs, _GAIN, threshold=len(inputs) - 0.5)


def NOT(x: Any) -> Any:
    """sigmoid(5 - 10x), elementwise: near 1 when the input is 0.

    Examples:
        >>> from jaxopt_bp.models import NOT
        >>> print(f"{NOT(0):.4f}")
        0.9933
    """
    return _gate("NOT", (x,), -_GAIN, threshold=0.5)


def circuit(
    function: Callable[..., Any], inputs: int | Sequence[Hashable] | None = None
) -> tuple[SigmoidGraph, dict[str, jax.Array]]:
    """Turns a function made of `OR`, `AND` and `NOT` into a trainable network.

    Each call of a gate becomes a unit, so a result that is used twice is still one unit.

    Args:
        function: Takes one argument per input, and returns a gate's result or a sequence of them.
        inputs: The number of inputs or their names; by default, the names of the arguments.

    Returns:
        The graph, and the parameters with which it computes `function`.

    Examples:
        >>> from jaxopt_bp.models import AND, NOT, OR, circuit
        >>> graph, params = circuit(lambda a, b: AND(OR(a, b), NOT(AND(a, b))))
        >>> graph(params, [[0, 0], [0, 1], [1, 0], [1, 1]]).round().ravel().tolist()
        [0.0, 1.0, 1.0, 0.0]
    """
    if inputs is None:
        inputs = _argument_names(function)
    elif isinstance(inputs, int):
        inputs = [f"x{index}" for index in range(inputs)]
    units: dict[Hashable, _Unit] = {}
    result = function(*(_Wire(name, units) for name in inputs))
    outputs = result if isinstance(result, list | tuple) else [result]
    if not units or not all(isinstance(each, _Wire) and each.units is units for each in outputs):
        raise ValueError(
            "A circuit's function must return the result of OR, AND or NOT on its arguments, "
            f"or a list of such results, not {result!r}."
        )
    parents = {name: list(unit.weights) for name, unit in units.items()}
    params = {
        "w": jnp.array([w for unit in units.values() for w in unit.weights.values()], float),
        "b": jnp.array([unit.bias for unit in units.values()], float),
    }
    return SigmoidGraph(inputs, parents, [wire.name for wire in outputs]), params


@dataclasses.dataclass
class _Unit:
    weights: dict[Hashable, float]
    bias: float


@dataclasses.dataclass(eq=False)
class _Wire:
    """Stands for a value while `circuit` records the gates in `units`."""

    name: Hashable
    units: dict[Hashable, _Unit] = dataclasses.field(repr=False)

    def __bool__(self) -> bool:
        raise TypeError("In a circuit, use OR, AND and NOT in place of or, and, not and if.")


def _gate(kind: str, inputs: Sequence[Any], weight: float, threshold: float) -> Any:
    if not inputs:
        raise ValueError(f"{kind} needs at least one input.")
    wires = [each for each in inputs if isinstance(each, _Wire)]
    numbers = [as_floats(f"An input of {kind}", x) for x in inputs if not isinstance(x, _Wire)]
    net_input = weight * (sum(numbers) - threshold)
    if not wires:
        return jax.nn.sigmoid(net_input)
    units, unit = wires[0].units, _Unit({}, bias=float(net_input))
    for wire in wires:
        if wire.units is not units:
            raise ValueError(f"{kind} was given values from two different circuits.")
        unit.weights[wire.name] = unit.weights.get(wire.name, 0.0) + weight
    name = f"{kind} {len(units)}"
    units[name] = unit
    return _Wire(name, units)


def _argument_names(function: Callable[..., Any]) -> list[str]:
    arguments = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in arguments):
        raise ValueError("The function takes any number of inputs; pass their number as inputs=.")
    return [each.name for each in arguments if each.default is each.empty]
