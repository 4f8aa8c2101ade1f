"""The public `fit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._checks import check_count, check_range
from jaxopt_bp._compile import Mixed
from jaxopt_bp._trees import PyTree, is_array
from jaxopt_bp.fit import loop
from jaxopt_bp.fit.batches import count_batches
from jaxopt_bp.fit.implicit import attach_derivatives, without_derivatives
from jaxopt_bp.fit.parameters import split_parameters
from jaxopt_bp.fit.result import FitResult, FitState, History, Status
from jaxopt_bp.fit.segments import Snapshot, run_in_segments
from jaxopt_bp.fit.stopping import RUNNING, Goals
from jaxopt_bp.objectives.data import as_arrays, as_traced
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted
from jaxopt_bp.optimizers.levenberg_marquardt import levenberg_marquardt

# An eager fit pads its history no further than this, and a traced one refuses more numbers.
_LONGEST_PADDING = 10**6
_LARGEST_TRACED_HISTORY = 10**9


def fit(
    loss: Callable[..., jax.Array],
    params: PyTree,
    data: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: PyTree = None,
    trainable: PyTree = None,
    max_steps: int = 1000,
    target_loss: Any = None,
    tolerance: Any = None,
    validation: Any = None,
    patience: int | None = None,
    batch_size: int | None = None,
    evaluate_every: int | None = None,
    key: Any = None,
    state: FitState | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Snapshot], Any] | None = None,
    callback_every: int | None = None,
) -> FitResult:
    """Minimises `loss` in one compiled loop, with any Optax optimizer.

    By default it runs until the dtype can resolve no further descent, or for `max_steps`. It
    works under `jit`, `vmap` and sharding. Derivatives of `result.params` and `result.loss` are
    implicit: they assume that the fit ended at a minimum, and do not depend on the start.

    Args:
      loss: An objective such as `squared_error(residual)`, or any function
        `loss(params[, data][, args])` that returns a scalar.
      params: The start: any pytree, such as an Equinox or NNX model. Leaves that are not floating
        arrays, and NNX variables that are not `Param`, come back unchanged. Python floats are
        trained only where there is no floating array.
      data: Arrays, lists or pandas objects, in any pytree.
      optimizer: By default `levenberg_marquardt()` for an objective, else `optax.lbfgs()`.
      args: A pytree shared by all examples. New values compile nothing.
      trainable: Booleans in a pytree prefix of `params`, or a function that returns them.
      max_steps: The most steps in this call.
      target_loss: Stop once the loss is this low.
      tolerance: Stop once ten steps in a row each change the loss by less than this fraction.
        Not used together with `target_loss` or `batch_size`.
      validation: Held-out data for the loss, which leaves out weight decay there, or a function
        of the parameters. `result.params` are then the best by this measure.
      patience: Stop after this many evaluations without a better validation loss. By default 10,
        or 100 for full-batch methods outside the Levenberg-Marquardt family.
      batch_size: The most rows in a step. Each epoch uses every row, in batches of equal size.
      evaluate_every: Minibatch steps between evaluations on all data; by default an epoch.
      key: Orders the minibatches. A continued run keeps the key in its state.
      state: `result.state` of an earlier call, to continue from its last parameters. The data,
        `args` and weights may be new.
      record_params: Keep every step's parameters in `history.params`.
      progress: Show a progress bar. By default a terminal or notebook does after three seconds.
      callback: Called with a `Snapshot` a few times a second; a true result ends the fit. Like
        the bar and Ctrl-C, which returns the best so far, it has no effect under `jit` or `vmap`.
      callback_every: Call it after every so many steps instead.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> t = jnp.linspace(0, 4, 20)
      >>> loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[1] * row[0]) - row[1])
      >>> result = bp.fit(loss, jnp.ones(2), (t, 2 * jnp.exp(-0.7 * t)))
      >>> print(f"{result.params[0]:.4f} {result.params[1]:.4f}", result.success)
      2.0000 0.7000 True
    """
    _check_arguments(loss, optimizer, state, tolerance)
    check_count("max_steps", max_steps)
    counts = {"patience": patience, "batch_size": batch_size, "evaluate_every": evaluate_every}
    for name, count in (counts | {"callback_every": callback_every}).items():
        if count is not None:
            check_count(name, count, 1)

    moving, set_aside, structure = split_parameters(params, trainable)
    is_objective = isinstance(loss, Objective)
    prepare = lambda data: loss.prepare(data)["data"] if is_objective else _plain_data(data)
    data = prepare(data)
    num_batches = 1 if batch_size is None else count_batches(loss, data, batch_size)
    job = loop.Job(
        loss=Restricted(Mixed(loss), Mixed(set_aside), structure),
        data=data,
        args=as_traced(args),
        optimizer=optimizer or (levenberg_marquardt() if is_objective else _scalar_default()),
        validation=validation if callable(validation) else prepare(validation),
        goals=Goals(*as_traced((_as_float(target_loss), _as_float(tolerance))), None),
        num_batches=num_batches,
        evaluate_every=np.int32(evaluate_every or num_batches),
        record_params=bool(record_params),
    )
    if validation is not None:
        patience = patience or (10 if job.judges_itself or num_batches > 1 else 100)
        job = job._replace(goals=job.goals._replace(patience=np.int32(patience)))

    run, first = loop.start(job, moving, _key_data(key), state)
    is_traced = isinstance(run.loss, jax.core.Tracer)
    if is_traced:
        _check_history_size(first, max_steps)
        whole = functools.partial(loop.advance, job, run, np.int32(max_steps), max(max_steps, 1))
        run, rest = without_derivatives(whole)
        join = lambda entry, column: jnp.concatenate([entry[None], column[:max_steps]])
        history = jax.tree.map(join, first, rest)
    else:
        if is_objective and np.isnan(run.loss):
            job.full_loss(moving)  # Outside `jit` a bad label is an error that names it.
        _check_validation(run)
        job = jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x, job
        )
        run, pieces = run_in_segments(job, run, max_steps, progress, callback, callback_every)
        history = _join_history(first, pieces, max_steps, run.loss)

    state = run.state
    if num_batches > 1:
        run = loop.finish_minibatches(job, run)
        history = history._replace(loss=history.loss.at[run.steps].set(run.loss))
    best, best_loss = run.state.best_params, run.best_loss
    if is_traced:
        best, best_loss = attach_derivatives(job.full_loss, best, best_loss)
        history = jax.lax.stop_gradient(history)
    status = jnp.where(run.status == RUNNING, np.int32(Status.MAX_STEPS), run.status)
    found = Mixed(job.loss.complete(best))
    return FitResult(found, best_loss, run.steps, status, run.at_minimum, history, state)


@functools.cache
def _scalar_default() -> optax.GradientTransformation:
    return optax.lbfgs()


def _check_arguments(loss: Any, optimizer: Any, state: Any, tolerance: Any) -> None:
    if not callable(loss):
        raise TypeError(f"The first argument of fit is the loss function, not {type(loss)}.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer, made by a call such as "
            f"bp.levenberg_marquardt() or optax.adam(1e-3), not {optimizer!r}."
        )
    if state is not None and not isinstance(state, FitState):
        raise TypeError(
            f"state must be result.state of an earlier fit, not {type(state).__name__}."
        )
    check_range("tolerance", tolerance, 0, closed=True)


def _check_validation(run: loop.Run) -> None:
    if run.validation is not None and np.isfinite(run.loss) and not np.isfinite(run.validation):
        raise ValueError("The validation loss is not finite at the start. Check its data for NaN.")


def _check_history_size(entry: History, max_steps: int) -> None:
    size = max_steps * sum(leaf.size for leaf in jax.tree.leaves(entry))
    if size > _LARGEST_TRACED_HISTORY:
        raise ValueError(
            f"Under jit or vmap the history is allocated whole, and max_steps={max_steps:,} would "
            f"make it {size:,} numbers. Lower max_steps and continue with state=."
        )


def _plain_data(data: PyTree) -> PyTree:
    """A plain function's data may hold settings beside its tables."""
    is_setting = lambda leaf: isinstance(leaf, str | int) or callable(leaf)
    is_table = lambda node: type(node) is list and not any(map(is_array, node))
    return jax.tree.map(lambda x: x if is_setting(x) else as_arrays(x), data, is_leaf=is_table)


def _as_float(number: Any) -> Any:
    return float(number) if isinstance(number, int) else number


def _key_data(key: Any) -> Any:
    if key is None:
        return np.zeros(2, np.uint32)
    return jax.random.key_data(jax.random.key(key) if isinstance(key, int) else key)[-2:]


def _join_history(
    first: History, pieces: list[History], max_steps: int, like: jax.Array
) -> History:
    def join(entry: np.ndarray, *columns: np.ndarray) -> np.ndarray:
        used = sum(map(len, columns))
        unused = max(0, min(max_steps, _LONGEST_PADDING // max(entry.size, 1)) - used)
        padding = np.full((unused, *entry.shape), np.nan, entry.dtype)
        return np.concatenate([entry[None], *columns, padding])

    history = jax.tree.map(join, jax.device_get(first), *pieces)
    return jax.device_put(history, like.sharding if like.committed else None)
