"""One step of each kind of fit: update, evaluate, keep the best, and decide whether to go on."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_in_batch, is_mapped
from jaxopt_bp._compile import Traced, full_precision
from jaxopt_bp._contract import Hints, Sealed
from jaxopt_bp._report import Report, read_on_host, read_report, reports_loss
from jaxopt_bp._trees import PyTree, rounding_unit
from jaxopt_bp.fit import states
from jaxopt_bp.fit.balancing import rebalanced
from jaxopt_bp.fit.batches import rows_of_step
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import Status
from jaxopt_bp.fit.run import Run, note_best, value_and_grad
from jaxopt_bp.fit.stopping import RUNNING, TO_BE_CHECKED, decide, total_size


def with_optimizer(job: Job, optimizer: Any, run: Run) -> Job:
    """Any optimizer but a sealed one may call the user's code, so it is traced as the loss is."""
    job = job._replace(move=None)
    move = lambda frozen: jax.tree_util.Partial(_move, optimizer, frozen)
    if isinstance(optimizer, Sealed):
        return job._replace(move=move(()))
    trace = full_precision()(lambda frozen: Traced(move(frozen), job, run))
    traced = trace(())
    # A link after a search may drop part of its step. The search must plan for that.
    if read_on_host(run.state.optimizer).searches and (frozen := _never_moved(traced, job, run)):
        traced = trace(frozen)
    return job._replace(move=traced)


def _never_moved(move: Traced, job: Job, run: Run) -> tuple[int, ...]:
    """The leaves whose next value depends on nothing but the parameters and their bounds."""
    (program, inputs), leaves = move.read(), jax.tree.leaves(job)
    places, bounds = range(len(jax.tree.leaves(run.state.params))), jax.tree.leaves(job.box)
    own = [i for i, leaf in enumerate(leaves) if any(leaf is each for each in bounds)]
    own += [len(leaves) + place for place in places]
    moved = program.downstream(set(program.inputs) - {inputs[i] for i in own})
    return tuple(place for place in places if program.outputs[place] not in moved)


def step(job: Job, run: Run) -> Run:
    take = _minibatch_step if job.changes_rows else _full_step
    run = take(job.weighted(run.state.weights), run)
    return run if job.balance is None else rebalanced(job, run)


def evaluate(job: Job, run: Run) -> Run:
    """Evaluates a minibatch fit on all its data."""
    params = run.state.params
    run = run._replace(loss=job.full_loss(params), validation=job.validation_loss(params))
    return note_best(run, is_onward=job.seeks_fixed_point)


def status_of(job: Job, run: Run, **findings: Any) -> jax.Array:
    state = run.state
    counts = {"slow": run.progress.slow, "since_best": state.since_best}
    if state.sampling is not None:
        counts["is_level"] = state.sampling.is_level
    return decide(job.goals, state.params, run.loss, **counts, **findings)


def _full_step(job: Job, before: Run) -> Run:
    run, _ = _update(job, before)
    report = read_report(run.state.optimizer)
    if before.grad is None:
        info: Any = report.info
        is_new = info.accepted | jnp.isinf(run.loss)
        run = run._replace(loss=jnp.where(is_new, info.loss.astype(run.loss.dtype), run.loss))
        finite = counts = info.finite
        findings = {}
    else:
        loss, grad = _next_value_and_grad(job, run, report)
        run = run._replace(loss=loss, grad=grad)
        slope = total_size(job.free_gradient(run.state.params, grad))
        finite, counts = jnp.isfinite(slope), True
        hovers = report.searches and report.info is None
        findings = {"slope": slope, "rejected": report.rejected, "hovers": hovers}

    params = run.state.params
    points = (before.state.params, before.loss), (params, run.loss)
    progress = run.progress.after(job.goals, *points, **findings)
    run = run._replace(validation=job.validation_loss(params), progress=progress)
    run = note_best(_count(run, counts), counts, _is_onward(job, before, run))
    if report.info is not None:
        return _after_own_test(job, run, report, finite)
    status = status_of(job, run, finite=finite)
    is_due = (status == RUNNING) & progress.has_stagnated
    return run._replace(status=jnp.where(is_due, TO_BE_CHECKED, status))


def _is_onward(job: Job, before: Run, run: Run) -> Any:
    """Whether the new point is the best, even if its loss is not the lowest."""
    is_general = job.objective is not None and job.objective.criterion.is_general
    if job.seeks_fixed_point or not (is_general and reports_loss(run.state.optimizer)):
        return job.seeks_fixed_point
    # The method resolves gains that the rounding of a likelihood's sum hides.
    is_rounding = run.loss - before.loss <= rounding_unit(run.loss) ** 0.5 * jnp.abs(run.loss)
    return is_rounding & (before.loss == before.best_loss)


def _after_own_test(job: Job, run: Run, report: Report, finite: jax.Array) -> Run:
    """Takes a least-squares method's word for a minimum, and has any other ending checked."""
    info: Any = report.info
    # A later link may have moved on from the point that the method tested.
    stays = jnp.isclose(run.loss, info.loss, rtol=rounding_unit(run.state.params) ** 0.5, atol=0)
    stalled = info.stalled & (stays | (run.progress.quiet > 0) | (run.grad is None))
    at_minimum, ended = stalled & info.at_minimum & finite, stalled | run.progress.is_idle
    status = status_of(job, run, finite=finite, ended=ended, at_minimum=at_minimum)
    is_due = ((status == Status.STALLED) & ended & ~at_minimum) | (
        (status == Status.NON_FINITE) & (run.steps > 0)
    )
    if report.restart is not None and job.validation is None and not job.seeks_fixed_point:
        is_due |= report.restart.is_overdue & (status == RUNNING) & ~report.regularized
        is_due |= report.restart.is_second & (status != RUNNING) & ~(run.loss <= run.best_loss)
    return run._replace(status=jnp.where(is_due, TO_BE_CHECKED, status), at_minimum=at_minimum)


def _minibatch_step(job: Job, run: Run) -> Run:
    run, value = _update(job, run)
    run = _count(run._replace(batch_loss=value.astype(run.loss.dtype)), True)
    due = run.state.step % job.evaluate_every == 0
    # The optimizer's state stays outside the `cond`, which would copy it.
    judged = lambda: _scores(optax.tree.where(due, _with_sampling(job, evaluate(job, run)), run))
    scores = jax.lax.cond(any_in_batch(due), judged, lambda: _scores(run))
    kept = {"params": run.state.params, "optimizer": run.state.optimizer}
    run = scores._replace(state=scores.state._replace(**kept))
    info = read_report(run.state.optimizer).info
    finite = jnp.isfinite(value + total_size(run.state.params)) & (info is None or info.finite)
    return run._replace(status=status_of(job, run, finite=finite))


def _with_sampling(job: Job, run: Run) -> Run:
    state = run.state
    if state.sampling is None:
        return run
    sampling = state.sampling.after(run.best_loss, run.batch_loss, job.first_share)
    return run._replace(state=state._replace(sampling=sampling))


def _scores(run: Run) -> Run:
    return run._replace(state=run.state._replace(params=None, optimizer=None))


def _update(job: Job, run: Run) -> tuple[Run, Any]:
    params, after, value = job.move(job._replace(move=None), run)
    return run._replace(state=run.state._replace(params=params, optimizer=after)), value


def _move(
    optimizer: Any, frozen: tuple[int, ...], job: Job, run: Run
) -> tuple[PyTree, PyTree, Any]:
    """The next parameters and optimizer state, and the loss on the batch before them."""
    job = job.weighted(run.state.weights)
    state, value, grad, loss_fn, data = run.state, run.loss, run.grad, job.loss, job.data
    keywords: dict[str, Any] = {}
    if job.batch_loss is not None:
        loss_fn, data, hints = rows_of_step(job, state)
        on_batch = job._replace(loss=loss_fn, data=data).full_loss
        if not reports_loss(state.optimizer):
            value, grad = value_and_grad(on_batch, state.params)
        elif job.samplers is None:
            value = on_batch(state.params)
        if read_report(state.optimizer).reads_hints:
            keywords.update(hints=hints)
    elif reports_loss(state.optimizer):
        is_running = run.status == RUNNING
        keywords.update(
            hints=Hints(wanted=is_running | ~is_mapped(is_running), is_handed_on=job.is_handed_on)
        )
    if grad is not None:
        keywords.update(value=value, grad=grad)
    keywords.update(value_fn=loss_fn.anchored(state.params), data=data, args=job.args)
    if states.takes_full_params(state.optimizer):
        keywords.update(full_params=state.params)
    if job.box is not None and states.keeps_to_bounds(state.optimizer, job.box):
        keywords.update(bounds=job.box)
    leaves, structure = jax.tree.flatten(grad)
    incoming = structure.unflatten(
        jnp.zeros_like(x) if i in frozen else x for i, x in enumerate(leaves)
    )
    updates, after = optimizer.update(incoming, state.optimizer, state.params, **keywords)
    # Some optimizers let a wider loss widen their state, which a loop cannot carry.
    narrow = lambda new, old: new if jnp.result_type(new) == old.dtype else new.astype(old.dtype)
    after = jax.tree.map(narrow, after, state.optimizer)
    if job.samplers is not None and (info := read_report(after).info) is not None:
        value = info.loss
    apply = optax.apply_updates if job.box is None else job.box.moved
    return apply(state.params, updates), after, value


def _next_value_and_grad(job: Job, run: Run, report: Report) -> tuple[jax.Array, PyTree]:
    afresh = lambda: value_and_grad(job.full_loss, run.state.params)
    stored = report.value_and_grad
    is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(stored)))
    if stored is None or stored[0].dtype != run.loss.dtype or is_complex or job.seeks_fixed_point:
        return afresh()
    return jax.lax.cond(any_in_batch(~jnp.isfinite(stored[0])), afresh, lambda: stored)


def _count(run: Run, counts: Any) -> Run:
    total = jnp.where(counts, optax.safe_increment(run.state.step), run.state.step)
    return run._replace(state=run.state._replace(step=total), steps=run.steps + jnp.int32(counts))
