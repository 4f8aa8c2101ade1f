"""The public `fit`."""

import contextlib
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._compile import arrays_only
from jaxopt_bp._contract import Sealed
from jaxopt_bp._data import as_traced, check_same_columns, count_rows
from jaxopt_bp._jaxprs import is_tracing
from jaxopt_bp._packing import Packing, packed
from jaxopt_bp._placement import on_device_of
from jaxopt_bp._report import read_on_host, reports_loss
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit.batches import count_batches, first_share, key_data
from jaxopt_bp.fit.job import Job, Validation, default_optimizer, prepare_data, with_keywords
from jaxopt_bp.fit.parameters import split_parameters
from jaxopt_bp.fit.result import FitResult, FitState, extended
from jaxopt_bp.fit.run import initial_state
from jaxopt_bp.fit.sampling import EVALUATE_EVERY, EVALUATE_OTHERS_EVERY, initial_sampling
from jaxopt_bp.fit.segments import Snapshot, Watch, fit_in_segments
from jaxopt_bp.fit.states import check_takes_bounds, resumed
from jaxopt_bp.fit.stopping import Goals
from jaxopt_bp.fit.traced import fit_traced
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted, SetAside, restrict, tracing, unbind
from jaxopt_bp.objectives.samplers import find_samplers, first_draw
from jaxopt_bp.objectives.term import FRUGAL_BYTES, WHOLE_BYTES

_LARGEST_COUNT = np.iinfo(np.int32).max


def fit(
    loss: Callable[..., jax.Array],
    params: PyTree,
    data: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    *,
    args: PyTree = None,
    trainable: PyTree = None,
    bounds: Any = None,
    balance: Any = False,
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
    assume_stationary: bool = False,
) -> FitResult:
    """Minimises `loss` in one compiled loop, with any Optax optimizer.

    By default it runs until the dtype can resolve no further descent, or for `max_steps`. It
    works under `jit`, `vmap` and sharding. Derivatives of `result.params` and `result.loss` are
    implicit: they do not depend on the start, and are NaN unless the fit ended at a stationary
    point. The rest of the result has zero derivatives.

    Args:
      loss: An objective such as `squared_error(residual)`, or any function
        `loss(params[, data][, args])` that returns a scalar.
      params: The start: any pytree, such as an Equinox or NNX model. Floating arrays are trained,
        and so are the numbers in a plain list, and Python floats among single numbers.
        Other leaves come back unchanged, or are refused if the loss uses them like parameters.
      data: Arrays, lists or pandas objects, in any pytree. A DataFrame becomes one array, while
        `dict(frame)` keeps the names of its columns. All of it, or a group's part, may be a
        sampler: `sampler(key)` or `sampler(key, params)` draws the rows of each step. One more
        draw is held out, to find the best parameters and the end.
      optimizer: By default `levenberg_marquardt()` for an objective, else `bfgs()`, or L-BFGS
        for over 1,500 parameters or sharded ones.
      args: A pytree shared by all examples. New values compile nothing.
      trainable: Booleans in a pytree prefix of `params`, or a function that returns them. An
        array of them holds single elements of a leaf.
      bounds: `(lower, upper)`, each a pytree prefix of `params` with arrays, numbers or None. A
        dict may leave keys out. The loss is evaluated only inside, where the start must lie.
      balance: True keeps the groups' weights such that each adds the same trace to the curvature.
        `{"name": False}` leaves a group out, and a list names those to include.
      max_steps: The most steps in this call.
      target_loss: Stop once the loss is this low.
      tolerance: Stop once ten steps in a row each change the loss by less than this fraction.
        Short of a `target_loss` that is `STALLED`. It goes with neither `batch_size` nor samplers.
      validation: Held-out data for the loss, which leaves out weight decay there, or a function
        of the parameters. `result.params` are then the best by this measure.
      patience: Stop after this many evaluations without a better validation loss. By default 10,
        or 100 for full-batch methods outside the Levenberg-Marquardt family. With samplers and no
        validation it counts their held-out loss, and by default grows with the fit.
      batch_size: The most rows in a step. Each epoch uses every row, in batches of equal size.
      evaluate_every: Steps between evaluations on all data, or on the held-out draw. By default
        an epoch, or with samplers 5 for the Levenberg-Marquardt family and 100 for others.
      key: Orders the minibatches and feeds the samplers. A continued run keeps its key.
      state: `result.state` of an earlier call, to continue from its last parameters. The data,
        `args` and weights may be new.
      record_params: Keep every step's parameters in `history.params`.
      progress: Show a progress bar. By default a terminal or notebook does after three seconds.
      callback: Called with a `Snapshot` a few times a second; returning True ends the fit. Like
        the bar and Ctrl-C, which returns the best so far, it has no effect under `jit` or `vmap`.
      callback_every: Call it after every so many steps instead.
      assume_stationary: Give the implicit derivatives wherever the fit ended, in place of NaN.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> t = jnp.linspace(0, 4, 20)
      >>> loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[1] * row[0]) - row[1])
      >>> result = bp.fit(loss, jnp.ones(2), (t, 2 * jnp.exp(-0.7 * t)))
      >>> print(f"{result.params[0]:.4f} {result.params[1]:.4f}", result.success)
      2.0000 0.7000 True
    """
    if not callable(loss):
        raise TypeError(f"The first argument of fit is the loss function, not {type(loss)}.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of a Snapshot, not {callback!r}.")
    max_steps = _count("max_steps", max_steps, least=0)
    callback_every = None if callback_every is None else _count("callback_every", callback_every)
    check_range("tolerance", tolerance, 0, closed=True)

    method = None if optimizer is None else with_keywords(optimizer)
    loss, given, args = unbind(loss, data, args)
    has_groups = isinstance(loss, Objective) and loss.has_groups
    data = first_draw(given, params, has_groups)
    has_samplers = data is not given
    _check_needs("patience", patience, "validation", has_samplers or validation is not None)
    changes_rows = has_samplers or batch_size is not None
    _check_needs("evaluate_every", evaluate_every, "batch_size", changes_rows)
    if tolerance is not None and changes_rows:
        raise ValueError(
            "tolerance cannot judge the noisy steps of minibatches or samplers. Use validation, "
            "patience or target_loss instead."
        )
    chosen = _balanced_groups(loss, balance)
    check_same_columns(data, validation)
    data, args = prepare_data(loss, data, "data", by_row=batch_size is not None), as_traced(args)
    if isinstance(validation, numbers.Number):
        raise TypeError(
            f"validation takes held-out data, not {validation!r}. Split the rows first."
        )
    if not callable(validation):
        validation = prepare_data(loss, validation, "validation")
    num_batches = 1
    if batch_size is not None:
        num_batches = count_batches(loss, data, _count("batch_size", batch_size))
    levels = _level("target_loss", target_loss), _level("tolerance", tolerance)
    moving, set_aside, box = split_parameters(params, trainable, tracing(loss, data, args), bounds)

    is_traced = is_tracing()
    mesh = contextlib.nullcontext() if is_traced else _mesh_of_parameters(moving)
    with mesh, on_device_of((moving, data, args)):
        method = method or default_optimizer(loss, moving, state)
        # Any other optimizer may treat each leaf in its own way.
        if isinstance(method, Sealed):
            leaves, moving = jax.tree.leaves(moving), packed(moving)
            box = box and box.packed(Packing.of(leaves), leaves)
        method, fresh = initial_state(method, moving, key_data(key))
        if box is not None and not box.only_holds and optimizer is not None:
            check_takes_bounds(fresh.optimizer)
        samplers = find_samplers(given, set_aside.complete(fresh.params), has_groups)
        sampling = samplers and initial_sampling(fresh.params, samplers.read_params)
        fresh = extended(fresh, sampling, chosen and _initial_weights(loss, fresh))
        is_resumed, state = state is not None, fresh if state is None else resumed(state, fresh)
        if samplers is not None:
            origin = state.sampling.origin if samplers.read_params else state.params
            data = samplers.draw(data, state.key, np.int32(0), set_aside.complete(origin))
        if validation is not None and patience is None:
            patience = 10 if reports_loss(state.optimizer) or changes_rows else 100
        job = Job(
            *_trace_losses(loss, set_aside, state, (data, args, validation), num_batches, box),
            goals=Goals(*levels, None if patience is None else np.int32(patience)),
            num_batches=num_batches,
            evaluate_every=np.int32(_evaluation_interval(evaluate_every, state, num_batches)),
            record_params=bool(record_params),
            samplers=samplers,
            balance=chosen,
        )
        job = job._replace(first_share=first_share(job, state))
        if is_traced:
            return fit_traced(
                job, method, state, set_aside, max_steps, is_resumed, bool(assume_stationary)
            )
        watch = Watch(progress, callback, callback_every)

        def retrace() -> Restricted:
            inputs = set_aside, state.params, data, args
            found = restrict(loss, *inputs, precision=contextlib.nullcontext)
            return found.changed(budget=FRUGAL_BYTES)

        return fit_in_segments(job, method, state, set_aside, max_steps, watch, retrace)


def _trace_losses(
    loss: Callable, set_aside: SetAside, state: FitState, inputs: tuple, num_batches: int, box: Any
) -> tuple[Restricted, Restricted | None, PyTree, PyTree, Validation | None]:
    """The first fields of a `Job`. Nothing after this calls the user's loss."""
    (data, args, validation), params = inputs, state.params
    # The least-squares methods seldom evaluate the loss alone, and must keep their memory limit.
    budget = WHOLE_BYTES if read_on_host(state.optimizer).info is None else FRUGAL_BYTES
    whole = restrict(loss, set_aside, params, data, args, box=box).changed(budget=budget)
    batch_loss = whole if num_batches > 1 or state.sampling is not None else None
    if num_batches > 1 and not isinstance(loss, Objective):
        size = math.ceil(count_rows(data) / num_batches)
        batch_loss = restrict(loss, set_aside, params, data, args, batch_size=size, box=box)
    if callable(validation):
        validation = Validation(restrict(validation, set_aside, params, None, None), None)
    elif validation is not None:
        held_out = restrict(loss, set_aside, params, validation, args)
        held_out = held_out.changed(budget=budget, weight_decay=None)
        validation = Validation(held_out, arrays_only(validation))
    return whole, batch_loss, arrays_only(data), arrays_only(args), validation


def _balanced_groups(loss: Callable, balance: Any) -> tuple[bool, ...] | None:
    if balance is False or balance is None:
        return None
    if not isinstance(loss, Objective):
        raise TypeError(
            "balance needs groups, which a plain function hides. Pass a dict of residual "
            "functions to bp.squared_error."
        )
    return loss.choose(balance)


def _initial_weights(loss: Any, state: FitState) -> dict[Any, Any]:
    cast = lambda weight: weight.astype(state.best_score.dtype)
    return {group.name: cast(w) for group, w in zip(loss.groups, loss.weights, strict=True)}


def _evaluation_interval(given: int | None, state: FitState, num_batches: int) -> int:
    if state.sampling is None:
        return given if given and num_batches > 1 else num_batches
    is_least_squares = read_on_host(state.optimizer).info is not None
    return given or (EVALUATE_EVERY if is_least_squares else EVALUATE_OTHERS_EVERY)


def _mesh_of_parameters(params: PyTree) -> contextlib.AbstractContextManager:
    """Outside their mesh, arrays made like explicitly sharded parameters lose that sharding."""
    for leaf in jax.tree.leaves(params):
        if isinstance(leaf, jax.Array) and any(jax.typeof(leaf).sharding.spec):
            return jax.set_mesh(leaf.sharding.mesh)  # pyright: ignore[reportAttributeAccessIssue]
    return contextlib.nullcontext()


def _count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{name} must be a Python integer, not {value!r}. Under jit, close over it instead of "
            "passing it as an argument."
        )
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return min(int(value), _LARGEST_COUNT)


def _check_needs(name: str, count: Any, needed: str, is_given: bool) -> None:
    if count is None:
        return
    _count(name, count)
    if not is_given:
        raise ValueError(f"{name} has no effect without {needed}= or a sampler.")


def _level(name: str, value: Any) -> Any:
    """A threshold as an array, so that a new one compiles nothing."""
    if isinstance(value, str) or np.ndim(value):
        raise TypeError(f"{name} must be one number, not {value!r}.")
    return value if value is None or isinstance(value, jax.Array) else np.float64(value)
