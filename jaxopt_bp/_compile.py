"""Compilation that never reuses what a user's function did in an earlier call.

Each call traces that function again. The trace is the key, and what it captured is an argument.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._jaxprs import Body, Program, find_weights, hoist_constants, is_tracing, run_holding
from jaxopt_bp._placement import default_device, is_spread
from jaxopt_bp._trees import Identity, PyTree, is_array, static_key

# On a CPU this compiles an eighth sooner. An LM step runs as fast, but Adam's an eighth slower.
_HASTY = {"xla_backend_optimization_level": 1}


def full_precision() -> Any:
    """A context for true float32 products. By default a GPU keeps ten bits, and a TPU seven."""
    return jax.default_matmul_precision("highest")


@jax.tree_util.register_pytree_node_class
class Mixed:
    """Carries any pytree through JAX's transformations: its arrays traced, the rest static."""

    def __init__(self, tree: PyTree) -> None:
        leaves, structure = jax.tree.flatten(tree)
        keys = tuple(None if is_array(leaf) else static_key(leaf) for leaf in leaves)
        self._arrays = [leaf for leaf, key in zip(leaves, keys, strict=True) if key is None]
        self._static = structure, keys

    @functools.cached_property
    def tree(self) -> PyTree:
        (structure, keys), arrays = self._static, iter(self._arrays)
        return structure.unflatten([next(arrays) if key is None else _value(key) for key in keys])

    def tree_flatten(self) -> tuple[list, tuple]:
        return self._arrays, self._static

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: Any) -> Mixed:
        # JAX also puts placeholders where the arrays were, which must not turn static.
        mixed = object.__new__(cls)
        mixed._arrays, mixed._static = list(arrays), static
        return mixed


def jit_arrays[F: Callable[..., Any]](
    function: F, is_hasty: Callable[..., bool] | None = None
) -> F:
    """Compiles `function` once per shape of its arrays and value of everything else.

    A user's function must arrive as a `Traced`, or else what it captures would be frozen.
    Products are at full precision. Where `is_hasty(*args)`, compiling soon matters more than the
    speed of elementwise loops.
    """

    @functools.wraps(function)
    def on_mixed(mixed: Mixed) -> Any:
        args, kwargs = mixed.tree
        with full_precision():
            return function(*args, **kwargs)

    plain, hasty = jax.jit(on_mixed), jax.jit(on_mixed, compiler_options=_HASTY)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        hurries = is_hasty is not None and _chooses_options() and is_hasty(*args)
        return (hasty if hurries else plain)(Mixed((args, kwargs)))

    return call  # pyright: ignore[reportReturnType]


def _chooses_options() -> bool:
    """Only the outermost `jit` may, and a user who wants even less optimisation is to have it."""
    if is_tracing() or default_device().platform != "cpu":
        return False
    return not jax.config.read("jax_disable_most_optimizations")


def filled_on_host[F: Callable[..., Any]](function: F) -> F:
    """Like `jit_arrays`, but compiles nothing for a result of mere inputs and constants."""
    compiled = jit_arrays(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if is_tracing() or is_spread(args):
            return compiled(*args)
        arrays, outline = _outlined(function, args)
        if outline.trivial_outputs is None:
            return compiled(*args)
        pick = lambda output: arrays[output] if isinstance(output, int) else output
        return jax.tree.structure(outline.types).unflatten(map(pick, outline.trivial_outputs))

    return call  # pyright: ignore[reportReturnType]


def output_types(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.eval_shape` for a function of `jit_arrays`, in a small part of its time."""
    return _outlined(function, args)[1].types


class _Outline:
    """What a function returns for arguments of one structure and of these types."""

    def __init__(self, function: Callable, structure: Any, types: tuple, x64: bool) -> None:
        flat = lambda *arrays: function(*structure.unflatten(arrays).tree)
        self._body, self._constants = hoist_constants(flat, *types)
        self._inputs, self.types = types, self._body.output_types

    @functools.cached_property
    def trivial_outputs(self) -> list | None:
        run = lambda *arrays: self._body(self._constants, arrays)
        return Program(run, *self._inputs).trivial_outputs()


_outline = functools.lru_cache(maxsize=64)(_Outline)


def _outlined(function: Callable, args: tuple) -> tuple[list, _Outline]:
    arrays, structure = jax.tree.flatten(Mixed(args))
    types = tuple(map(jax.typeof, arrays))
    return arrays, _outline(function, structure, types, jax.enable_x64.value)


def retraced[F: Callable[..., Any]](function: F) -> F:
    """Like `jit_arrays`, but traced in every call, so that it may call a user's functions."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with full_precision():
            return Traced(function, *args)(*args)

    return call  # pyright: ignore[reportReturnType]


@jax.tree_util.register_pytree_node_class
class Traced:
    """`function` as it behaves now, on arguments like these, as a pytree of what it captures.

    An array may be given as a `jax.ShapeDtypeStruct`. Leaves that are not arrays are read here
    alone, so a call may have anything in their places. Its integers are cast to these dtypes.
    """

    def __init__(self, function: Callable[..., Any], *arguments: PyTree) -> None:
        is_input = lambda leaf: is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        leaves, structure = jax.tree.flatten(arguments)
        places = tuple(place for place, leaf in enumerate(leaves) if is_input(leaf))
        arrays, others = [leaves[i] for i in places], [None if is_input(x) else x for x in leaves]

        def flat(*arrays: jax.Array) -> Any:
            given = dict(zip(places, arrays, strict=True))
            return function(*structure.unflatten(given.get(*each) for each in enumerate(others)))

        body, self._constants = hoist_constants(flat, *arrays)
        first = sum(map(is_input, jax.tree.leaves(arguments[:1])))
        self._code = _Code(flat, body.detached(), places, len(self._constants), first)
        self._anchor: Any = None

    def __call__(self, *arguments: PyTree) -> Any:
        code, arrays = self._code, self._arrays(arguments)
        if self._anchor is None or not self.has_weights:
            return _run(code, self._constants, arrays)
        arrays = [*map(jnp.asarray, arrays)]
        program = Program(lambda *arrays: _run(code, self._constants, arrays), *arrays)
        weights = find_weights(program, program.inputs[: code.num_first])
        outputs = run_holding(program, weights, [*self._anchor, *arrays[code.num_first :]], arrays)
        return jax.tree.structure(self.output_types).unflatten(outputs)

    def anchored(self, first: PyTree) -> Traced:
        """A copy whose weights stay as they are for this `first` argument, or with None do not."""
        leaves, places = jax.tree.leaves(first), self._code.places[: self._code.num_first]
        anchor = None if first is None else [jnp.asarray(leaves[place]) for place in places]
        return self.tree_unflatten(self._code, (self._constants, anchor))

    def at_anchor(self, *arguments: PyTree) -> Any:
        """A call with the anchor in place of the first argument."""
        others = self._arrays(arguments)[self._code.num_first :]
        return _run(self._code, self._constants, [*self._anchor, *others])

    @property
    def is_anchored(self) -> bool:
        return self._anchor is not None

    @property
    def has_weights(self) -> bool:
        """Whether it stops the gradient of something that its first argument changes."""
        return _has_weights(self._code)

    @property
    def output_types(self) -> Any:
        return self._code.body.output_types

    def read(self) -> tuple[Program, dict[int, int]]:
        """What it computes, and the value there of each array, by its place among the leaves."""
        program = _program(self._code)
        inputs = program.inputs[len(self._constants) :]
        return program, dict(zip(self._code.places, inputs, strict=True))

    def _arrays(self, arguments: PyTree) -> list[Any]:
        leaves = jax.tree.leaves(arguments)
        return [leaves[place] for place in self._code.places]

    def tree_flatten(self) -> tuple[tuple, _Code]:
        return (self._constants, self._anchor), self._code

    @classmethod
    def tree_unflatten(cls, code: _Code, children: Any) -> Traced:
        traced = object.__new__(cls)
        (traced._constants, traced._anchor), traced._code = children, code
        return traced


def arrays_only(tree: PyTree) -> PyTree:
    """Blanks the leaves that a `Traced` has already read, so that new ones compile nothing."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else False, tree)


class _Code:
    """The static part of a `Traced`. Two are equal if they compute the same."""

    def __init__(
        self, flat: Callable, body: Body, places: tuple[int, ...], held: int, num_first: int
    ) -> None:
        self.flat, self.body, self.places, self.num_first = flat, body, places, num_first
        self.types, self.mesh = body.input_types[held:], jax.sharding.get_abstract_mesh()
        self._key = body.key(), places, num_first, self.mesh
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Code) and self._key == other._key)


@functools.partial(jax.jit, static_argnums=0)
def _run(code: _Code, constants: Sequence[Any], arrays: Sequence[Any]) -> Any:
    cast = lambda x, like: x.astype(like.dtype) if _is_other_integer(x, like) else x
    arrays = [cast(x, like) for x, like in zip(arrays, code.types, strict=True)]
    kinds = lambda types: [each.update(weak_type=False) for each in types]
    is_alike = kinds(map(jax.typeof, arrays)) == kinds(code.types)
    if is_alike and jax.sharding.get_abstract_mesh() == code.mesh:
        return code.body.with_rules_in(full_precision)(constants, *arrays)
    # A trace holds for one dtype and placement on devices. Another captures the same arrays.
    body, captured = hoist_constants(code.flat, *arrays)
    if [(x.shape, x.dtype) for x in captured] != [(x.shape, x.dtype) for x in constants]:
        raise TypeError(
            "The function captures other arrays each time that it is traced. Pass them as args."
        )
    return body.detached().with_rules_in(full_precision)(constants, *arrays)


def _is_other_integer(array: jax.Array, like: Any) -> bool:
    return array.dtype != like.dtype and jnp.issubdtype(array.dtype, jnp.integer)


@functools.lru_cache(maxsize=64)
def _program(code: _Code) -> Program:
    return Program(lambda *inputs: code.body(inputs), *code.body.input_types)


@functools.lru_cache(maxsize=64)
def _has_weights(code: _Code) -> bool:
    if not code.body.stops_gradients:
        return False
    program = _program(code)
    arguments = program.inputs[len(program.inputs) - len(code.places) :]
    return bool(find_weights(program, arguments[: code.num_first]))


def _value(key: Any) -> Any:
    return key.value if isinstance(key, Identity) else key[1]
