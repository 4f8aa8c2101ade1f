"""Races `bp.bfgs` against L-BFGS and the other dense quasi-Newton methods.

    python -m benchmarks.quasi_newton --data FOLDER
    python -m benchmarks.quasi_newton --parts sizes --dtype float32

Parts: `races` has the seconds to the tightest mark that each peer reaches, on the race tasks and
the classic functions, compilation apart. `sizes` sets `fit` with `bp.bfgs` against `fit` with
L-BFGS as the parameters grow, which is how its default was chosen.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxopt_bp as bp
from benchmarks import harness, plain_solvers, race, scalar, solvers, tasks
from benchmarks.classic_functions import CLASSICS
from benchmarks.harness import OURS, Record, Trace, number_text
from benchmarks.scalar_solvers import scipy_solver, stepper_solver
from jaxopt_bp.optimizers.bfgs import VARIANTS
from jaxopt_bp.optimizers.lbfgs import lbfgs

TASKS = ("surface", "arm", "poisson", "airfoil")
# A matrix for more variables takes longer to fill than L-BFGS takes to finish.
FUNCTIONS = [name for name, (_, start) in CLASSICS.items() if len(start) <= 1000]
OUR_DEFAULT = f"{OURS}-self_scaled_broyden"
# Each rival, with the entrants of which its best counts.
RIVALS = {
    "optax.lbfgs": ("lbfgs-10", "lbfgs-30", "lbfgs-100"),
    "SciPy BFGS": ("scipy-bfgs",),
    "ssbroyden-optimistix": ("ssbroyden-optimistix",),
    "plain Broyden": ("ss-broyden",),
    **{variant: (f"{OURS}-{variant}",) for variant in VARIANTS if "broyden" not in variant},
}
ON_FUNCTIONS = {
    **{f"{OURS}-{v}": stepper_solver(functools.partial(solvers.bfgs, variant=v)) for v in VARIANTS},
    **{
        f"lbfgs-{size}": stepper_solver(functools.partial(solvers.lbfgs, memory_size=size))
        for size in (10, 30, 100)
    },
    "scipy-bfgs": scipy_solver("BFGS"),
    "ssbroyden-optimistix": stepper_solver(solvers.ssbroyden),
    "ss-broyden": stepper_solver(functools.partial(plain_solvers.self_scaled, broyden=True)),
}
WIDTHS = (8, 16, 32, 48, 64)


def on_task(name: str, options: argparse.Namespace) -> dict[str, list[float]]:
    """Each entrant's seconds to each mark."""
    settings = {"folder": options.data} if name == "airfoil" else {}
    drawn = [tasks.TASKS[name](seed, **settings) for seed in range(options.seeds)]
    drawn = [task._replace(error=jax.jit(task.error)) for task in drawn]
    marks = (3.0 if name == "airfoil" else 0.1), *drawn[0].marks
    measure = lambda who: race.measure(who, drawn, marks, options.seconds)["seconds_to_marks"]
    return {who: measure(who) for who in ON_FUNCTIONS}


def on_function(name: str, options: argparse.Namespace) -> dict[str, list[float]]:
    problem = scalar.make_problem(name)
    return {who: [run(problem, options.seconds)["seconds"]] for who, run in ON_FUNCTIONS.items()}


def speedup(times: dict[str, list[float]], rival: Sequence[str], budget: float) -> float | None:
    """At the rival's tightest mark. If we do not reach it, we are counted as on the budget."""
    theirs = [min(each) for each in zip(*(times[who] for who in rival), strict=True)]
    pairs = [pair for pair in zip(theirs, times[OUR_DEFAULT], strict=True) if pair[0] < math.inf]
    return pairs[-1][0] / min(pairs[-1][1], budget) if pairs else None


def races(report: harness.Report, options: argparse.Namespace) -> Record:
    times = {
        name: (on_task if name in TASKS else on_function)(name, options)
        for name in options.problems
    }
    ratios = {
        name: [speedup(each, rival, options.seconds) for rival in RIVALS.values()]
        for name, each in times.items()
    }
    for label, names in (("tasks", TASKS), ("functions", FUNCTIONS), ("all", list(times))):
        columns = zip(*(ratios[name] for name in names if name in times), strict=True)
        found = [list(filter(None, column)) for column in columns]
        ratios[f"geometric mean, {label}"] = [
            statistics.geometric_mean(each) if each else None for each in found
        ]
    rows = [[name, *(number_text(x, "x") for x in row)] for name, row in ratios.items()]
    report.table("How many times sooner bp.bfgs() is than", ["problem", *RIVALS], rows)
    return {"seconds": times, "speedups": ratios}


def sizes(report: harness.Report, options: argparse.Namespace) -> Record:
    """L-BFGS runs for the budget, or to its end, and `bfgs` to the same loss."""
    problems: dict[str, tuple[Callable, Any, Any]] = {}
    for width in WIDTHS:
        task = tasks.surface(0, rows=1024, width=width)
        count = task.size()[1]
        problems[f"network, {count:,}"] = task.loss, task.params, task.data
        function, start = CLASSICS["chained-rosenbrock-100"][0], jnp.zeros(count)
        problems[f"chained Rosenbrock, {count:,}"] = function, start, None
        function, start = CLASSICS["exponential-10000"][0], jnp.ones(count)
        problems[f"exponential sum, {count:,}"] = function, start, None

    results = {}
    for name, problem in sorted(problems.items(), key=lambda item: item[0][0]):

        def run(optimizer: Any, target: float, problem: tuple = problem) -> tuple[float, float]:
            fit = functools.partial(bp.fit, *problem, optimizer, max_steps=10**6, progress=False)
            fit(max_steps=1, target_loss=target)
            trace = Trace(float, options.seconds)
            has_ended = lambda snapshot: not trace.score(snapshot.loss)
            seconds, result = harness.timed(lambda: fit(target_loss=target, callback=has_ended))
            return seconds, float(result.loss)

        first = float(bp.fit(*problem, lbfgs(), max_steps=0).loss)
        theirs, loss = run(lbfgs(), 1e-9 * first)
        ours, reached = run(bp.bfgs(), max(loss, 1e-9 * first))
        results[name] = theirs, ours if reached <= max(loss, 1e-9 * first) else math.inf
    rows = [[name, *map(number_text, pair)] for name, pair in results.items()]
    report.table("Seconds of fit to the same loss", ["parameters", "L-BFGS", "bfgs"], rows)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parts, names = {"races": races, "sizes": sizes}, [*TASKS, *FUNCTIONS]
    parser = harness.command_line(__doc__, dtype="float64")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=harness.positive(int), default=1, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=5.0, help="for one run")
    parser.add_argument("--data", type=Path, help="a folder with airfoil.csv, to race on it too")
    options = parser.parse_args(arguments)
    options.problems = [name for name in options.problems if options.data or name != "airfoil"]
    harness.use_dtype(options.dtype)
    report = harness.Report(f"quasi_newton_{options.dtype}", options)
    report.save({part: parts[part](report, options) for part in options.parts})


if __name__ == "__main__":
    main()
