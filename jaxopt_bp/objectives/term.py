"""One group of an objective, bound to its data and traced for one example."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._captured import static_key
from jaxopt_bp._jaxprs import Program
from jaxopt_bp._trees import PyTree, mesh_of, to_real, working_dtype
from jaxopt_bp.objectives.criteria import Criterion, CrossEntropy
from jaxopt_bp.objectives.data import count_rows
from jaxopt_bp.objectives.mistakes import advising, check_residual

# Long data is summed in blocks, so that the loss and its gradient need bounded memory.
_BLOCK_ROWS = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The static part of a group. The name is None for an objective of one function."""

    name: str | None
    function: Callable[..., PyTree]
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
    """weight · Σ criterion(program(leaves, example)) over the examples in `rows`.

    A group with no data, or one that takes its data whole, is a single example with no `rows`.
    """

    program: Program
    criterion: Criterion
    rows: PyTree
    num_rows: int
    weight: jax.Array

    @property
    def num_outputs(self) -> int:
        return self.program.shape(self.program.outputs[0])[0]

    def outputs(self, leaves: list[jax.Array], example: PyTree) -> jax.Array:
        return self.program.run([*leaves, *jax.tree.leaves(example)])[0][0]

    def value(self, leaves: list[jax.Array]) -> jax.Array:
        def one(example: PyTree) -> jax.Array:
            return self.criterion.value(self.outputs(leaves, example), example)

        if self.num_rows > 4 * _BLOCK_ROWS and mesh_of(self.rows) is None:
            values = jax.lax.map(jax.checkpoint(one), self.rows, batch_size=_BLOCK_ROWS)
        else:
            values = jax.vmap(one, axis_size=self.num_rows)(self.rows)
        return self.weight * jnp.sum(values)


def bind_group(
    group: Group,
    criterion: Criterion,
    rebuild: Callable[[list[jax.Array]], PyTree],
    leaves: list[jax.Array],
    data: PyTree,
    args: PyTree,
) -> tuple[Term, int]:
    """Traces `group` as a function of `leaves`, from which `rebuild` makes the parameters.

    Also returns the number of residuals of an example, among which a complex one counts once.
    """
    data = jax.tree.map(jnp.asarray, data)
    by_row = group.per_example and data is not None
    num_rows = count_rows(data, group.label("data")) if by_row else 1
    classifies = isinstance(criterion, CrossEntropy)
    if classifies:
        _check_pairs(data, group.label("data"))
    name = group.label("logits_fn" if classifies else "residual")

    counts: list[int] = []

    def trace(data: PyTree) -> Program:
        def flat_outputs(leaves: list[jax.Array], example: Any) -> jax.Array:
            given = example if by_row else data
            inputs = [] if data is None else [given[0] if classifies else given]
            shared = [] if args is None else [args]
            outputs = _output_arrays(group.function(rebuild(leaves), *inputs, *shared), name)
            counts.append(sum(array.size for array in outputs))
            dtype = working_dtype(outputs)
            return jnp.concatenate([to_real(array, dtype).ravel() for array in outputs])

        row = lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype)
        return Program(flat_outputs, leaves, jax.tree.map(row, data) if by_row else None)

    try:
        with advising():
            data, program = _trace_with_floats(trace, data, working_dtype(leaves))
    except Exception as error:
        error.add_note(_describe_call(name, data, by_row, args))
        raise
    if not classifies:
        check_residual(program, len(leaves), num_rows if by_row else None, name)
    weight = jnp.ones((), program.types[program.outputs[0]].dtype)
    return Term(program, criterion, data if by_row else None, num_rows, weight), counts[-1]


def _trace_with_floats(
    trace: Callable[[PyTree], Program], data: PyTree, dtype: np.dtype
) -> tuple[PyTree, Program]:
    """Hands over integer data as floats, which cannot overflow, except where it is an index."""
    leaves, structure = jax.tree.flatten(data)
    integers = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.integer)]
    program = None
    for i in integers:
        if leaves[i].dtype in (np.uint32, np.uint64):  # Seeds and hashes need all their bits.
            continue
        candidate = [*leaves[:i], leaves[i].astype(dtype), *leaves[i + 1 :]]
        try:
            program, leaves = trace(structure.unflatten(candidate)), candidate
        except Exception:  # If integers are not the cause, the last trace raises it again.
            continue
    data = structure.unflatten(leaves)
    return data, program or trace(data)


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


def check_labels(labels: Any, num_classes: int) -> None:
    if num_classes < 2:
        raise ValueError(
            "logits_fn returned one logit, whose softmax is always 1. Return one per class; "
            "for two classes, jnp.stack([0 * logit, logit]) will do."
        )
    if isinstance(labels, jax.Array) and (
        isinstance(labels, jax.core.Tracer) or not labels.is_fully_addressable
    ):
        return
    if len(wrong := np.setdiff1d(np.asarray(labels), np.arange(num_classes))):
        raise ValueError(
            f"logits_fn returns {num_classes} logits, so labels must be whole numbers from 0 to "
            f"{num_classes - 1}, but one is {wrong[0]:g}."
        )
