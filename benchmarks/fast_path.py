"""Milliseconds for one step on equal residuals that are written in different ways."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks import harness, iteration, solvers
from benchmarks.harness import Report, number_text
from benchmarks.tasks import Task, init_network, network


def _slope(derivative: Callable, params: Any, point: Array) -> Array:
    return derivative(lambda x: network(params[0], x)[0])(point) @ point - point[0]


def _laplacian(second: Callable, params: Any, point: Array) -> Array:
    return jnp.trace(second(lambda x: network(params[0], x)[0])(point)) - point[0]


def _scaled(product: Callable, params: Any, x: Array) -> Array:
    (*hidden, last), target = params[0], jnp.sin(3 * x[0])
    for (weights, bias), gains in zip(hidden, params[1], strict=True):
        x = jnp.tanh(product(x, weights, gains) + bias)
    return network([last], x) - target


# In each set, the others are measured against the first.
SPELLINGS: dict[Callable, dict[str, Callable]] = {
    _slope: {"jacfwd": jax.jacfwd, "grad": jax.grad},
    _laplacian: {"jacfwd twice": lambda f: jax.jacfwd(jax.jacfwd(f)), "hessian": jax.hessian},
    _scaled: {
        "(x @ W) * g": lambda x, w, g: (x @ w) * g,
        "x @ (W * g)": lambda x, w, g: x @ (w * g),
        "x @ (W * g / norms)": lambda x, w, g: x @ (w * g / jnp.linalg.norm(w, axis=0)),
    },
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__, dtype="float32")
    parser.add_argument("--width", type=harness.positive(int), default=120, help="of three layers")
    parser.add_argument("--rows", type=harness.positive(int), default=1024)
    options = parser.parse_args(arguments)
    harness.use_dtype(options.dtype)
    layers = init_network((2, *[options.width] * 3, 1), 0)
    points = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (options.rows, 2)))
    report, records, rows = Report("fast_path", options), {}, []
    for residual, ways in SPELLINGS.items():
        gains = [jnp.ones(options.width)] * 3 if residual is _scaled else None
        for name, way in ways.items():
            groups = {"fit": functools.partial(residual, way)}
            task = Task(groups, {"fit": points}, (layers, gains), lambda _: jnp.nan)
            stepper = solvers.ours(task, corrections=0, initial_damping=10.0 * options.rows)
            records[name] = iteration.measure_steps(stepper, task, 1, 1.5)
            ours, first = (records[each]["milliseconds"] for each in (name, next(iter(ways))))
            rows.append([name, number_text(ours), number_text(ours / first, "x")])
    report.table("One step", ["spelling", "ms", "over the first"], rows)
    report.save(records)


if __name__ == "__main__":
    main()
