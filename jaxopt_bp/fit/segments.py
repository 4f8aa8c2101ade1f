"""Runs a fit in short segments, between which Python shows progress and hears Ctrl-C."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxopt_bp._compile import Mixed
from jaxopt_bp._report import reports_loss
from jaxopt_bp._trees import PyTree, is_array
from jaxopt_bp.fit import loop
from jaxopt_bp.fit.blas_threads import quiet_blas
from jaxopt_bp.fit.job import Job, on_device
from jaxopt_bp.fit.result import FitResult, FitState, History, Status
from jaxopt_bp.fit.review import review
from jaxopt_bp.fit.run import Run, start
from jaxopt_bp.fit.stopping import RUNNING, TO_BE_CHECKED

_SEGMENT_SECONDS = 0.25
_MOST_STEPS = 2**15
_MOST_STEPS_ON_MANY_HOSTS = 16
# The most numbers in one column of a segment's history, or of the padding after the last step.
_MOST_NUMBERS = 2**20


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


def fit_in_segments(
    job: Job,
    state: FitState,
    max_steps: int,
    progress: bool | None,
    callback: Callable[[Snapshot], Any] | None,
    callback_every: int | None,
) -> FitResult:
    job = on_device(job)
    run, first = start(job, state)
    _check_start(job, run)
    pieces, interrupted = [jax.tree.map(lambda entry: np.asarray(entry)[None], first)], False
    try:
        blas = (
            quiet_blas(state.params) if reports_loss(state.optimizer) else contextlib.nullcontext()
        )
        with blas, _progress_bar(progress, max_steps) as show:
            for ahead, piece in _segments(job, run, max_steps, callback_every):
                # One statement, so that Ctrl-C cannot part a run from its history.
                run, pieces = ahead, [*pieces, piece]
                show(piece.loss)
                is_due = len(piece.loss) and _host(run.steps) % (callback_every or 1) == 0
                if callback is not None and is_due and _is_true(callback(_snapshot(job, run))):
                    raise KeyboardInterrupt
    except KeyboardInterrupt:
        interrupted = True
    return _result(job, run, pieces, max_steps, interrupted)


def _segments(
    job: Job, run: Run, max_steps: int, pause_every: int | None
) -> Iterator[tuple[Run, History]]:
    """The run after each segment, with that segment's history on the host."""
    recorded = jax.tree.leaves(run.state.params) if job.record_params else []
    capacity = int(np.clip(_MOST_NUMBERS // (1 + sum(x.size for x in recorded)), 1, _MOST_STEPS))
    steps, length, origin = 0, 1, run.state.params
    while _host(run.status) == RUNNING and steps < max_steps:
        until_pause = pause_every - steps % pause_every if pause_every else capacity
        count = min(length, max_steps - steps, until_pause, capacity)
        began = time.perf_counter()
        run, history = loop.run_segment(job, run, np.int32(count), capacity)
        taken = _host(run.steps) - steps
        steps, length = steps + taken, _next_length(length, taken, time.perf_counter() - began)
        cut = lambda count, history=history: jax.tree.map(
            lambda x: np.asarray(x)[:count].copy(), history
        )
        yield run, cut(taken)
        if _host(run.status) == TO_BE_CHECKED:
            run = review(job, run, origin)
            yield run, cut(0)


def _next_length(length: int, taken: int, seconds: float) -> int:
    if jax.process_count() > 1:  # All hosts must launch the same segments, whatever their clocks.
        return min(2 * length, _MOST_STEPS_ON_MANY_HOSTS)
    return int(max(1, min(taken * _SEGMENT_SECONDS / seconds, 100 * length)))


def _result(
    job: Job, run: Run, pieces: list[History], max_steps: int, interrupted: bool
) -> FitResult:
    def join(*columns: np.ndarray) -> np.ndarray:
        entry = columns[0][0]
        length = min(max_steps, _MOST_NUMBERS // max(entry.size, 1)) + 1
        unused = max(0, length - sum(map(len, columns)))
        return np.concatenate([*columns, np.full((unused, *entry.shape), np.nan, entry.dtype)])

    history, state = jax.tree.map(join, *pieces), run.state
    if job.num_batches > 1:
        run = loop.finish_minibatches(job, run)
        history.loss[_host(run.steps)] = run.loss
        if run.validation is not None:
            history.validation[_host(run.steps)] = run.validation
    status = _host(run.status)
    if status in (RUNNING, TO_BE_CHECKED):
        status = Status.INTERRUPTED if interrupted else Status.MAX_STEPS
    place = run.loss.sharding if run.loss.committed else None
    status, history = jax.device_put((np.int32(status), history), place)
    params = Mixed(job.loss.complete(run.state.best_params))
    ending = run.steps, status, run.at_minimum
    return FitResult(params, run.best_loss, *ending, history, state, run.without_effect)


def _check_start(job: Job, run: Run) -> None:
    if _host(run.status) == Status.NON_FINITE:
        if job.objective is not None:
            job.full_loss(run.state.params)  # Outside `jit` a bad label is an error that names it.
    elif run.validation is not None and not np.isfinite(run.validation):
        job.validation_loss(run.state.params)
        raise ValueError("The validation loss is not finite at the start. Check its data for NaN.")


def _host(scalar: jax.Array) -> Any:
    return np.asarray(scalar).item()


def _is_true(answer: Any) -> bool:
    """A lambda returns whatever its last call did, such as the number of characters written."""
    return answer is True or (is_array(answer) and answer.dtype == bool and bool(answer))


def _snapshot(job: Job, run: Run) -> Snapshot:
    validation = None if run.validation is None else _host(run.validation)
    params = job.loss.complete(run.state.params)
    return Snapshot(_host(run.steps), _host(run.loss), validation, params)


@contextlib.contextmanager
def _progress_bar(progress: bool | None, total: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that takes the losses of the latest steps."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched and jax.process_index() == 0 if progress is None else progress):
        yield lambda losses: None
        return
    from tqdm import tqdm  # Here, so that importing the package does not pay for it.

    with tqdm(total=total, unit="step", delay=0 if progress else 3, leave=bool(progress)) as bar:

        def show(losses: np.ndarray) -> None:
            if not bar.n:  # The first step compiles, which says nothing about the others.
                bar.reset()
            if len(losses):
                bar.set_postfix_str(f"loss {losses[-1]:.4g}", refresh=False)
                bar.update(len(losses))

        yield show
