"""The compiled loop, and what happens when it pauses or ends."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_in_batch, is_mapped, rarely
from jaxopt_bp._compile import jit_arrays
from jaxopt_bp._report import reports_loss
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import History, Status
from jaxopt_bp.fit.review import review
from jaxopt_bp.fit.run import Run, first_run, history_entry
from jaxopt_bp.fit.sampling import is_solved
from jaxopt_bp.fit.steps import evaluate, status_of, step
from jaxopt_bp.fit.stopping import RUNNING, TO_BE_CHECKED

# Under `vmap`, so many endings are reviewed at once.
_LEAST_REVIEWS = 64


@functools.partial(jit_arrays, is_hasty=lambda job, run, *_: reports_loss(run.state.optimizer))
def run_segment(
    job: Job, run: Run, count: Any, capacity: int, best: Any, starts: Any
) -> tuple[Run, History]:
    """Takes up to `count` steps, and returns their history in arrays of length `capacity`.

    If it `starts`, it gives `first_run` instead, whose kernels are mostly those of a step.
    """
    # Unused entries are cut off later. NaN there would set off `jax_debug_nans`.
    history = _blank_history(job, run, capacity)
    run, history = _advance(job, run, history, run.steps, run.steps + count)
    if best is None:
        return run, history
    # Before the loop, this branch would make every step on a CPU a fifth slower.
    first = lambda: first_run(job._replace(move=None), run.state, best)
    return jax.lax.cond(starts, first, lambda: run), history


@jit_arrays
def run_whole(job: Job, run: Run, history: History, max_steps: int) -> tuple[Run, History]:
    """Runs to the end without returning to Python. `history` has room for every step."""
    start = run.state.params

    def is_unfinished(carry: tuple[Run, History]) -> jax.Array:
        return any_in_batch(_is_active(carry[0], max_steps))

    def advance_and_review(carry: tuple[Run, History]) -> tuple[Run, History]:
        run, history = _advance(job, *carry, -1, max_steps)
        if job.changes_rows:
            return run, history
        is_due = run.status == TO_BE_CHECKED
        return rarely(is_due, lambda: review(job, run, start), lambda: run, _LEAST_REVIEWS), history

    return jax.lax.while_loop(is_unfinished, advance_and_review, (run, history))


def with_room(history: History, steps: Any, max_steps: int) -> History:
    """The start and the first `steps` entries of `history`, and NaN for all up to `max_steps`."""

    def one(column: jax.Array) -> jax.Array:
        column = column[: max_steps + 1]
        is_taken = (jnp.arange(len(column)) <= steps).reshape(-1, *[1] * (column.ndim - 1))
        blank = jnp.broadcast_to(
            jnp.full_like(column[0], jnp.nan), (max_steps + 1 - len(column), *column.shape[1:])
        )
        return jnp.concatenate([jnp.where(is_taken, column, jnp.nan), blank])

    return jax.tree.map(one, history)


@jit_arrays
def finish_minibatches(job: Job, run: Run) -> Run:
    """Evaluates the last point too, which may lie between two evaluations, and judges a plateau."""
    job = job.weighted(run.state.weights)
    last = evaluate(job, run)
    # Patience counts the regular evaluations alone.
    status = status_of(job, last._replace(state=run.state))
    status = jnp.where(run.status == RUNNING, status, run.status)
    if job.samplers is not None and job.goals.target_loss is None:
        ends_well = (status == Status.STALLED) & is_solved(job, last.state)
        status = jnp.where(ends_well, jnp.int32(Status.VALIDATION), status)
    return last._replace(status=status)


def _advance(job: Job, run: Run, history: History, first: Any, last: Any) -> tuple[Run, History]:
    """Runs up to step `last`. Step `first + 1` is recorded at the start of `history`."""

    def recorded_step(carry: tuple[Run, History]) -> tuple[Run, History]:
        before, history = carry
        # Elements of a `vmap` that have ended are held here, since `while_loop` would do so by
        # copying the whole history in every step.
        is_active = _is_active(before, last)
        run = optax.tree.where(is_active | ~is_mapped(is_active), step(job, before), before)
        return run, _record(job, run, history, run.steps - first - 1, run.steps > before.steps)

    goes_on = lambda carry: any_in_batch(_is_active(carry[0], last))
    return jax.lax.while_loop(goes_on, recorded_step, (run, history))


def _is_active(run: Run, last: Any) -> jax.Array:
    return (run.status == RUNNING) & (run.steps < last)


def _blank_history(job: Job, run: Run, length: int) -> History:
    blank = lambda leaf: jnp.broadcast_to(jnp.zeros_like(leaf), (length, *leaf.shape))
    return jax.tree.map(blank, history_entry(job, run))


def _record(job: Job, run: Run, history: History, place: Any, wanted: Any = True) -> History:
    place = jnp.where(wanted, place, len(history.loss))
    write = lambda column, entry: column.at[place].set(entry, mode="drop")
    return jax.tree.map(write, history, history_entry(job, run))
