"""Losses other than squared error, against the optimum that an established solver finds."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_bp as bp
from benchmarks import harness
from benchmarks.harness import Record, Report

LOGISTIC_STEPS = 30
ROBUST_SCALE = 0.1


def _report(report: Report, title: str, records: dict[str, Record]) -> Record:
    report.table(
        title,
        ["case", "largest difference", "our steps", "the peer's steps"],
        [
            [name, f"{record['difference']:.1e}", record["steps"], record["peer_steps"]]
            for name, record in harness.succeeded(records).items()
        ],
    )
    report.failures(records)
    return records


def _logistic(name: str) -> Record:
    from sklearn import datasets, linear_model, preprocessing

    x, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = preprocessing.scale(x)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12)
    peer.fit(x, labels)

    # By default scikit-learn adds ‖W‖²/2 to the summed loss, and spares the biases.
    loss = bp.cross_entropy(lambda params, x: params[0] @ x + params[1], weight_decay=(0.5, 0.0))
    start = jnp.zeros(peer.coef_.shape), jnp.zeros(len(peer.coef_))
    result = bp.fit(loss, start, (x, labels), max_steps=LOGISTIC_STEPS, progress=False)
    weights, biases = map(np.asarray, result.params)
    # Adding one number to every bias changes nothing.
    bias_gap = biases - peer.intercept_
    gaps = np.append(weights - peer.coef_, bias_gap - bias_gap.mean())
    return {
        "difference": np.abs(gaps).max(),
        "steps": int(result.num_steps),
        "peer_steps": int(peer.n_iter_[0]),
    }


def logistic(_: argparse.Namespace, report: Report) -> Record:
    records = {name: harness.attempt(_logistic, name) for name in ("iris", "wine", "digits")}
    return _report(report, "Weights against scikit-learn's logistic regression", records)


def _ringing(params: Any, time: Any) -> Any:
    amplitude, decay, frequency, offset = params
    return amplitude * jnp.exp(-decay * time) * jnp.sin(frequency * time) + offset


def _robust(kind: str, seeds: int) -> Record:
    from scipy.optimize import least_squares

    residual = lambda params, example: _ringing(params, example[0]) - example[1]
    loss, jacobian = bp.robust_error(residual, kind, ROBUST_SCALE), jax.jit(jax.jacfwd(residual))
    time, start = np.linspace(0, 10, 400), np.array([1.0, 0.1, 1.9, 0.0])

    def one(seed: int) -> tuple[float, int, int]:
        rng = np.random.default_rng(seed)
        y = np.array(_ringing((2.0, 0.3, 2.0, 0.5), time)) + 0.05 * rng.normal(size=time.size)
        y[rng.choice(y.size, y.size // 10, replace=False)] += rng.uniform(1, 5, y.size // 10)
        peer = least_squares(
            lambda params: np.array(residual(params, (time, y))),
            start,
            lambda params: np.array(jacobian(params, (time, y))),
            loss=kind,
            f_scale=ROBUST_SCALE,
            **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
        )
        result = bp.fit(loss, start, (time, y), progress=False)
        return np.abs(np.asarray(result.params) - peer.x).max(), int(result.num_steps), peer.njev

    differences, steps, peer_steps = zip(*map(one, range(seeds)), strict=True)
    return {"difference": np.max(differences), "steps": max(steps), "peer_steps": max(peer_steps)}


def robust(options: argparse.Namespace, report: Report) -> Record:
    kinds = ("huber", "soft_l1", "cauchy")
    records = {kind: harness.attempt(_robust, kind, options.seeds or 3) for kind in kinds}
    title = "A damped sine with 10% outliers: parameters against SciPy's, worst over the seeds"
    return _report(report, title, records)
