"""Milliseconds for one Levenberg-Marquardt iteration, with compilation and working memory.

Like for like: one Jacobian, one factorization and one accepted trial, with no corrections or
geodesic acceleration. The "loss after" column shows that the solvers take the same step.
Rows marked "defaults" are the mean of the first five iterations at default settings.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks import harness, host_solvers, networks, plain_solvers, solvers, tasks
from benchmarks.harness import OURS, Record, Report, number_text
from benchmarks.solvers import Stepper
from benchmarks.tasks import Task

# Layer sizes and rows.
CPU_CASES = {
    "tall": ((8, 32, 32, 1), 8192),
    "multi": ((16, 32, 32, 8), 2048),
    "wide": ((8, 256, 256, 1), 1024),
}
GPU_CASES = {
    "tall": ((8, 64, 64, 1), 16384),
    "multi": ((16, 64, 64, 8), 4096),
    "wide": ((8, 512, 512, 512, 1), 4096),
}
DEFAULT_STEPS = 5


def _safe_damping(task: Task) -> float:
    """Large enough that the first trial is accepted: one unit for each row."""
    return float(len(task.data["fit"][0]))


def measure_steps(stepper: Stepper, task: Task, steps: int, budget: float) -> Record:
    """Times `steps` calls of a jitted step from the start."""
    program, start = solvers.compile_step(stepper, task)

    def advance() -> Any:
        params, state = start
        for _ in range(steps):
            params, state = program.run(params, state, task.data)
        return params, state

    seconds, (params, _) = harness.median_seconds(advance, budget=budget)
    return program.costs() | {
        "milliseconds": 1e3 * seconds / steps,
        "loss_after": float(jax.jit(task.loss)(params, task.data)),
    }


def _ours(task: Task, budget: float, library: str) -> Record:
    task = networks.rewritten(task, library)
    options = {"corrections": 0, "initial_damping": _safe_damping(task), "solver": "cholesky"}
    return measure_steps(solvers.ours(task, **options), task, 1, budget)


def _nlls_gram(task: Task, budget: float) -> Record:
    # Its cache serves only rejected steps, and costs a copy of the Jacobian.
    stepper = solvers.nlls_gram(
        task, init_damping=_safe_damping(task), geodesic_acceleration=False, cache_jacobian=False
    )
    return measure_steps(stepper, task, 1, budget)


def _optimistix(task: Task, budget: float) -> Record:
    # It chooses its own damping, and judges a trial only at the start of the next step.
    return measure_steps(solvers.optimistix(task), task, 1, budget) | {"loss_after": None}


def _plain(task: Task, budget: float) -> Record:
    stepper = plain_solvers.levenberg_marquardt(task, damping=_safe_damping(task))
    return measure_steps(stepper, task, 1, budget)


def _torch(task: Task, budget: float) -> Record:
    # It divides the Gram matrix by the number of rows, so 1 is the others' damping.
    step, weights = host_solvers.torch_trainer(task, starting_value=1.0, dec_factor=1.0)
    step()
    loss_after = float(task.loss(weights(), task.data))
    seconds, _ = harness.median_seconds(step, budget=budget)
    return {"milliseconds": 1e3 * seconds, "loss_after": loss_after}


def _at_defaults(build: Callable[[Task], Stepper]) -> Callable[[Task, float], Record]:
    return lambda task, budget: measure_steps(build(task), task, DEFAULT_STEPS, budget)


SOLVERS: dict[str, Callable[[Task, float], Record]] = {
    **{f"{OURS}-{name}": functools.partial(_ours, library=name) for name in networks.LIBRARIES},
    "torch-lm": _torch,
    "nlls-gram": _nlls_gram,
    "optimistix": _optimistix,
    "plain-lm": _plain,
    f"{OURS}-defaults": _at_defaults(solvers.ours),
    "nlls-gram-defaults": _at_defaults(solvers.nlls_gram),
}


def _row(name: str, records: dict[str, Record]) -> list[str]:
    """Our rows are compared with the peers' rows of the same kind: like for like, or defaults."""
    record, suffix = records[name], "-defaults" if name.endswith("-defaults") else ""
    speedup = compile_ratio = ""
    if name.startswith(OURS):
        peers = [peer + suffix for peer in ("torch-lm", "nlls-gram", "optimistix", "plain-lm")]
        if times := [records[peer]["milliseconds"] for peer in peers if peer in records]:
            speedup = harness.speedup_text(min(times), record["milliseconds"])
        if peer := records.get("nlls-gram" + suffix):
            compile_ratio = number_text(record["compile_seconds"] / peer["compile_seconds"], "x")
    return [
        name,
        number_text(record["milliseconds"]),
        speedup,
        number_text(record.get("compile_seconds")),
        compile_ratio,
        harness.size_text(record.get("working_bytes")),
        "-" if record["loss_after"] is None else f"{record['loss_after']:.5g}",
    ]


def compare(case: str, options: argparse.Namespace) -> None:
    sizes, rows = (GPU_CASES if harness.on_accelerator() else CPU_CASES)[case]
    task = tasks.ridges(sizes, options.rows or rows)
    report = Report(f"iteration_{case}_{options.dtype}", options)
    records = {}
    for name in options.solvers:
        print(f"  {case}: {name}", flush=True)
        with harness.precision_of(name):
            records[name] = harness.attempt(SOLVERS[name], task, options.seconds)
    measured = harness.succeeded(records)
    residuals, parameters = task.size()
    report.table(
        f"{case}, {options.dtype}: {'-'.join(map(str, sizes))}, {residuals:,} residuals,"
        f" {parameters:,} parameters, loss {task.loss(task.params, task.data):.5g} at the start",
        ["solver", "ms", "vs best peer", "compile s", "vs nlls-gram", "memory", "loss after"],
        [_row(name, measured) for name in measured],
    )
    report.failures(records)
    report.save(records)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__, dtype="float32")
    parser.add_argument("--tasks", nargs="+", choices=CPU_CASES, default=list(CPU_CASES))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--seconds", type=harness.positive(float), default=1.5, help="for one row")
    parser.add_argument("--rows", type=harness.positive(int), help="not the case's own number")
    options = parser.parse_args(arguments)
    harness.use_dtype(options.dtype)
    for case in options.tasks:
        compare(case, options)


if __name__ == "__main__":
    main()
