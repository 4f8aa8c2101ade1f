"""Curve fits of every size beside SciPy: one short, one long, and many at once.

Starts are up to 10% off. JAX's entrants work in float32, and SciPy and nlsq in float64. "excess"
is how far a solver's mean loss lies above the lowest that any reached.
"""

import argparse
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from scipy import optimize

import jaxopt_bp as bp
from benchmarks import curves, harness
from benchmarks.harness import OURS, Record, Report, number_text

# From a start, the points and their measurements to the parameters.
type Solve = Callable[[Any, Any, Any], Any]

MAX_STEPS = 50
# The entrants that stop at a small gain do so at this share of the loss.
TOLERANCE = 1e-5


class Model(NamedTuple):
    """`function(xp, x, *params)`, with its truth, its noise, and `points(count)` to measure at."""

    function: Callable[..., Any]
    truth: tuple[float, ...]
    noise: float
    points: Callable[[int], np.ndarray]


def _spot(xp: Any, x: Any, height: Any, u: Any, v: Any, width: Any, floor: Any) -> Any:
    return height * xp.exp(-((x[0] - u) ** 2 + (x[1] - v) ** 2) / (2 * width**2)) + floor


def _from_family(name: str, noise: float) -> Model:
    family = curves.FAMILIES[name]
    return Model(family.model, family.truth, noise, functools.partial(np.linspace, *family.span))


def _pixels(count: int) -> np.ndarray:
    return np.reshape(np.meshgrid(*[np.linspace(0, 4, round(count**0.5))] * 2), (2, -1))


MODELS = {
    "spot": Model(_spot, (500, 2, 2, 1, 10), 10, _pixels),
    "wave": _from_family("damped wave", 0.05),
    "hill": _from_family("hill", 0.02),
}
# Fits, and points in each.
SIZES = {"short": (1, 225), "long": (1, 10**6), "many": (20_480, 25)}


def draw(model: Model, fits: int, points: int) -> list[np.ndarray]:
    """The starts, the points, and the measurements of each fit."""
    rng, x = np.random.default_rng(0), model.points(points)
    truth = model.truth * rng.uniform(0.8, 1.2, (fits, len(model.truth)))
    y = model.function(np, x, *truth.T[:, :, None])
    starts = truth * rng.uniform(0.9, 1.1, truth.shape)
    return [np.float32(each) for each in (starts, x, y + rng.normal(0, model.noise, y.shape))]


def _ours(model: Model, optimizer: Any = None) -> Solve:
    loss = bp.squared_error(lambda p, row: model.function(jnp, row[0], *p) - row[1])
    return lambda p, x, y: bp.fit(loss, p, (x.T, y), optimizer, max_steps=MAX_STEPS).params


def _ten_lines(model: Model) -> Solve:
    """Marquardt's method with LAPACK's Cholesky, and no safeguard."""

    def solve(start: Any, x: Any, y: Any) -> Any:
        misfit = lambda p: model.function(jnp, x, *p) - y

        def attempt(carry: tuple) -> tuple:
            count, p, damping, _ = carry
            errors, slopes = misfit(p), jax.jacfwd(misfit)(p)
            matrix = slopes.T @ slopes * (1 + damping * jnp.eye(len(p)))
            new = p - jax.scipy.linalg.cho_solve(
                jax.scipy.linalg.cho_factor(matrix), errors @ slopes
            )
            share = 1 - jnp.sum(misfit(new) ** 2) / jnp.sum(errors**2)
            p, damping = jnp.where(share > 0, new, p), damping * jnp.where(share > 0, 0.1, 10)
            return count + 1, p, damping, share

        goes_on = lambda carry: (carry[0] < MAX_STEPS) & (jnp.abs(carry[3]) > TOLERANCE)
        return jax.lax.while_loop(goes_on, attempt, (0, start, 1e-3, 1.0))[1]

    return solve


def _optimistix(model: Model) -> Solve:
    import lineax as lx
    import optimistix as optx

    # Its tolerances are on the parameters and the residuals, whose squares make the loss.
    tolerance = TOLERANCE**0.5
    solver = optx.LevenbergMarquardt(tolerance, tolerance, linear_solver=lx.Normal(lx.Cholesky()))
    misfit = lambda p, data: model.function(jnp, data[0], *p) - data[1]
    options = {"max_steps": MAX_STEPS, "throw": False}
    return lambda p, x, y: optx.least_squares(misfit, solver, p, (x, y), **options).value


def _scipy(model: Model) -> Solve:
    function = functools.partial(model.function, np)
    return lambda p, x, y: optimize.curve_fit(
        function, np.float64(x), y, np.float64(p), ftol=TOLERANCE
    )[0]


def _nlsq(model: Model) -> Solve:
    import nlsq

    # Its import changes both, for every entrant.
    harness.use_dtype("float32")
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    logging.disable(logging.WARNING)  # It reports on every fit.
    fitter, function = nlsq.CurveFit(), lambda x, *p: model.function(jnp, x, *p)

    def solve(p: Any, x: Any, y: Any) -> Any:
        with jax.enable_x64(True):
            return fitter.curve_fit(function, *map(np.float64, (x, y, p)), ftol=TOLERANCE).popt

    return solve


def _our_curve_fit(model: Model) -> Solve:
    return lambda p, x, y: bp.curve_fit(functools.partial(model.function, jnp), x, y, p).popt


FULL_STEPS = f"{OURS}-full-steps"
JITTED: dict[str, Callable[[Model], Solve]] = {
    f"{OURS}-jit": _ours,
    FULL_STEPS: lambda model: _ours(model, bp.levenberg_marquardt(solver="cholesky")),
    "ten-lines": _ten_lines,
    "optimistix": _optimistix,
}
EAGER = {OURS: _ours, f"{OURS}-curve_fit": _our_curve_fit, "scipy": _scipy, "nlsq": _nlsq}
SOLVERS = EAGER | JITTED
# An eager entrant is timed on so many of the fits. A jitted one counts with its better block.
_EAGER_FITS, _BLOCKS = 30, (256, None)


def prepare(solver: str, model: Model, size: str) -> Record:
    """The seconds of its first call, its loss, and `runs` that repeat the call."""
    starts, x, ys = draw(model, *SIZES[size])
    solve = SOLVERS[solver](model)
    if solver in EAGER:
        starts, ys = starts[:_EAGER_FITS], ys[:_EAGER_FITS]
        ways = [lambda starts, x, ys: [solve(p, x, y) for p, y in zip(starts, ys, strict=True)]]
    elif size == "many":
        each = lambda block, starts, x, ys: jax.lax.map(
            lambda fit: solve(fit[0], x, fit[1]), (starts, ys), batch_size=block or len(ys)
        )
        ways = [functools.partial(each, block) for block in _BLOCKS]
    else:
        ways = [lambda starts, x, ys: solve(starts[0], x, ys[0])[None]]
    runs, firsts = [], []
    for way in ways:
        harness.forget_compilations()
        with harness.precision_of(solver):
            program = None if solver in EAGER else harness.compile_program(way, starts, x, ys)
        runs.append(functools.partial(program.run if program else way, starts, x, ys))
        seconds, found = harness.timed(runs[-1])
        firsts.append(seconds + (program.compile_seconds if program else 0))
    found = np.array(found, float)[:_EAGER_FITS].T[:, :, None]
    loss = np.mean((model.function(np, np.float64(x), *found) - ys[:_EAGER_FITS]) ** 2)
    return {"first": min(firsts), "loss": float(loss), "fits": len(ys), "runs": runs}


def time_in_turns(records: Sequence[Record], rounds: int) -> None:
    """Adds each one's seconds for a `later` fit. Taking turns, all meet the same machine."""
    runs = [run for record in records for run in record["runs"]]
    seconds = [[harness.median_seconds(run, budget=0.05)[0] for run in runs] for _ in range(rounds)]
    medians = dict(zip(runs, np.median(seconds, 0), strict=True))
    for record in records:
        record["later"] = min(medians[run] for run in record.pop("runs")) / record["fits"]


def compare(name: str, size: str, options: argparse.Namespace, report: Report) -> Record:
    records = {each: harness.attempt(prepare, each, MODELS[name], size) for each in options.solvers}
    found = harness.succeeded(records)
    time_in_turns(list(found.values()), options.rounds)
    lowest = min(record["loss"] for record in found.values())
    scipy = found.get("scipy", {}).get("later", np.nan)
    rows = [
        [
            solver,
            *map(number_text, (r["first"], 1e3 * r["later"], scipy / r["later"])),
            f"{r['loss'] / lowest - 1:.0e}",
        ]
        for solver, r in found.items()
    ]
    title = "{}: {:,} × {:,} points".format(name, *SIZES[size])
    report.table(title, ["solver", "first call, s", "ms a fit", "× SciPy", "excess"], rows)
    report.failures(records)
    return records


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__)
    usual = [solver for solver in SOLVERS if solver != FULL_STEPS]
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=usual)
    parser.add_argument("--rounds", type=harness.positive(int), default=3, help="of turns")
    options = parser.parse_args(arguments)
    report = Report("small_fits", options)
    tasks = [(name, size) for name in options.tasks for size in options.sizes]
    report.save({" ".join(task): compare(*task, options, report) for task in tasks})


if __name__ == "__main__":
    main()
