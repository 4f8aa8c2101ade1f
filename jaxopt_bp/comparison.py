"""Several optimizers on one problem, each against a clock."""

import dataclasses
import functools
import html
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.core import Tracer
lazy from tqdm import tqdm

from jaxopt_bp._checks import check_range
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit import FitResult, Snapshot, Status, fit

type Metrics = Mapping[str, Callable[[PyTree], Any]]

_DEFAULT_STEPS = 1000
_UNLIMITED_STEPS = 2**31 - 1
_READINGS_IN_A_BUDGET = 100
# Seconds between readings of the clock, each of which leaves the compiled loop for a moment.
_LEAST_GAP, _LONGEST_GAP = 0.025, 0.25


class Timing(NamedTuple):
    """The clock of one run. It stands still during compilation, metrics and the callback.

    Attributes:
      compile_seconds: Spent on tracing and compiling.
      steps: The steps at which the clock was read, from 0 to the last.
      seconds: What it read there.
      metrics: Each metric of the latest parameters there.
      out_of_time: Whether `max_seconds` ended the run.
    """

    compile_seconds: float
    steps: np.ndarray
    seconds: np.ndarray
    metrics: dict[str, np.ndarray]
    out_of_time: bool

    def seconds_at(self, steps: Any) -> np.ndarray:
        """When these steps ended. Steps between two readings count as equally long."""
        return np.interp(steps, self.steps, self.seconds)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Mapping[str, FitResult]):
    """The outcome of `compare`: a mapping from names to results, which prints as a table.

    Attributes:
      results: The `FitResult` of each optimizer that ran.
      timings: Its `Timing`.
      metrics: Each metric of its `result.params`.
      failures: The exception of each optimizer that has no result.
    """

    results: dict[str, FitResult]
    timings: dict[str, Timing]
    metrics: dict[str, dict[str, float]]
    failures: dict[str, BaseException]

    def __getitem__(self, name: str) -> FitResult:
        if name in self.failures:
            raise KeyError(f"{name!r} has no result: it failed.") from self.failures[name]
        return self.results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        rows = self._rows()
        first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, numbers, widths, strict=False), ending])
            for name, *numbers, ending in rows
        )

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            sides = ["left", *["right"] * (len(row) - 2), "left"]
            cell = '<{0} style="text-align:{1}">{2}</{0}>'.format
            cells = (cell(tag, side, html.escape(x)) for side, x in zip(sides, row, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self._rows()
        body = "".join(line(row, "td") for row in rows)
        return f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"

    def _rows(self) -> list[list[str]]:
        cells = {name: self._cells(name) for name in self.results}
        titles = [title for title, _ in next(iter(cells.values()))]
        rows = [[str(name), *(text for _, text in row)] for name, row in cells.items()]
        for name, error in self.failures.items():
            reason = ": ".join([type(error).__name__, *str(error).splitlines()[:1]])
            rows.append([str(name), *["-"] * (len(titles) - 1), f"failed with {reason}"])
        return [["optimizer", *titles], *rows]

    def _cells(self, name: str) -> list[tuple[str, str]]:
        result, timing = self.results[name], self.timings[name]
        scores: list[tuple[str, Any]] = [("loss", result.loss)]
        if any(each.history.validation is not None for each in self.results.values()):
            is_validated = result.history.validation is not None
            scores.append(("validation", result.state.best_score if is_validated else math.nan))
        scores += self.metrics[name].items()
        return [
            *((str(title), f"{float(score):.4g}") for title, score in scores),
            ("steps", f"{int(result.num_steps):,}"),
            ("seconds", f"{timing.seconds[-1]:.3f}"),
            ("compiling", f"{timing.compile_seconds:.1f}"),
            ("ending", _ending(result, timing)),
        ]


def compare(
    loss: Callable[..., jax.Array],
    params: PyTree,
    data: PyTree,
    optimizers: Mapping[str, optax.GradientTransformation | Mapping[str, Any]],
    *,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    metrics: Metrics | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Runs `fit` with each optimizer in turn, from the same start and with the same budget.

    A moment's steps that are thrown away compile each one first, so compilation is timed apart. An
    optimizer that raises is listed as failed, and the others still run; if all of them raise, so
    does `compare`. Ctrl-C returns the runs so far. It reads a clock, so it cannot be under `jit`.

    Args:
      loss: As in `fit`.
      params: As in `fit`.
      data: As in `fit`; None if there is none.
      optimizers: Any Optax optimizers, by name. One that needs keywords of its own is a dict of
        them, such as `{"optimizer": optax.adam(1e-3), "batch_size": 256}`. It may have its own
        `data`, as fixed points in the place of samplers.
      max_steps: The most steps of each. By default 1,000, or no limit with `max_seconds`.
      max_seconds: Each stops at the first reading of the clock past this. Readings are 25 to 250
        ms apart at the pace of the first steps, or `callback_every` steps if that is given.
      metrics: Functions from parameters to a number, by name, such as a test error. Each becomes
        a column of the table, and is recorded at every reading for `plot.metric`.
      progress: Show a progress bar. By default a terminal does after three seconds.
      **options: Any other keyword of `fit` but `state`.

    Examples:
      >>> import jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> t = jnp.linspace(0, 4, 20)
      >>> loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[1] * row[0]) - row[1])
      >>> optimizers = {"LM": bp.levenberg_marquardt(), "Adam": optax.adam(0.01)}
      >>> race = bp.compare(loss, jnp.ones(2), (t, 2 * jnp.exp(-0.7 * t)), optimizers, max_steps=20)
      >>> print(list(race), race["LM"].loss < 1e-9 < race["Adam"].loss)
      ['LM', 'Adam'] True
    """
    metrics = {} if metrics is None else metrics
    _check_arguments(optimizers, metrics, options)
    check_range("max_seconds", max_seconds, 0)
    if max_steps is None:
        max_steps = _DEFAULT_STEPS if max_seconds is None else _UNLIMITED_STEPS
    options |= {"max_steps": max_steps, "progress": False}

    found = Comparison({}, {}, {}, {})
    hidden = None if progress is None else not progress
    bar = tqdm(optimizers.items(), unit="optimizer", disable=hidden, delay=3, leave=False)
    for name, entry in bar:
        own = options | (dict(entry) if isinstance(entry, Mapping) else {"optimizer": entry})
        run = functools.partial(fit, loss, params, **{"data": data} | own)
        try:
            result, timing, by_user = _time(run, max_seconds, metrics, own)
            found.metrics[name] = _measure(metrics, result.params)
        except KeyboardInterrupt:
            if not found:
                raise
            break
        except Exception as error:
            found.failures[name] = error
            continue
        found.results[name], found.timings[name] = result, timing
        if by_user:
            break
    bar.close()
    if not found:
        raise next(iter(found.failures.values()))
    return found


def _check_arguments(optimizers: Any, metrics: Any, options: dict[str, Any]) -> None:
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise TypeError(
            "optimizers must be a dict with at least one entry, such as "
            '{"LM": bp.levenberg_marquardt(), "Adam": optax.adam(1e-3)}.'
        )
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise TypeError('metrics must be a dict of functions, such as {"error": lambda params: …}.')
    if options.get("state") is not None:
        raise TypeError("state= belongs to one optimizer. Pass result.params as the start instead.")


class _Stopwatch:
    """Times one fit through its callback, and ends it when `is_over` says so."""

    def __init__(self, is_over: Callable[[Snapshot, list[float]], bool]) -> None:
        self.steps, self.seconds, self.compile_seconds = [0], [0.0], 0.0
        self._is_over, self._ended_it = is_over, False

    def time(self, run: Callable[..., FitResult], every: int | None) -> FitResult:
        # Even a warm fit may compile, since it builds its check of a minimum only when needed.
        jax.monitoring.register_event_time_span_listener(self._hear)
        try:
            self._resume()
            result = run(callback=self._pause, callback_every=every)
            if isinstance(result.loss, Tracer):
                raise TypeError("compare reads a clock, so it cannot be under jit or vmap.")
            if int(result.num_steps) > self.steps[-1]:
                self._read(int(result.num_steps))
        finally:
            jax.monitoring.unregister_event_time_span_listener(self._hear)
        return result

    def heard_ctrl_c(self, result: FitResult) -> bool:
        return int(result.status) == Status.INTERRUPTED and not self._ended_it

    def _hear(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            # Spans nest, and an outer one is reported after those inside it.
            while self._spans and self._spans[-1][0] >= start_time:
                self._spans.pop()
            self._spans.append((start_time, end_time))

    def _resume(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._resumed = time.perf_counter()

    def _read(self, step: int) -> None:
        elapsed = time.perf_counter() - self._resumed
        compiling = min(elapsed, sum(end - start for start, end in self._spans))
        self.steps.append(step)
        self.seconds.append(self.seconds[-1] + elapsed - compiling)
        self.compile_seconds += compiling

    def _pause(self, snapshot: Snapshot) -> bool:
        self._read(snapshot.step)
        self._ended_it = self._is_over(snapshot, self.seconds)
        self._resume()
        return self._ended_it


def _warm_up(run: Callable[..., FitResult]) -> tuple[float, float]:
    """Compiles `run`. Returns the seconds that this took, and the seconds of one step."""
    # The first stretch includes setting up, and a short one is mostly overhead.
    watch = _Stopwatch(
        lambda _, seconds: len(seconds) > 2 and seconds[-1] - seconds[1] > _LEAST_GAP
    )
    if watch.heard_ctrl_c(watch.time(run, None)):
        raise KeyboardInterrupt
    steps, seconds = np.diff(watch.steps[-2:]).sum(), np.diff(watch.seconds[-2:]).sum()
    return watch.compile_seconds, seconds / steps if steps else 0.0


def _time(
    run: Callable[..., FitResult], max_seconds: float | None, metrics: Metrics, options: dict
) -> tuple[FitResult, Timing, bool]:
    """The result, its timing, and whether Ctrl-C ended it."""
    compile_seconds, per_step = _warm_up(run)
    gap = np.clip((max_seconds or 0) / _READINGS_IN_A_BUDGET, _LEAST_GAP, _LONGEST_GAP)
    every = options.get("callback_every") or (math.ceil(gap / per_step) if per_step else 1)
    budget, callback = max_seconds or math.inf, options.get("callback") or (lambda _: False)
    start = run(max_steps=0, callback=None, callback_every=None).params if metrics else None
    scores = [_measure(metrics, start)]

    def is_over(snapshot: Snapshot, seconds: list[float]) -> bool:
        scores.append(_measure(metrics, snapshot.params))
        answer = callback(snapshot)  # As in `fit`, only a boolean counts.
        is_boolean = np.issubdtype(getattr(answer, "dtype", type(answer)), bool)
        return bool(seconds[-1] >= budget or (is_boolean and answer))

    watch = _Stopwatch(is_over)
    result = watch.time(run, every)
    if len(scores) < len(watch.steps):
        scores.append(_measure(metrics, _latest_params(result)))
    timing = Timing(
        compile_seconds + watch.compile_seconds,
        np.array(watch.steps),
        np.array(watch.seconds),
        {name: np.array([score[name] for score in scores]) for name in metrics},
        int(result.status) == Status.INTERRUPTED and watch.seconds[-1] >= budget,
    )
    return result, timing, watch.heard_ctrl_c(result)


def _latest_params(result: FitResult) -> PyTree:
    """The state holds None for leaves that are not trained."""
    merge = lambda latest, best: best if latest is None else latest
    return jax.tree.map(merge, result.state.params, result.params, is_leaf=lambda x: x is None)


def _measure(metrics: Metrics, params: PyTree) -> dict[str, float]:
    values = {name: np.asarray(metric(params)) for name, metric in metrics.items()}
    for name, value in values.items():
        if value.size != 1:
            raise ValueError(f"The metric {name!r} must return one number, not {value.shape}.")
    return {name: float(value.item()) for name, value in values.items()}


def _ending(result: FitResult, timing: Timing) -> str:
    if timing.out_of_time:
        return "out of time"
    return {
        Status.CONVERGED: "converged",
        Status.STALLED: "at a minimum, short of the target" if result.at_minimum else "stalled",
        Status.MAX_STEPS: "out of steps",
        Status.VALIDATION: "validation stopped improving",
        Status.NON_FINITE: "failed: not finite",
        Status.INTERRUPTED: "interrupted",
        Status.ERROR: "failed: a step raised",
    }[Status(int(result.status))]
