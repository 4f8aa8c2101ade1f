"""Measures `bp.convex_loss`: regressions against statsmodels, and networks against other methods.

    python -m benchmarks.likelihoods
    python -m benchmarks.likelihoods --parts networks --dtype float32

On a network each peer runs for the budget. The one that ends lowest is the best, and LM is timed
to its final training loss. Both times leave out compilation, which is reported apart.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp
from benchmarks import harness, solvers
from benchmarks.harness import OURS, Record, Trace, number_text
from benchmarks.tasks import Layers, init_network, network

LOSSES: dict[str, Callable[[Any, Any], jax.Array]] = {
    "Poisson": lambda z, row: jnp.exp(z) - row[1] * z,
    "Gamma": lambda z, row: row[1] * jnp.exp(-z) + z,
    "logistic": lambda z, row: optax.sigmoid_binary_cross_entropy(z, row[1]),
}
# Rows, columns, the intercept, and the decades over which the columns' units are spread.
REGRESSIONS = (
    (500, 2, 0, 0),
    (5000, 10, 0, 0),
    (5000, 10, 6, 0),
    (5000, 10, 2, 3),
    (20000, 60, -2, 1),
)
PEERS = {"lbfgs-30": solvers.lbfgs, "bfgs": solvers.bfgs, "adam": solvers.adam}


def regression_data(family: str, shape: tuple, seed: int) -> tuple[np.ndarray, np.ndarray]:
    (rows, columns, intercept, decades), rng = shape, np.random.default_rng(seed)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, columns - 1))]
    z = intercept + x[:, 1:] @ rng.normal(size=columns - 1) / columns**0.5
    x[:, 1:] *= 10 ** rng.uniform(-decades, decades, columns - 1)
    if family == "logistic":
        return x, 1.0 * (rng.logistic(size=rows) < z - intercept / 2)
    return x, 1.0 * rng.poisson(np.exp(z)) if family == "Poisson" else rng.gamma(2, np.exp(z) / 2)


def reference(family: str, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Statsmodels' optimum, and its errors from the observed information at unit dispersion."""
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM

    kinds = {"Poisson": families.Poisson(), "logistic": families.Binomial()}
    model = GLM(y, x, kinds.get(family) or families.Gamma(families.links.Log()))
    params = model.fit(tol=1e-13, tol_criterion="params", scale=1.0).params
    return params, np.sqrt(np.diag(np.linalg.inv(-model.hessian(params, scale=1.0, observed=True))))


def regressions(report: harness.Report, options: argparse.Namespace) -> Record:
    results, close = {}, 1e-8 if options.dtype == "float64" else 1e-4
    for (family, loss_fn), shape in itertools.product(LOSSES.items(), REGRESSIONS):
        loss, found = bp.convex_loss(lambda p, row: row[0] @ p, loss_fn), []
        for seed in range(options.seeds):
            data = regression_data(family, shape, seed)
            params, errors = reference(family, *data)
            result = bp.fit(loss, jnp.zeros(shape[1]), data, record_params=True)
            # Each coefficient is measured by its effect on the linear predictor.
            effects = np.abs(result.history.params - params) * np.sqrt(np.mean(data[0] ** 2, 0))
            distances = effects.max(1)[: result.num_steps + 1]
            ours = bp.uncertainty(loss, result.params, data).standard_errors
            steps = min(np.flatnonzero(distances <= close), default=np.inf)
            found.append(
                [steps, distances[-1], np.abs(ours / errors - 1).max(), not result.success]
            )
        results[f"{family} {shape}"] = np.max(found, 0)
    rows = [[name, *(f"{x:.2g}" for x in row)] for name, row in results.items()]
    header = ["regression", f"steps to {close:g}", "last distance", "errors off by", "failed"]
    report.table(f"The worst of {options.seeds} seeds, from zeros", header, rows)
    return results


class Problem(NamedTuple):
    outputs_fn: Callable[[Layers, Any], Any]
    loss_fn: Callable[[Any, Any], jax.Array]
    params: Layers
    data: Any

    def loss(self, params: Layers, data: Any) -> jax.Array:
        """What the peers get: the same sum in plain JAX."""
        one = lambda row: self.loss_fn(self.outputs_fn(params, row), row)
        return jnp.sum(jax.vmap(one)(data))


def _field_and_slopes(layers: Layers, row: Any) -> Any:
    u = lambda x: 16 * jnp.prod(x * (1 - x)) * network(layers, x)[0]
    return u(row[0]), jax.jacfwd(u)(row[0])


def _energy(outputs: Any, row: Any) -> jax.Array:
    (u, slopes), (_, source, weight) = outputs, row
    return weight * (slopes @ slopes / 2 - source * u)


def deep_ritz(seed: int) -> Problem:
    """Poisson's equation on the unit square by its energy, on Gauss-Legendre points."""
    nodes, weights = np.polynomial.legendre.leggauss(40)
    points = np.dstack(np.meshgrid(nodes, nodes)).reshape(-1, 2) / 2 + 0.5
    source = 5 * np.pi**2 * np.sin(np.pi * points * [1, 2]).prod(1)
    data = points, source, np.outer(weights, weights).ravel() / 4
    return Problem(_field_and_slopes, _energy, init_network((2, 16, 16, 1), seed), data)


def _first_output(layers: Layers, row: Any) -> jax.Array:
    return network(layers, row[0])[0]


def poisson_counts(seed: int) -> Problem:
    """An image of a few hundred photons a pixel."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (4096, 2))
    counts = rng.poisson(np.exp(5 + 2 * np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1])))
    params = init_network((2, 16, 16, 1), seed)
    return Problem(_first_output, LOSSES["Poisson"], params, (x, 1.0 * counts))


def _all_outputs(layers: Layers, row: Any) -> jax.Array:
    return network(layers, row[0])


def _gaussian(outputs: jax.Array, row: Any) -> jax.Array:
    mean, log_variance = outputs
    return (log_variance + (row[1] - mean) ** 2 * jnp.exp(-log_variance)) / 2


def learnt_variance(seed: int) -> Problem:
    """A surface whose noise grows from 0.007 to 0.4 along it."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (4096, 2))
    noise = np.exp(-3 + x.sum(1)) * rng.normal(size=len(x))
    y = np.sin(3 * x[:, 0]) * np.cos(2 * x[:, 1]) + noise
    return Problem(_all_outputs, _gaussian, init_network((2, 16, 16, 2), seed), (x, y))


NETWORKS = {each.__name__: each for each in (deep_ritz, poisson_counts, learnt_variance)}


def race(name: str, options: argparse.Namespace) -> list[Record]:
    drawn = [NETWORKS[name](seed) for seed in range(options.seeds)]
    drawn = [each._replace(data=jax.tree.map(jnp.asarray, each.data)) for each in drawn]
    first: Any = drawn[0]
    with harness.precision_of("peer"):
        runners = {
            who: solvers.compile_runner(build(first), first.params, first.data)
            for who, build in PEERS.items()
        }
    ours, loss = solvers.fit_runner(first, bp.convex_loss(*first[:2])), jax.jit(first.loss)
    records = []
    for problem in drawn:
        score = functools.partial(loss, data=problem.data)
        traces = {who: Trace(score, options.seconds) for who in runners}
        for who, runner in runners.items():
            runner.run(problem.params, problem.data, traces[who])
        best = min(traces, key=lambda who: traces[who].best())
        mark = traces[best].best()
        own = Trace(score, options.seconds, goal=mark)
        ours.run(problem.params, problem.data, own)
        seconds = {best: traces[best].seconds_to(mark), OURS: own.seconds_to(mark)}
        compiles = [each.costs["compile_seconds"] for each in (runners[best], ours)]
        records.append(
            {"seconds": seconds, "losses": [mark, own.best()], "compile_seconds": compiles}
        )
    return records


def networks(report: harness.Report, options: argparse.Namespace) -> Record:
    results, rows = {name: race(name, options) for name in options.networks}, []
    for name, records in results.items():
        for record in records:
            (peer, theirs), (_, ours) = record["seconds"].items()
            figures = map(number_text, (theirs, ours, *record["compile_seconds"]))
            rows.append([name, peer, *figures, *(f"{x:.12g}" for x in record["losses"])])
        ratios = (np.divide(*record["seconds"].values()) for record in records)
        rows.append([f"{name}: sooner, median", number_text(statistics.median(ratios), "x")])
    header = ["seed by seed", "best peer", "its s", "LM s", "its compile", "LM compile"]
    report.table("Seconds to the peer's final loss", [*header, "its loss", "LM loss"], rows)
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    parts = {"regressions": regressions, "networks": networks}
    parser = harness.command_line(__doc__, dtype="float64")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seeds", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=5.0, help="for one run")
    options = parser.parse_args(arguments)
    harness.use_dtype(options.dtype)
    report = harness.Report(f"likelihoods_{options.dtype}", options)
    report.save({part: parts[part](report, options) for part in options.parts})


if __name__ == "__main__":
    main()
