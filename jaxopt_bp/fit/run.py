"""A call of `fit` in progress: how it begins, and how it keeps the best point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._compile import filled_on_host, jit_arrays, output_types, retraced
from jaxopt_bp._contract import Sealed
from jaxopt_bp._placement import beside
from jaxopt_bp._report import read_on_host, read_report, reports_loss, scalars_on_host
from jaxopt_bp._trees import PyTree, is_known, rounding_unit, working_dtype
from jaxopt_bp.fit import states
from jaxopt_bp.fit.job import Job, with_slow_weights
from jaxopt_bp.fit.minimum import no_names
from jaxopt_bp.fit.result import FitState, History
from jaxopt_bp.fit.stopping import RUNNING, Progress, decide, initial_progress, total_size
from jaxopt_bp.objectives.mistakes import advising, check_plain_loss


class Run(NamedTuple):
    """What the loop carries.

    Attributes:
      state: What outlives the call.
      loss: The loss on all data, as last evaluated.
      validation: The validation loss likewise, or None.
      grad: The gradient of `loss`, or None where the steps do not need it.
      batch_loss: The loss on the last minibatch, or None.
      best_loss: The loss of `state.best_params`.
      steps: Steps taken in this call.
      progress: Whether the run still gets anywhere.
      status: A `Status`, or RUNNING or TO_BE_CHECKED.
      at_minimum: The run has ended at a minimum.
      without_effect: Coordinates that the loss does not depend on there, padded with -1.
    """

    state: FitState
    loss: jax.Array
    validation: Any
    grad: PyTree
    batch_loss: Any
    best_loss: jax.Array
    steps: jax.Array
    progress: Progress
    status: jax.Array
    at_minimum: jax.Array
    without_effect: jax.Array


def initial_state(optimizer: Any, params: PyTree, key: Any) -> tuple[Any, FitState]:
    """The state before any step, and the optimizer that goes with it."""
    if isinstance(optimizer, Sealed):
        return optimizer, _begin_cached(optimizer, params, key)
    if isinstance(params, optax.LookaheadParams):
        raise TypeError("Pass params.fast as the start: fit keeps the slow weights itself.")
    state = _begin_afresh(optimizer, params, key)
    if isinstance(state.optimizer, optax.LookaheadState):
        return initial_state(with_slow_weights(optimizer), params, key)
    return optimizer, state


def _begin(optimizer: optax.GradientTransformation, params: PyTree, key: Any) -> FitState:
    # A weak type would change in the first step, and so compile the loop twice.
    strong = lambda tree: jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)
    params, zero = strong(params), jnp.int32(0)
    worst = jnp.array(jnp.inf, working_dtype(params))
    return FitState(params, strong(optimizer.init(params)), zero, key, params, worst, zero)


_begin_cached, _begin_afresh = filled_on_host(_begin), retraced(_begin)


def start(job: Job, state: FitState, is_resumed: bool, evaluate: Any = None) -> Run:
    """Evaluates the last and the best point afresh, since data and weights may be new.

    `evaluate` may stand in for `first_run`.
    """
    # One program serves both points, so that the loss compiles once. A new fit has only one.
    scores, evaluate = np.zeros(2), evaluate or first_run
    if is_resumed:
        run = evaluate(job, state._replace(params=state.best_params), scores)
        both = [run.loss, run.loss if run.validation is None else run.validation]
        scores = np.array(both, float) if is_known(run.loss) else jnp.array(both, float)
    return evaluate(job, state, scores)


def blank_run(job: Job, state: FitState) -> Run:
    """Of the same types and on the same device as `first_run`'s, so that one program takes both."""
    types = output_types(first_run, job, state, np.zeros(2))
    zeros = lambda like: np.broadcast_to(np.zeros((), like.dtype), like.shape)
    run = jax.tree.map(zeros, types._replace(state=None))._replace(state=state)
    return beside(run, job)


@jit_arrays
def first_run(job: Job, state: FitState, best: Any) -> Run:
    """`best` has the loss and the validation loss of the best point, if a step has been taken."""
    # A traced start cannot be refused, and a continued fit may have new bounds.
    state = state._replace(
        params=job.inside(state.params), best_params=job.inside(state.best_params)
    )
    params, grad, finite = state.params, None, True
    if job.balance is not None:
        weights = job.weighted(state.weights).balanced_weights(params)
        state = state._replace(weights=optax.tree.where(state.step > 0, state.weights, weights))
        job = job.weighted(state.weights)
    if job.objective is None:
        with advising():
            check_plain_loss(job.full_loss, params)
    states.check_accumulation(state.optimizer)
    if job.changes_rows:
        states.check_takes_minibatches(state.optimizer)
    if job.changes_rows or reports_loss(state.optimizer):
        loss = job.full_loss(params)
    else:
        loss, grad = value_and_grad(job.full_loss, params)
        finite = jnp.isfinite(total_size(grad))
    validation = job.validation_loss(params)
    pick = lambda i, own: jnp.where(state.step > 0, best[i], own).astype(own.dtype)
    best_loss = pick(0, loss)
    best_validation = None if validation is None else pick(1, validation)
    run = Run(
        state=_rescore(job, state, _score(state, best_loss, best_validation), best_loss),
        loss=loss,
        validation=validation,
        grad=grad,
        batch_loss=jnp.full_like(loss, jnp.nan) if job.changes_rows else None,
        best_loss=best_loss,
        steps=jnp.int32(0),
        progress=initial_progress(loss),
        status=decide(job.goals, params, loss, finite=finite),
        at_minimum=jnp.array(False),
        without_effect=no_names(),
    )
    # A minibatch fit that was cut between two evaluations must not gain one by it.
    noted = note_best(run, state.step % job.evaluate_every == 0, job.seeks_fixed_point)
    since_best = jnp.minimum(noted.state.since_best, run.state.since_best)
    return noted._replace(state=noted.state._replace(since_best=since_best))


@jit_arrays
def nudged(run: Run, share: Any) -> FitState:
    """The run's state, with each parameter moved downhill by this share of its size."""
    move = lambda x, slope: x - (share * jnp.abs(x) * jnp.sign(slope)).astype(x.dtype)
    return run.state._replace(params=jax.tree.map(move, run.state.params, run.grad))


@jit_arrays
def resumed_run(run: Run) -> Run:
    return run._replace(status=jnp.int32(RUNNING), progress=initial_progress(run.loss))


def note_best(run: Run, counts: Any = True, is_onward: Any = False) -> Run:
    """If this evaluation `counts`, it becomes the best one or uses up patience.

    Without validation, a point that `is_onward` is the best whatever its loss.
    """
    state, score = run.state, _score(run.state, run.loss, run.validation)
    if run.validation is None:
        ranks_higher = (score <= state.best_score) | read_report(state.optimizer).regularized
        is_best = counts & jnp.isfinite(score) & (ranks_higher | is_onward)
    else:
        is_best = counts & (score < state.best_score)
    best_params, best_score, best_loss, since_best = optax.tree.where(
        is_best,
        (state.params, score, run.loss, 0),
        (state.best_params, state.best_score, run.best_loss, state.since_best + jnp.int32(counts)),
    )
    state = state._replace(best_params=best_params, best_score=best_score, since_best=since_best)
    return run._replace(state=state, best_loss=best_loss)


def history_entry(job: Job, run: Run) -> History:
    report = read_on_host(run.state.optimizer)
    return History(
        loss=run.loss,
        validation=run.validation,
        batch_loss=run.batch_loss,
        damping=report.damping,
        learning_rate=report.learning_rate,
        params=run.state.params if job.record_params else None,
        weights=run.state.weights,
        share=job.share(scalars_on_host(run.state)),
    )


def value_and_grad(loss_fn: Callable, params: PyTree) -> tuple[jax.Array, PyTree]:
    """The gradient is conjugated, as Optax expects of complex parameters."""
    with advising():
        value, grad = jax.value_and_grad(loss_fn)(params)
    return value, optax.tree.conj(grad)


def _score(state: FitState, loss: jax.Array, validation: jax.Array | None) -> jax.Array:
    score = loss if validation is None else validation
    usable = jnp.isfinite(score) & jnp.isfinite(loss)
    return jnp.where(usable, score, jnp.inf).astype(state.best_score.dtype)


def _rescore(job: Job, state: FitState, score: jax.Array, loss: jax.Array) -> FitState:
    """Patience starts anew if the measure has changed, or if it was what ended the last call."""
    keeps_waiting = jnp.isclose(score, state.best_score, rounding_unit(score) ** 0.5, atol=0)
    if job.goals.patience is not None:
        keeps_waiting &= state.since_best < job.goals.patience
    if (sampling := state.sampling) is not None:
        goes_on = keeps_waiting & ~sampling.is_level
        state = state._replace(sampling=optax.tree.where(goes_on, sampling, sampling.anew(loss)))
    since_best = jnp.where(keeps_waiting, state.since_best, 0)
    return state._replace(best_score=score, since_best=since_best)
