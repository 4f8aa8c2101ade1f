"""Thousands of fits of a 1-15-1 network in one `vmap`: the third part of `benchmarks.scale`.

Each fit has its own sine to learn and its own start. It counts if its mean squared error reaches
the target. The slowest fit holds up a batch, so every solver is tried with several step limits.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp
from benchmarks import harness, solvers, tasks
from benchmarks.harness import OURS, Record, Report, number_text
from benchmarks.tasks import Task

ROWS = 41
LBFGS_STEPS_PER_LM_STEP = 10

Fit = Callable[[Any, Any], Any]


def _problems(count: int) -> tuple[Task, Any, Any]:
    """One task, and the starts and data of `count` like it, stacked."""
    rng = np.random.default_rng(0)
    x = np.broadcast_to(np.linspace(-2, 2, ROWS)[:, None], (count, ROWS, 1))
    frequency = rng.uniform(np.pi / 4, np.pi, (count, 1, 1))
    y = 1 + np.sin(frequency * x + rng.uniform(0, 2 * np.pi, (count, 1, 1)))
    task = tasks.regression(x[0], y[0], (15,), seed=0)
    draw = lambda leaf: jnp.asarray(rng.normal(size=(count, *leaf.shape)) / len(leaf) ** 0.5)
    return task, jax.tree.map(draw, task.params), {"fit": (jnp.asarray(x), jnp.asarray(y))}


def _ours(task: Task, target: float, steps: int) -> Fit:
    loss = bp.squared_error(task.groups)
    return lambda params, data: (
        bp.fit(loss, params, data, max_steps=steps, target_loss=target, progress=False).params
    )


def _nlls_gram(task: Task, target: float, steps: int) -> Fit:
    # Under `vmap` the cache saves nothing: both sides of its `cond` run.
    solver = solvers.nlls_gram_solver(task, cache_jacobian=False)
    return lambda params, data: solver.solve(params, data, max_steps=steps, atol=target**0.5).x


def _optimistix(task: Task, target: float, steps: int) -> Fit:
    import lineax as lx
    import optimistix as optx

    class UntilTarget(optx.LevenbergMarquardt):
        def terminate(self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any) -> Any:
            reached = ~state.first_step & (jnp.sum(state.f_info.residual**2) <= target)
            return reached, state.result

    solver = UntilTarget(0.0, 0.0, linear_solver=lx.Normal(lx.Cholesky()))
    return lambda params, data: (
        optx.least_squares(task.residuals, solver, params, data, max_steps=steps, throw=False).value
    )


def _lbfgs(task: Task, target: float, steps: int) -> Fit:
    stepper = solvers.lbfgs(task)

    def unfinished(carry: Any) -> Any:
        done, _, state = carry
        loss = optax.tree.get(state, "value")
        return (done < steps * LBFGS_STEPS_PER_LM_STEP) & (loss > target)

    def fit(params: Any, data: Any) -> Any:
        advance = lambda carry: (carry[0] + 1, *stepper.step(*carry[1:], data))
        return jax.lax.while_loop(unfinished, advance, (0, params, stepper.init(params, data)))[1]

    return fit


SOLVERS = {OURS: _ours, "nlls-gram": _nlls_gram, "optimistix": _optimistix, "lbfgs": _lbfgs}


def measure(solver: str, count: int, mean_square: float, steps: int) -> Record:
    task, starts, data = _problems(count)
    target = mean_square * ROWS
    harness.forget_compilations()
    with harness.precision_of(solver):
        fits = jax.vmap(SOLVERS[solver](task, target, steps))
        program = harness.compile_program(fits, starts, data)
    seconds, params = harness.timed(program.run, starts, data)
    if seconds < 1:  # Short enough for the first call's overhead to show.
        seconds, params = harness.timed(program.run, starts, data)
    # The solver's own sum of squares may round differently from this one.
    reached = int(jnp.sum(jax.vmap(task.loss)(params, data) <= 1.01 * target))
    return program.costs() | {
        "solver": solver,
        "seconds": seconds,
        "reached": reached,
        "fits_per_second": reached / seconds,
    }


def run(options: argparse.Namespace, report: Report) -> Record:
    records = {}
    for solver in options.solvers or SOLVERS:
        for steps in options.step_limits:
            limit = steps * (LBFGS_STEPS_PER_LM_STEP if solver == "lbfgs" else 1)
            records[f"{solver}, {limit} steps"] = harness.attempt(
                measure, solver, options.fits, options.mean_square, steps
            )
    measured = harness.succeeded(records)
    columns = ("seconds", "fits_per_second", "compile_seconds")
    report.table(
        f"{options.fits:,} fits of a 1-15-1 network to a mean square of {options.mean_square:g}",
        ["solver", "reached", "seconds", "fits/s", "compile s", "memory"],
        [
            [
                name,
                f"{record['reached']:,}",
                *(number_text(record[key]) for key in columns),
                harness.size_text(record["working_bytes"]),
            ]
            for name, record in measured.items()
        ],
    )
    report.failures(records)
    ours = [each["fits_per_second"] for each in measured.values() if each["solver"] == OURS]
    peers = [each["fits_per_second"] for each in measured.values() if each["solver"] != OURS]
    if ours and any(peers):
        report.note(f"Our best rate over the best peer's: {number_text(max(ours) / max(peers))}")
    return records
