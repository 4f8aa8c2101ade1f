"""The rows of a step: draws of the samplers, and minibatches that cover every row in each epoch."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._batching import covering_rows, take_rows
from jaxopt_bp._contract import Hints
from jaxopt_bp._data import count_rows
from jaxopt_bp._report import read_on_host
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature.structure.portions import count_portions
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import FitState
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted


def count_batches(loss: object, data: PyTree, batch_size: int) -> int:
    """Batches in an epoch, such that no group's batch exceeds `batch_size` rows."""
    rows = [count_rows(part) for part in _row_parts(loss, data) if part is not None]
    if not rows:
        raise ValueError(
            "batch_size needs data with one row per example, and a residual that takes one "
            "example (per_example=True)."
        )
    return math.ceil(max(rows) / batch_size)


def key_data(key: Any) -> Any:
    """Two words of a key or an integer seed, which a checkpoint can store as they are."""
    if key is None:
        return np.zeros(2, np.uint32)
    is_seed = isinstance(key, int) or jnp.issubdtype(key.dtype, jnp.signedinteger)
    return jax.random.key_data(jax.random.key(key) if is_seed else key)[-2:]


def rows_of_step(job: Job, state: FitState) -> tuple[Restricted, PyTree, Hints]:
    """The loss and the data of the next step, and what its optimizer may know about them."""
    assert job.batch_loss is not None
    loss, data, hints = job.batch_loss, job.data, Hints(minibatch=job.num_batches > 1)
    if job.samplers is not None:
        data = job.samplers.draw(data, state.key, state.step + 1, loss.complete(state.params))
        hints = hints._replace(drawn=job.drawn, share=(job.share(state), state.step))
    if job.num_batches > 1:
        loss, data = _take_batch(loss, data, job.num_batches, state.key, state.step)
    return loss, data, hints


def first_share(job: Job, state: FitState) -> float:
    """The share of the samplers' rows to start with, if the optimizer can keep to some."""
    objective, takes_some = job.objective, read_on_host(state.optimizer).reads_hints
    if objective is None or job.samplers is None or job.num_batches > 1 or not takes_some:
        return 1.0
    parts, residuals = objective.split(job.data), 0
    for place in job.drawn:
        outputs = objective.output_traces[place].output_types[0].size
        residuals += (
            outputs * count_rows(parts[place]) if objective.groups[place].per_example else 0
        )
    return 1 / count_portions(residuals, optax.tree.size(state.params))


def _take_batch(
    loss: Restricted, data: PyTree, num_batches: int, key: jax.Array, step: jax.Array
) -> tuple[Restricted, PyTree]:
    """The loss and data of batch number `step`. `key` is raw key data."""
    seed = jnp.sum(key * jnp.uint32(0x01000193)) + (step // num_batches).astype(jnp.uint32)
    objective = loss.loss
    parts = _row_parts(objective, data)
    batches = [part if part is None else _sample(part, num_batches, step, seed) for part in parts]
    if not isinstance(objective, Objective):
        return loss, batches[0]
    pairs = zip(batches, objective.split(data), strict=True)
    data = objective.join([whole if batch is None else batch for batch, whole in pairs])
    if objective.reduction == "sum":
        # An epoch's batches add up to the whole loss, so penalties keep their proportion.
        shares = [
            1 if p is None else count_rows(p) / count_rows(b)
            for p, b in zip(parts, batches, strict=True)
        ]
        objective = dataclasses.replace(
            objective,
            weights=tuple(
                w * s / num_batches for w, s in zip(objective.weights, shares, strict=True)
            ),
            weight_decay=jax.tree.map(lambda rate: rate / num_batches, objective.weight_decay),
        )
    return dataclasses.replace(loss, loss=objective), data


def _row_parts(loss: object, data: PyTree) -> list[PyTree]:
    """Each group's data, or None where it cannot be cut into rows."""
    if not isinstance(loss, Objective):
        return [data]
    pairs = zip(loss.groups, loss.split(data), strict=True)
    return [part if group.per_example else None for group, part in pairs]


def _sample(part: PyTree, num_batches: int, step: jax.Array, seed: jax.Array) -> PyTree:
    """Equal batches overshoot the rows by a few; which rows come twice changes with the epoch."""
    count = count_rows(part)
    size = math.ceil(count / num_batches)
    places = covering_rows(step % num_batches, num_batches, size, count, seed)
    return take_rows(part, places)
