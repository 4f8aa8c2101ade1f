"""How Levenberg-Marquardt grows: with rows, with parameters, and with the number of fits.

rows:        one iteration of a 2,041-parameter network on 100,000 and on 1,000,000 rows
parameters:  a few iterations of a 2.1-million-parameter network on 50,000 rows
fits:        4,096 fits of a 1-15-1 network in one vmap

The first two are long, so they are timed once, with no warm-up. On a CPU they take minutes.
"""

import argparse
from collections.abc import Sequence

import jax

from benchmarks import harness, many_fits, solvers, tasks
from benchmarks.harness import OURS, Record, Report, number_text, size_text
from benchmarks.tasks import Task


def measure(solver: str, task: Task, steps: int, linear_solver: str) -> Record:
    """Takes `steps` iterations, and notes the loss and the seconds after each."""
    if solver not in (OURS, "nlls-gram"):
        raise harness.NotApplicable("it is run only in the part 'fits'")
    stepper = (
        solvers.ours(task, solver=linear_solver) if solver == OURS else solvers.nlls_gram(task)
    )
    with harness.precision_of(solver):
        program, (params, state) = solvers.compile_step(stepper, task)
    loss = jax.jit(task.loss)
    losses, seconds = [float(loss(params, task.data))], []
    for _ in range(steps):
        elapsed, (params, state) = harness.timed(program.run, params, state, task.data)
        seconds.append(elapsed)
        losses.append(float(loss(params, task.data)))
    return program.costs() | {"seconds": seconds, "losses": losses}


def _compare(
    title: str, cases: dict[int, Task], options: argparse.Namespace, report: Report
) -> dict[str, Record]:
    records = {
        f"{solver}, {rows:,} rows": harness.attempt(
            measure, solver, task, options.steps, options.linear_solver
        )
        for solver in options.solvers or [OURS]
        for rows, task in cases.items()
    }
    _, parameters = next(iter(cases.values())).size()
    report.table(
        f"{title}: {parameters:,} parameters, {options.steps} iteration(s), {options.dtype}",
        ["solver", "s an iteration", "memory", "compile s", "first loss", "last loss"],
        [
            [
                name,
                number_text(sum(record["seconds"]) / options.steps),
                size_text(record["working_bytes"]),
                *map(number_text, (record["compile_seconds"], record["losses"][0])),
                number_text(record["losses"][-1]),
            ]
            for name, record in harness.succeeded(records).items()
        ],
    )
    report.failures(records)
    return records


def many_rows(options: argparse.Namespace, report: Report) -> Record:
    counts, width = sorted(options.rows or (100_000, 1_000_000)), options.width or 40
    cases = {rows: tasks.ridges((8, width, width, 1), rows) for rows in counts}
    records = _compare("Many rows", cases, options, report)
    few, many = (records.get(f"{OURS}, {rows:,} rows", {}) for rows in (counts[0], counts[-1]))
    if few is not many and "seconds" in few and "seconds" in many:
        report.note(
            f"{counts[-1] / counts[0]:g}x the rows took"
            f" {sum(many['seconds']) / sum(few['seconds']):.2f}x the time and"
            f" {many['working_bytes'] / few['working_bytes']:.2f}x the working memory"
        )
    return records


def many_parameters(options: argparse.Namespace, report: Report) -> Record:
    sizes = (8, *[options.width or 1024] * 3, 1)
    cases = {rows: tasks.ridges(sizes, rows) for rows in options.rows or [50_000]}
    return _compare("Many parameters", cases, options, report)


PARTS = {"rows": many_rows, "parameters": many_parameters, "fits": many_fits.run}


def main(arguments: Sequence[str] | None = None) -> None:
    count = harness.positive(int)
    parser = harness.command_line(__doc__, dtype="float32")
    parser.add_argument("--tasks", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--solvers", nargs="+", choices=many_fits.SOLVERS, help="default: ours, and all for 'fits'"
    )
    large = parser.add_argument_group("rows and parameters")
    large.add_argument("--rows", nargs="+", type=count)
    large.add_argument("--width", type=count, help="units in a hidden layer")
    large.add_argument("--steps", type=count, default=1)
    large.add_argument("--linear-solver", choices=("auto", "cholesky", "qr", "cg"), default="auto")
    small = parser.add_argument_group("fits")
    small.add_argument("--fits", type=count, default=4096)
    small.add_argument("--mean-square", type=harness.positive(float), default=1e-5)
    small.add_argument(
        "--step-limits", nargs="+", type=count, default=[15, 30, 60], help="L-BFGS gets ten times"
    )
    options = parser.parse_args(arguments)
    harness.use_dtype(options.dtype)
    for name in options.tasks:
        report = Report(f"scale_{name}_{options.dtype}", options)
        report.save(PARTS[name](options, report))


if __name__ == "__main__":
    main()
