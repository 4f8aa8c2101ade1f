"""Whether standard errors are right, and whether bounded fits find their minimum.

`certified` compares with NIST's standard deviations. `coverage` counts how often a 95% interval
holds the truth. `boxes` fits NIST's problems inside random bounds, beside SciPy's `least_squares`.
"""

import argparse
import collections
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, stats

import jaxopt_bp as bp
from benchmarks import curves, harness, nist, units
from benchmarks.harness import Record, Report

COLUMNS = ("fits", "lowest", "SciPy lowest", "false successes", "false failures", "steps")
# Its certified residuals are the rounding of its data, which float64 does not resolve.
_EXACT = "Lanczos1"


def certified(folder: Path, report: Report) -> Record:
    digits = {}
    for name in sorted(set(nist.PROBLEMS) - {_EXACT}):
        problem = nist.read_problem(folder / f"{name}.dat")
        loss = bp.squared_error(problem.residual)
        params = bp.fit(loss, problem.starts[1], problem.rows, max_steps=10_000).params
        errors = bp.uncertainty(loss, params, problem.rows).standard_errors
        digits[name] = nist.correct_digits(errors, problem.deviations)
    worst = min(digits, key=lambda name: digits[name])
    count = sum(each >= 4 for each in digits.values())
    report.note(f"{count} of {len(digits)} to four digits; {worst} has {digits[worst]:.1f}.")
    return digits


def coverage(name: str, count: int = 2000) -> np.ndarray:
    """For each parameter, the share of `count` float32 fits whose 95% interval holds the truth."""
    family, rng = curves.FAMILIES[name], np.random.default_rng(0)
    x, truth = np.linspace(*family.span, 30, dtype=np.float32), np.float32(family.truth)
    y = family.model(np, x, *truth)
    ys = np.float32(y + 0.02 * np.ptp(y) * rng.normal(size=(count, len(x))))

    def distances(y: jax.Array) -> jax.Array:
        params = bp.fit(curves.LOSSES[name], 1.1 * truth, (x, y), max_steps=100).params
        errors = bp.uncertainty(curves.LOSSES[name], params, (x, y)).standard_errors
        return jnp.abs(params - truth) / errors

    quantile = stats.t.ppf(0.975, len(x) - len(truth))
    return np.mean(np.asarray(jax.jit(jax.vmap(distances))(ys)) <= quantile, 0)


def random_boxes(number: int, problem: nist.Problem, count: int) -> Iterator[np.ndarray]:
    """Lower bounds, upper ones and a start. About a third of the parameters have one in the way."""
    rng, best = np.random.default_rng(number), problem.certified
    for index in range(count):
        start = problem.starts[index % 2]
        margins = np.abs(best) * rng.uniform(0.05, 1, (2, len(best)))
        low, high = np.minimum(start, best) - margins[0], np.maximum(start, best) + margins[1]
        wall = best + rng.uniform(0.02, 0.9, len(best)) * (start - best)
        blocks = (rng.random(len(best)) < 0.25) | (np.arange(len(best)) == index % len(best))
        low, high = (
            np.where(blocks & (start > best), wall, low),
            np.where(blocks & (start < best), wall, high),
        )
        yield np.stack([low, high, start])


def box_records(folder: Path, count: int, dtype: str, optimizer: Any = None) -> Iterator[Record]:
    for number, name in enumerate(sorted(nist.PROBLEMS)):
        problem = nist.read_problem(folder / f"{name}.dat")
        loss, reference = bp.squared_error(problem.residual), units.Reference(problem, dtype)
        for index, box in enumerate(random_boxes(number, problem, count)):
            *bounds, start = box.astype(dtype)
            result = bp.fit(loss, start, problem.rows.astype(dtype), optimizer, bounds=bounds)
            found, bounds = np.asarray(result.params, float), np.float64(bounds)
            ours, theirs, polished = (
                reference.loss(each)
                for each in (found, *(_scipy(reference, x, bounds) for x in (start, found)))
            )
            is_lowest = reference.is_near(ours, theirs)
            yield {
                "label": f"{name}/{index}",
                "fits": 1,
                "lowest": is_lowest,
                "SciPy lowest": reference.is_near(theirs, ours),
                "false successes": bool(result.success) and reference.is_far(ours, polished),
                "false failures": is_lowest and not result.success,
                "steps": int(result.num_steps),
            }


def _scipy(reference: units.Reference, start: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    functions = (
        lambda x: np.array(reference.residuals(x)),
        lambda x: np.array(reference.jacobian(x)),
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"jac": functions[1], "bounds": bounds, "x_scale": "jac"} | units.TIGHT
        return optimize.least_squares(functions[0], np.float64(start), **options).x


def boxes(options: argparse.Namespace, report: Report) -> Record:
    results, rows = {}, []
    for dtype in options.dtypes:
        results[dtype] = records = list(box_records(options.data, options.boxes, dtype))
        sums = sum(
            (collections.Counter({c: int(r[c]) for c in COLUMNS}) for r in records),
            collections.Counter(),
        )
        rows.append([dtype, *(sums[column] for column in COLUMNS)])
        for title, is_listed in {
            "Above SciPy": lambda r: not r["lowest"],
            "False": lambda r: r["false successes"] or r["false failures"],
        }.items():
            if labels := [record["label"] for record in records if is_listed(record)]:
                report.note(f"{title} in {dtype}: {', '.join(labels[:20])}")
    report.table("Random boxes", ["", *COLUMNS], rows)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parser, parts = harness.command_line(__doc__), ["certified", "coverage", "boxes"]
    parser.add_argument("--data", type=Path, help="the folder of NIST's .dat files")
    parser.add_argument("--tasks", nargs="+", choices=parts, default=parts)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"], help="for boxes")
    parser.add_argument("--boxes", type=harness.positive(int), default=10, help="for each problem")
    options = parser.parse_args(arguments)
    if options.tasks != ["coverage"]:
        harness.require_files(parser, options.data, [f"{name}.dat" for name in nist.PROBLEMS])
    harness.use_dtype("float64")
    report, results = Report("error_bars", options), {}
    if "certified" in options.tasks:
        results["certified"] = certified(options.data, report)
    if "coverage" in options.tasks:
        results["coverage"] = shares = {
            name: coverage(name) for name in ("decay", "gaussian", "hill")
        }
        rows = [[name, " ".join(f"{x:.1%}" for x in each)] for name, each in shares.items()]
        report.table("95% intervals on 2,000 data sets", ["curve", "coverage by parameter"], rows)
    if "boxes" in options.tasks:
        results["boxes"] = boxes(options, report)
    report.save(results)


if __name__ == "__main__":
    main()
