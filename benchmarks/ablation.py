"""What each mechanism of Levenberg-Marquardt buys: the same runs with it switched off.

A race's entry is its seconds to the last mark over those of the default, as the geometric mean
over seeds; one that ends short of the mark counts with its whole budget. `float32` is the lowest
error on `poisson`. `nist` counts solved fits as `benchmarks.units` does, and their steps.
"""

import argparse
import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_bp as bp
from benchmarks import equations, harness, race, tasks, units
from benchmarks.harness import Record, number_text
from benchmarks.tasks import Task
from jaxopt_bp.optimizers.corrections import corrected_step

LM, DAMPING = "optimizers.levenberg_marquardt", "optimizers.damping"
# The name in `jaxopt_bp` that switches each mechanism off, and the value that does so.
SWITCHES: dict[str, tuple[str, Any]] = {
    "corrections": (
        f"{LM}.corrected_step",
        lambda *given: corrected_step(*given[:4], 0, *given[5:]),
    ),
    "mixing": ("optimizers.corrections.MIXING_DEPTH", 0),
    "second chance": ("optimizers.corrections.MISSES", 0),
    "ending corrections": ("curvature.plan.TRIAL_PRODUCTS", 0),
    "momentum": (f"{LM}.MOMENTUM", 0),
    "half step": (f"{LM}.HALVINGS", 0),
    "fast fall": (f"{DAMPING}.FASTEST_FALL", 1 / 3),
    "relative scales": (f"{DAMPING}.RELATIVE_RANGE", 1),
    "largest columns": (f"{DAMPING}.Scaling.remembering", lambda self, *_: self),
    "scales by leaf": (f"{DAMPING}.LONG_LEAF", math.inf),
    "output unit": (f"{DAMPING}.output_unit", lambda *_: 1),
    "clearing the output": (f"{LM}.CLEARING", 0),
    "cautious start": (f"{DAMPING}.MOST_CAUTIOUS", 1e-3),
    "second attempt": (f"{DAMPING}.FIRST_ATTEMPT", 2),
    "limit on an attempt": (f"{LM}.ATTEMPT_STEPS", 10**8),
    "precise factorization": ("curvature.solvers.contract.LEAST_PLAIN_PIVOT", {4: 0, 8: 0}),
    "refinement": ("curvature.solvers.contract.REFINED", ()),
    "row sampling": ("curvature.solvers.LEAST_OVERSAMPLING", 1e6),
    "inexact start": ("curvature.plan.INEXACT_PRODUCTS", math.inf),
    "portions": ("curvature.structure.portions.ROWS_PER_PARAMETER", 1e9),
    "priority": ("curvature.structure.portions.POWER", 0),
}


def _basis(seed: int) -> Task:
    """Ten tanh units written as three vectors, which is not recognised as a network."""
    x = jnp.linspace(-1, 1, 200)
    misfit = lambda p, x: jnp.tanh(p[0] * x + p[1]) @ p[2] - jnp.sin(6 * x)
    start = tuple(jnp.asarray(np.random.default_rng(seed).normal(size=(3, 10))))
    error = lambda p: jnp.linalg.norm(jax.vmap(misfit, (None, 0))(p, x)) / 10
    return Task({"fit": misfit}, {"fit": x}, start, error, (1e-5,))


def _in_units(unit: float, seed: int) -> Task:
    """A surface whose targets have this size."""
    x = np.random.default_rng(seed).uniform(-1, 1, (1024, 2))
    y = unit * np.sin(3 * x[:, :1]) * np.cos(2 * x[:, 1:])
    return tasks.regression(x, y, (16, 16), seed)._replace(marks=(1e-4,))


def _races(folder: Path) -> dict[str, Callable[[int], Task]]:
    return {
        **{name: tasks.TASKS[name] for name in ("surface", "poisson", "arm", "wide")},
        "airfoil": lambda seed: tasks.airfoil(seed, folder / "tables"),
        "basis": _basis,
        "huge": lambda seed: _in_units(1e5, seed),
        "tiny": lambda seed: _in_units(1e-9, seed),
        "long": lambda seed: tasks.surface(seed, 100_000, 16)._replace(marks=(1e-3,)),
        "large": lambda seed: tasks.surface(seed, 8192, 56)._replace(marks=(1e-2,)),
        "shock": lambda seed: equations.shock(seed)._replace(marks=(1e-3,)),
    }


def measure(name: str, options: argparse.Namespace) -> Record:
    jax.clear_caches()
    if name == "nist":
        harness.use_dtype("float64")
        in_full = bp.levenberg_marquardt(solver="dense")  # Without the quick steps.
        sums = units.totals(
            list(units.nist_records(options.data / "nist", "float64", 1000, in_full))
        )
        return {key: sum(each[key] for each in sums.values()) for key in ("solved", "steps")}
    harness.use_dtype("float32" if name == "float32" else "float64")
    make = _races(options.data)["poisson" if name == "float32" else name]
    drawn = [make(seed) for seed in range(options.seeds)]
    drawn = [task._replace(error=jax.jit(task.error)) for task in drawn]
    budget = options.seconds / (3 if name == "float32" else 1)
    solver = harness.OURS if name == "shock" else race.OUR_LOOP  # Only `fit` takes samplers.
    runs = race.measure(solver, drawn, drawn[0].marks, budget)["runs"]
    values = [min(run["errors"]) if name == "float32" else run["seconds"][-1] for run in runs]
    return {"value": statistics.geometric_mean(values)}


def _cell(found: Record, default: Record) -> str:
    if "solved" in found:
        return f"{found['solved']} in {found['steps']:,}"
    return number_text(found["value"] / default["value"])


def main(arguments: Sequence[str] | None = None) -> None:
    names = [*_races(Path()), "float32", "nist"]
    parser = harness.command_line(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds nist/ and tables/")
    parser.add_argument(
        "--off", nargs="+", choices=SWITCHES, default=list(SWITCHES), metavar="NAME"
    )
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=harness.positive(int), default=5, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=10.0, help="for one run")
    options = parser.parse_args(arguments)
    report, results = harness.Report("ablation", options), {}
    for mechanism in ("default", *options.off):
        target, value = SWITCHES.get(mechanism, (None, None))
        with mock.patch(f"jaxopt_bp.{target}", value) if target else contextlib.nullcontext():
            results[mechanism] = {name: measure(name, options) for name in options.tasks}
        print(f"  {mechanism}: {results[mechanism]}", flush=True)
    rows = [
        [mechanism, *(_cell(found[name], results["default"][name]) for name in options.tasks)]
        for mechanism, found in results.items()
    ]
    report.table("With one mechanism off, over the default", ["off", *options.tasks], rows)
    report.save(results)


if __name__ == "__main__":
    main()
