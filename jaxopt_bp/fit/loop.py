"""The compiled loop: start, take steps, and note what happened."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_lane
from jaxopt_bp._compile import Mixed, jit_arrays
from jaxopt_bp._contract import Hints
from jaxopt_bp._trees import PyTree, rounding_unit, working_dtype
from jaxopt_bp.fit import states
from jaxopt_bp.fit.batches import take_batch
from jaxopt_bp.fit.result import FitState, History
from jaxopt_bp.fit.stopping import RUNNING, Goals, Pace, decide, probe_minimum, total_size
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted

# On their own, these report the loss and judge convergence, so the loop need compute neither.
SELF_JUDGING = ("levenberg_marquardt", "gauss_newton", "bayesian_regularization")


class Job(NamedTuple):
    """What stays fixed during a call of `fit`. `num_batches` is 1 for the full batch."""

    loss: Restricted
    data: PyTree
    args: PyTree
    optimizer: optax.GradientTransformation
    validation: Any
    goals: Goals
    num_batches: int
    evaluate_every: Any
    record_params: bool

    @property
    def judges_itself(self) -> bool:
        return getattr(self.optimizer.update, "method", None) in SELF_JUDGING

    def full_loss(self, params: PyTree) -> jax.Array:
        value = self.loss(params, self.data, self.args)
        if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(
                f"The loss must return one real number, not {jax.typeof(value)}. "
                "If these are residuals, wrap the function in bp.squared_error."
            )
        return jnp.asarray(value, working_dtype(value))

    def validation_loss(self, params: PyTree) -> jax.Array:
        if callable(self.validation):
            return self.validation(self.loss.complete(params))
        loss = self.loss
        if isinstance(objective := loss.loss.tree, Objective):
            unpenalised = dataclasses.replace(objective, weight_decay=None)
            loss = dataclasses.replace(loss, loss=Mixed(unpenalised))
        return loss(params, self.validation, self.args)


class Run(NamedTuple):
    """A call of `fit` in progress. `loss`, `validation` and `grad` are as last evaluated."""

    state: FitState
    loss: jax.Array
    validation: Any
    grad: PyTree
    batch_loss: Any
    best_loss: jax.Array
    steps: jax.Array
    pace: Pace
    status: jax.Array
    at_minimum: jax.Array


@jit_arrays
def start(job: Job, params: PyTree, key: jax.Array, stored: FitState | None) -> tuple[Run, History]:
    """Evaluates the starting point afresh, since data and weights may be new."""
    params = jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), params)
    optimizer_state, zero = job.optimizer.init(params), jnp.int32(0)
    if job.num_batches > 1:
        states.check_takes_minibatches(optimizer_state)
    if stored is not None:
        states.check_same_kind(stored.params, params, "other parameters")
        states.check_same_kind(stored.optimizer, optimizer_state, "another optimizer")
        params, optimizer_state = stored.params, stored.optimizer
    loss, grad = job.full_loss(params), None
    if not job.judges_itself and job.num_batches == 1:
        loss, grad = _value_and_grad(job.full_loss, params)
    validation = _validate(job, params, loss)
    # The first score is replaced below, unless it is NaN.
    worst = jnp.full_like(loss, jnp.inf)
    state, best_loss = FitState(params, optimizer_state, zero, key, params, worst, zero), loss
    if stored is not None:
        best_loss = job.full_loss(stored.best_params)
        score = _score(best_loss, _validate(job, stored.best_params, loss))
        unchanged = jnp.abs(score - stored.best_score) <= rounding_unit(params) ** 0.5 * jnp.abs(
            score
        )
        waiting = unchanged & (
            stored.since_best < (0 if validation is None else job.goals.patience)
        )
        state = stored._replace(
            best_score=score, since_best=jnp.where(waiting, stored.since_best, 0)
        )
    batch_loss = jnp.full_like(loss, jnp.nan) if job.num_batches > 1 else None
    status = decide(job.goals, params, loss)
    run = Run(
        state,
        loss,
        validation,
        grad,
        batch_loss,
        best_loss,
        zero,
        Pace(zero, zero, jnp.array(jnp.inf, working_dtype(params))),
        status,
        jnp.array(False),
    )
    # A minibatch fit that was cut between two evaluations must not gain one by it.
    counts = state.step % job.evaluate_every == 0 if job.num_batches > 1 else True
    noted = _note_best(run, jnp.asarray(counts))
    since_best = jnp.minimum(noted.state.since_best, state.since_best)
    run = noted._replace(state=noted.state._replace(since_best=since_best))
    return run, _entry(job, run)


@jit_arrays
def advance(job: Job, run: Run, count: jax.Array, capacity: int) -> tuple[Run, History]:
    """Takes up to `count` steps, and returns their history in arrays of length `capacity`."""
    first = run.steps
    blank = lambda leaf: jnp.full_like(leaf, jnp.nan, shape=(capacity, *leaf.shape))

    def goes_on(carry: tuple[Run, History]) -> jax.Array:
        return (carry[0].status == RUNNING) & (carry[0].steps - first < count)

    def step(carry: tuple[Run, History]) -> tuple[Run, History]:
        run, history = carry
        after = (_minibatch_step if job.num_batches > 1 else _full_step)(job, run)
        place = jnp.where(after.steps > run.steps, run.steps - first, capacity)
        write = lambda column, entry: column.at[place].set(entry, mode="drop")
        return after, jax.tree.map(write, history, _entry(job, after))

    return jax.lax.while_loop(goes_on, step, (run, jax.tree.map(blank, _entry(job, run))))


@jit_arrays
def finish_minibatches(job: Job, run: Run) -> Run:
    """Evaluates the last point too, which may lie between two evaluations."""
    return _note_best(_evaluate(job, run), jnp.array(True))


def _full_step(job: Job, run: Run) -> Run:
    before = run.state.params, run.loss
    if job.judges_itself:
        run = _update(job, run, job.loss, job.data, hints=Hints(may_pause=True))
        info = run.state.optimizer.info
        loss = jnp.where(info.accepted, info.loss.astype(run.loss.dtype), run.loss)
        run = run._replace(loss=loss)
        paused = states.is_paused(run.state.optimizer)
        counts = ~paused & info.finite
    else:
        run = _update(job, run, job.loss, job.data, value=run.loss, grad=run.grad)
        loss, grad = _next_value_and_grad(job, run)
        run, counts = run._replace(loss=loss, grad=grad), jnp.array(True)
    params = run.state.params
    run = _count(run._replace(validation=_validate(job, params, loss)), counts)
    run = _note_best(run, counts)
    if job.judges_itself:
        info = run.state.optimizer.info
        pace = run.pace.after(job.goals, before, (params, loss), jnp.inf, False)
        pace = optax.tree.where(counts, pace, run.pace)
        finite, at_minimum, ended = info.finite, info.at_minimum, info.stalled | pace.gave_up
    else:
        slope, rejected = total_size(run.grad), states.was_rejected(run.state.optimizer)
        pace = run.pace.after(job.goals, before, (params, loss), slope, rejected)
        at_minimum = probe_minimum(pace.wants_check, job.full_loss, params, loss, run.grad)
        finite, ended = jnp.isfinite(slope), at_minimum | pace.gave_up
    status = decide(
        job.goals, params, loss, finite, ended, at_minimum, pace.quiet, run.state.since_best
    )
    return run._replace(pace=pace, status=status, at_minimum=at_minimum & ended)


def _minibatch_step(job: Job, run: Run) -> Run:
    loss_fn, batch = take_batch(job.loss, job.data, job.num_batches, run.state.key, run.state.step)
    on_batch = lambda params: loss_fn(params, batch, job.args)
    if job.judges_itself:
        value, keywords = on_batch(run.state.params), {}
    else:
        value, grad = _value_and_grad(on_batch, run.state.params)
        keywords = {"value": value, "grad": grad}
    if states.find_scalar(run.state.optimizer, "oversampling") is not None:
        keywords["hints"] = Hints(minibatch=True)
    run = _update(job, run, loss_fn, batch, **keywords)
    run = _count(run._replace(batch_loss=value.astype(run.loss.dtype)), jnp.array(True))
    due = run.state.step % job.evaluate_every == 0
    judged = lambda: optax.tree.where(due, _note_best(_evaluate(job, run), due), run)
    run = jax.lax.cond(any_lane(due), judged, lambda: run)
    since_best = run.state.since_best
    status = decide(
        job.goals, run.state.params, run.loss, jnp.isfinite(value), since_best=since_best
    )
    return run._replace(status=status)


def _update(job: Job, run: Run, loss_fn: Restricted, data: PyTree, **keywords: Any) -> Run:
    state = run.state
    updates, optimizer_state = optax.with_extra_args_support(job.optimizer).update(
        keywords.get("grad"),
        state.optimizer,
        state.params,
        value_fn=loss_fn,
        data=data,
        args=job.args,
        **keywords,
    )
    # Some optimizers let a wider loss widen their state, which a loop cannot carry.
    optimizer_state = jax.tree.map(
        lambda new, old: new if new.dtype == old.dtype else new.astype(old.dtype),
        optimizer_state,
        state.optimizer,
    )
    params = optax.apply_updates(state.params, updates)
    return run._replace(state=state._replace(params=params, optimizer=optimizer_state))


def _value_and_grad(loss_fn: Any, params: PyTree) -> tuple[jax.Array, PyTree]:
    value, grad = jax.value_and_grad(loss_fn)(params)
    return value, jax.tree.map(jnp.conj, grad)


def _next_value_and_grad(job: Job, run: Run) -> tuple[jax.Array, PyTree]:
    afresh = lambda: _value_and_grad(job.full_loss, run.state.params)
    stored = states.stored_value_and_grad(run.state.optimizer)
    if stored is None or stored[0].dtype != run.loss.dtype:
        return afresh()
    return jax.lax.cond(any_lane(~jnp.isfinite(stored[0])), afresh, lambda: stored)


def _evaluate(job: Job, run: Run) -> Run:
    loss = job.full_loss(run.state.params)
    return run._replace(loss=loss, validation=_validate(job, run.state.params, loss))


def _validate(job: Job, params: PyTree, like: jax.Array) -> jax.Array | None:
    return None if job.validation is None else jnp.asarray(job.validation_loss(params), like.dtype)


def _score(loss: jax.Array, validation: jax.Array | None) -> jax.Array:
    score = loss if validation is None else validation
    return jnp.where(jnp.isfinite(score) & jnp.isfinite(loss), score, jnp.inf)


def _count(run: Run, counts: jax.Array) -> Run:
    step = jnp.where(counts, optax.safe_increment(run.state.step), run.state.step)
    return run._replace(
        state=run.state._replace(step=step), steps=run.steps + counts.astype(jnp.int32)
    )


def _note_best(run: Run, counts: jax.Array) -> Run:
    state, score = run.state, _score(run.loss, run.validation)
    is_better = score < state.best_score
    if run.validation is None:
        last_is_best = any(hasattr(node, "last_is_best") for node in states.nodes(state.optimizer))
        is_better = jnp.isfinite(score) & ((score <= state.best_score) | last_is_best)
    best_params, best_score, best_loss = optax.tree.where(
        is_better & counts,
        (state.params, score, run.loss),
        (state.best_params, state.best_score, run.best_loss),
    )
    since_best = jnp.where(is_better & counts, 0, state.since_best + counts.astype(jnp.int32))
    state = state._replace(best_params=best_params, best_score=best_score, since_best=since_best)
    return run._replace(state=state, best_loss=best_loss)


def _entry(job: Job, run: Run) -> History:
    optimizer = run.state.optimizer
    return History(
        loss=run.loss,
        validation=run.validation,
        batch_loss=run.batch_loss,
        damping=states.find_scalar(optimizer, "damping"),
        learning_rate=states.find_scalar(optimizer, "learning_rate"),
        params=run.state.params if job.record_params else None,
    )
