"""Runs the loop in short segments, between which Python shows progress and hears Ctrl-C."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit.loop import Job, Run, advance
from jaxopt_bp.fit.result import History, Status
from jaxopt_bp.fit.stopping import RUNNING

_SEGMENT_SECONDS = 0.25
_MOST_STEPS = 8192
_MOST_RECORDED_NUMBERS = 2**20
_MOST_STEPS_ON_MANY_HOSTS = 16


class Snapshot(NamedTuple):
    """What the callback of `fit` is told.

    Attributes:
      step: Steps taken in this call.
      loss: The latest loss.
      validation: The latest validation loss, or None.
      params: The latest parameters, in the form they were given.
    """

    step: int
    loss: float
    validation: float | None
    params: PyTree


def run_in_segments(
    job: Job,
    run: Run,
    max_steps: int,
    progress: bool | None,
    callback: Callable[[Snapshot], Any] | None,
    callback_every: int | None,
) -> tuple[Run, list[History]]:
    """Returns the run and the history of its steps, in pieces on the host."""
    capacity = _MOST_STEPS
    if job.record_params:
        size = sum(leaf.size for leaf in jax.tree.leaves(run.state.params))
        capacity = max(1, min(capacity, _MOST_RECORDED_NUMBERS // size))
    steps, status, length = 0, int(run.status), 1
    pieces: list[History] = []
    bar = _progress_bar(progress, max_steps)
    try:
        while status == RUNNING and steps < max_steps:
            until_callback = callback_every - steps % callback_every if callback_every else capacity
            count = min(length, max_steps - steps, until_callback, capacity)
            began = time.perf_counter()
            ahead, history = advance(job, run, np.int32(count), capacity)
            reached, status, loss, history = jax.device_get(
                (ahead.steps, ahead.status, ahead.loss, history)
            )
            taken = int(reached) - steps
            history = jax.tree.map(lambda column, taken=taken: column[:taken].copy(), history)
            # One statement, so that Ctrl-C cannot part a run from its history.
            run, pieces, steps = ahead, [*pieces, history], int(reached)
            length = _next_length(length, taken, time.perf_counter() - began)
            if bar is not None:
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                bar.update(taken)
            is_due = not callback_every or (taken and steps % callback_every == 0)
            if (
                callback is not None
                and is_due
                and callback(_snapshot(job, run))
                and status == RUNNING
            ):
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        if int(run.status) == RUNNING:
            run = run._replace(status=run.status * 0 + np.int32(Status.INTERRUPTED))
    finally:
        if bar is not None:
            bar.close()
    return run, pieces


def _next_length(length: int, taken: int, seconds: float) -> int:
    if jax.process_count() > 1:  # All hosts must launch the same segments, whatever their clocks.
        return min(2 * length, _MOST_STEPS_ON_MANY_HOSTS)
    return int(np.clip(taken * _SEGMENT_SECONDS / seconds, 1, 100 * length))


def _snapshot(job: Job, run: Run) -> Snapshot:
    validation = None if run.validation is None else float(run.validation)
    return Snapshot(
        int(run.steps), float(run.loss), validation, job.loss.complete(run.state.params)
    )


def _progress_bar(progress: bool | None, total: int) -> Any:
    is_watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    if not (is_watched and jax.process_index() == 0 if progress is None else progress):
        return None
    from tqdm import tqdm  # Here, so that importing the package does not pay for it.

    return tqdm(total=total, unit="step", delay=0 if progress else 3, leave=bool(progress))
