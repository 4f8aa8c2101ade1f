"""Runs a fit in short segments, between which Python shows progress and hears Ctrl-C."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxopt_bp._compile import Mixed
from jaxopt_bp._packing import unpacked
from jaxopt_bp._placement import beside, is_spread
from jaxopt_bp._report import read_on_host, reports_loss
from jaxopt_bp._trees import PyTree, is_array
from jaxopt_bp.fit import loop
from jaxopt_bp.fit.diagnosis import check_domain, describe_error, locate_non_finite
from jaxopt_bp.fit.job import Job, on_device
from jaxopt_bp.fit.prediction import check_default_precision
from jaxopt_bp.fit.progress_bar import progress_bar
from jaxopt_bp.fit.quick import can_be_quick, is_at_its_best, is_quick, quick_run
from jaxopt_bp.fit.result import FitResult, FitState, History, Status, with_notes
from jaxopt_bp.fit.review import review
from jaxopt_bp.fit.run import Run, blank_run, first_run, history_entry, nudged, resumed_run, start
from jaxopt_bp.fit.steps import with_optimizer
from jaxopt_bp.fit.stopping import RUNNING, TO_BE_CHECKED
from jaxopt_bp.objectives.restricted import Restricted, SetAside

_SEGMENT_SECONDS = 0.25
_MOST_STEPS = 2**15
_MOST_STEPS_ON_MANY_HOSTS = 16
# The most numbers in one column of a segment's history, or of the padding after the last step.
_MOST_NUMBERS = 2**20
# The most parameters of a repair, which takes two passes for each. The least-squares methods take
# them for each unit of a dense layer instead.
_MOST_REPAIRED, _MOST_REPAIRED_BY_UNIT = 200, 10_000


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


class Watch(NamedTuple):
    """The arguments of `fit` that act between segments."""

    progress: bool | None
    callback: Callable[[Snapshot], Any] | None
    callback_every: int | None


def fit_in_segments(
    job: Job,
    optimizer: Any,
    state: FitState,
    set_aside: SetAside,
    max_steps: int,
    watch: Watch,
    retrace: Callable[[], Restricted],
) -> FitResult:
    """`retrace` gives the loss as the user's own calls would compute it."""
    fit = _Fit(job, optimizer, state, set_aside, max_steps, watch.callback is None)
    try:
        with progress_bar(watch.progress, max_steps) as show:
            show(fit.losses_so_far)
            while fit.goes_on:
                losses = fit.advance(watch.callback_every)
                show(losses)
                is_due = len(losses) and fit.steps % (watch.callback_every or 1) == 0
                if watch.callback and is_due and _is_true(watch.callback(fit.snapshot())):
                    return fit.result(Status.INTERRUPTED)
    except KeyboardInterrupt:
        return fit.result(Status.INTERRUPTED)
    except Exception as error:
        if fit.steps:  # As when the callback raises.
            error.result = fit.result(Status.INTERRUPTED)  # pyright: ignore
            error.add_note("The fit up to here is in this exception's attribute `result`.")
        raise
    if fit.error is None:
        advice = fit.precision_advice(retrace)
        if advice:
            warnings.warn(f"The fit is more accurate than you will see: {advice}.", stacklevel=3)
        return with_notes(fit.result(Status.MAX_STEPS), advice=advice)
    result = fit.result(Status.ERROR)
    warnings.warn(f"The fit ended early: {result.message}", RuntimeWarning, stacklevel=3)
    return result


class _Fit:
    """A run and its history so far.

    Attributes:
      error: What a step raised, or None.
    """

    def __init__(
        self,
        job: Job,
        optimizer: Any,
        state: FitState,
        set_aside: SetAside,
        max_steps: int,
        is_unwatched: bool,
    ) -> None:
        self._job, self._optimizer, self._set_aside = job, optimizer, set_aside
        self._max_steps, self._origin, self._length = max_steps, state.params, 1
        recorded = sum(x.size for x in jax.tree.leaves(state.params)) if job.record_params else 0
        self._capacity = int(np.clip(_MOST_NUMBERS // (1 + recorded), 1, _MOST_STEPS))
        self._longest, self.error = self._capacity, None

        self._stepping: Job | None = None
        # The types of sharded arrays are known only once they have been computed.
        self._is_one_program = max_steps > 0 and not is_spread((state, job))

        is_resumed, self._is_quick = _host(state.step) > 0, False
        if self._is_one_program and can_be_quick(job, optimizer, state):
            is_handed_on = is_resumed and not is_quick(state)
            self._is_quick = not is_resumed or (not is_handed_on and is_at_its_best(state))
            job = self._job = job._replace(is_handed_on=is_handed_on or self._is_quick)
        if self._is_quick:
            self._run, history = self._quickly(
                beside(state, job), 0, max_steps if is_unwatched else 0
            )
            self._pieces = [_first_entries(history, self.steps + 1)]
            self._leave_quick_steps()
        else:
            self._job = on_device(job)
            self._start(state, is_resumed)

    def _quickly(self, state: FitState, taken: int, count: int) -> tuple[Run, History]:
        return quick_run(self._job, state, np.int32(taken), np.int32(count))

    def _leave_quick_steps(self) -> None:
        if _host(self._run.status) == RUNNING and not is_quick(self._run.state):
            self._job, self._is_quick = on_device(self._job), False

    def _start(self, state: FitState, is_resumed: bool) -> None:
        job = self._job
        run = start(job, state, is_resumed, self._first_run)
        if self._needs_repairs(run):
            self._job, self._stepping = job.with_repairs(), None
            run = start(self._job, state, is_resumed, self._first_run)
        if _host(run.status) == Status.NON_FINITE and not is_resumed:
            check_domain(job, run.state.params)
        is_finite = run.validation is None or np.isfinite(run.validation)
        if not is_finite and _host(run.status) != Status.NON_FINITE:
            loss, data = job.validation  # pyright: ignore[reportGeneralTypeIssues]
            held_out = job._replace(loss=loss, data=data)
            cause = data is not None and locate_non_finite(held_out, state.params, "validation")
            raise ValueError(
                f"The validation loss is not finite at the start; {cause or 'see its data'}."
            )
        first = jax.tree.map(lambda x: np.asarray(x)[None], history_entry(job, run))
        self._run, self._pieces = run, [first]

    @property
    def steps(self) -> int:
        return _host(self._run.steps)

    @property
    def losses_so_far(self) -> np.ndarray:
        return np.concatenate([piece.loss for piece in self._pieces])[1:]

    @property
    def goes_on(self) -> bool:
        status = _host(self._run.status)
        is_open = status == TO_BE_CHECKED or (status == RUNNING and self.steps < self._max_steps)
        return is_open and self.error is None

    def advance(self, pause_every: int | None) -> np.ndarray:
        """Runs a segment or a review, and returns the losses of the steps that it took."""
        steps, is_review = self.steps, _host(self._run.status) == TO_BE_CHECKED
        until_pause = pause_every - steps % pause_every if pause_every else self._length
        count = min(self._length, self._longest, self._max_steps - steps, until_pause)
        try:
            if not is_review:
                return self._segment(count)
            self._review()
        except FloatingPointError:  # The user asked for it, with `jax_debug_nans`.
            raise
        except Exception as error:
            if not (steps or isinstance(error, jax.errors.JaxRuntimeError)):
                raise
            # The steps before the one that failed are taken again, in shorter segments.
            self._longest = count // 2
            self.error = error if is_review or count == 1 else None
        return np.zeros(0)

    def _first_run(self, job: Job, state: FitState, best: np.ndarray) -> Run:
        if not self._is_one_program:
            return first_run(job, state, best)
        return self._call(blank_run(job, state), 0, best)[0]

    def _call(self, run: Run, count: int, best: np.ndarray | None = None) -> tuple[Run, History]:
        if self._stepping is None:
            self._stepping = with_optimizer(self._job, self._optimizer, run)
        starts = np.bool(best is not None)
        best = np.zeros(2) if best is None and self._is_one_program else best
        return loop.run_segment(self._stepping, run, np.int32(count), self._capacity, best, starts)

    def _segment(self, count: int) -> np.ndarray:
        began = time.perf_counter()
        if self._is_quick:
            run, history = self._quickly(self._run.state, self.steps, count)
            history = jax.tree.map(lambda column: np.asarray(column)[1:], history)
        else:
            run, history = self._call(self._run, count)
        taken = _host(run.steps) - self.steps
        if self._needs_repairs(run):
            self._job, self._stepping = self._job.with_repairs(), None
            return np.zeros(0)
        self._length = _next_length(self._length, taken, time.perf_counter() - began)
        piece = _first_entries(history, taken)
        # One statement, so that Ctrl-C cannot part a run from its history.
        self._run, self._pieces = run, [*self._pieces, piece]
        if self._is_quick:
            self._leave_quick_steps()
        return piece.loss

    def _review(self) -> None:
        run = jax.block_until_ready(review(self._job, self._run, self._origin))
        is_stuck = _host(run.status) == Status.STALLED and not _host(run.at_minimum)
        # A search refuses trials whose slope is not finite, and so stalls just short of them.
        if is_stuck and run.grad is not None and any(map(self._needs_repairs, self._nearby(run))):
            self._job, self._stepping = self._job.with_repairs(), None
            run = resumed_run(self._run)
        self._run = run

    def _nearby(self, run: Run) -> Iterator[Run]:
        for share in np.float32([1e-3, 0.1, -0.1]):
            yield start(self._job, nudged(run, share), False, self._first_run)

    def _needs_repairs(self, run: Run) -> bool:
        """Whether it met a derivative that is not finite. Few fits do, so few compile for that."""
        if self._job.repairs or _host(run.status) not in (Status.NON_FINITE, TO_BE_CHECKED):
            return False
        info, size = read_on_host(run.state.optimizer).info, optax.tree.size(run.state.params)
        if size > (_MOST_REPAIRED_BY_UNIT if reports_loss(run.state.optimizer) else _MOST_REPAIRED):
            return False
        if info is not None and not _host(info.finite):
            return math.isfinite(_host(info.loss))
        # A minibatch's gradient shows only in the step that it has spoiled.
        is_spoiled = run.batch_loss is not None and _host(run.steps) > 0
        return _host(run.status) == Status.NON_FINITE and (
            is_spoiled or math.isfinite(_host(run.loss))
        )

    def precision_advice(self, retrace: Callable[[], Restricted]) -> str | None:
        best = self._run.state.best_params, _host(self._run.best_loss)
        weights = self._run.state.weights
        return check_default_precision(self._job, retrace, weights, *best) if self.steps else None

    def snapshot(self) -> Snapshot:
        run = self._run
        validation = None if run.validation is None else _host(run.validation)
        params = self._set_aside.complete(run.state.params)
        return Snapshot(self.steps, _host(run.loss), validation, params)

    def result(self, unfinished: Status) -> FitResult:
        """The status is `unfinished` unless the run has ended by itself."""

        def join(*columns: np.ndarray) -> np.ndarray:
            entry = columns[0][0]
            length = min(self._max_steps, _MOST_NUMBERS // max(entry.size, 1)) + 1
            blank = np.full((max(0, length - sum(map(len, columns))), *entry.shape), np.nan)
            return np.concatenate([*columns, blank.astype(entry.dtype)])

        job, run = self._job, self._run
        history, state = jax.tree.map(join, *self._pieces), run.state
        if job.changes_rows and self.error is None:
            run = loop.finish_minibatches(job, run)
            history.loss[self.steps] = run.loss
            if run.validation is not None:
                history.validation[self.steps] = run.validation
        status = _host(run.status)
        status = unfinished if status in (RUNNING, TO_BE_CHECKED) else status
        cause = None if self.error is None else describe_error(self.error)
        if status == Status.NON_FINITE:
            cause = locate_non_finite(job, state.params, "data")
            if cause is None and job.samplers is not None:  # It was in the last step's own draw.
                params = job.loss.complete(state.params)
                drawn = job._replace(
                    data=job.samplers.draw(job.data, state.key, state.step, params)
                )
                cause = locate_non_finite(drawn, state.params, "data")
        place = run.loss.sharding if run.loss.committed else None
        status, history = jax.device_put((np.int32(status), history), place)
        params = Mixed(self._set_aside.complete(run.state.best_params))
        ending, (history, state) = (run.steps, status, run.at_minimum), unpacked((history, state))
        result = FitResult(params, run.best_loss, *ending, history, state, run.without_effect)
        return with_notes(result, cause=cause, error=self.error)


def _first_entries(history: History, count: int) -> History:
    return jax.tree.map(lambda column: np.asarray(column)[:count].copy(), history)


def _next_length(length: int, taken: int, seconds: float) -> int:
    if jax.process_count() > 1:  # All hosts must launch the same segments, whatever their clocks.
        return min(2 * length, _MOST_STEPS_ON_MANY_HOSTS)
    return int(max(1, min(taken * _SEGMENT_SECONDS / seconds, 100 * length)))


def _host(scalar: jax.Array) -> Any:
    return np.asarray(scalar).item()


def _is_true(answer: Any) -> bool:
    """A lambda returns whatever its last call did, such as the number of characters written."""
    return answer is True or (is_array(answer) and answer.dtype == bool and bool(answer))
