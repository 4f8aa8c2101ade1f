"""Runs a fit under `jit`, `vmap` or differentiation, as one loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._batching import in_blocks, rarely
from jaxopt_bp._compile import Mixed
from jaxopt_bp._packing import unpacked
from jaxopt_bp._placement import default_device
from jaxopt_bp._report import all_records, read_report, reports_loss
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit import loop
from jaxopt_bp.fit.implicit import attach_derivatives, without_derivatives
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.quick import can_be_quick, quick_run
from jaxopt_bp.fit.result import FitResult, FitState, History, Status
from jaxopt_bp.fit.review import active_bounds, holding
from jaxopt_bp.fit.run import Run, history_entry, start
from jaxopt_bp.fit.steps import with_optimizer
from jaxopt_bp.fit.stopping import RUNNING
from jaxopt_bp.objectives.restricted import SetAside
from jaxopt_bp.optimizers.bfgs import BfgsState

_LARGEST_HISTORY = 10**9
_FEW_PARAMETERS = 12
# Under `vmap`, the fits that the quick steps leave open are gathered in blocks.
_LEAST_BLOCK, _BLOCKS, _BLOCKS_ON_A_CPU = 32, 16, 1024


def fit_traced(
    job: Job,
    optimizer: Any,
    state: FitState,
    set_aside: SetAside,
    max_steps: int,
    is_resumed: bool,
    assume_stationary: bool,
) -> FitResult:
    start_params, is_least_squares = state.params, read_report(state.optimizer).info is not None
    if is_least_squares and job.objective and job.objective.expects_repairs(start_params, job.data):
        job = job.with_repairs()

    def finish(job: Job, run: Run, history: History) -> tuple[Run, History]:
        whole = lambda: loop.run_whole(with_optimizer(job, optimizer, run), run, history, max_steps)
        return in_blocks(whole, 1) if _is_faster_alone(job, state) else whole()

    def with_room(run: Run, history: History) -> History:
        _check_history_size(history, max_steps)
        return loop.with_room(history, run.steps, max_steps)

    def quickly() -> tuple[Run, History, FitState]:
        run, history = quick_run(job, state, np.int32(0), np.int32(max_steps))
        begun = run, with_room(run, history)
        rest = lambda: finish(job._replace(is_handed_on=True), *begun)
        is_open = (run.status == RUNNING) & (run.steps < max_steps)
        blocks = _BLOCKS_ON_A_CPU if default_device().platform == "cpu" else _BLOCKS
        run, history = rarely(is_open, rest, lambda: begun, _LEAST_BLOCK, blocks)
        return run, history, run.state

    def whole() -> tuple[Run, History, FitState]:
        run = start(job, state, is_resumed)
        first = jax.tree.map(lambda entry: entry[None], history_entry(job, run))
        run, history = finish(job, run, with_room(run, first))
        if not job.changes_rows:
            return run, history, run.state
        last = loop.finish_minibatches(job, run)
        patch = lambda column, entry: None if entry is None else column.at[run.steps].set(entry)
        history = history._replace(
            loss=patch(history.loss, last.loss),
            validation=patch(history.validation, last.validation),
        )
        return last, history, run.state

    is_quick = max_steps > 0 and not is_resumed and can_be_quick(job, optimizer, state)
    run, history, state = without_derivatives(quickly if is_quick else whole)
    report = read_report(state.optimizer)
    job = job.weighted(state.weights)
    active = active_bounds(job, run.state.best_params)

    def held(params: PyTree) -> PyTree:
        """What a link froze or a bound blocks is a constant, and does not move with the data."""
        params = holding(report, start_params, params)
        return params if active is None else active.fixed(params)

    is_minimum = run.at_minimum & (job.validation is None)
    best, loss = attach_derivatives(
        lambda params, anchor: job.anchored(held(anchor)).full_loss(held(params)),
        run.state.best_params,
        run.best_loss,
        is_stationary=assume_stationary | (is_minimum & jnp.logical_not(report.regularized)),
        is_minimiser=report.evidence is None,
        has_weights=job.seeks_fixed_point,
    )
    status = jnp.where(run.status == RUNNING, jnp.int32(Status.MAX_STEPS), run.status)
    params, ending = Mixed(set_aside.complete(held(best))), (run.steps, status, run.at_minimum)
    history, state = unpacked((history, state))
    return FitResult(params, loss, *ending, history, state, run.without_effect)


def _is_faster_alone(job: Job, state: FitState) -> bool:
    """A CPU factors one matrix at a time anyway, and alone a fit stays in cache and never waits."""
    is_dense = any(isinstance(each, BfgsState) for each in all_records(state.optimizer))
    size = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    has_matrix = is_dense or reports_loss(state.optimizer)
    return default_device().platform == "cpu" and has_matrix and size >= _FEW_PARAMETERS


def _check_history_size(history: History, max_steps: int) -> None:
    size = max_steps * sum(column.size // len(column) for column in jax.tree.leaves(history))
    if size > _LARGEST_HISTORY:
        raise ValueError(
            f"Under jit or vmap the history is allocated whole, and max_steps={max_steps:,} would "
            f"make it {size:,} numbers. Lower max_steps and continue with state=."
        )
