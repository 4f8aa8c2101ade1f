"""One group of an objective: its functions, traced for one example and made a `Term`."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._compile import Mixed, Traced
from jaxopt_bp._data import count_rows
from jaxopt_bp._derivatives import can_trace
from jaxopt_bp._integers import trace_on_numbers
from jaxopt_bp._jaxprs import Kind, Program
from jaxopt_bp._trees import (
    PyTree,
    is_known,
    one_number,
    ravel_real,
    static_key,
    to_real,
    working_dtype,
)
from jaxopt_bp.objectives.convex import Convex
from jaxopt_bp.objectives.criteria import Criterion, CrossEntropy, Squares
from jaxopt_bp.objectives.mistakes import (
    advising,
    check_columns_read,
    check_loss_broadcasts,
    check_residual,
)
from jaxopt_bp.objectives.term import Term


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The static part of a group. The name is None for an objective of one function."""

    name: str | None
    function: Any
    per_example: bool
    loss_fn: Any = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple:
        """A callable object may hold arrays, which can be neither hashed nor compared."""
        return self.name, static_key(self.function), self.per_example, static_key(self.loss_fn)

    def label(self, noun: str) -> str:
        return noun if self.name is None else f"{noun}[{self.name!r}]"


class Traces(NamedTuple):
    """A group's functions, for one example.

    Attributes:
      outputs: Returns them as a real vector, their number, in which a complex one counts once, and
        for a `loss_fn` the pytree that they came in.
      loss: The `loss_fn`, called with that pytree, the example and `args`; or None.
    """

    outputs: Traced
    loss: Traced | None = None

    @property
    def has_weights(self) -> bool:
        return any(each is not None and each.has_weights for each in self)


def trace_group(
    group: Group, criterion: Criterion, params: PyTree, data: PyTree, args: PyTree
) -> Traces:
    by_row, classifies = group.per_example and data is not None, isinstance(criterion, CrossEntropy)
    num_rows = count_rows(data, group.label("data")) if by_row else 1
    if classifies:
        _check_pairs(data, group.label("data"))
    name, has_data = group.label(criterion.function_name), data is not None

    def flat_outputs(params: PyTree, example: PyTree, args: PyTree) -> tuple:
        inputs = [example[0] if classifies else example] if has_data else []
        tree = group.function(params, *inputs, *([] if args is None else [args]))
        outputs = _output_arrays(tree, name)
        flat = [to_real(array, working_dtype(outputs)).ravel() for array in outputs]
        widen = lambda x: jnp.asarray(x, jnp.promote_types(jnp.result_type(x), flat[0].dtype))
        tree = None if group.loss_fn is None else jax.tree.map(widen, tree)
        return jnp.concatenate(flat), Mixed(sum(array.size for array in outputs)), tree

    how: dict[str, Any] = {"rows": () if by_row else None, "name": group.label("data")}
    try:
        with advising():
            traced = trace_on_numbers(flat_outputs, params, data, args, **how)
    except Exception as error:
        error.add_note(_describe_call(name, data, by_row, args))
        raise
    if group.loss_fn is not None:
        return Traces(traced, _trace_loss(group, _blank_outputs(traced), data, args, how))
    if classifies:
        _check_labels(jax.tree.leaves(data)[-1], traced.output_types[1].tree)
    elif by_row:
        check_columns_read(traced, len(jax.tree.leaves(params)), data, num_rows, how["name"])
    return Traces(traced)


def _trace_loss(group: Group, outputs: PyTree, data: PyTree, args: PyTree, how: dict) -> Traced:
    name = group.label("loss_fn")
    takes_example, takes_args = _wanted(group.loss_fn, data is not None, args is not None)

    def loss(outputs: PyTree, example: PyTree, args: PyTree) -> jax.Array:
        value = group.loss_fn(outputs, *[example] * takes_example, *[args] * takes_args)
        advice = " Add up the terms of one example, with .sum()."
        return one_number(value, name, advice).astype(working_dtype(outputs))

    try:
        with advising():
            traced = trace_on_numbers(loss, outputs, data, args, **how)
    except Exception as error:
        inputs = ", ".join(["outputs", *["example"] * takes_example, *["args"] * takes_args])
        shapes = jax.tree.map(np.shape, outputs)
        error.add_note(
            f"jaxopt_bp called {name}({inputs}), with outputs of shape {shapes}. The example is a "
            "whole row of the data, so take the target from it: lambda z, row: loss(z, row[1])."
        )
        raise
    program, inputs = traced.read()
    check_loss_broadcasts(program, [inputs[i] for i in range(len(jax.tree.leaves(outputs)))], name)
    return traced


def _wanted(loss_fn: Callable, has_data: bool, has_args: bool) -> tuple[bool, bool]:
    """Whether it takes the example, which may be None, and `args`."""
    given = inspect.signature(loss_fn).parameters.values()
    names = [p.name for p in given if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    needed = sum(p.name in names and p.default is p.empty for p in given)
    takes_args = has_args and ("args" in names or needed > 2)
    is_open = any(p.kind is p.VAR_POSITIONAL for p in given)
    has_place = len(names) > 1 + takes_args or is_open
    return needed > 1 + takes_args or (has_data and has_place), takes_args


def _blank_outputs(traced: Traced) -> PyTree:
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), traced.output_types[2])


def bind_group(
    group: Group,
    traces: Traces,
    criterion: Criterion,
    rebuild: Callable[[list[jax.Array]], PyTree],
    leaves: list[jax.Array],
    inputs: tuple[PyTree, PyTree],
    repairs: bool,
) -> Term:
    """`traces` on data and args, as a function of `leaves`, which `rebuild` makes parameters."""
    data, args = jax.tree.map(jnp.asarray, inputs[0]), inputs[1]
    rows = data if group.per_example else None
    num_rows = 1 if rows is None else count_rows(rows)
    others = lambda example: (data if rows is None else example, args)

    def function(leaves: list[jax.Array], example: PyTree) -> jax.Array:
        return traces.outputs(rebuild(leaves), *others(example))[0]

    def loss(z: jax.Array, example: PyTree, held: jax.Array | None) -> jax.Array:
        shaped = ravel_real(_blank_outputs(traces.outputs))[1]
        traced = cast(Traced, traces.loss).anchored(None if held is None else shaped(held))
        return traced(shaped(z), *others(example))

    example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    program = Program(function, leaves, example)
    if isinstance(criterion, Convex):
        z = program.types[program.outputs[0]]
        criterion = criterion.bound(loss, z, example, group.label("loss_fn"))
    elif isinstance(criterion, Squares):
        name = group.label(criterion.function_name)
        check_residual(program, len(leaves), rows is not None and num_rows, name)
    is_mappable = rows is None or not program.contains(Kind.UNKNOWN)
    is_mappable = is_mappable or can_trace(jax.vmap(function, (None, 0)), leaves, rows)
    weight = jnp.ones((), program.types[program.outputs[0]].dtype)
    term = Term(
        group.name, function, program, criterion, rows, num_rows, weight, is_mappable, repairs
    )
    if traces.outputs.is_anchored and traces.loss is not None and traces.loss.has_weights:
        anchor = lambda example: traces.outputs.at_anchor(rebuild(leaves), *others(example))[0]
        return term._replace(anchor=anchor)
    return term


def _output_arrays(outputs: PyTree, name: str) -> list[jax.Array]:
    arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(outputs)]
    if not sum(array.size for array in arrays):
        raise ValueError(
            f"{name} returned no numbers. It must return an array or a pytree of them."
        )
    return arrays


def _describe_call(name: str, data: PyTree, by_row: bool, args: PyTree) -> str:
    inputs = ["params", *([] if data is None else ["example" if by_row else "data"])]
    call = f"jaxopt_bp called {name}({', '.join(inputs + ([] if args is None else ['args']))})."
    if not by_row:
        return call
    shapes = jax.tree.map(lambda leaf: leaf.shape[1:], data)
    return (
        f"{call} The example is ONE row of the data, of shape {shapes}. "
        "For a function of the whole batch, pass per_example=False."
    )


def _check_pairs(data: PyTree, name: str) -> None:
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and hasattr(data[1], "shape")
    if not is_pair or math.prod(data[1].shape[1:]) != 1:
        raise ValueError(
            f"cross_entropy needs {name} = (inputs, labels), with one integer label a row. "
            "Turn one-hot targets into labels with argmax(-1)."
        )


def _check_labels(labels: Any, num_classes: int) -> None:
    if num_classes < 2:
        raise ValueError(
            "logits_fn returned one logit, whose softmax is always 1. Return one per class; "
            "for two classes, jnp.stack([0 * logit, logit]) will do."
        )
    if is_known(labels) and len(wrong := np.setdiff1d(np.asarray(labels), np.arange(num_classes))):
        raise ValueError(
            f"logits_fn returns {num_classes} logits, so labels must be whole numbers from 0 to "
            f"{num_classes - 1}, but one is {wrong[0]:g}."
        )
