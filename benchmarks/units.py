"""How often a default fit finds the minimum, and how often it calls something else a success.

`curves` draws textbook curves in units from 1e-9 to 1e9, beside SciPy's `curve_fit`. `nist` takes
NIST's problems from their own starts, in other units, with one start a million times too small,
and from far starts. A success is false if SciPy, started there in float64, gains 5% more.
"""

import argparse
import collections
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.optimize import least_squares

import jaxopt_bp as bp
from benchmarks import curves, harness, nist
from benchmarks.harness import Record

COLUMNS = ("fits", "solved", "by SciPy", "false successes", "false failures", "steps")
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 2000}


def curve_records(dtype: str, seeds: int, optimizer: Any = None) -> Iterator[Record]:
    for name in curves.FAMILIES:
        for seed in range(seeds):
            curve = curves.draw(name, seed)
            found, result = curves.fit(curve, dtype, optimizer)
            yield _record("curves", f"{name}/{seed}", result, curve.is_solved_by(found)) | {
                "by SciPy": curve.is_solved_by(curves.curve_fit(curve)),
                "false successes": bool(result.success) and curve.can_be_improved(found),
            }


def nist_starts(number: int, problem: nist.Problem) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """The kind of each start, the start in NIST's units, and the factors to the solver's units."""
    rng, size = np.random.default_rng(number), len(problem.certified)
    same = np.ones(size)
    for start in problem.starts:
        yield "own starts", start, same
        yield "other units", start, 10.0 ** rng.integers(-12, 13, size)
        tiny = np.where(np.arange(size) == rng.integers(size), 1e-6, 1)
        yield "one start tiny", problem.starts[1] * tiny, same
    for _ in range(5):
        yield "far starts", problem.certified * 10 ** rng.uniform(-0.5, 0.5, size), same


def nist_records(
    folder: Path, dtype: str, max_steps: int, optimizer: Any = None
) -> Iterator[Record]:
    for number, name in enumerate(sorted(nist.PROBLEMS)):
        problem = nist.read_problem(folder / f"{name}.dat")
        reference = Reference(problem, dtype)
        loss = bp.squared_error(lambda p, row, units, f=problem.residual: f(p / units, row))
        for index, (kind, start, units) in enumerate(nist_starts(number, problem)):
            inputs = (np.asarray(each, dtype) for each in (start * units, problem.rows))
            options = {"args": units.astype(dtype), "max_steps": max_steps, "progress": False}
            result = bp.fit(loss, *inputs, optimizer, **options)
            found = np.asarray(result.params, float) / units
            is_false = bool(result.success) and reference.can_be_improved(found)
            yield _record(kind, f"{name}/{index}", result, reference.is_solved_by(found)) | {
                "by SciPy": reference.is_solved_by(reference.scipy(start, units)),
                "false successes": is_false,
            }


class Reference:
    """A NIST problem in float64, judging answers by what `dtype` can reach."""

    def __init__(self, problem: nist.Problem, dtype: str) -> None:
        residuals = lambda params: jax.vmap(problem.residual, (None, 0))(params, problem.rows)
        self.residuals, self.jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
        # The data and the model are each known to a few units in their last place.
        self._floor = np.sum((4 * np.finfo(dtype).eps * problem.rows[:, 0]) ** 2)
        self._best = self.loss(problem.certified)
        self._margin = 1.0001 if dtype == "float64" else 1.05

    def loss(self, params: np.ndarray) -> float:
        return float(np.sum(np.square(self.residuals(params))))

    def scipy(self, start: np.ndarray, units: Any = 1.0) -> np.ndarray:
        """MINPACK's answer, with exact derivatives and its tolerances tightened."""
        function = lambda params: np.array(self.residuals(params / units))
        jacobian = lambda params: np.array(self.jacobian(params / units)) / units
        try:
            with warnings.catch_warnings(action="ignore"):
                options = {"method": "lm", "x_scale": "jac"} | TIGHT
                return least_squares(function, start * units, jacobian, **options).x / units
        except ValueError:
            return start

    def is_solved_by(self, params: np.ndarray) -> bool:
        return self.is_near(self.loss(params), self._best)

    def can_be_improved(self, params: np.ndarray) -> bool:
        return self.is_far(self.loss(params), self.loss(self.scipy(params)))

    def is_near(self, loss: float, least: float) -> bool:
        return loss <= self._margin * least + self._floor

    def is_far(self, loss: float, least: float) -> bool:
        return least + self._floor < 0.95 * loss


def _record(kind: str, label: str, result: bp.FitResult, solved: bool) -> Record:
    return {
        "kind": kind,
        "label": label,
        "ending": bp.Status(int(result.status)).name,
        "fits": 1,
        "solved": solved,
        "false failures": solved and not result.success,
        "steps": int(result.num_steps),
    }


def totals(records: Sequence[Record]) -> dict[str, collections.Counter]:
    sums = collections.defaultdict(collections.Counter)
    for record in records:
        sums[record["kind"]].update({column: int(record[column]) for column in COLUMNS})
    return sums


def measure(options: argparse.Namespace, dtype: str) -> list[Record]:
    records = []
    if "curves" in options.tasks:
        records += curve_records(dtype, options.seeds)
    if "nist" in options.tasks:
        records += nist_records(options.data, dtype, options.max_steps)
    return records


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__)
    parser.add_argument("--data", type=Path, help="the folder of NIST's .dat files")
    parser.add_argument(
        "--tasks", nargs="+", choices=("curves", "nist"), default=["curves", "nist"]
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--seeds", type=harness.positive(int), default=40, help="for each curve")
    parser.add_argument("--max-steps", type=harness.positive(int), default=1000)
    options = parser.parse_args(arguments)
    if "nist" in options.tasks:
        harness.require_files(parser, options.data, [f"{name}.dat" for name in nist.PROBLEMS])
    harness.use_dtype("float64")  # For the reference; each fit has the dtype of its inputs.
    report, results = harness.Report("units", options), {}
    for dtype in options.dtypes:
        results[dtype] = records = measure(options, dtype)
        rows = [[kind, *map(sums.get, COLUMNS)] for kind, sums in totals(records).items()]
        report.table(dtype, ["", *COLUMNS], rows)
        for column in ("false successes", "false failures"):
            if labels := [record["label"] for record in records if record[column]]:
                report.note(f"{column.capitalize()}: {', '.join(labels[:20])}")
    report.save(results)


if __name__ == "__main__":
    main()
