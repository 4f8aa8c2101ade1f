"""Data that is a function of a key, and so can be drawn anew inside a compiled loop."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._compile import Traced, arrays_only, full_precision, jit_arrays
from jaxopt_bp._data import as_arrays
from jaxopt_bp._trees import PyTree, is_known

_STATIC = {"static": True}
_KEY_KIND = "threefry2x32"
_HOW_TO_DRAW = (
    "A sampler is compiled: it must draw with jax.random from its key, and return arrays of the "
    "same shapes every time. To keep to a region, map the points into it, or choose a fixed "
    "number with jax.random.choice."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Samplers:
    """The samplers in some data, traced as functions of a key and the parameters.

    Attributes:
      names: The group whose rows each one draws, or None for all the data.
      drawn: The names of the groups whose rows depend on the key.
      read_params: Whether any rows depend on the parameters.
    """

    traces: tuple[Traced, ...]
    names: tuple[Any, ...] = dataclasses.field(metadata=_STATIC)
    drawn: tuple[Any, ...] = dataclasses.field(metadata=_STATIC)
    read_params: bool = dataclasses.field(metadata=_STATIC)

    def draw(self, data: PyTree, words: Any, number: Any, params: PyTree) -> PyTree:
        """`data` with draw `number` of the key that has these two `words`."""
        rows = dict(zip(self.names, _draw(self, words, number, arrays_only(params)), strict=True))
        return rows[None] if self.names == (None,) else {**data, **rows}


def find_samplers(data: PyTree, params: PyTree, has_groups: bool) -> Samplers | None:
    """Traces and checks `data`, if it is a function, or else those of its groups that are."""
    parts = data if has_groups and isinstance(data, Mapping) else {None: data}
    samplers = {name: part for name, part in parts.items() if callable(part)}
    traces, drawn, read_params = [], [], False
    for name, sampler in samplers.items():
        label = "The sampler data" if name is None else f"The sampler data[{name!r}]"
        traced = _trace(sampler, params, label)
        _check_repeatable(traced, _trace(sampler, params, label), label)
        program, inputs = traced.read()
        from_key = program.downstream([inputs.pop(0)])
        read_params |= not program.downstream(inputs.values()).isdisjoint(program.outputs)
        if not program.outputs:
            raise ValueError(f"{label} returned no arrays.")
        if from_key.isdisjoint(program.outputs):
            raise ValueError(
                f"{label} does not use its key, so every step would get the same rows. "
                f"{_HOW_TO_DRAW} Pass fixed rows as arrays."
            )
        varies = jax.tree.structure(traced.output_types).unflatten(
            output in from_key for output in program.outputs
        )
        by_group = (
            varies if name is None and has_groups and isinstance(varies, dict) else {name: varies}
        )
        drawn += [group for group, flags in by_group.items() if any(jax.tree.leaves(flags))]
        traces.append(traced)
    return Samplers(tuple(traces), tuple(samplers), tuple(drawn), read_params) if traces else None


def first_draw(data: PyTree, params: PyTree, has_groups: bool) -> PyTree:
    """`data` with some rows in the place of each sampler."""
    samplers = find_samplers(data, params, has_groups)
    return samplers.draw(data, np.zeros(2, np.uint32), np.int32(0), params) if samplers else data


@jit_arrays
def _draw(samplers: Samplers, words: jax.Array, number: Any, params: PyTree) -> list[PyTree]:
    key = jax.random.fold_in(jax.random.wrap_key_data(words, impl=_KEY_KIND), number)
    keys = jax.random.key_data(jax.random.split(key, len(samplers.traces)))
    return [traced(key, params) for traced, key in zip(samplers.traces, keys, strict=True)]


def _trace(sampler: Callable, params: PyTree, label: str) -> Traced:
    parameters = inspect.signature(sampler).parameters.values()
    is_positional = lambda p: p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    count = sum(is_positional(p) and p.default is p.empty for p in parameters)
    if count > 2 or not parameters:
        raise TypeError(
            f"{label} must take (key) or (key, params), not {inspect.signature(sampler)}."
        )

    def rows(words: jax.Array, params: PyTree) -> PyTree:
        key = jax.random.wrap_key_data(words, impl=_KEY_KIND)
        return as_arrays(sampler(key, params) if count == 2 else sampler(key), "a sampler's rows")

    try:
        with full_precision():
            return Traced(rows, jax.ShapeDtypeStruct((2,), np.uint32), params)
    except jax.errors.TracerArrayConversionError as error:
        raise ValueError(
            f"{label} hands its key or its random numbers to NumPy or pandas. Draw with "
            "jax.random, and pick rows of a table as jnp.asarray(table)[indices]."
        ) from error
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{label} makes shapes that vary with its key, or takes that key or its numbers out "
            f"of JAX ({type(error).__name__}). {_HOW_TO_DRAW}"
        ) from error
    except Exception as error:
        second = ", and the parameters as its second argument" if count == 2 else ""
        error.add_note(f"{label} was called with a JAX key{second}. {_HOW_TO_DRAW}")
        raise


def _check_repeatable(first: Traced, second: Traced, label: str) -> None:
    """Whatever else is random in a sampler would be drawn once, and then stay as it is."""
    shapes = [jax.tree.map(np.shape, each.output_types) for each in (first, second)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"{label} returns shapes that vary: {shapes[0]}, {shapes[1]}. {_HOW_TO_DRAW}"
        )
    captured = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=False)
    is_new = lambda a, b: a is not b and is_known(a) and _as_bytes(a) != _as_bytes(b)
    if any(is_new(*pair) for pair in captured) or _numbers(first) != _numbers(second):
        raise ValueError(
            f"{label} gives other rows for the same key, as if it drew from NumPy too. Those "
            f"numbers would be drawn only once. {_HOW_TO_DRAW}"
        )


def _numbers(traced: Traced) -> list[bytes]:
    return [_as_bytes(x) for x in traced.read()[0].constants.values() if is_known(x)]


def _as_bytes(array: Any) -> bytes:
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()
