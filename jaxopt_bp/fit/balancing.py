"""Keeps the groups of a fit in balance as its curvature changes."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import rarely
from jaxopt_bp._report import read_report
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import FitState
from jaxopt_bp.fit.run import Run, value_and_grad
from jaxopt_bp.fit.stopping import RUNNING, initial_progress

# Steps between looks at the balance: of a least-squares method, and of any other.
_EVERY, _OTHERS_EVERY = 5, 100
# After twice so many looks, and then after each so many, the interval doubles.
_LOOKS = 10
# The weights stay while none is off by this factor, so that the loss settles and can converge.
_SLACK = 2.0


def rebalanced(job: Job, run: Run) -> Run:
    """The run after a step, with new weights if they are due, and its losses by those."""
    state = run.state
    every = _OTHERS_EVERY if read_report(state.optimizer).info is None else _EVERY
    doublings = jnp.log2(jnp.maximum(state.step / (_LOOKS * every), 1)).astype(jnp.int32)
    is_due = (state.step % (every << doublings) == 0) & (run.status == RUNNING)
    unchanged = state.weights, jnp.array(False)
    weights, is_off = rarely(is_due, lambda: _look(job, state), lambda: unchanged)
    # The optimizer's state stays outside the branch, which would copy it.
    bare = run._replace(state=state._replace(optimizer=None))
    run = rarely(is_off, lambda: _measured_by(weights, job, bare), lambda: bare)
    return run._replace(state=run.state._replace(optimizer=state.optimizer))


def _look(job: Job, state: FitState) -> tuple[Any, jax.Array]:
    """The next weights, and whether they are needed."""
    weights = job.weighted(state.weights).balanced_weights(state.params)
    is_far = lambda a, b: (a > _SLACK * b) | (b > _SLACK * a)
    flags = jax.tree.leaves(jax.tree.map(is_far, weights, state.weights))
    # Where groups conflict, a whole move would swing the parameters, and the weights back.
    halfway = jax.tree.map(lambda a, b: jnp.sqrt(a) * jnp.sqrt(b), weights, state.weights)
    return halfway, jnp.any(jnp.stack(flags))


def _measured_by(weights: Any, job: Job, run: Run) -> Run:
    state, loss_fn = run.state._replace(weights=weights), job.weighted(weights).full_loss
    points = jax.tree.map(lambda *both: jnp.stack(both), state.params, state.best_params)
    loss, best_loss = jax.lax.map(loss_fn, points)
    if job.validation is None:
        state = state._replace(best_score=best_loss.astype(state.best_score.dtype))
    if state.sampling is not None:
        state = state._replace(sampling=state.sampling.rescaled(best_loss / run.best_loss))
    grad = None if run.grad is None else value_and_grad(loss_fn, state.params)[1]
    progress = initial_progress(loss)
    return run._replace(state=state, loss=loss, best_loss=best_loss, grad=grad, progress=progress)
