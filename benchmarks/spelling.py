"""What a problem's spelling costs: many leaves, many groups, or a wide evaluation.

Each case is the first call of `fit` beside that of a jitted Adam loop, for five steps. Each has a
process of its own, since a process's peak memory never falls.
"""

import concurrent.futures
import functools
import multiprocessing
import resource
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp
from benchmarks import harness
from benchmarks.harness import Record, Report, number_text, size_text

STEPS, MEMORY_LIMIT = 5, 2**26


class Case(NamedTuple):
    residuals: dict[str, Callable[..., jax.Array]]
    params: Any
    data: dict[str, Any]


def leaves(count: int) -> Case:
    """A linear model with a leaf for each coefficient."""
    table = np.random.default_rng(0).normal(size=(2 * count, count)).astype("f4")
    residual = lambda p, row: jnp.stack(p) @ row[0] - row[1]
    params = [jnp.array(0.1) for _ in range(count)]
    return Case({"all": residual}, params, {"all": (table, table.sum(1))})


def groups(residual: Callable[..., jax.Array], params: Any, count: int, growth: int) -> Case:
    """Group i has 20 + i·growth rows. XLA shares kernels among those of one length."""
    times = {f"g{i}": np.linspace(0, 4, 20 + i * growth, dtype="f4") for i in range(count)}
    residuals = {name: functools.partial(residual, i) for i, name in enumerate(times)}
    return Case(residuals, params, {name: (t, np.exp(-0.7 * t)) for name, t in times.items()})


def curves(count: int, growth: int = 1) -> Case:
    """Decays with one rate, and a size for each."""
    residual = lambda i, p, row: p["size"][i] * jnp.exp(-p["rate"] * row[0]) - row[1]
    return groups(residual, {"rate": jnp.array(1.0), "size": jnp.full(count, 2.0)}, count, growth)


def networks(count: int) -> Case:
    net = bp.models.LayeredNetwork([1, 16, 16, 1])
    residual = lambda i, p, row: (2 + i) * net(p, row[0])[0] - row[1]
    return groups(residual, net.init(jax.random.key(0)), count, 1)


def formulas(count: int) -> Case:
    """No two groups have the same code."""
    residual = lambda i, p, row: p[i] * jnp.exp(-p[-1] * row[0]) + jnp.cos(row[0]) ** i - row[1]
    return groups(residual, jnp.ones(count + 1), count, 1)


def wide(rows: int) -> Case:
    """A layer of 4,000 units, of which `fit` only evaluates the start."""
    net, xs = bp.models.LayeredNetwork([1, 4000, 1]), np.linspace(-1, 1, rows, dtype="f4")
    residual = lambda p, x: net(p, x)[0] - x
    return Case({"all": residual}, net.init(jax.random.key(0)), {"all": xs})


CASES: dict[str, tuple[Callable[[int], Case], int]] = {
    "leaves": (leaves, 1000),
    "curves": (curves, 50),
    "equal-curves": (functools.partial(curves, growth=0), 50),
    "networks": (networks, 50),
    "formulas": (formulas, 50),
    "wide": (wide, 60_000),
}


def _adam(case: Case) -> Callable[..., Any]:
    optimizer = optax.adam(1e-2)

    def loss(params: Any, data: dict[str, Any]) -> Any:
        rows = (jax.vmap(f, (None, 0))(params, data[name]) for name, f in case.residuals.items())
        return sum(jnp.sum(each**2) for each in rows)

    def run(params: Any, data: dict[str, Any]) -> Any:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            updates, state = optimizer.update(jax.grad(loss)(carry[0], data), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), length=STEPS)[0][0]

    return jax.jit(run)


def _ours(case: Case, name: str) -> Callable[..., Any]:
    loss = bp.squared_error(case.residuals)
    optimizer = bp.levenberg_marquardt(memory_limit=MEMORY_LIMIT if name == "wide" else None)
    steps = 0 if name == "wide" else STEPS
    return lambda params, data: bp.fit(loss, params, data, optimizer, max_steps=steps).loss


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def measure(name: str, size: int, is_ours: bool) -> Record:
    case = CASES[name][0](size)
    run, before = _ours(case, name) if is_ours else _adam(case), _peak_bytes()
    seconds, _ = harness.timed(run, case.params, case.data)
    peak = _peak_bytes()
    counted = harness.compile_program(run, case.params, case.data).working_bytes
    return {"seconds": seconds, "peak": peak, "growth": peak - before, "counted": counted}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = harness.command_line(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--size", type=harness.positive(int), help="leaves, groups or rows")
    options = parser.parse_args(arguments)
    report, records, rows = Report("spelling", options), {}, []
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for name in options.tasks:
            size = options.size or CASES[name][1]
            ours, adam = (pool.submit(measure, name, size, each).result() for each in (True, False))
            records[name] = {"fit": ours, "adam": adam}
            seconds = ours["seconds"], adam["seconds"], ours["seconds"] / adam["seconds"]
            sizes = ours["peak"], ours["growth"], ours["counted"], adam["peak"]
            rows.append([name, f"{size:,}", *map(number_text, seconds), *map(size_text, sizes)])
    header = ["fit s", "Adam s", "ratio", "peak", "its growth", "compiler's count", "Adam's peak"]
    report.table("The first call, in float32", ["case", "size", *header], rows)
    report.save(records)


if __name__ == "__main__":
    main()
