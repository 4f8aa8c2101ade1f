"""Times every optimizer, objective and model in each way of calling it, beside its nearest peer.

    python -m benchmarks.interfaces
    python -m benchmarks.interfaces --parts first-order models --sizes small

The ways are `fit`, a Python loop over one jitted step, and a Python loop with no `jit` around
`update`. A cell is the time of one step, with its ratio to the peer's: above 1, ours is slower.
`fit` is set against the peer in a bare compiled loop, so its cell includes its own bookkeeping.
Methods gain different amounts in a step: `benchmarks.scalar` and `benchmarks.race` time them to
a goal. The least-squares methods take four steps, so the millisecond that a call of `fit` costs
weighs on their small input. Everything is in float32, and compilation is reported apart.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp
from benchmarks import harness, solvers, tasks
from benchmarks.harness import Record, number_text
from benchmarks.solvers import Stepper
from benchmarks.tasks import Task
from jaxopt_bp import models

# Layer sizes and rows.
SIZES = {"small": ((2, 8, 3), 64), "large": ((8, 48, 3), 2048)}
# A sweep costs hundreds of evaluations, so these are timed on the small input alone.
SWEEPS = ("coordinate_descent", "eigenvector_descent")
RATE = 1e-4
STEPS = {"first-order": 200, "searches": 20, "least-squares": 4, "objectives": 200, "models": 200}
STEPS["features"] = 8
LOOP_STEPS = 20
EAGER_STEPS = 2  # Outside `jit`, `optax.lbfgs` compiles its loops again in every update.
SECONDS = 0.1


class Entry(NamedTuple):
    """One of our calls, and the name and steps of the peer that does the same job."""

    loss: Callable[..., jax.Array]
    params: Any
    data: Any
    optimizer: optax.GradientTransformation
    peer_name: str
    peer: Callable[[], Stepper]
    bounds: Any = None


def _methods(task: Task, methods: dict[str, tuple[Any, str, Any]]) -> dict[str, Entry]:
    """Both sides take the same plain loss, so that only the optimizers differ."""
    peer = lambda optimizer: lambda: solvers.optax_stepper(task.loss, optimizer)
    return {
        name: Entry(task.loss, task.params, task.data, ours, peer_name, peer(theirs))
        for name, (ours, peer_name, theirs) in methods.items()
    }


def first_order(task: Task) -> dict[str, Entry]:
    heavy_ball, adam = optax.sgd(RATE / 5, 0.8), optax.adam(RATE)
    methods = {
        "steepest_descent": (bp.steepest_descent(RATE), "sgd", optax.sgd(RATE)),
        "momentum": (bp.momentum(RATE), "sgd, momentum", heavy_ball),
        "variable_learning_rate": (bp.variable_learning_rate(RATE), "adam", adam),
        "quickprop": (bp.quickprop(RATE / 10), "adam", adam),
    }
    return _methods(task, methods)


def searches(task: Task) -> dict[str, Entry]:
    wolfe = bp.scale_by_wolfe_linesearch(curv_rtol=0.9, first_trial="one")
    ours = {
        "conjugate_gradient": bp.conjugate_gradient(),
        "scaled_conjugate_gradient": bp.scaled_conjugate_gradient(),
        "newton": bp.newton(),
        "bfgs": bp.bfgs(),
        "lbfgs, wolfe search": optax.lbfgs(linesearch=wolfe),
        "lbfgs, exact search": optax.lbfgs(linesearch=bp.scale_by_exact_linesearch()),
        "lbfgs, golden section": optax.lbfgs(linesearch=bp.scale_by_golden_section()),
        "coordinate_descent": bp.coordinate_descent(),
        "eigenvector_descent": bp.eigenvector_descent(),
    }
    return _methods(task, {name: (each, "lbfgs", optax.lbfgs()) for name, each in ours.items()})


def least_squares(task: Task) -> dict[str, Entry]:
    ours = {
        "levenberg_marquardt": bp.levenberg_marquardt(),
        "gauss_newton": bp.gauss_newton(),
        "bayesian_regularization": bp.bayesian_regularization(),
    }
    problem = bp.squared_error(task.groups), task.params, task.data
    peer = functools.partial(solvers.nlls_gram, task)
    return {name: Entry(*problem, each, "nlls-gram", peer) for name, each in ours.items()}


def _reweighted(params: Any, row: Any) -> jax.Array:
    residuals = tasks.misfit(params, row)
    return residuals * jax.lax.stop_gradient((1 + residuals**2) ** -0.25)


def features(task: Task) -> dict[str, Entry]:
    """Each beside the same optimizer on plain squares, without bounds."""
    outputs, squares = (
        lambda params, row: tasks.network(params, row[0]),
        bp.squared_error(tasks.misfit),
    )
    separable = bp.convex_loss(outputs, lambda z, row: jnp.sum(jnp.cosh(z - row[1])))
    coupled = bp.convex_loss(outputs, lambda z, row: jnp.sqrt(1 + jnp.sum((z - row[1]) ** 2)))
    lm, bfgs = ("LM", bp.levenberg_marquardt()), ("bfgs", bp.bfgs())
    cases = {
        "separable convex_loss": (lm, separable, None),
        "coupled convex_loss": (lm, coupled, None),
        "LM, held weights": (lm, bp.squared_error(_reweighted), None),
        "LM, bounds": (lm, squares, (-2, 2)),
        "bfgs, held weights": (bfgs, bp.squared_error(_reweighted), None),
        "bfgs, bounds": (bfgs, squares, (-2, 2)),
    }
    peer = lambda optimizer: lambda: solvers.optax_stepper(squares, optimizer)
    params = jax.tree.map(lambda leaf: leaf.clip(-2, 2), task.params)
    return {
        name: Entry(loss, params, task.data["fit"], method, who, peer(method), bounds)
        for name, ((who, method), loss, bounds) in cases.items()
    }


def _by_hand(ours: Any, params: Any, data: Any, name: str, theirs: Callable) -> Entry:
    """Both sides take the same optimizer, so that only the losses differ."""
    sgd = optax.sgd(RATE)
    return Entry(ours, params, data, sgd, name, lambda: solvers.optax_stepper(theirs, sgd))


def _summed(criterion: Callable, predict: Callable) -> Callable[[Any, Any], jax.Array]:
    return lambda params, data: jnp.sum(criterion(predict(params, data[0]), data[1]))


def objectives(task: Task) -> dict[str, Entry]:
    x, y = data = task.data["fit"]
    softmax = optax.softmax_cross_entropy_with_integer_labels
    huber = lambda predicted, target: 2 * optax.huber_loss(predicted, target)
    cases = {
        "squared_error": (bp.squared_error(tasks.misfit), data, optax.squared_error),
        "robust_error": (bp.robust_error(tasks.misfit), data, huber),
        "cross_entropy": (bp.cross_entropy(tasks.network), (x, y.argmax(1)), softmax),
    }
    return {
        name: _by_hand(loss, task.params, rows, "optax's loss", _summed(theirs, tasks.network))
        for name, (loss, rows, theirs) in cases.items()
    }


def model_entries(task: Task) -> dict[str, Entry]:
    x, y = data = task.data["fit"]
    sizes, key = [x.shape[1], *(len(bias) for _, bias in task.params)], jax.random.key(0)
    levels = [[(depth, unit) for unit in range(size)] for depth, size in enumerate(sizes)]
    parents = {unit: below for below, level in itertools.pairwise(levels) for unit in level}
    net, graph = models.LayeredNetwork(sizes), models.SigmoidGraph(levels[0], parents)
    linear = models.LogLinear(sizes[-1])

    def layered(params: Any, x: jax.Array) -> jax.Array:
        return tasks.network([(layer["w"], layer["b"]) for layer in params], x)

    def dense_graph(params: Any, x: jax.Array) -> jax.Array:
        weights, biases = params["w"], params["b"]
        for inputs, units in itertools.pairwise(sizes):
            (w, weights), (b, biases) = (
                jnp.split(weights, [inputs * units]),
                jnp.split(biases, [units]),
            )
            x = jax.nn.sigmoid(x @ w.reshape(units, inputs).T + b)
        return x

    squares = functools.partial(_summed, optax.squared_error)
    softmax = _summed(optax.softmax_cross_entropy_with_integer_labels, lambda w, x: x @ w.T)
    likelihood = lambda weights, data: -linear.log_likelihood(weights, *data)
    cases = {
        "LayeredNetwork": (squares(net), net.init_uniform(key), data, squares(layered)),
        "SigmoidGraph": (squares(graph), graph.init(key), data, squares(dense_graph)),
        "LogLinear": (likelihood, linear.init(x), (x, y.argmax(1)), softmax),
    }
    return {name: _by_hand(*case[:3], "plain JAX", case[3]) for name, case in cases.items()}


PARTS = {
    "first-order": first_order,
    "searches": searches,
    "least-squares": least_squares,
    "features": features,
    "objectives": objectives,
    "models": model_entries,
}


def _cost(run: Callable[[], Any], steps: Callable[[Any], int]) -> Record:
    """The first call compiles, and the later ones give the time of a step."""
    first, _ = harness.timed(run)
    seconds, result = harness.median_seconds(run, budget=SECONDS)
    return {"step_seconds": seconds / steps(result), "compile_seconds": max(first - seconds, 0)}


def _python_loop(stepper: Stepper, step: Callable, entry: Entry, steps: int) -> Record:
    start = entry.params, stepper.init(entry.params, entry.data)
    run = lambda: functools.reduce(lambda carry, _: step(*carry, entry.data), range(steps), start)
    return _cost(run, lambda _: steps)


def _compiled_loop(stepper: Stepper, entry: Entry, steps: int) -> Record:
    @jax.jit
    def run(params: Any, data: Any) -> Any:
        start = params, stepper.init(params, data)
        return jax.lax.fori_loop(0, steps, lambda _, carry: stepper.step(*carry, data), start)

    return _cost(lambda: run(entry.params, entry.data), lambda _: steps)


def _fit(entry: Entry, steps: int) -> Record:
    run = lambda: bp.fit(*entry[:4], bounds=entry.bounds, max_steps=steps, progress=False)
    return _cost(run, lambda result: max(int(result.num_steps), 1))


def _loops(stepper: Stepper, entry: Entry, steps: int) -> Record:
    return {
        "jit": _python_loop(stepper, jax.jit(stepper.step), entry, min(steps, LOOP_STEPS)),
        "eager": _python_loop(stepper, stepper.step, entry, EAGER_STEPS),
    }


def measure_ours(entry: Entry, steps: int) -> Record:
    bounds = {} if entry.bounds is None else {"bounds": entry.bounds}
    stepper = solvers.optax_stepper(entry.loss, entry.optimizer, **bounds)
    return {"fit": _fit(entry, steps)} | _loops(stepper, entry, steps)


def measure_peer(entry: Entry, steps: int) -> Record:
    stepper = entry.peer()
    with harness.precision_of(entry.peer_name):
        return {"fit": _compiled_loop(stepper, entry, steps)} | _loops(stepper, entry, steps)


def measure_part(part: str, size: str) -> dict[str, Record]:
    entries, results = PARTS[part](tasks.ridges(*SIZES[size])), {}
    peers: dict[str, Record] = {}
    for name, entry in entries.items():
        if name in SWEEPS and size != "small":
            continue
        # Optimizers may share a peer. Each loss has its own.
        shared = name if part in ("objectives", "models") else entry.peer_name
        if shared not in peers:
            peers[shared] = harness.attempt(measure_peer, entry, STEPS[part])
        ours = harness.attempt(measure_ours, entry, STEPS[part])
        results[name] = {"ours": ours, "peer": peers[shared], "peer_name": entry.peer_name}
    return results


def _row(name: str, result: Record) -> list[str]:
    def cell(way: str, figure: str, scale: float) -> str:
        ours, peer = (result[who].get(way, {}).get(figure, np.inf) for who in ("ours", "peer"))
        ratio = number_text(ours / peer, "x") if 0 < peer < np.inf else "-"
        return f"{number_text(scale * ours)} ({ratio})"

    steps = [cell(way, "step_seconds", 1e6) for way in ("fit", "jit", "eager")]
    compiles = [cell(way, "compile_seconds", 1) for way in ("fit", "jit")]
    return [name, result["peer_name"], *steps, *compiles]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args(arguments)
    harness.use_dtype("float32")
    report, saved = harness.Report("interfaces", options), {}
    header = ["", "peer", "fit µs", "jit µs", "eager µs", "fit compile s", "jit compile s"]
    for part, size in itertools.product(options.parts, options.sizes):
        results = saved[f"{part}, {size}"] = measure_part(part, size)
        layers, rows = SIZES[size]
        title = f"{part}, {size}: {'-'.join(map(str, layers))} on {rows:,} rows"
        report.table(title, header, itertools.starmap(_row, results.items()))
        for name, result in results.items():
            report.failures({name: result["ours"], result["peer_name"]: result["peer"]})
    report.save(saved)


if __name__ == "__main__":
    main()
