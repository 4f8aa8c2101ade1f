"""Seconds for a physics-informed network to solve each equation, beside every peer, in float64.

Each entrant runs with each of `--weights`, a factor on the loss of the conditions, and a peer with
each of `--rows` too. It counts with its best, as the median over seeds. Compilation stands apart.
"""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

import jaxopt_bp as bp
from benchmarks import harness, plain_solvers, solvers
from benchmarks.dsgnar import dsgnar
from benchmarks.equations import (
    CONDITION,
    EQUATIONS,
    EQUATIONS_AND_FINEST,
    conditions,
    with_fixed_points,
)
from benchmarks.harness import OURS, Record, Report, Trace, number_text
from benchmarks.solvers import Runner, Stepper
from benchmarks.tasks import Task

ADAM_STEPS = 500


def _ours(task: Task, weight: float, *, fixed: bool = False) -> Runner:
    loss = bp.squared_error(task.groups, weights=dict.fromkeys(conditions(task), weight))
    return solvers.fit_runner(with_fixed_points(task, 0) if fixed else task, loss)


def _balanced(task: Task, weight: float) -> Runner:
    """From the plain mean square of each group, whatever `weight` is."""
    weights = dict.fromkeys(conditions(task), CONDITION**-2)
    loss = bp.squared_error(task.groups, weights=weights, reduction="mean")
    return solvers.fit_runner(task, loss, balance=True)


def _peer(build: Callable[..., Stepper], *, fresh: bool, **options: Any) -> Callable:
    def runner(task: Task, weight: float) -> Runner:
        scaled = lambda f: lambda params, example: weight**0.5 * f(params, example)
        groups = task.groups | {name: scaled(task.groups[name]) for name in conditions(task)}
        fixed = with_fixed_points(task._replace(groups=groups), 0)
        stepper = build(fixed, **options)
        stepper = _on_fresh_points(stepper, task) if fresh else stepper
        return solvers.compile_runner(stepper, fixed.params, fixed.data)

    return runner


def _on_fresh_points(inner: Stepper, task: Task) -> Stepper:
    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        count, state = state
        drawn = with_fixed_points(task, count).data
        data = data | {name: drawn[name] for name in data if callable(task.data[name])}
        params, state = inner.step(params, state, data)
        return params, (count + 1, state)

    return Stepper(lambda params, data: (0, inner.init(params, data)), step)


def _adam_then_lbfgs(task: Task) -> Stepper:
    adam, lbfgs = solvers.adam(task, 5e-3), solvers.lbfgs(task, 50)

    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        count, first, second = state
        by_adam = lambda: (lambda p, s: (p, s, second))(*adam.step(params, first, data))
        by_lbfgs = lambda: (lambda p, s: (p, first, s))(*lbfgs.step(params, second, data))
        params, first_after, second_after = jax.lax.cond(count < ADAM_STEPS, by_adam, by_lbfgs)
        return params, (optax.safe_increment(count), first_after, second_after)

    return Stepper(lambda *start: (0, adam.init(*start), lbfgs.init(*start)), step)


# The sketches are the best tried for about 1,000 parameters.
_SKETCHES = {"residual_sketch": 4000, "parameter_sketch": 400, "n_probes": 5, "n_hashes": 2}
PEERS: dict[str, Callable[[Task, float], Runner]] = {
    "ss-broyden": _peer(plain_solvers.self_scaled, fresh=False, broyden=True),
    "nlls-gram": _peer(solvers.nlls_gram, fresh=True, init_damping=1.0, cache_jacobian=False),
    "nlls-gram-fixed": _peer(solvers.nlls_gram, fresh=False, init_damping=1.0),
    "adam-lbfgs": _peer(_adam_then_lbfgs, fresh=False),
    "dsgnar": _peer(dsgnar, fresh=True, **_SKETCHES),
}
BALANCED, FIXED = f"{OURS}-balanced", f"{OURS}-fixed"
SOLVERS = {OURS: _ours, BALANCED: _balanced, FIXED: functools.partial(_ours, fixed=True), **PEERS}


def measure(solver: str, equation: str, options: argparse.Namespace, budget: float) -> Record:
    """The setting that is soonest to the first mark. One that is later is cut short."""
    weights = [1.0] if solver == BALANCED else options.weights
    shares, best = options.rows if solver in PEERS else [1.0], None
    for share, weight in itertools.product(shares, weights):
        tasks = [_task(equation, seed, share, options.width) for seed in range(options.seeds)]
        traces = [Trace(jax.jit(task.error), budget, min(options.marks)) for task in tasks]
        with harness.precision_of(solver):
            runner = SOLVERS[solver](tasks[0], weight)
            for seed, (task, trace) in enumerate(zip(tasks, traces, strict=True)):
                draws = solver in (OURS, BALANCED)
                runner.run(
                    task.params, (task if draws else with_fixed_points(task, seed)).data, trace
                )
        seconds = [[trace.seconds_to(mark) for trace in traces] for mark in options.marks]
        record = runner.costs | {
            "seconds_to_marks": [*map(statistics.median, seconds)],
            "slowest": max(seconds[-1]),
            "best_error": statistics.median(trace.best() for trace in traces),
            "setting": f"rows × {share:g}, weight × {weight:g}",
            "budget": budget,
        }
        best = min(best or record, record, key=_rank)
        budget = min(budget, 1.2 * best["seconds_to_marks"][-1])
    return best or {}


def _task(equation: str, seed: int, share: float, width: int | None) -> Task:
    make = functools.partial(
        EQUATIONS_AND_FINEST[equation], seed, **{"width": width} if width else {}
    )
    rows = max(len(with_fixed_points(make(), 0).data["inside"]) * share, 80)
    return make(rows=int(rows))


def _rank(record: Record) -> tuple[float, float]:
    return record["seconds_to_marks"][0], record["best_error"]


def race(equation: str, options: argparse.Namespace, report: Report) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for solver in options.solvers:
        budget = options.seconds
        if solver in PEERS:  # Beyond the soonest peer, or far beyond us, its time changes nothing.
            times = {
                name: r["seconds_to_marks"][-1] for name, r in harness.succeeded(records).items()
            }
            budget = min(budget, *(1.2 * times.get(name, math.inf) for name in PEERS))
            budget = min(budget, max(options.lead * times.get(OURS, math.inf), 2))
        records[solver] = harness.attempt(measure, solver, equation, options, budget)
    rows = [
        [
            name,
            *map(number_text, (*r["seconds_to_marks"], r["slowest"], r["budget"], r["best_error"])),
            number_text(r["compile_seconds"]),
            r["setting"],
        ]
        for name, r in harness.succeeded(records).items()
    ]
    columns = "slowest seed", "allowed", "best error", "compile s", "setting"
    report.table(equation, ["solver", *(f"{mark:g}" for mark in options.marks), *columns], rows)
    report.failures(records)
    return records


def main(arguments: Sequence[str] | None = None) -> None:
    parser, number = harness.command_line(__doc__), harness.positive(float)
    parser.add_argument("--tasks", nargs="+", choices=EQUATIONS_AND_FINEST, default=list(EQUATIONS))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--seeds", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--seconds", type=number, default=30.0, help="for one run")
    parser.add_argument("--lead", type=number, default=10.0, help="a peer's most time, over ours")
    parser.add_argument("--marks", nargs="+", type=number, default=[1e-3], help="errors to time")
    parser.add_argument("--weights", nargs="+", type=number, default=[1.0])
    parser.add_argument("--rows", nargs="+", type=number, default=[0.25, 1.0], help="as shares")
    parser.add_argument("--width", type=harness.positive(int), help="units in a hidden layer")
    options = parser.parse_args(arguments)
    harness.use_dtype("float64")
    report = Report("physics", options)
    report.save({equation: race(equation, options, report) for equation in options.tasks})


if __name__ == "__main__":
    main()
