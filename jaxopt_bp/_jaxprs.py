"""What a traced function computes. No other module reads jaxprs or names a primitive."""

import dataclasses
import enum
import functools
import importlib
import itertools
import math
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import Identity, static_key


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


_KINDS = {name: kind for kind in Kind for name in kind.value.split()}
# Calls that mean the same when their body is written out in place.
_INLINED = ("jit", "remat2")
_LEAST_PIECES = 16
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
        return _equation_key(self.equation, _RULE_DEPTH)

    @property
    def is_loop(self) -> bool:
        """Whether it is a loop of unknown length."""
        return self.equation.primitive.name == "while"

    @property
    def is_power(self) -> bool:
        return self.equation.primitive.name == "pow"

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
            results = _evaluate(operation.equation, *(values[value] for value in operation.inputs))
            for value, result in zip(operation.outputs, results, strict=True):
                values[value] = result + taps[value] if taps and value in taps else result
        return values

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
        name, shape = operation.equation.primitive.name, self.shape(operation.inputs[0])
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
    def length(self) -> int:
        """How many operations there are, at any depth."""
        return sum(1 for _ in self._equations())

    @property
    def can_run(self) -> bool:
        """False for the forward derivative of what has only a reverse one."""
        return not any(equation.primitive.name in _REVERSE_ONLY for equation in self._equations())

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
        return _nested(operation.equation for operation in ([only] if only else self.operations))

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
            if isinstance(atom, _core().Literal):
                return self._constant(atom.val, atom.aval, _literal_key(atom))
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
        settings = tuple(map(_by_equality, equation.params.values())) if is_pure else equation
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


class Body:
    """A traced function that captures nothing. It is called as `body(constants, *arrays)`."""

    def __init__(self, jaxpr: Any, structure: Any) -> None:
        self._jaxpr, self._structure = jaxpr, structure

    def __call__(self, constants: Sequence[Any], *arrays: Any) -> Any:
        inputs = jax.tree.leaves(arrays)
        return self._structure.unflatten(jax.core.eval_jaxpr(self._jaxpr, [], *constants, *inputs))

    @property
    def input_types(self) -> list[Any]:
        """Those of the constants come first."""
        return self._jaxpr.in_avals

    @property
    def output_types(self) -> Any:
        return self._structure.unflatten(self._jaxpr.out_avals)

    def key(self) -> Hashable:
        """Equal only for bodies that compute the same, in their custom rules too."""
        return self._structure, _jaxpr_key(self._jaxpr, _RULE_DEPTH)

    def detached(self) -> "Body":
        """A copy that may be kept.

        While what JAX made of a NumPy array lives, JAX reuses it, and misses changes to the array.
        """
        literal = _core().Literal
        is_array = lambda atom: isinstance(atom, literal) and isinstance(atom.val, np.ndarray)
        own = lambda atoms: [literal(a.val.copy(), a.aval) if is_array(a) else a for a in atoms]
        equations = [each.replace(invars=own(each.invars)) for each in self._jaxpr.eqns]
        jaxpr = self._jaxpr.replace(eqns=equations, outvars=own(self._jaxpr.outvars))
        return Body(jaxpr, self._structure)


def hoist_constants(function: Callable[..., Any], *arrays: Any) -> tuple[Body, list]:
    """Traces `function` afresh. Returns it without the arrays that it captures, and those."""
    traced, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arrays)
    # The constants may be tracers, which must not outlive their trace.
    return Body(traced.with_consts([]), jax.tree.structure(shapes)), list(traced.consts)


# A custom rule is Python that JAX traces only when it is needed, so its key is that trace. Rules
# call their own functions, so this stops after second derivatives.
_RULE_DEPTH = 2
_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_jit_keys: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _jaxpr_key(jaxpr: Any, depth: int) -> Hashable:
    literal, inputs = _core().Literal, [*jaxpr.constvars, *jaxpr.invars]
    names = {variable: place for place, variable in enumerate(inputs)}
    read = lambda atoms: tuple(_literal_key(a) if type(a) is literal else names[a] for a in atoms)
    keys: list[Hashable] = [tuple(v.aval for v in inputs), _setting_key(jaxpr.consts, depth)]
    for equation in jaxpr.eqns:
        keys.append((_equation_key(equation, depth), read(equation.invars)))
        names.update({v: (len(keys), place) for place, v in enumerate(equation.outvars)})
    return *keys, read(jaxpr.outvars)


def _equation_key(equation: Any, depth: int) -> Hashable:
    return equation.primitive, equation.ctx, _settings_key(equation, depth)


def _settings_key(equation: Any, depth: int) -> Hashable:
    name, settings = equation.primitive.name, equation.params
    if name in _RULES:
        bodies = tuple(_jaxpr_key(body, depth) for body in _core().jaxprs_in_params(settings))
        return bodies, depth and _rule_key(equation, depth - 1)
    if name == "jit":
        settings = settings | {"jaxpr": Identity(settings["jaxpr"])}
        if (key := _jit_key(equation.params["jaxpr"])) is not None:
            settings["jaxpr"] = key
    return tuple((label, _setting_key(value, depth)) for label, value in settings.items())


def _jit_key(jaxpr: Any) -> Hashable:
    """None where tracing its rules might take seconds. JAX's own cache then decides what is new."""
    if jaxpr not in _jit_keys:
        has_rules = any(equation.primitive.name in _RULES for equation in _nested(jaxpr.eqns))
        _jit_keys[jaxpr] = None if has_rules else frozenset([_jaxpr_key(jaxpr, 0)])
    return _jit_keys[jaxpr]


def _rule_key(equation: Any, depth: int) -> Hashable:
    name, avals = equation.primitive.name, [atom.aval for atom in equation.invars]
    first = equation.params.get("num_consts", 0)
    varied = [i for i in range(first, len(avals)) if jnp.issubdtype(avals[i].dtype, jnp.inexact)]

    def use_rule(*inputs: Any) -> Any:
        if name == "custom_vmap_call":
            return jax.vmap(functools.partial(_evaluate, equation))(*(x[None] for x in inputs))

        def of(moved: dict[int, Any]) -> list[Any]:
            results = _evaluate(equation, *(moved.get(i, x) for i, x in enumerate(inputs)))
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        point = {i: inputs[i] for i in varied}
        if name == "custom_jvp_call":
            return jax.jvp(of, (point,), (point,))
        results, pullback = jax.vjp(of, point)
        return results, pullback(results)

    try:
        traced = jax.make_jaxpr(use_rule)(*avals)
    except Exception:  # Such a rule is never taken to be the same as before.
        return Identity(equation)
    return _jaxpr_key(traced, depth)


def _setting_key(value: Any, depth: int) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple([_setting_key(item, depth) for item in value])
    if isinstance(value, _core().Jaxpr):
        return _jaxpr_key(value, depth)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, types.FunctionType):
        return _callback_key(value)
    if callable(value) and dataclasses.is_dataclass(value):  # JAX wraps a callback in one.
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        is_function = lambda field: isinstance(field, types.FunctionType)
        return type(value), *(
            _callback_key(f) if is_function(f) else _by_equality(f) for f in fields
        )
    return _by_equality(value)


def _callback_key(function: types.FunctionType, depth: int = 3) -> Hashable:
    """A callback runs with the program, so one made anew from the same code and objects will do."""

    def key(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and depth:
            return _callback_key(value, depth - 1)
        if type(value) is dict and not value:  # JAX's own, of a callback's static arguments.
            return None
        return value if isinstance(value, jax.tree_util.PyTreeDef) else static_key(value)

    held = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, Identity(function.__globals__), *map(key, held)


def _by_equality(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value), value


def _literal_key(literal: Any) -> Hashable:
    return literal.aval, np.asarray(literal.val).tobytes()


def _evaluate(equation: Any, *inputs: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _nested(equations: Iterable[Any]) -> Iterator[Any]:
    pending = list(equations)
    while pending:
        yield (equation := pending.pop())
        for body in _core().jaxprs_in_params(equation.params):
            pending.extend(body.eqns)


def _kind(equation: Any) -> Kind:
    return _KINDS.get(equation.primitive.name, Kind.UNKNOWN)


@functools.cache
def _core() -> Any:
    # `jax.extend` loads Pallas, which would double the time that importing this package takes.
    return importlib.import_module("jax.extend.core")
