"""Cache keys for functions, which change when the variables that they capture do."""

import dis
import functools
import os
import types
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

_BY_VALUE = (int, float, complex, str, types.NoneType, types.MethodType)
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep
    for path in (__file__, os.__file__, jax.__path__[0], optax.__path__[0])
)
_MUTATORS = frozenset(("append", "extend", "insert", "pop", "setdefault", "update"))
# Beyond these sizes, looking inside at every call would cost more than the call.
_MOST_ITEMS = 100
_MOST_BYTES = 2**20


class Identity:
    """Compares by identity, and keeps the object alive so that its `id` is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def static_key(value: object) -> Hashable:
    """The type is part of the key, since 1, 1.0 and True are equal."""
    return (type(value), value) if isinstance(value, _BY_VALUE) else Identity(value)


def captured(tree: Any) -> tuple:
    """A key for all that the functions in a pytree read from outside themselves."""
    walk = _Walk()
    for leaf in jax.tree.leaves(tree, is_leaf=callable):
        if callable(leaf):
            walk.enter(leaf)
    return tuple(walk.keys)


def fingerprint(value: object) -> tuple:
    """A key that two values share if a library built them from the same arguments."""
    walk = _Walk()
    walk.add(value, frozenset())
    return tuple(walk.keys)


class _Walk:
    """Collects keys, following functions into their helpers and settings."""

    def __init__(self) -> None:
        self.keys: list[Hashable] = []
        self._seen: set[tuple] = set()

    def add(self, value: Any, attributes: frozenset[str] | None) -> None:
        """Keys `value`. What it holds counts too unless `attributes`, those in use, is None."""
        if isinstance(value, tuple) and len(value) <= _MOST_ITEMS:
            self.keys.append((type(value), len(value)))
            for item in value:
                self.add(item, attributes)
            return
        # A library never reassigns what its closures hold, so equal ones are interchangeable.
        if isinstance(value, types.FunctionType) and _is_library(value.__globals__):
            self.keys.append(Identity(value.__code__))
        else:
            self.keys.append(static_key(value))
        if callable(value):
            self.enter(value)
        if attributes is not None and not isinstance(value, _BY_VALUE):
            self._add_contents(value, attributes)

    def enter(self, function: Any) -> None:
        """Keys what `function` captures."""
        if not self._is_new(function):
            return
        if isinstance(function, types.FunctionType):
            self._add_variables(function)
        elif isinstance(function, types.MethodType):
            self._add_method(function.__func__, function.__self__)
        elif isinstance(function, functools.partial):
            self.enter(function.func)
        elif hasattr(type(function), "user_functions"):
            for inner in function.user_functions:
                self.enter(inner)
        elif isinstance(function, jax.custom_jvp | jax.custom_vjp):
            self.enter(function.fun)
        elif jax.tree_util.all_leaves([function]):
            self._add_method(type(function).__call__, function)

    def _add_method(self, function: Any, owner: Any) -> None:
        if isinstance(function, types.FunctionType) and not _is_library(function.__globals__):
            self.enter(function)
            if (attributes := _read_code(function.__code__).attributes) is not None:
                self._add_contents(owner, attributes)

    def _add_variables(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        if _is_library(function.__globals__):
            defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
            for value in (*variables.values(), *defaults):
                self.add(value, None)
            return
        uses = _read_code(function.__code__)
        variables |= {name: function.__globals__.get(name) for name in uses.read}
        for name, value in variables.items():
            # What a function assigns itself, such as a counter, is no input.
            if name not in uses.written:
                self.add(value, uses.attributes)

    def _add_contents(self, value: Any, attributes: frozenset[str]) -> None:
        if not self._is_new(value, attributes):
            return
        if isinstance(value, np.ndarray):
            if value.nbytes <= _MOST_BYTES:
                self.keys.append(zlib.crc32(value.tobytes()))
        elif type(value) in (list, dict):
            if len(value) <= _MOST_ITEMS:
                self.add(tuple(value.values() if type(value) is dict else value), attributes)
        elif (fields := getattr(value, "__dict__", None)) and not _is_library(fields):
            for name in sorted(attributes & fields.keys()):
                self.add(fields[name], attributes)

    def _is_new(self, value: object, attributes: Hashable = None) -> bool:
        is_new = (id(value), attributes) not in self._seen
        self._seen.add((id(value), attributes))
        return is_new


def _is_filled(cell: types.CellType) -> bool:
    return cell > types.CellType()  # pyright: ignore[reportOperatorIssue]


def _is_library(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of an installed module, which users do not change."""
    return (namespace.get("__file__") or "").startswith(_LIBRARY_FOLDERS)


class _Uses(NamedTuple):
    """What a function's code does with the world outside.

    Attributes:
      read: The globals that it reads.
      written: The outer variables that it assigns.
      attributes: The attributes that it may read. None if it changes objects in place, as a
        counter or a log does: their contents would then differ after every trace.
    """

    read: tuple[str, ...]
    written: frozenset[str]
    attributes: frozenset[str] | None


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> _Uses:
    instructions, pending = [], [code]
    while pending:
        body = pending.pop()
        instructions += dis.get_instructions(body)
        pending += [each for each in body.co_consts if isinstance(each, types.CodeType)]
    named = lambda *kinds: frozenset(i.argval for i in instructions if i.opname in kinds)
    attributes = named("LOAD_ATTR")
    mutates = named("STORE_ATTR", "STORE_SUBSCR") or attributes & _MUTATORS
    read, written = named("LOAD_GLOBAL"), named("STORE_GLOBAL", "STORE_DEREF")
    return _Uses(tuple(sorted(read)), written, None if mutates else attributes)
