"""One step of each kind of fit: update, evaluate, keep the best, and decide whether to go on."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp._contract import Hints
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit import states
from jaxopt_bp.fit.batches import take_batch
from jaxopt_bp.fit.job import Job, judges_itself
from jaxopt_bp.fit.run import Run, note_best, value_and_grad
from jaxopt_bp.fit.stopping import IN_DOUBT, RUNNING, decide, total_size
from jaxopt_bp.objectives.restricted import Restricted


def step(job: Job, run: Run) -> Run:
    if job.num_batches > 1:
        return _minibatch_step(job, run)
    return (_self_judged_step if judges_itself(job.optimizer) else _gradient_step)(job, run)


def evaluate(job: Job, run: Run) -> Run:
    """Evaluates a minibatch fit on all its data."""
    params = run.state.params
    run = run._replace(loss=job.full_loss(params), validation=job.validation_loss(params))
    return note_best(run)


def verdict(job: Job, run: Run, **findings: Any) -> jax.Array:
    state = run.state
    counts = {"slow": run.pace.slow, "since_best": state.since_best}
    return decide(job.goals, state.params, run.loss, **counts, **findings)


def _self_judged_step(job: Job, before: Run) -> Run:
    run = _update(job, before, job.loss, job.data, hints=Hints(may_pause=True))
    info = run.state.optimizer.info
    run = run._replace(loss=jnp.where(info.accepted, info.loss.astype(run.loss.dtype), run.loss))
    counts = info.finite & ~states.is_paused(run.state.optimizer)
    run = _after_full_step(job, before, run, counts)
    ended = info.stalled | run.pace.is_idle
    status = verdict(job, run, finite=info.finite, ended=ended, at_minimum=info.at_minimum)
    return run._replace(status=status, at_minimum=ended & info.at_minimum & info.finite)


def _gradient_step(job: Job, before: Run) -> Run:
    run = _update(job, before, job.loss, job.data, value=before.loss, grad=before.grad)
    loss, grad = _next_value_and_grad(job, run)
    slope, rejected = total_size(grad), states.was_rejected(run.state.optimizer)
    run = run._replace(loss=loss, grad=grad)
    hovers = states.searches(run.state.optimizer)
    run = _after_full_step(job, before, run, True, slope=slope, rejected=rejected, hovers=hovers)
    status = verdict(job, run, finite=jnp.isfinite(slope))
    return run._replace(status=jnp.where((status == RUNNING) & run.pace.in_doubt, IN_DOUBT, status))


def _after_full_step(job: Job, before: Run, run: Run, counts: Any, **findings: Any) -> Run:
    params = run.state.params
    points = (before.state.params, before.loss), (params, run.loss)
    pace = optax.tree.where(counts, run.pace.after(job.goals, *points, **findings), run.pace)
    run = run._replace(validation=job.validation_loss(params), pace=pace)
    return note_best(_count(run, counts), counts)


def _minibatch_step(job: Job, run: Run) -> Run:
    state = run.state
    loss_fn, batch = take_batch(job.loss, job.data, job.num_batches, state.key, state.step)
    on_batch = job._replace(loss=loss_fn, data=batch).full_loss
    keywords: dict[str, Any] = {}
    if judges_itself(job.optimizer):
        value = on_batch(state.params)
    else:
        value, grad = value_and_grad(on_batch, state.params)
        keywords.update(value=value, grad=grad)
    if states.takes_hints(state.optimizer):
        keywords.update(hints=Hints(minibatch=True))
    run = _update(job, run, loss_fn, batch, **keywords)
    run = _count(run._replace(batch_loss=value.astype(run.loss.dtype)), True)
    due = run.state.step % job.evaluate_every == 0
    # The optimizer's state stays outside the `cond`, which would copy it.
    judged = lambda: _scores(optax.tree.where(due, evaluate(job, run), run))
    scores = jax.lax.cond(any_in_batch(due), judged, lambda: _scores(run))
    kept = {"params": run.state.params, "optimizer": run.state.optimizer}
    run = scores._replace(state=scores.state._replace(**kept))
    return run._replace(status=verdict(job, run, finite=jnp.isfinite(value)))


def _scores(run: Run) -> Run:
    return run._replace(state=run.state._replace(params=None, optimizer=None))


def _update(job: Job, run: Run, loss_fn: Restricted, data: PyTree, **keywords: Any) -> Run:
    state = run.state
    keywords.update(value_fn=loss_fn, data=data, args=job.args)
    if states.takes_full_params(state.optimizer):
        keywords.update(full_params=state.params)
    grad: PyTree = keywords.get("grad")
    updates, after = job.optimizer.update(grad, state.optimizer, state.params, **keywords)
    # Some optimizers let a wider loss widen their state, which a loop cannot carry.
    narrow = lambda new, old: new if jnp.result_type(new) == old.dtype else new.astype(old.dtype)
    after = jax.tree.map(narrow, after, state.optimizer)
    params = optax.apply_updates(state.params, updates)
    return run._replace(state=state._replace(params=params, optimizer=after))


def _next_value_and_grad(job: Job, run: Run) -> tuple[jax.Array, PyTree]:
    afresh = lambda: value_and_grad(job.full_loss, run.state.params)
    stored = states.stored_value_and_grad(run.state.optimizer)
    if stored is None or stored[0].dtype != run.loss.dtype:
        return afresh()
    return jax.lax.cond(any_in_batch(~jnp.isfinite(stored[0])), afresh, lambda: stored)


def _count(run: Run, counts: Any) -> Run:
    total = jnp.where(counts, optax.safe_increment(run.state.step), run.state.step)
    return run._replace(state=run.state._replace(step=total), steps=run.steps + jnp.int32(counts))
