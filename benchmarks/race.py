"""Seconds to each accuracy, the median over seeds, beside every peer.

The whole wait counts tracing and compilation, and the run alone does not. Scoring is off the clock.
A run ends at its last mark or its budget. Ours is `fit` on its defaults, and "jaxopt_bp-update" is
the same optimizer in a compiled loop of one's own. A peer counts with its best at each mark.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import harness, host_solvers, plain_solvers, solvers
from benchmarks.harness import OURS, Record, Report, Trace, number_text
from benchmarks.solvers import Runner, Stepper
from benchmarks.tasks import TASKS, Task
from jaxopt_bp.optimizers.bfgs import VARIANTS


def _compiled(build: Callable[..., Stepper], **options: Any) -> Callable[[Task], Runner]:
    return lambda task: solvers.compile_runner(build(task, **options), task.params, task.data)


LM_PEERS: dict[str, Callable[[Task], Runner]] = {
    # PyTorch goes first, since JAX does not give GPU memory back.
    "torch-lm": host_solvers.torch_runner,
    "nlls-gram": _compiled(solvers.nlls_gram),
    # Starting higher saves it about five rejections. Its own damping factors are the best tried.
    "nlls-gram-damped": _compiled(solvers.nlls_gram, init_damping=1.0),
    "nlls-gram-no-geodesic": _compiled(solvers.nlls_gram, geodesic_acceleration=False),
    "nlls-gram-qr": _compiled(solvers.nlls_gram, qr=True),
    "optimistix": _compiled(solvers.optimistix),
    "plain-lm": _compiled(plain_solvers.levenberg_marquardt),
    "plain-lm-corrected": _compiled(plain_solvers.levenberg_marquardt, corrections=4),
    "scipy": host_solvers.scipy_runner,
    "scipy-minpack": functools.partial(host_solvers.scipy_runner, method="lm"),
}
PEERS = {
    **LM_PEERS,
    "ss-bfgs": _compiled(plain_solvers.self_scaled, broyden=False),
    "ss-broyden": _compiled(plain_solvers.self_scaled, broyden=True),
    "scipy-bfgs": host_solvers.scipy_bfgs_runner,
    "ssbroyden-optimistix": _compiled(solvers.ssbroyden),
    "lbfgs-10": _compiled(solvers.lbfgs, memory_size=10),
    "lbfgs-30": _compiled(solvers.lbfgs, memory_size=30),
    "lbfgs-100": _compiled(solvers.lbfgs, memory_size=100),
    "adam": _compiled(solvers.adam),
    "adam-slow": _compiled(solvers.adam, learning_rate=2e-3),
}
OUR_LOOP = f"{OURS}-update"
OUR_BFGS = {f"{OURS}-{name}": _compiled(solvers.bfgs, variant=name) for name in VARIANTS}
SOLVERS = {OURS: solvers.fit_runner, OUR_LOOP: _compiled(solvers.ours), **OUR_BFGS, **PEERS}
_ON_REQUEST = (
    "nlls-gram-qr",
    "plain-lm-corrected",
    "scipy-minpack",
    "adam-slow",
    "scipy-bfgs",
    *OUR_BFGS,
)
DEFAULT_SOLVERS = [name for name in SOLVERS if name not in _ON_REQUEST]
# Okabe and Ito's colours; the line styles tell solvers apart without them too.
PEER_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
PEER_LINES = ("--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))


def measure(solver: str, tasks: Sequence[Task], marks: Sequence[float], budget: float) -> Record:
    """Races one solver on the same task drawn from several seeds."""
    traces = [Trace(task.error, budget, goal=min(marks)) for task in tasks]
    with harness.precision_of(solver):
        runner = SOLVERS[solver](tasks[0])
        for task, trace in zip(tasks, traces, strict=True):
            runner.run(task.params, task.data, trace)
    return runner.costs | {
        "seconds_to_marks": [
            statistics.median(trace.seconds_to(mark) for trace in traces) for mark in marks
        ],
        "best_error": statistics.median(trace.best() for trace in traces),
        "runs": [trace.record() for trace in traces],
    }


def _start(record: Record, whole: bool) -> float:
    """The seconds on the clock when the run begins."""
    return record.get("compile_seconds", 0) if whole else 0


def speedup_rows(records: dict[str, Record], budget: float, whole: bool) -> list[list[str]]:
    """Ours against the soonest LM peer, and against the soonest of all peers, at each mark."""
    records, rows = harness.succeeded(records), []
    seconds = lambda record: np.add(record["seconds_to_marks"], _start(record, whole))
    for label, names in (("best LM peer", LM_PEERS), ("best of all peers", PEERS)):
        peers = [records[name] for name in names if name in records]
        if OURS not in records or not peers:
            continue
        # A peer that has not arrived might do so just after its budget.
        limit = budget + min(_start(each, whole) for each in (*peers, records[OURS]))
        pairs = zip(np.min([*map(seconds, peers)], 0), seconds(records[OURS]), strict=True)
        rows.append([f"sooner than {label}", *(harness.speedup_text(*p, limit) for p in pairs)])
    return rows


def _row(name: str, record: Record, whole: bool) -> list[str]:
    seconds = [number_text(each + _start(record, whole)) for each in record["seconds_to_marks"]]
    if whole:
        return [name, *seconds, number_text(record.get("compile_seconds"))]
    memory = harness.size_text(record.get("working_bytes"))
    return [name, *seconds, number_text(record["best_error"]), memory]


def save_plot(records: dict[str, Record], title: str, error_name: str, path: Path) -> None:
    """Draws the lowest error so far against seconds, for each solver's median run."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    whole, alone = figure.subplots(1, 2, sharey=True)
    for name, record in harness.succeeded(records).items():
        runs = sorted(record["runs"], key=lambda run: (min(run["errors"]), run["seconds"][-1]))
        run, index = runs[len(runs) // 2], list(SOLVERS).index(name)
        style: Any = {"color": "black", "linewidth": 2.5, "zorder": 3}
        if name != OURS:
            style = {
                "color": PEER_COLOURS[index % len(PEER_COLOURS)],
                "linestyle": PEER_LINES[index % len(PEER_LINES)],
            }
        lowest = np.fmin.accumulate(run["errors"])
        waits = np.add(run["seconds"], record.get("compile_seconds", 0))
        whole.loglog(waits, lowest, drawstyle="steps-post", label=name, **style)
        alone.loglog(run["seconds"], lowest, drawstyle="steps-post", **style)
    whole.set(xlabel="seconds, compilation included", ylabel=error_name)
    alone.set(xlabel="seconds of the run alone")
    for axes in whole, alone:
        axes.grid(alpha=0.25)
    figure.suptitle(title)
    figure.legend(loc="outside right center", frameon=False, handlelength=3.5)
    figure.savefig(path, dpi=150)


def race(name: str, options: argparse.Namespace) -> None:
    settings = {"folder": options.data} if name == "airfoil" else {"rows": options.rows}
    settings = {key: value for key, value in (settings | {"width": options.width}).items() if value}
    tasks = [TASKS[name](seed, **settings) for seed in range(options.seeds)]
    tasks = [task._replace(error=jax.jit(task.error)) for task in tasks]
    marks = options.marks or tasks[0].marks
    report = Report(f"race_{name}_{options.dtype}", options)
    records = {}
    for solver in options.solvers:
        print(f"  {name}: {solver}", flush=True)
        records[solver] = harness.attempt(measure, solver, tasks, marks, options.seconds)

    residuals, parameters = tasks[0].size()
    title = f"{name}, {options.dtype}: {residuals:,} residuals, {parameters:,} parameters"
    report.note(
        f"\n{title}\nSeconds to each {tasks[0].error_name}, median of {options.seeds} seed(s);"
        f" a dash is not within a run of {options.seconds:g} s"
    )
    for whole, heading, columns in (
        (True, "The whole wait", ["compile s"]),
        (False, "The run alone", ["best error", "memory"]),
    ):
        rows = [_row(*item, whole) for item in harness.succeeded(records).items()]
        header = ["solver", *(f"{mark:g}" for mark in marks), *columns]
        report.table(heading, header, rows + speedup_rows(records, options.seconds, whole))
    report.failures(records)
    report.save({"marks": marks, "solvers": records})
    if harness.succeeded(records):
        save_plot(records, title, tasks[0].error_name, report.path.with_suffix(".png"))


def default_tasks(data: Path | None, on_accelerator: bool) -> list[str]:
    """Every task that can run: airfoil needs its table, and burgers is sized for a GPU."""
    wanted = {"airfoil": data is not None, "burgers": on_accelerator}
    return [name for name in TASKS if wanted.get(name, True)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__, dtype="float64")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="default: all that can run")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=DEFAULT_SOLVERS)
    parser.add_argument("--seeds", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=10.0, help="for one run")
    parser.add_argument("--marks", nargs="+", type=float, help="errors to time, not the task's own")
    parser.add_argument("--rows", type=harness.positive(int), help="training points (not airfoil)")
    parser.add_argument("--width", type=harness.positive(int), help="units in a hidden layer")
    parser.add_argument("--data", type=Path, help="the folder that holds airfoil.csv")
    options = parser.parse_args(arguments)
    names = options.tasks or default_tasks(options.data, harness.on_accelerator())
    if "airfoil" in names:
        harness.require_files(parser, options.data, ["airfoil.csv"])
    harness.use_dtype(options.dtype)
    longest = len(names) * len(options.solvers) * options.seeds * options.seconds
    print(f"Up to {math.ceil(longest / 60)} min of racing, and compilation.")
    for name in names:
        race(name, options)


if __name__ == "__main__":
    main()
