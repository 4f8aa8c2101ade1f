"""`jax.jit` for arguments that mix arrays with functions, names and other static values."""

import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxopt_bp._trees import PyTree, is_array


@jax.tree_util.register_pytree_node_class
class Mixed:
    """Carries any pytree through JAX's transformations: its arrays traced, the rest static."""

    def __init__(self, tree: PyTree, captured: tuple = ()) -> None:
        self.tree = tree
        self._captured = captured

    def tree_flatten(self) -> tuple[list, tuple]:
        leaves, structure = jax.tree.flatten(self.tree)
        # The type is part of the key, since 1, 1.0 and True are equal.
        static = tuple(None if is_array(leaf) else (type(leaf), _key(leaf)) for leaf in leaves)
        return [leaf for leaf in leaves if is_array(leaf)], (structure, static, self._captured)

    @classmethod
    def tree_unflatten(cls, aux: tuple, arrays: list) -> "Mixed":
        structure, static, captured = aux
        supply = iter(arrays)
        leaves = [next(supply) if entry is None else _unkey(entry[1]) for entry in static]
        return cls(structure.unflatten(leaves), captured)


def jit_arrays[F: Callable[..., Any]](function: F) -> F:
    """Compiles `function` once per shape of its arrays and value of everything else.

    Users do not see this `jit`, so they cannot be expected to know that it freezes what their
    functions capture. It compiles again when a captured variable has been assigned anew.
    """

    @functools.wraps(function)
    def on_mixed(mixed: Mixed) -> Any:
        args, kwargs = mixed.tree
        return function(*args, **kwargs)

    compiled = jax.jit(on_mixed)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        callables = filter(callable, jax.tree.leaves((args, kwargs), is_leaf=callable))
        seen: set[int] = set()
        captured = tuple(key for each in callables for key in _captured(each, seen))
        return compiled(Mixed((args, kwargs), captured))

    return call  # pyright: ignore[reportReturnType]


class _Identity:
    """Compares by identity, and keeps the object alive so that its `id` is not reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _key(value: object) -> object:
    by_value = isinstance(value, int | float | complex | str | types.MethodType)
    return value if by_value else _Identity(value)


def _unkey(key: object) -> object:
    return key.value if isinstance(key, _Identity) else key


def _captured(function: object, seen: set[int]) -> Iterator[object]:
    """Keys for the variables that a user's function reads from outside, and its helpers too."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, functools.partial):
        yield from _captured(function.func, seen)
    for inner in getattr(function, "user_functions", ()):
        yield from _captured(inner, seen)
    if not isinstance(function, types.FunctionType) or _is_library(function):
        return
    read, written = _outer_names(function.__code__)
    variables = {name: function.__globals__.get(name) for name in read}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            variables[name] = cell.cell_contents
    for name, value in variables.items():
        if name not in written:  # What a function assigns itself, such as a counter, is no input.
            yield _key(value)
            if callable(value):
                yield from _captured(value, seen)


def _is_library(function: types.FunctionType) -> bool:
    package = str(function.__module__).partition(".")[0]
    return package in ("jax", "optax", "jaxopt_bp", "flax", "equinox", "numpy")


@functools.lru_cache(maxsize=1024)
def _outer_names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that `code` reads, and the outer names that it assigns."""
    read, written = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            read.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            written.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_read, inner_written = _outer_names(constant)
            read.update(inner_read)
            written.update(inner_written)
    return tuple(sorted(read)), frozenset(written)
