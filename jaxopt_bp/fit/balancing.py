"""Keeps the groups of a fit in balance as its curvature changes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import rarely
from jaxopt_bp._report import read_report
from jaxopt_bp.fit.job import Job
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

    def look() -> tuple[Any, jax.Array]:
        weights = job.weighted(state.weights).balanced_weights(state.params)
        pairs = jax.tree.map(
            lambda a, b: (a > _SLACK * b) | (b > _SLACK * a), weights, state.weights
        )
        # Where groups conflict, a whole move would swing the parameters, and the weights back.
        halfway = jax.tree.map(lambda a, b: jnp.sqrt(a) * jnp.sqrt(b), weights, state.weights)
        return halfway, jnp.any(jnp.stack(jax.tree.leaves(pairs)))

    doublings = jnp.log2(jnp.maximum(state.step / (_LOOKS * every), 1)).astype(jnp.int32)
    is_due = (state.step % (every << doublings) == 0) & (run.status == RUNNING)
    weights, is_off = rarely(is_due, look, lambda: (state.weights, jnp.array(False)))
    before = run.loss, run.best_loss, run.grad

    def evaluate() -> tuple[jax.Array, jax.Array, Any]:
        loss_fn = job.weighted(weights).full_loss
        points = jax.tree.map(lambda *both: jnp.stack(both), state.params, state.best_params)
        loss, best_loss = jax.lax.map(loss_fn, points)
        return (
            loss,
            best_loss,
            None if run.grad is None else value_and_grad(loss_fn, state.params)[1],
        )

    loss, best_loss, grad = rarely(is_off, evaluate, lambda: before)
    changes: dict[str, Any] = {"weights": optax.tree.where(is_off, weights, state.weights)}
    if job.validation is None:
        changes["best_score"] = jnp.where(
            is_off, best_loss.astype(state.best_score.dtype), state.best_score
        )
    if state.sampling is not None:
        changes["sampling"] = state.sampling.rescaled(
            jnp.where(is_off, best_loss / run.best_loss, 1)
        )
    return run._replace(
        state=state._replace(**changes),
        loss=loss,
        best_loss=best_loss,
        grad=grad,
        progress=optax.tree.where(is_off, initial_progress(loss), run.progress),
    )
