"""Races the methods for scalar losses against their peers, in float64.

    python -m benchmarks.scalar
    python -m benchmarks.scalar --parts cg newton --problems rosenbrock-2 surface

A race is the time until the loss first falls to a fixed fraction of its starting value, with
compilation reported apart. Parts: `cg` and `newton` against SciPy and Optimistix, `lbfgs` for
Newton against Optax's L-BFGS, and `first-order` for the cost of one update against Adam's.
"""

import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_bp as bp
from benchmarks import harness, tasks
from benchmarks.classic_functions import CLASSICS
from benchmarks.harness import Record, number_text
from benchmarks.scalar_solvers import Problem, Solver, optax_solver, optimistix_cg, scipy_solver

CLASSIC_FRACTION = 1e-12
# Small versions of the network tasks, and the fraction of the first loss to reach on each.
NETWORKS = {
    "surface": (functools.partial(tasks.surface, 0, rows=512, width=16), 3e-4),
    "arm": (functools.partial(tasks.arm, 0, rows=256, width=16), 1e-4),
    "poisson": (functools.partial(tasks.poisson, 0, rows=256, width=12), 1e-4),
    "wide": (functools.partial(tasks.wide, 0, rows=128, width=64), 1e-6),
}
UPDATE_SIZES = ((8, 32, 32, 1), (64, 256, 256, 8), (256, 1024, 1024, 16))
UPDATES_TIMED = 50
ROUNDS = 5


def races() -> dict[str, dict[str, Solver]]:
    """The runners in each part. The first is ours, and is compared with the best of the rest."""
    return {
        "cg": {
            "our CG": optax_solver(bp.conjugate_gradient()),
            "SciPy CG": scipy_solver("CG"),
            "Optimistix Armijo": optimistix_cg,
            "Optimistix trust": functools.partial(optimistix_cg, trust_region=True),
        },
        "newton": {
            "our Newton": optax_solver(bp.newton()),
            "SciPy Newton-CG": scipy_solver("Newton-CG"),
        },
        "lbfgs": {
            "our Newton": optax_solver(bp.newton()),
            "optax.lbfgs": optax_solver(optax.lbfgs()),
        },
    }


def make_problem(name: str) -> Problem:
    if name in NETWORKS:
        make_task, fraction = NETWORKS[name]
        task = make_task()
        goal = fraction * float(task.loss(task.params, task.data))
        return Problem(task.loss, task.params, task.data, goal)
    function, start = CLASSICS[name]
    goal = CLASSIC_FRACTION * float(function(jnp.asarray(start)))
    return Problem(lambda params, data: function(params), jnp.asarray(start), None, goal)


def race(
    report: harness.Report, solvers: dict[str, Solver], problems: dict[str, Problem], budget: float
) -> Record:
    results = {
        name: {who: harness.attempt(solve, problem, budget) for who, solve in solvers.items()}
        for name, problem in problems.items()
    }
    rows, speedups = [], {}
    for name, records in results.items():
        report.failures({f"{who} on {name}": record for who, record in records.items()})
        ours, *peers = (record.get("seconds", math.inf) for record in records.values())
        # A run that never arrived is counted as if it had at the end of its budget.
        if any(record["status"] == "ok" for record in list(records.values())[1:]):
            speedups[name] = min(*peers, budget) / min(ours, budget)
        times = [number_text(1e3 * seconds) for seconds in (ours, *peers)]
        compiles = "/".join(f"{each.get('compile_seconds', 0):.1f}" for each in records.values())
        rows.append([name, *times, harness.speedup_text(min(peers), ours, budget), compiles])
    means = {
        group: statistics.geometric_mean(found)
        for group, names in (("classic", CLASSICS), ("networks", NETWORKS), ("all", problems))
        if (found := [speedups[name] for name in names if name in speedups])
    }
    for group, mean in means.items():
        rows.append([f"geometric mean, {group}", *[""] * len(solvers), number_text(mean, "x")])
    title = f"Milliseconds to the goal (a dash: not within {budget:g} s)"
    report.table(title, ["problem", *solvers, "sooner by", "compile s"], rows)
    return {"runs": results, "geometric_means": means}


def update_timer(optimizer: optax.GradientTransformation, params: Any) -> Callable[[], float]:
    """Times one update and its application, with a loss that costs nothing."""
    optimizer = optax.with_extra_args_support(optimizer)
    loss = lambda params: params[-1][1][0]
    grad = jax.tree.map(jnp.cos, params)

    def run(params: Any, state: Any, grad: Any) -> Any:
        def step(_: Any, carry: Any) -> Any:
            params, state, grad = carry
            # The barrier keeps the compiler from hoisting work on the gradient out of the loop.
            params, grad = jax.lax.optimization_barrier((params, grad))
            updates, state = optimizer.update(
                grad, state, params, value=loss(params), value_fn=loss
            )
            return optax.apply_updates(params, updates), state, grad

        return jax.lax.fori_loop(0, UPDATES_TIMED, step, (params, state, grad))

    arguments = params, optimizer.init(params), grad
    program = harness.compile_program(run, *arguments)
    return lambda: harness.median_seconds(program.run, *arguments, budget=0.05)[0] / UPDATES_TIMED


def first_order(report: harness.Report) -> Record:
    optimizers = {
        "optax.adam": optax.adam(1e-3),
        "steepest_descent": bp.steepest_descent(1e-3),
        "momentum": bp.momentum(1e-3),
        "variable_learning_rate": bp.variable_learning_rate(1e-3),
        "quickprop": bp.quickprop(1e-3),
    }
    results = {}
    for sizes in UPDATE_SIZES:
        params = optax.tree.cast(tasks.init_network(sizes, 0), jnp.float32)
        timers = [update_timer(each, params) for each in optimizers.values()]
        # Taking turns exposes every method to the same disturbances.
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        seconds = dict(zip(optimizers, map(min, *rounds, strict=False), strict=True))
        results[f"{optax.tree.size(params):,} parameters"] = seconds
    cell = lambda seconds, name: (
        f"{number_text(1e6 * seconds[name])} ({seconds[name] / seconds['optax.adam']:.2f}x)"
    )
    rows = [[name, *(cell(seconds, name) for seconds in results.values())] for name in optimizers]
    report.table("Microseconds per float32 update (against Adam)", ["method", *results], rows)
    return results


def main(arguments: list[str] | None = None) -> None:
    parts, names = [*races(), "first-order"], [*CLASSICS, *NETWORKS]
    parser = harness.command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--budget", type=harness.positive(float), default=1.5, help="seconds for one run"
    )
    options = parser.parse_args(arguments)
    harness.use_dtype("float64")
    report = harness.Report("scalar", options)
    problems = {name: make_problem(name) for name in options.problems}
    results = {
        part: race(report, solvers, problems, options.budget)
        for part, solvers in races().items()
        if part in options.parts
    }
    if "first-order" in options.parts:
        results["first-order"] = first_order(report)
    report.save(results)


if __name__ == "__main__":
    main()
