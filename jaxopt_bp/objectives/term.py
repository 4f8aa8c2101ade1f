"""One group of an objective: traced for one example, and bound to its data."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._compile import Mixed, Traced
from jaxopt_bp._data import count_rows
from jaxopt_bp._derivatives import Modes, can_trace, find_modes, repairing
from jaxopt_bp._integers import trace_on_numbers
from jaxopt_bp._jaxprs import Kind, Program
from jaxopt_bp._trees import PyTree, is_known, mesh_of, static_key, to_real, working_dtype
from jaxopt_bp.objectives.criteria import Criterion, CrossEntropy
from jaxopt_bp.objectives.mistakes import advising, check_columns_read, check_residual

# Long data is summed in blocks of at most this size, so that even its gradient needs little room.
_BLOCK_ROWS, _BLOCK_BYTES = 2**14, 2**26
# Bytes, by `Program.intermediate_size`, up to which an evaluation takes all rows at once.
WHOLE_BYTES, FRUGAL_BYTES = 2**30, 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The static part of a group. The name is None for an objective of one function."""

    name: str | None
    function: Any
    per_example: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple:
        """A callable object may hold arrays, which can be neither hashed nor compared."""
        return self.name, static_key(self.function), self.per_example

    def label(self, noun: str) -> str:
        return noun if self.name is None else f"{noun}[{self.name!r}]"


class Term(NamedTuple):
    """weight · Σ criterion(function(leaves, example)) over the examples in `rows`.

    A group with no data, or one that takes its data whole, is a single example with no `rows`.

    Attributes:
      name: That of its group.
      program: What `function` computes.
      weight: One number, or one for each example, which is then its last leaf too.
      is_mappable: It can be under `jax.vmap`, which some callbacks cannot.
      repairs: Finite differences stand in for its derivatives where those are not finite.
      is_drawn: Its rows come from a sampler, so that a step may take only some.
    """

    name: str | None
    function: Callable[[list[jax.Array], PyTree], jax.Array]
    program: Program
    criterion: Criterion
    rows: PyTree
    num_rows: int
    weight: jax.Array
    is_mappable: bool
    repairs: bool
    is_drawn: bool = False

    @property
    def num_outputs(self) -> int:
        return self.program.shape(self.program.outputs[0])[0]

    def outputs(self, leaves: list[jax.Array], example: PyTree) -> jax.Array:
        """By the program, which has fewer operations to differentiate than the function."""
        return self.program.run([*leaves, *jax.tree.leaves(example)])[0][0]

    def weight_of(self, example: PyTree) -> jax.Array:
        return jax.tree.leaves(example)[-1] if self.weight.ndim else self.weight

    def whiten(self, outputs: jax.Array, example: PyTree) -> jax.Array:
        """A linear map of `outputs` whose Jacobian J makes JᵀJ the curvature of half the loss."""
        scale = self.criterion.row_scale(jax.lax.stop_gradient(outputs))
        return jnp.sqrt(self.weight_of(example)) * scale * self.criterion.centre(outputs)

    def modes(self, leaves: list[jax.Array]) -> Modes:
        if not self.program.contains(Kind.UNKNOWN):
            return Modes()
        example = jax.tree.map(lambda leaf: leaf[0], self.rows)
        return find_modes(lambda leaves: self.outputs(leaves, example), leaves)

    def map(self, function: Callable, examples: PyTree, count: int, axis: int = 0) -> PyTree:
        """`function` of each of `count` examples, stacked along `axis`."""
        if self.is_mappable:
            return jax.vmap(function, out_axes=axis, axis_size=count)(examples)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), jax.lax.map(function, examples))

    def losses(self, leaves: list[jax.Array], budget: int) -> jax.Array:
        """The unweighted loss of each example, within about `budget` bytes."""
        modes = self.modes(leaves) if self.repairs else None

        def one(example: PyTree) -> jax.Array:
            function = lambda leaves: self.function(leaves, example)
            outputs = function(leaves) if modes is None else repairing(function, leaves, modes)
            return self.criterion.value(outputs, example)

        entries = self.repairs * self.num_outputs * sum(leaf.size for leaf in leaves)
        per_row = (1 + self.program.intermediate_size + 4 * entries) * self.weight.dtype.itemsize
        fits = self.num_rows <= 4 * _BLOCK_ROWS and self.num_rows * per_row <= budget
        if fits or self.num_rows == 1 or not self.is_mappable or mesh_of(self.rows) is not None:
            return self.map(one, self.rows, self.num_rows)
        block = int(np.clip(min(budget // 2, _BLOCK_BYTES) // per_row, 1, _BLOCK_ROWS))
        return jax.lax.map(jax.checkpoint(one), self.rows, batch_size=block)


def trace_group(
    group: Group, criterion: Criterion, params: PyTree, data: PyTree, args: PyTree
) -> Traced:
    """Traces `group` for one example.

    The trace returns the residuals as a real vector, and their number, in which a complex one
    counts once.
    """
    by_row, classifies = group.per_example and data is not None, isinstance(criterion, CrossEntropy)
    num_rows = count_rows(data, group.label("data")) if by_row else 1
    if classifies:
        _check_pairs(data, group.label("data"))
    name, function, has_data = _name(group, criterion), group.function, data is not None

    def flat_outputs(params: PyTree, example: PyTree, args: PyTree) -> tuple[jax.Array, Mixed]:
        inputs = [example[0] if classifies else example] if has_data else []
        outputs = _output_arrays(function(params, *inputs, *([] if args is None else [args])), name)
        flat = [to_real(array, working_dtype(outputs)).ravel() for array in outputs]
        return jnp.concatenate(flat), Mixed(sum(array.size for array in outputs))

    how: dict[str, Any] = {"rows": () if by_row else None, "name": group.label("data")}
    try:
        with advising():
            traced = trace_on_numbers(flat_outputs, params, data, args, **how)
    except Exception as error:
        error.add_note(_describe_call(name, data, by_row, args))
        raise
    if classifies:
        _check_labels(jax.tree.leaves(data)[-1], traced.output_types[1].tree)
    elif by_row:
        check_columns_read(traced, len(jax.tree.leaves(params)), data, num_rows, how["name"])
    return traced


def bind_group(
    group: Group,
    traced: Traced,
    criterion: Criterion,
    rebuild: Callable[[list[jax.Array]], PyTree],
    leaves: list[jax.Array],
    inputs: tuple[PyTree, PyTree],
    repairs: bool,
) -> Term:
    """`traced` on data and args, as a function of `leaves`, which `rebuild` makes parameters."""
    data, args = jax.tree.map(jnp.asarray, inputs[0]), inputs[1]
    rows = data if group.per_example else None
    num_rows = 1 if rows is None else count_rows(rows)

    def function(leaves: list[jax.Array], example: PyTree) -> jax.Array:
        return traced(rebuild(leaves), data if rows is None else example, args)[0]

    example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    program = Program(function, leaves, example)
    if not isinstance(criterion, CrossEntropy):
        check_residual(program, len(leaves), rows is not None and num_rows, _name(group, criterion))
    is_mappable = rows is None or not program.contains(Kind.UNKNOWN)
    is_mappable = is_mappable or can_trace(jax.vmap(function, (None, 0)), leaves, rows)
    weight = jnp.ones((), program.types[program.outputs[0]].dtype)
    return Term(
        group.name, function, program, criterion, rows, num_rows, weight, is_mappable, repairs
    )


def _name(group: Group, criterion: Criterion) -> str:
    return group.label("logits_fn" if isinstance(criterion, CrossEntropy) else "residual")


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
