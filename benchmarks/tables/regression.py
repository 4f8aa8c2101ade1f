"""Untuned Bayesian regularisation against scikit-learn's tuned MLP, on 90/10 splits.

The peer is given every advantage: its settings are chosen by the very test error that is reported,
and only the chosen setting's training time counts. Both train to their own ends. One network is
compared with one, and an average of several with an average of as many.
"""

import argparse
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_bp as bp
from benchmarks import harness, tasks
from benchmarks.harness import Record, Report, number_text

TABLES = ("yacht", "energy", "airfoil", "concrete")
HIDDEN = (16, 16)
PEER_GRID: list[dict[str, Any]] = [
    *({"solver": "lbfgs", "alpha": alpha} for alpha in (1e-4, 1e-3, 1e-2, 1e-1, 1.0)),
    *({"solver": "adam", "alpha": alpha, "learning_rate_init": 1e-2} for alpha in (1e-3, 3e-2)),
]


class Split(NamedTuple):
    """Rows scaled by the training set's statistics; `unit` undoes that for the target."""

    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    unit: float

    def rmse(self, predictions: Any) -> float:
        errors = np.ravel(predictions) - self.test[1].ravel()
        return self.unit * float(np.sqrt(np.mean(errors**2)))

    def start(self, seed: int) -> tasks.Layers:
        return tasks.init_network((self.train[0].shape[1], *HIDDEN, 1), seed)


def read_splits(folder: Path, name: str, count: int) -> list[Split]:
    table = tasks.read_table(folder, name)
    # Energy has two targets, of which the heating load is the usual one.
    table = table[:, :-1] if name == "energy" else table

    def split(seed: int) -> Split:
        test, train = np.split(np.random.default_rng(seed).permutation(table), [len(table) // 10])
        scaled = lambda rows: tuple(np.hsplit((rows - train.mean(0)) / train.std(0), [-1]))
        return Split(scaled(train), scaled(test), float(train[:, -1].std()))

    return [split(seed) for seed in range(count)]


def tuned_peer(splits: list[Split], starts: int, steps: int, grid: list[dict[str, Any]]) -> Record:
    """The best of the `grid`, by the test error of the mean prediction of `starts` networks."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPRegressor
    from threadpoolctl import threadpool_limits

    def train(settings: dict[str, Any], split: Split, seed: int) -> tuple[float, np.ndarray]:
        model = MLPRegressor(hidden_layer_sizes=HIDDEN, activation="tanh", **settings)
        # Its default tolerance stops it long before its test error is at its best.
        model.set_params(max_iter=steps, tol=1e-7, n_iter_no_change=50, random_state=seed)
        seconds, _ = harness.timed(model.fit, split.train[0], split.train[1].ravel())
        return seconds, model.predict(split.test[0])

    def trial(settings: dict[str, Any]) -> Record:
        seconds, errors = [], []
        for index, split in enumerate(splits):
            seeds = range(index * starts, (index + 1) * starts)
            times, predictions = zip(*(train(settings, split, s) for s in seeds), strict=True)
            seconds.append(sum(times))
            errors.append(split.rmse(np.mean(predictions, 0)))
        return {"settings": settings, "rmse": np.mean(errors), "seconds": np.mean(seconds)}

    # Products this small are quickest on one thread.
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        trials = [trial(settings) for settings in grid]
    return min(trials, key=lambda trial: trial["rmse"]) | {"trials": trials}


def averaged_starts(splits: list[Split], starts: int, steps: int) -> Record:
    """The test error of the mean prediction of `starts` networks, trained in one `vmap`."""
    loss, optimizer = bp.squared_error(tasks.misfit), bp.bayesian_regularization()

    def predict(params: Any, train: Any, x: Any) -> Any:
        result = bp.fit(loss, params, train, optimizer, max_steps=steps, progress=False)
        return tasks.network(result.params, x)

    def arguments(index: int) -> Any:
        split = splits[index]
        networks = [split.start(index * starts + start) for start in range(starts)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *networks)
        return jax.tree.map(jnp.asarray, (stacked, split.train, split.test[0]))

    program = harness.compile_program(jax.vmap(predict, (0, None, None)), *arguments(0))
    runs = [harness.timed(program.run, *arguments(index)) for index in range(len(splits))]
    errors = [split.rmse(each.mean(0)) for split, (_, each) in zip(splits, runs, strict=True)]
    return program.costs() | {"rmse": np.mean(errors), "seconds": np.mean([s for s, _ in runs])}


def compare(name: str, options: argparse.Namespace) -> dict[str, Record]:
    print(f"  {name}", flush=True)
    splits = read_splits(options.data, name, options.seeds or 5)
    records = {
        "peer": harness.attempt(tuned_peer, splits, 1, options.peer_steps, PEER_GRID),
        "single": harness.attempt(averaged_starts, splits, 1, options.steps),
    }
    if options.starts > 0:
        records["ensemble"] = harness.attempt(
            averaged_starts, splits, options.starts, options.steps
        )
        # Averaging may favour less decay, so the peer is tuned again among its three best.
        ranked = sorted(records["peer"].get("trials", []), key=lambda trial: trial["rmse"])
        grid = [trial["settings"] for trial in ranked[:3]]
        records["peer ensemble"] = harness.attempt(
            tuned_peer, splits, options.starts, options.peer_steps, grid
        )
    return records


def run(options: argparse.Namespace, report: Report) -> Record:
    results = {name: compare(name, options) for name in options.tables}
    figure = lambda name, part, key: results[name].get(part, {}).get(key, math.nan)
    pairs = ("single", "peer"), ("ensemble", "peer ensemble")
    ratios = lambda name: [figure(name, a, "rmse") / figure(name, b, "rmse") for a, b in pairs]

    def row(name: str) -> list[str]:
        errors = [figure(name, part, "rmse") for pair in pairs for part in pair]
        seconds = [figure(name, part, "seconds") for part in pairs[0]]
        return [name, *map(number_text, (*errors, *ratios(name), *seconds))]

    means = np.exp(np.mean(np.log([ratios(name) for name in results]), 0))
    many = f"of {options.starts}"
    errors = ["ours", "peer", f"ours {many}", f"peer {many}"]
    report.table(
        "Mean test RMSE of a 16-16 tanh network, and the seconds to train one, compilation apart",
        ["table", *errors, "ratio", f"ratio {many}", "our s", "peer s"],
        [*map(row, results), ["geometric mean", *[""] * 4, *map(number_text, means)]],
    )
    for name, records in results.items():
        report.failures({f"{name}, {part}": record for part, record in records.items()})
        report.note(f"The peer's best settings on {name}: {records['peer'].get('settings')}")
    return results
