"""Training on real and noisy data, beside peers that are tuned while ours is not.

regression:  Bayesian regularisation against scikit-learn's MLP, on four tables from the UCI
             repository (CC BY 4.0), as NAME.csv with a header row in the --data folder
logistic:    cross_entropy on a linear model against scikit-learn's logistic regression
digits:      a classifier on scikit-learn's digits against Adam
robust:      robust_error with 10% outliers against SciPy
minibatch:   minibatch Levenberg-Marquardt on 200,000 rows against Adam
"""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness
from benchmarks.tables import against_adam, known_optima, regression

PARTS = {
    "regression": regression.run,
    "logistic": known_optima.logistic,
    "digits": against_adam.digits,
    "robust": known_optima.robust,
    "minibatch": against_adam.minibatch,
}


def main(arguments: Sequence[str] | None = None) -> None:
    count = harness.positive(int)
    parser = harness.command_line(__doc__, dtype="float32")
    parser.add_argument("--tasks", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=count, help="default: 5 splits of a table, else 3")
    tables = parser.add_argument_group("regression")
    tables.add_argument("--data", type=Path, help="the folder of tables")
    tables.add_argument("--tables", nargs="+", choices=regression.TABLES, default=regression.TABLES)
    tables.add_argument("--steps", type=count, default=100, help="our step limit")
    tables.add_argument("--starts", type=int, default=8, help="in the ensemble; 0 leaves it out")
    tables.add_argument("--peer-steps", type=count, default=2000, help="scikit-learn's max_iter")
    adam = parser.add_argument_group("digits and minibatch")
    adam.add_argument("--seconds", type=harness.positive(float), default=5.0, help="our budget")
    adam.add_argument("--epochs", type=count, help="Adam's; default: 60 on digits, else 30")
    adam.add_argument("--batch-sizes", nargs="+", type=count, help="ours")
    adam.add_argument("--rows", type=count, default=200_000, help="for minibatch")
    options = parser.parse_args(arguments)
    if "regression" in options.tasks:
        harness.require_files(parser, options.data, [f"{name}.csv" for name in options.tables])
    for name in options.tasks:
        # Agreement on an optimum is a question for float64.
        harness.use_dtype("float64" if name in ("logistic", "robust") else options.dtype)
        report = harness.Report(f"tables_{name}", options)
        report.save(PARTS[name](options, report))


if __name__ == "__main__":
    main()
