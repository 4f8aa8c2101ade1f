"""Evaluates a graph level by level, in a program whose size does not follow the graph's.

A level is the units whose parents are all known, so it is one array operation. Consecutive levels
of like size are padded to one shape and form a stage, which is one `lax.scan`. Every value lives in
a row (a slot) of one table with a column per example. Padding reads slot 0 and a weight of 0.
Plain layers hand their values on directly, so that the compiler drops a table that none reads.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A stage may be padded to this multiple of its true size, plus a few entries a level.
_PADDING_FACTOR, _PADDING_SLACK = 1.5, 16
# Fewer levels compile as soon one by one, and run faster without the loop and its padding.
_LEAST_LOOPED = 4
# A matrix product beats an edge list until it has about this many entries per edge.
_ENTRIES_PER_EDGE = 8
# XLA turns a scatter of one row into a form whose gradient copies the whole table at every level.
_LEAST_ROWS = 2

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

type Parents = Mapping[Hashable, Sequence[Hashable]]


class Stage(NamedTuple):
    """Index arrays, each with a leading axis of levels."""

    first_slots: np.ndarray  # Where each level writes.
    units: np.ndarray  # Positions in the biases.
    sources: np.ndarray | None  # Slots to read. None for a layer, which reads the level before.
    edges: np.ndarray  # Positions in the weights: a (units, sources) matrix, or one per source.
    children: np.ndarray | None  # For an edge list, the unit of the level that each edge feeds.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    output_slots: np.ndarray
    ends_in_layer: bool = dataclasses.field(metadata={"static": True})


def make_plan(
    inputs: Sequence[Hashable],
    parents: Parents,
    levels: Sequence[Sequence[Hashable]],
    outputs: Sequence[Hashable],
) -> Plan:
    """Weights and biases are numbered in the order of `parents`."""
    slot = {name: 1 + index for index, name in enumerate(inputs)}
    position = {unit: index for index, unit in enumerate(parents)}
    first_edge = np.cumsum([0, *map(len, parents.values())]).tolist()
    stages, free_slot = [], 1 + len(inputs)
    latest = range(1, free_slot)  # The slots whose values are at hand outside the table.
    for run in _stage_levels(levels, parents):
        width = _padded_length(run)
        first_slots = range(free_slot, free_slot + width * len(run), width)
        free_slot = first_slots.stop
        links = []
        for first_slot, level in zip(first_slots, run, strict=True):
            slot.update((unit, first_slot + index) for index, unit in enumerate(level))
            rows = [
                (child, slot[parent], edge)
                for child, unit in enumerate(level)
                for edge, parent in enumerate(parents[unit], first_edge[position[unit]])
            ]
            links.append(np.array(rows, np.int32).reshape(-1, 3).T)
        units = _padded([[position[unit] for unit in level] for level in run], 0)
        sources, edges, children = _wiring(links, width, no_edge=first_edge[-1])
        if children is None and np.array_equal(sources, [latest]):
            sources = None
        stages.append(Stage(np.array(first_slots, np.int32), units, sources, edges, children))
        latest = range(first_slots.start, free_slot) if len(run) == 1 else range(0)
    output_slots = [slot[name] for name in outputs]
    is_layer = output_slots == list(latest[: len(outputs)])
    return Plan(stages, np.array(output_slots, np.int32), is_layer)


def _stage_levels(levels: Sequence[Sequence[Hashable]], parents: Parents) -> Iterator[list]:
    for run in _runs_of_like_size(levels, parents):
        yield from [run] if len(run) >= _LEAST_LOOPED else ([level] for level in run)


def _runs_of_like_size(levels: Sequence[Sequence[Hashable]], parents: Parents) -> Iterator[list]:
    run, largest, total = [], 0, 0
    for level in levels:
        size = sum(1 + len(parents[unit]) for unit in level)
        padded = (len(run) + 1) * (max(largest, size) - _PADDING_SLACK)
        if padded > _PADDING_FACTOR * (total + size):
            yield run
            run, largest, total = [], 0, 0
        run.append(level)
        largest, total = max(largest, size), total + size
    yield run


def _wiring(
    links: list[np.ndarray], width: int, no_edge: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A stage's sources, edges and children, from each level's (children, slots, edges)."""
    children, slots, edges = zip(*links, strict=True)
    sources, columns = zip(*(np.unique(each, return_inverse=True) for each in slots), strict=True)
    shape = (len(links), width, _padded_length(sources))
    if np.prod(shape) > _ENTRIES_PER_EDGE * sum(map(len, edges)):
        return _padded(slots, 0), _padded(edges, no_edge), _padded(children, width - 1)
    matrices = np.full(shape, no_edge, np.int32)
    for matrix, row, column, edge in zip(matrices, children, columns, edges, strict=True):
        matrix[row, column] = edge
    return _padded(sources, 0), matrices, None


def _padded_length(rows: Sequence) -> int:
    return max(_LEAST_ROWS, *map(len, rows))


def _padded(rows: Sequence, fill: int) -> np.ndarray:
    table = np.full((len(rows), _padded_length(rows)), fill, np.int32)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


@jax.jit
def evaluate(plan: Plan, w: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    """The outputs `(..., outputs)` for the inputs `(..., inputs)`."""
    dtype = jnp.result_type(w, b, x)
    columns = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1]).T.astype(dtype)
    values, w = jnp.pad(columns, ((1, 0), (0, 0))), jnp.pad(w, (0, 1))
    latest = columns
    for stage in plan.stages:
        levels = (stage.first_slots, stage.sources, stage.children, w[stage.edges], b[stage.units])
        if len(stage.units) == 1:
            level = jax.tree.map(lambda each: each[0], levels[1:])
            latest = _level_outputs(latest if stage.sources is None else values, *level)
            values = jnp.concatenate([values, latest])
        else:
            values = jnp.pad(values, ((0, stage.units.size), (0, 0)))
            values, _ = jax.lax.scan(_write_level, values, levels)
    count = len(plan.output_slots)
    outputs = latest[:count] if plan.ends_in_layer else values[plan.output_slots]
    return outputs.T.reshape(*x.shape[:-1], count)


def _level_outputs(
    values: jax.Array, sources: Any, children: Any, w: jax.Array, b: jax.Array
) -> jax.Array:
    signals = values if sources is None else values.at[sources].get(**_IN_BOUNDS)
    if children is None:
        sums = jnp.matmul(w, signals, precision="highest")
    else:
        sums = jax.ops.segment_sum(w[:, None] * signals, children, len(b), indices_are_sorted=True)
    return jax.nn.sigmoid(sums + b[:, None])


def _write_level(values: jax.Array, level: tuple) -> tuple[jax.Array, None]:
    first_slot, outputs = level[0], _level_outputs(values, *level[1:])
    # The slots hold 0. Adding to them, unlike setting them, stays in place in the gradient too.
    return values.at[first_slot + jnp.arange(len(outputs))].add(outputs, **_IN_BOUNDS), None
