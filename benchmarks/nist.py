"""NIST's 27 nonlinear regression problems from both starts, in float64, beside SciPy.

Ours has default settings, but for the step limit. SciPy runs on its defaults, and with its
tolerances and its limit out of the way. The exit status is 1 unless every one of our fits has all
its parameters right to six digits. The files (Misra1a.dat and so on) are from NIST's Statistical
Reference Datasets.
"""

import ast
import functools
import operator
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_bp as bp
from benchmarks import harness
from benchmarks.harness import OURS, Record

PROBLEMS = (
    *("Bennett5", "BoxBOD", "Chwirut1", "Chwirut2", "DanWood", "ENSO", "Eckerle4"),
    *("Gauss1", "Gauss2", "Gauss3", "Hahn1", "Kirby2", "Lanczos1", "Lanczos2", "Lanczos3"),
    *("MGH09", "MGH10", "MGH17", "Misra1a", "Misra1b", "Misra1c", "Misra1d", "Nelson"),
    *("Rat42", "Rat43", "Roszman1", "Thurber"),
)
SOLVERS = (OURS, "scipy", "scipy-tight")
REQUIRED_DIGITS = 6
CERTIFIED_DIGITS = 11
HEADER_LINES = 60
FUNCTIONS = {"exp": jnp.exp, "sin": jnp.sin, "cos": jnp.cos, "arctan": jnp.arctan}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


class Problem(NamedTuple):
    residual: Callable[[Any, Any], Any]
    rows: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray


def evaluate(node: ast.AST, names: dict[str, Any]) -> Any:
    """Evaluates arithmetic on `names` and `FUNCTIONS`, and refuses any other syntax."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in names:
            return names[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(operand, names))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left, names), evaluate(right, names))
        case ast.Call(func=ast.Name(id=name), args=[argument], keywords=[]) if name in FUNCTIONS:
            return FUNCTIONS[name](evaluate(argument, names))
    raise ValueError(f"A model may hold only arithmetic, but has {ast.unparse(node)!r}.")


def read_problem(path: Path) -> Problem:
    text = path.read_text()
    model = re.search(r"Model:.*?\s(log\[y\]|y) += (.*?)\+ +e\s", text, re.DOTALL)
    if model is None:
        raise ValueError(f"{path} has no model of the form 'y = ... + e'.")
    formula = " ".join(model[2].replace("[", "(").replace("]", ")").split())
    tree = ast.parse(formula, mode="eval").body
    table = np.loadtxt(re.findall(r"^ +b\d += (.*)$", text, re.MULTILINE))
    rows = np.loadtxt(path, skiprows=HEADER_LINES)
    if model[1] == "log[y]":
        rows[:, 0] = np.log(rows[:, 0])

    def residual(params: Any, row: Any) -> Any:
        names = {f"b{index + 1}": value for index, value in enumerate(params)}
        return evaluate(tree, names | dict(pi=np.pi, x=row[1], x1=row[1], x2=row[-1])) - row[0]

    return Problem(residual, rows, table[:, :2].T, certified=table[:, 2], deviations=table[:, 3])


def correct_digits(found: Any, certified: np.ndarray) -> float:
    """The number of correct digits in the worst parameter."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    return float(-np.log10(np.clip(np.nan_to_num(error, nan=1), 10.0**-CERTIFIED_DIGITS, 1))) + 0.0


def _our_solver(problem: Problem, max_steps: int) -> Callable[[np.ndarray], Record]:
    loss = bp.squared_error(problem.residual)

    def solve(start: np.ndarray) -> Record:
        result = bp.fit(loss, start, problem.rows, max_steps=max_steps, progress=False)
        return {
            "digits": correct_digits(result.params, problem.certified),
            "steps": int(result.num_steps),
            "ending": bp.Status(int(result.status)).name,
        }

    return solve


def _scipy_solver(problem: Problem, **limits: Any) -> Callable[[np.ndarray], Record]:
    from scipy.optimize import least_squares

    residuals = lambda params: jax.vmap(problem.residual, (None, 0))(params, problem.rows)
    function, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def solve(start: np.ndarray) -> Record:
        # Trials far from the answer overflow, which SciPy survives.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            result = least_squares(
                lambda b: np.array(function(b)), start, lambda b: np.array(jacobian(b)), **limits
            )
        return {"digits": correct_digits(result.x, problem.certified), "steps": result.njev}

    return solve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = harness.command_line(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of .dat files")
    parser.add_argument("--tasks", nargs="+", choices=PROBLEMS, default=PROBLEMS, metavar="NAME")
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS)
    parser.add_argument("--max-steps", type=harness.positive(int), default=10_000)
    options = parser.parse_args(arguments)
    harness.require_files(parser, options.data, [f"{name}.dat" for name in options.tasks])
    harness.use_dtype("float64")
    report = harness.Report("nist", options)

    builders = {
        OURS: functools.partial(_our_solver, max_steps=options.max_steps),
        "scipy": _scipy_solver,
        "scipy-tight": functools.partial(
            _scipy_solver, ftol=1e-15, xtol=1e-15, gtol=1e-15, max_nfev=options.max_steps
        ),
    }
    fits: dict[str, dict[str, Record]] = {solver: {} for solver in options.solvers}
    for name in options.tasks:
        problem = read_problem(options.data / f"{name}.dat")
        for solver, records in fits.items():
            solve = builders[solver](problem)
            for index, start in enumerate(problem.starts):
                records[f"{name}/{index + 1}"] = harness.attempt(solve, start)

    def cells(record: Record) -> list[str]:
        ok = record["status"] == "ok"
        return [f"{record['digits']:.1f}", record["steps"]] if ok else [record["status"], ""]

    labels = list(fits[options.solvers[0]])
    report.table(
        "Correct digits in the worst parameter",
        ["problem/start", *(column for solver in fits for column in (solver, "steps"))],
        [[label, *(c for each in fits.values() for c in cells(each[label]))] for label in labels],
    )
    missed = {
        solver: [label for label in labels if records[label].get("digits", 0) < REQUIRED_DIGITS]
        for solver, records in fits.items()
    }
    for solver, records in fits.items():
        report.failures({f"{solver} on {label}": record for label, record in records.items()})
        solved = len(labels) - len(missed[solver])
        report.note(f"{solver}: {solved} of {len(labels)} to {REQUIRED_DIGITS} digits")
    report.save(fits)
    return 1 if missed.get(OURS) else 0


if __name__ == "__main__":
    sys.exit(main())
