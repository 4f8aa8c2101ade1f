"""What a traced function computes, operation by operation."""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
lazy from jax.extend import core

from jaxopt_bp._jaxprs.equations import evaluate_equation, nested_equations
from jaxopt_bp._jaxprs.keys import RULE_DEPTH, by_equality, equation_key, literal_key
from jaxopt_bp._trees import Identity


class Kind(enum.Enum):
    """What an operation does. Each value lists the primitives that do it."""

    ADD = "add"
    SUBTRACT = "sub"
    MULTIPLY = "mul"
    DIVIDE = "div"
    NEGATE = "neg"
    ABSOLUTE = "abs"
    WHOLE_POWER = "integer_pow square"
    ROOT = "sqrt"
    SELECT = "select_n"
    # Elementwise, with a value or a slope that can be infinite.
    SINGULAR = "exp exp2 expm1 log log1p pow rsqrt cbrt sinh cosh asin acos acosh atanh atan2"
    # Elementwise, and finite wherever the operands are.
    REGULAR = "sin cos tan tanh logistic atan asinh erf erfc max min sign add_any one_minus_square"
    CAST = "convert_element_type copy"
    RESHAPE = "reshape squeeze"
    TRANSPOSE = "transpose"
    BROADCAST = "broadcast_in_dim"
    SLICE = "slice"
    JOIN = "concatenate stack"
    SUM = "reduce_sum"
    EXTREME = "reduce_max reduce_min"
    PRODUCT = "dot_general"
    CONVOLUTION = "conv_general_dilated"
    # Of no interest, except that every transformation takes them.
    ORDINARY = (
        "eq ne lt le gt ge and or not is_finite iota pad rev split unstack gather dynamic_slice "
        "cumsum stop_gradient real imag complex conj jit scan cond remat2"
    )
    UNKNOWN = ""


_ARITHMETIC = list(Kind)[: list(Kind).index(Kind.RESHAPE)]
_KINDS = {name: kind for kind in Kind for name in kind.value.split()}
# Calls that mean the same when their body is written out in place.
_INLINED = ("jit", "remat2")
_LEAST_PIECES = 16
# Besides those of a known kind, what a formula may hold, and the most operations in one.
_IN_FORMULAS = (
    "custom_jvp_call clamp floor ceil round rem lgamma digamma erf_inv bessel_i0e bessel_i1e "
    "reduce_prod scatter scatter-add triangular_solve"
)
_LONGEST_FORMULA = 500
_KINKED = (
    "abs",
    "max",
    "min",
    "clamp",
    "select_n",
    "reduce_max",
    "reduce_min",
    "sort",
    "sqrt",
    "cond",
)
# Besides arithmetic, what leaves each element in its place.
_IN_PLACE = (
    "eq ne lt le gt ge and or not is_finite stop_gradient jit custom_jvp_call clamp lgamma digamma "
    "polygamma reshape squeeze broadcast_in_dim"
)
# Stands for the derivative of a `custom_vjp`, and can only be transposed.
_REVERSE_ONLY = ("custom_lin", "call_hi_primitive_linearized")


class Operation(NamedTuple):
    """One primitive. Values are named by their index in `Program.types`."""

    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    equation: Any

    @property
    def key(self) -> Hashable:
        """Equal for operations that do the same to their inputs."""
        return equation_key(self.equation, RULE_DEPTH)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def is_loop(self) -> bool:
        """Whether it is a loop of unknown length."""
        return self.name == "while"

    @property
    def is_power(self) -> bool:
        return self.name == "pow"

    @property
    def exponent(self) -> int:
        return self.equation.params.get("y", 2)

    @property
    def permutation(self) -> tuple[int, ...]:
        return tuple(self.equation.params.get("permutation", ()))

    @property
    def contracted_and_batched(self) -> tuple:
        """For a product, those axes of each operand."""
        return self.equation.params["dimension_numbers"]

    @property
    def summed_axes(self) -> tuple[int, ...]:
        return tuple(self.equation.params["axes"])

    @property
    def source_axes(self) -> tuple[int, ...]:
        """For a broadcast, where its operand's axes go."""
        return tuple(self.equation.params["broadcast_dimensions"])


class Program:
    """`function` traced once, with nested calls inlined and dead or repeated operations removed.

    Nested derivatives repeat much of a network. XLA would merge the repeats, but no longer can
    once `run` has tapped them separately. An operation that is not understood is kept as it is.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        traced = jax.make_jaxpr(function)(*arguments)
        self.types: list[Any] = []
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self._constant_keys: dict[int, Hashable] = {}
        self._known: dict[Any, tuple[int, ...]] = {}
        # Values that are a stretch of a vector, in any shape: that vector, and where they begin.
        self._stretches: dict[int, tuple[int, int]] = {}
        self.inputs = [self._new_value(variable.aval) for variable in traced.invars]
        self.outputs = self._inline(traced, self.inputs)
        self.operations = self._live_operations()

    def run(
        self, arguments: Sequence[Any], taps: dict[int, Any] | None = None, keep: Iterable[int] = ()
    ) -> tuple[list[Any], list[Any]]:
        """Returns the outputs and the values in `keep`, adding `taps[v]` to each value `v`."""
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        values = self.evaluate(self.operations, values, taps)
        return [values[value] for value in self.outputs], [values[value] for value in keep]

    @staticmethod
    def evaluate(
        operations: Iterable[Operation], values: dict[int, Any], taps: dict[int, Any] | None = None
    ) -> dict[int, Any]:
        """Adds the results of `operations` to `values`."""
        for operation in operations:
            results = evaluate_equation(
                operation.equation, *(values[value] for value in operation.inputs)
            )
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + taps[value] if taps and value in taps else result
        return values

    def trivial_outputs(self) -> list[int | np.ndarray] | None:
        """Each output as the place of an input or as a NumPy array, if that is all there is."""
        values: dict[int, Any] = {value: place for place, value in enumerate(self.inputs)}
        values |= {v: np.asarray(x, self.types[v].dtype) for v, x in self.constants.items()}
        for kind, inputs, outputs, _ in self.operations:
            if kind not in (Kind.CAST, Kind.BROADCAST):
                return None
            source, result = values[inputs[0]], self.types[outputs[0]]
            if isinstance(source, np.ndarray) and source.ndim == 0:
                source = np.broadcast_to(source.astype(result.dtype), result.shape)
            elif result != self.types[inputs[0]]:
                return None
            values[outputs[0]] = source
        return [values[value] for value in self.outputs]

    def constant_key(self, value: int) -> Hashable:
        """Equal for the same constant in another program."""
        return self._constant_keys[value]

    def shape(self, value: int) -> tuple[int, ...]:
        return getattr(self.types[value], "shape", ())

    def size(self, value: int) -> int:
        return math.prod(self.shape(value))

    def holds(self, value: int, kind: Any) -> bool:
        """Whether `value` is an array of numbers of this kind, such as `jnp.floating`."""
        dtype = getattr(self.types[value], "dtype", None)
        return dtype is not None and jnp.issubdtype(dtype, kind)

    def indexed_length(self, operation: Operation, place: int) -> int | None:
        """If that input is an index into one axis of the first, the length of this axis."""
        name, shape = operation.name, self.shape(operation.inputs[0])
        if name == "gather" and place:
            axes = operation.equation.params["dimension_numbers"].start_index_map
            return shape[axes[0]] if len(axes) == 1 else None
        return shape[place - 1] if name == "dynamic_slice" and place else None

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

    def upstream(self, results: Iterable[int], through: Any = None) -> set[int]:
        """`results` and every value that they may depend on, if given `through` one kind alone."""
        reached = set(results)
        for operation in reversed(self.operations):
            if not reached.isdisjoint(operation.outputs):
                reached.update(v for v in operation.inputs if not through or self.holds(v, through))
        return reached

    def contains(self, *kinds: Kind, within: Operation | None = None) -> bool:
        """Whether one of these `kinds` occurs at any depth."""
        return any(_kind(equation) in kinds for equation in self._equations(within))

    @property
    def is_elementwise(self) -> bool:
        """For outputs as large as the first input, whether each reads only its own place there."""
        reached = self.downstream(self.inputs[:1])
        return all(
            _kind(equation) in _ARITHMETIC
            or (
                equation.primitive.name in _IN_PLACE.split()
                and not equation.params.get("dimensions")
            )
            for operation in self.operations
            if not reached.isdisjoint(operation.inputs)
            for equation in self._equations(operation)
        )

    @property
    def has_kinks(self) -> bool:
        """Whether the slope of some operation on floats can jump."""
        is_float = lambda equation: jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)
        return any(each.primitive.name in _KINKED and is_float(each) for each in self._equations())

    @property
    def length(self) -> int:
        """How many operations there are, at any depth."""
        return sum(1 for _ in self._equations())

    @property
    def can_run(self) -> bool:
        """False for the forward derivative of what has only a reverse one."""
        return not any(equation.primitive.name in _REVERSE_ONLY for equation in self._equations())

    @functools.cached_property
    def is_formula(self) -> bool:
        """Whether it is short, has no loop or callback, and is sure to have forward derivatives."""
        names = {equation.primitive.name for equation in self._equations()}
        is_plain = "scan" not in names and not names.difference(_KINDS, _IN_FORMULAS.split())
        return is_plain and self.length <= _LONGEST_FORMULA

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
        return nested_equations(
            operation.equation for operation in ([only] if only else self.operations)
        )

    def _new_value(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, constant: Any, aval: Any, key: Any) -> int:
        if key not in self._known:
            self._known[key] = (self._new_value(aval),)
            self.constants[self._known[key][0]] = constant
            self._constant_keys[self._known[key][0]] = key
        return self._known[key][0]

    def _inline(self, jaxpr: Any, arguments: Sequence[int]) -> list[int]:
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            names[variable] = self._constant(constant, variable.aval, Identity(constant))

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                return self._constant(atom.val, atom.aval, literal_key(atom))
            return names[atom]

        for equation in jaxpr.eqns:
            inputs = tuple(map(read, equation.invars))
            if equation.primitive.name in _INLINED:
                outputs = self._inline(equation.params["jaxpr"], inputs)
            else:
                outputs = self._rejoined(equation, inputs, self._record(equation, inputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _record(self, equation: Any, inputs: tuple[int, ...]) -> tuple[int, ...]:
        kind = _kind(equation)
        is_pure = kind is not Kind.UNKNOWN and not equation.effects
        settings = tuple(map(by_equality, equation.params.values())) if is_pure else equation
        key = equation.primitive, inputs, settings
        if not is_pure or key not in self._known:
            outputs = tuple(self._new_value(variable.aval) for variable in equation.outvars)
            self.operations.append(Operation(kind, inputs, outputs, equation))
            self._known[key] = outputs
        return self._known[key]

    def _rejoined(
        self, equation: Any, inputs: Sequence[int], outputs: Sequence[int]
    ) -> Sequence[int]:
        """Reads a vector in place of its joined pieces, of which XLA would compile each."""
        kind, name, settings = _kind(equation), equation.primitive.name, equation.params
        stretches = self._stretches
        if name in ("split", "slice") and len(self.shape(inputs[0])) == 1:
            source, start = stretches.get(inputs[0], (inputs[0], 0))
            start += settings.get("start_indices", [0])[0]
            starts = itertools.accumulate(map(self.size, outputs), initial=start)
            if not settings.get("strides"):
                stretches |= {v: (source, i) for v, i in zip(outputs, starts, strict=False)}
        is_turned = name == "reshape" and settings["dimensions"]
        is_across = settings.get("axis") or settings.get("dimension")
        if kind not in (Kind.RESHAPE, Kind.BROADCAST, Kind.JOIN) or is_turned or is_across:
            return outputs
        sources = {stretches.get(value, [None])[0] for value in inputs}
        if sources == {None} or len(sources) > 1:
            return outputs
        source, first = stretches[inputs[0]]
        places = np.concatenate([stretches[v][1] + np.arange(self.size(v)) for v in inputs])
        is_stretch = np.array_equal(places, first + np.arange(self.size(outputs[0])))
        if len(inputs) >= _LEAST_PIECES:
            index = slice(first, first + len(places)) if is_stretch else places
            read = lambda vector: vector[index].reshape(self.shape(outputs[0]))
            outputs = self._inline(jax.make_jaxpr(read)(self.types[source]), [source])
        if is_stretch:
            stretches[outputs[0]] = source, first
        return outputs

    def _live_operations(self) -> list[Operation]:
        needed, live = set(self.outputs), []
        for operation in reversed(self.operations):
            if operation.equation.effects or not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                live.append(operation)
        return live[::-1]


def _kind(equation: Any) -> Kind:
    return _KINDS.get(equation.primitive.name, Kind.UNKNOWN)
