"""A fit of a small formula takes Levenberg-Marquardt's quick steps in a loop of their own.

That is the path that `update` would take, but it compiles in a fraction of the time, and each
step starts from the pass that judged the last. Most curves need nothing else.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._compile import jit_arrays
from jaxopt_bp._report import scalars_on_host
from jaxopt_bp._trees import mesh_of
from jaxopt_bp.curvature import bind, find_hardware, make_plan
from jaxopt_bp.curvature.normal import is_small_formula
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.minimum import no_names
from jaxopt_bp.fit.result import FitState, History
from jaxopt_bp.fit.run import Run
from jaxopt_bp.fit.stopping import decide, initial_progress
from jaxopt_bp.optimizers import quick_steps
from jaxopt_bp.optimizers.levenberg_marquardt import levenberg_marquardt

# With more numbers than this, the passes take longer than compiling them well.
_LONG_DATA = 10**5


def can_be_quick(job: Job, optimizer: Any, state: FitState) -> bool:
    """Whether the optimizer starts with quick steps, and the fit wants nothing between them."""
    extras = job.validation, job.goals.tolerance, job.batch_loss, job.balance
    return (
        optimizer is levenberg_marquardt()
        and all(each is None for each in extras)
        and not job.record_params
        and job.objective is not None
        and is_small_formula(job.objective, state.params)
        and mesh_of((job.data, state.params)) is None
    )


def is_quick(state: FitState) -> bool:
    """Whether a fit that `can_be_quick` has not been handed on yet."""
    return bool(scalars_on_host(state.optimizer).is_quick)


def is_at_its_best(state: FitState) -> bool:
    pairs = zip(*map(jax.tree.leaves, (state.params, state.best_params)), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


@functools.partial(jit_arrays, is_hasty=lambda job, *_: optax.tree.size(job.data) < _LONG_DATA)
def quick_run(job: Job, state: FitState, taken: Any, count: Any) -> tuple[Run, History]:
    """Up to `count` more steps of a call that has `taken` some, from a state at its best point.

    Their history begins with the start, and ends in zeros.
    """
    assert job.objective is not None
    inputs = job.inside(state.params), job.data, job.args
    problem = bind(job.objective, *inputs, job.loss.complete, box=job.box)
    plan = make_plan(problem, find_hardware())
    found = quick_steps.descend(problem, plan, state.optimizer, count, job.goals.target_loss)
    params, loss = problem.tree_of(problem.layout.unflatten(found.point)), found.loss
    state = state._replace(
        params=params,
        optimizer=quick_steps.after_descent(problem, state.optimizer, found),
        step=state.step + found.steps,
        best_params=params,
        best_score=jnp.where(jnp.isfinite(loss), loss, jnp.inf),
    )
    ending = {"ended": found.has_converged, "at_minimum": found.has_converged}
    run = Run(
        state=state,
        loss=loss,
        validation=None,
        grad=None,
        batch_loss=None,
        best_loss=loss,
        steps=taken + found.steps,
        progress=initial_progress(loss),
        status=decide(job.goals, params, loss, **ending),
        at_minimum=found.has_converged,
        without_effect=no_names(),
    )
    return run, History(loss=found.history[0], damping=found.history[1])
