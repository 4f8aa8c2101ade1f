"""Seconds to the test error that tuned minibatch Adam ends with.

Adam's learning rate and batch size are chosen by that same test error, and tuning is off its clock.
Both sides are timed to the moment that they first reach it; errors and times are medians of seeds.
"""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp
from benchmarks import harness, tasks
from benchmarks.harness import OURS, Record, Report, Trace, number_text

LEARNING_RATES = (3e-3, 1e-2, 3e-2)


class Problem(NamedTuple):
    params: tasks.Layers
    data: tuple[Any, Any]
    error: Callable[[tasks.Layers], Any]


def adam_traces(
    loss: Callable[..., Any], problems: Sequence[Problem], batch_size: int, epochs: int
) -> dict[str, list[Trace]]:
    """Adam with cosine decay on shuffled batches, at each learning rate, scored every epoch."""
    rows = len(problems[0].data[0])
    batch_size = min(batch_size, rows)
    batches = rows // batch_size
    optimizer = optax.chain(
        optax.scale_by_adam(),
        optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, epochs * batches)),
    )

    def epoch(carry: Any, data: Any, order: Any, learning_rate: Any) -> Any:
        def step(carry: Any, chosen: Any) -> tuple[Any, None]:
            params, state = carry
            grad = jax.grad(loss)(params, jax.tree.map(lambda leaf: leaf[chosen], data))
            direction, state = optimizer.update(grad, state)
            return (optax.tree.add_scale(params, -learning_rate, direction), state), None

        return jax.lax.scan(step, carry, order)[0]

    # NumPy shuffles many times faster than JAX does on a CPU.
    shuffled = lambda rng: rng.permutation(rows)[: batches * batch_size].reshape(batches, -1)
    start = lambda problem: (problem.params, optimizer.init(problem.params))
    sample = start(problems[0]), problems[0].data, shuffled(np.random.default_rng(0)), 1.0
    with harness.precision_of("adam"):
        program = harness.compile_program(epoch, *sample)
    jax.block_until_ready(program.run(*sample))

    def train(seed: int, problem: Problem, learning_rate: float) -> Trace:
        carry, rng = start(problem), np.random.default_rng(seed)
        trace = Trace(problem.error, math.inf)
        for _ in range(epochs):
            carry = program.run(carry, problem.data, shuffled(rng), learning_rate)
            trace.score(carry[0])
        return trace

    return {
        f"adam, rate {rate:g}, batch {batch_size}": [
            train(seed, problem, rate) for seed, problem in enumerate(problems)
        ]
        for rate in LEARNING_RATES
    }


def our_traces(
    loss: Any,
    problems: Sequence[Problem],
    batch_size: int,
    segment: int,
    trace: Callable[..., Trace],
) -> list[Trace]:
    """Default `fit`, continued through `state=` and scored after every `segment` steps."""
    batched = batch_size < len(problems[0].data[0])
    fit = functools.partial(
        bp.fit,
        loss,
        max_steps=segment if batched else 1,
        batch_size=batch_size if batched else None,
        progress=False,
    )
    begin = jax.jit(lambda params, data, key: fit(params, data, key=key if batched else None))
    resume = jax.jit(lambda result, data: fit(result.params, data, state=result.state))
    params, data, _ = problems[0]
    jax.block_until_ready(resume(resume(begin(params, data, jax.random.key(0)), data), data))

    def train(seed: int, problem: Problem) -> Trace:
        key = jax.random.key(seed)
        run = trace(problem.error)
        result = begin(problem.params, problem.data, key)
        while run.score(result.params):
            result = resume(result, problem.data)
        return run

    return list(itertools.starmap(train, enumerate(problems)))


def _final_error(traces: list[Trace]) -> float:
    return statistics.median(np.nan_to_num(trace.errors[-1], nan=math.inf) for trace in traces)


def _summary(traces: list[Trace], goal: float) -> Record:
    return {
        "seconds_to_goal": statistics.median(trace.seconds_to(goal) for trace in traces),
        "final_error": _final_error(traces),
        "seconds": statistics.median(trace.seconds[-1] for trace in traces),
        "runs": [trace.record() for trace in traces],
    }


def _compare(
    title: str,
    adam: dict[str, list[Trace]],
    ours: Callable[..., list[Trace]],
    batch_sizes: Sequence[int],
    budget: float,
    report: Report,
) -> Record:
    goal = min(map(_final_error, adam.values()))
    records = {name: harness.attempt(_summary, traces, goal) for name, traces in adam.items()}
    adam_seconds = min(record["seconds_to_goal"] for record in records.values())
    trace = functools.partial(Trace, budget=budget, goal=goal)
    for size in batch_sizes:
        measure = lambda size: _summary(ours(batch_size=size, trace=trace), goal)
        records[f"{OURS}, batch {size}"] = harness.attempt(measure, size)

    def row(name: str, record: Record) -> list[str]:
        sooner = harness.speedup_text(adam_seconds, record["seconds_to_goal"], budget)
        figures = [record[key] for key in ("final_error", "seconds", "seconds_to_goal")]
        return [name, *map(number_text, figures), sooner if name.startswith(OURS) else ""]

    report.table(
        f"{title}. Tuned Adam ends at {number_text(goal)}, which is the goal",
        ["solver", "last error", "seconds", "seconds to goal", "sooner than Adam"],
        itertools.starmap(row, harness.succeeded(records).items()),
    )
    report.failures(records)
    return records


def _digits_problem(seed: int) -> Problem:
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    parts = model_selection.train_test_split(
        images / 16, labels, random_state=seed, stratify=labels
    )
    x, test_x, y, test_y = map(jnp.asarray, parts)
    mistakes = jax.jit(lambda layers: jnp.mean(tasks.network(layers, test_x).argmax(1) != test_y))
    return Problem(tasks.init_network((64, 32, 10), seed), (x, y), mistakes)


def digits(options: argparse.Namespace, report: Report) -> Record:
    problems = [_digits_problem(seed) for seed in range(options.seeds or 3)]

    def loss(layers: tasks.Layers, batch: Any) -> Any:
        logits = tasks.network(layers, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    adam = functools.partial(adam_traces, loss, problems, epochs=options.epochs or 60)
    return _compare(
        "Digits, 64-32-10: the share of test images that are wrong",
        adam(32) | adam(128),
        lambda **run: our_traces(bp.cross_entropy(tasks.network), problems, segment=4, **run),
        options.batch_sizes or [64, len(problems[0].data[0])],
        options.seconds,
        report,
    )


def _minibatch_problem(seed: int, rows: int) -> Problem:
    """Friedman's first function, without noise, so that the error is the optimizer's."""
    rng = np.random.default_rng(seed)
    x, test = rng.uniform(-1, 1, (rows, 8)), rng.uniform(-1, 1, (10_000, 8))

    def target(x: np.ndarray) -> np.ndarray:
        a, b, c, d, e = np.hsplit((x[:, :5] + 1) / 2, 5)
        value = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        return (value - 14.4) / 4.9  # About zero mean and unit variance.

    task = tasks.regression(x, target(x), (32, 32), seed)
    return Problem(task.params, task.data["fit"], jax.jit(tasks.relative_error(test, target(test))))


def minibatch(options: argparse.Namespace, report: Report) -> Record:
    problems = [_minibatch_problem(seed, options.rows) for seed in range(options.seeds or 3)]
    loss = lambda layers, batch: jnp.mean(tasks.misfit(layers, batch) ** 2)
    adam = functools.partial(adam_traces, loss, problems, epochs=options.epochs or 30)
    return _compare(
        f"8-32-32-1 on {options.rows:,} rows: relative test error",
        adam(128) | adam(512),
        lambda **run: our_traces(bp.squared_error(tasks.misfit), problems, segment=20, **run),
        options.batch_sizes or [256, 1024],
        options.seconds,
        report,
    )
