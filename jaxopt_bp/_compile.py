"""`jax.jit` for arguments that mix arrays with functions, names and other static values."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_bp._captured import Identity, captured, fingerprint, static_key
from jaxopt_bp._trees import PyTree, is_array


@jax.tree_util.register_pytree_node_class
class Mixed:
    """Carries any pytree through JAX's transformations: its arrays traced, the rest static."""

    def __init__(self, tree: PyTree, version: tuple = ()) -> None:
        """A new `version` makes `jit` compile again."""
        leaves, structure = jax.tree.flatten(tree)
        keys = tuple(None if is_array(leaf) else static_key(leaf) for leaf in leaves)
        self._arrays = [leaf for leaf, key in zip(leaves, keys, strict=True) if key is None]
        self._static = structure, keys, version

    @functools.cached_property
    def tree(self) -> PyTree:
        (structure, keys, _), arrays = self._static, iter(self._arrays)
        return structure.unflatten([next(arrays) if key is None else _value(key) for key in keys])

    def tree_flatten(self) -> tuple[list, tuple]:
        return self._arrays, self._static

    @classmethod
    def tree_unflatten(cls, static: tuple, arrays: Any) -> "Mixed":
        # JAX also puts placeholders where the arrays were, which must not turn static.
        mixed = object.__new__(cls)
        mixed._arrays, mixed._static = list(arrays), static
        return mixed


def jit_arrays[F: Callable[..., Any]](function: F) -> F:
    """Compiles `function` once per shape of its arrays and value of everything else.

    Users do not see this `jit`, so they cannot be expected to know that it freezes what their
    functions capture. It compiles again when a captured variable has changed.
    """

    @functools.wraps(function)
    def on_mixed(mixed: Mixed) -> Any:
        args, kwargs = mixed.tree
        return function(*args, **kwargs)

    compiled = jax.jit(on_mixed)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled(Mixed((args, kwargs), captured((args, kwargs))))

    return call  # pyright: ignore[reportReturnType]


def interned[T](value: T) -> T:
    """An earlier value that was built alike, such as the last `optax.adam(1e-3)`, or this one."""
    slot = _slot(fingerprint(value))
    if not slot:
        slot.append(value)
    return slot[0]


@functools.lru_cache(maxsize=64)
def _slot(key: tuple) -> list:
    return []


def _value(key: Any) -> Any:
    return key.value if isinstance(key, Identity) else key[1]
