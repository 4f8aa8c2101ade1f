"""A traced function as a flat list of operations. No other module reads jaxprs."""

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

# Calls that mean the same when their body is written out in place.
_INLINED = ("jit", "remat2")


class Operation(NamedTuple):
    """One primitive. Values are named by their index in `Program.types`."""

    name: str
    settings: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    equation: Any


class Program:
    """`function` traced once, with nested calls inlined and dead or repeated operations removed.

    Nested derivatives repeat much of a network. XLA would merge the repeats, but no longer can
    once `run` has tapped them separately.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        traced = jax.make_jaxpr(function)(*arguments)
        self.types: list[Any] = []
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self._known: dict[Any, tuple[int, ...]] = {}
        self.inputs = [self._new_value(variable.aval) for variable in traced.invars]
        self.outputs = self._inline(traced, self.inputs)
        self.operations = self._live_operations()

    def run(
        self, arguments: Sequence[Any], taps: dict[int, Any] | None = None, keep: Iterable[int] = ()
    ) -> tuple[list[Any], list[Any]]:
        """Returns the outputs and the values in `keep`, adding `taps[v]` to each value `v`."""
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        for operation in self.operations:
            primitive = operation.equation.primitive
            with operation.equation.ctx.manager:
                results = primitive.bind(
                    *(values[value] for value in operation.inputs),
                    **primitive.get_bind_params(operation.settings),
                )
            results = results if primitive.multiple_results else [results]
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + taps[value] if taps and value in taps else result
        return [values[value] for value in self.outputs], [values[value] for value in keep]

    def shape(self, value: int) -> tuple[int, ...]:
        return self.types[value].shape

    def readers(self, value: int) -> list[Operation]:
        """The operations that read `value`, once for each time that they do."""
        return self._readers.get(value, [])

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """`sources` and every value that may depend on them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def upstream(self, results: Iterable[int]) -> set[int]:
        """`results` and every value that they may depend on."""
        reached = set(results)
        for operation in reversed(self.operations):
            if not reached.isdisjoint(operation.outputs):
                reached.update(operation.inputs)
        return reached

    def contains(self, name: str, operation: Operation | None = None) -> bool:
        """Whether a primitive of this name occurs at any depth, or does so in `operation`."""
        return any(equation.primitive.name == name for equation in self._equations(operation))

    @functools.cached_property
    def intermediate_size(self) -> int:
        """How many numbers the operations produce, leaving out those as large as an input."""
        inputs = {tuple(sorted(self.shape(v))) for v in self.inputs if len(self.shape(v)) > 1}
        shapes = (getattr(v.aval, "shape", ()) for eqn in self._equations() for v in eqn.outvars)
        return sum(int(np.prod(shape)) for shape in shapes if tuple(sorted(shape)) not in inputs)

    @functools.cached_property
    def _readers(self) -> dict[int, list[Operation]]:
        readers: dict[int, list[Operation]] = {}
        for operation in self.operations:
            for value in operation.inputs:
                readers.setdefault(value, []).append(operation)
        return readers

    def _equations(self, only: Operation | None = None) -> Iterator[Any]:
        pending = [operation.equation for operation in ([only] if only else self.operations)]
        while pending:
            yield (equation := pending.pop())
            for body in _core().jaxprs_in_params(equation.params):
                pending.extend(body.eqns)

    def _new_value(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, constant: Any, aval: Any, key: Any) -> int:
        if key not in self._known:
            self._known[key] = (self._new_value(aval),)
            self.constants[self._known[key][0]] = constant
        return self._known[key][0]

    def _inline(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            names[variable] = self._constant(constant, variable.aval, id(constant))

        def read(atom: Any) -> int:
            if isinstance(atom, _core().Literal):
                key = (atom.aval, np.asarray(atom.val).tobytes())
                return self._constant(atom.val, atom.aval, key)
            return names[atom]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if equation.primitive.name in _INLINED:
                outputs = self._inline(equation.params["jaxpr"], inputs)
            else:
                outputs = self._record(equation, inputs)
            names.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _record(self, equation: Any, inputs: tuple[int, ...]) -> tuple[int, ...]:
        key = (equation.primitive, inputs, tuple(equation.params.items()))
        if equation.effects or key not in self._known:
            outputs = tuple(self._new_value(variable.aval) for variable in equation.outvars)
            name = equation.primitive.name
            self.operations.append(Operation(name, equation.params, inputs, outputs, equation))
            self._known[key] = outputs
        return self._known[key]

    def _live_operations(self) -> list[Operation]:
        needed, live = set(self.outputs), []
        for operation in reversed(self.operations):
            if operation.equation.effects or not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                live.append(operation)
        return live[::-1]


def _core() -> Any:
    # `jax.extend` loads Pallas, which would double the time that importing this package takes.
    return importlib.import_module("jax.extend.core")


def hoist_constants(function: Callable[..., Any], *arrays: jax.Array) -> tuple[Callable, list]:
    """Returns `f, constants`: `f(constants, *arrays)` is `function` but captures nothing."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    # Without its constants, which may be tracers that would otherwise outlive their trace.
    body, structure = traced.with_consts([]), jax.tree.structure(shapes)

    def hoisted(constants: Sequence[Any], *arrays: jax.Array) -> Any:
        return structure.unflatten(jax.core.eval_jaxpr(body, [], *constants, *arrays))

    return hoisted, list(traced.consts)
