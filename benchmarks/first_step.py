"""Seconds to the first step of `fit`, over those to compile a plain LM step with corrections.

Each is the median of several fresh processes, in which LAPACK is already loaded.
"""

import concurrent.futures
import multiprocessing
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.monitoring

import jaxopt_bp as bp
from benchmarks import harness, plain_solvers, race, solvers
from benchmarks.harness import OURS, Report, number_text
from benchmarks.tasks import TASKS

PLAIN = "plain-lm"


def measure(solver: str, name: str, dtype: str, data: Path | None) -> tuple[float, int]:
    """The seconds, and how many programs XLA compiled."""
    harness.use_dtype(dtype)
    task, events = TASKS[name](1, **({"folder": data} if name == "airfoil" else {})), []
    if solver == PLAIN:
        stepper = plain_solvers.levenberg_marquardt(task, corrections=4)
        with harness.precision_of(solver):
            return solvers.compile_step(stepper, task)[0].compile_seconds, 1
    harness.forget_compilations()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    fit = lambda: bp.fit(bp.squared_error(task.groups), task.params, task.data, max_steps=1)
    return harness.timed(fit)[0], sum(e.endswith("backend_compile_duration") for e in events)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__, dtype="float64")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="default: all that can run")
    parser.add_argument("--repeats", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--data", type=Path, help="the folder that holds airfoil.csv")
    options = parser.parse_args(arguments)
    names = options.tasks or race.default_tasks(options.data, on_accelerator=False)
    if "airfoil" in names:
        harness.require_files(parser, options.data, ["airfoil.csv"])
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    records, rows = {}, []
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for name in names:
            once = lambda solver, name=name: pool.submit(
                measure, solver, name, options.dtype, options.data
            ).result()
            runs = [(*once(OURS), once(PLAIN)[0]) for _ in range(options.repeats)]
            ours, programs, plain = map(statistics.median, zip(*runs, strict=True))
            records[name] = {"fit": ours, "programs": programs, PLAIN: plain}
            rows.append([name, *map(number_text, (ours, plain, ours / plain)), programs])
    # The report opens the device, which the children needed until now.
    report = Report(f"first_step_{options.dtype}", options)
    header = ["task", "fit s", "plain LM s", "ratio", "our programs"]
    report.table(f"The first step, in {options.dtype}", header, rows)
    report.save(records)


if __name__ == "__main__":
    main()
