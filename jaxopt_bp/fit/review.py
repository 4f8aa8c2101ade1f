"""What happens when a run needs a closer look: the verdict, and perhaps a second attempt."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._box import Box
from jaxopt_bp._compile import jit_arrays
from jaxopt_bp._jaxprs import Program
from jaxopt_bp._report import Report, Restart, StepInfo, read_report
from jaxopt_bp._trees import PyTree, ravel_real, rounding_unit
from jaxopt_bp.curvature import bind
from jaxopt_bp.curvature.hessian import gradient_of
from jaxopt_bp.curvature.structure.layers import find_network, hidden_matrices
from jaxopt_bp.curvature.undamped import Undamped, solve_undamped
from jaxopt_bp.fit.implicit import without_derivatives
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.minimum import Verdict, examine, no_names
from jaxopt_bp.fit.run import Run, value_and_grad
from jaxopt_bp.fit.steps import status_of
from jaxopt_bp.fit.stopping import RUNNING, initial_progress, is_above, total_size

# The most parameters for which a curved valley is followed.
_MOST_IN_VALLEYS = 100


class _Network(NamedTuple):
    """Which coordinates of `ravel_real(params)` belong to a network, and to each hidden matrix."""

    members: np.ndarray
    layers: list[slice]


@functools.partial(jit_arrays, is_hasty=lambda *_: True)
def review(job: Job, run: Run, start: PyTree) -> Run:
    """Decides on a run that is TO_BE_CHECKED. Most least-squares fits need not compile this."""
    state, report = run.state, read_report(run.state.optimizer)
    job = job.weighted(state.weights).anchored(state.params)
    network = _find_network(job, state.params)
    if report.info is None:
        # Any other optimizer may be sitting out a warm-up or an accumulation of gradients.
        is_stuck = run.progress.is_rejected | (run.progress.is_idle & report.searches)
        verdict = _examine(job, run, report, start, network, is_stuck)
        is_flat = total_size(job.free_gradient(state.params, run.grad)) == 0
        ended = verdict.at_minimum | is_stuck | is_flat
        return _decided(job, run._replace(progress=run.progress.postponed()), verdict, ended)

    info, restart = report.info, report.restart
    if network.members.any() or report.evidence is not None:  # Their own test is final.
        return _decided(job, run, Verdict(info.at_minimum, no_names(), None), True, info.finite)
    verdict = _examine(job, run, report, start if restart is None else restart.start, network, True)
    verdict = verdict._replace(at_minimum=verdict.at_minimum & info.finite)
    decided = _decided(job, run, verdict, True, info.finite)
    if restart is None or job.validation is not None or job.seeks_fixed_point:
        return decided
    goes_on, anew = _try_again(job, run, info, restart, verdict)
    return optax.tree.where(goes_on & restart.is_allowed & ~report.regularized, anew, decided)


def _try_again(
    job: Job, run: Run, info: StepInfo, restart: Restart, verdict: Verdict
) -> tuple[jax.Array, Run]:
    """Whether to go on, and the run that would.

    A doubtful fit is repeated with other scales. It then finishes from the better of the two
    endings, and from any lower point that a verdict comes across.
    """
    state, is_doubtful = run.state, ~verdict.at_minimum | (restart.is_overdue & ~info.stalled)
    repeats = restart.is_first & (is_doubtful | verdict.is_suspect) & (state.step > 1)
    returns = restart.is_second & (~(run.loss <= run.best_loss) | restart.is_overdue)
    # Another link may hold the parameters to a constraint that the verdict knows nothing of.
    lowest = verdict.lowest if run.grad is None else state.params
    moves = is_doubtful & info.finite & (total_size(optax.tree.sub(lowest, state.params)) > 0)
    params = optax.tree.where(returns, state.best_params, lowest)
    params = optax.tree.where(repeats, job.inside(restart.start), params)

    # On its own, the method reports the loss with its next step.
    loss, grad = jnp.full_like(run.loss, jnp.inf), None
    if run.grad is not None:
        loss, grad = value_and_grad(job.full_loss, params)
    return repeats | returns | moves, run._replace(
        state=state._replace(params=params, optimizer=restart.reset(state.optimizer, repeats)),
        loss=loss,
        grad=grad,
        progress=initial_progress(loss),
        status=jnp.int32(RUNNING),
        at_minimum=jnp.array(False),
    )


def holding(report: Report, held: PyTree, params: PyTree) -> PyTree:
    """`params`, but `held` in the leaves that a link of the optimizer froze."""
    if report.info is None:
        return params
    return jax.tree.map(jnp.where, report.info.free, params, held)


def active_bounds(job: Job, params: PyTree) -> Box | None:
    """The box that holds what a bound blocks at `params`, or None if there are no bounds."""
    if job.box is None or job.box.only_holds:
        return job.box
    point, unravel = ravel_real(params)
    slopes = lambda: gradient_of(lambda point: job.full_loss(unravel(point)), point)(point)
    gradient = without_derivatives(slopes)
    return job.box.active(params, unravel(gradient))


def _examine(
    job: Job, run: Run, report: Report, start: PyTree, network: _Network, lenient: Any
) -> Verdict:
    state = run.state
    # Other methods may hover around their best point. One that has left it has not converged there.
    judges_best = report.info is None and job.validation is None
    params = state.best_params if judges_best else state.params
    point, unravel = ravel_real(params)
    active = active_bounds(job, params)

    def allowed(point: jax.Array) -> PyTree:
        inside = job.inside(holding(report, params, unravel(point)))
        return inside if active is None else active.fixed(inside)

    free = jax.jvp(allowed, (point,), (jnp.ones_like(point),))[1]

    def gauss_newton(point: jax.Array, free: jax.Array) -> Undamped:
        trees = allowed(point), unravel(free.astype(point.dtype))
        found = solve_undamped(job.loss, *trees, job.data, job.args)
        return found._replace(step=ravel_real(found.step)[0])

    follows_valleys = report.info is not None and len(point) <= _MOST_IN_VALLEYS
    verdict = examine(
        lambda point: job.full_loss(allowed(point)),
        point,
        start=ravel_real(start)[0],
        gauss_newton=gauss_newton if follows_valleys else None,
        eps=rounding_unit(params),
        free=ravel_real(free)[0] != 0,
        in_network=network.members,
        layers=network.layers,
        lenient=lenient,
        has_kinks=job.loss.has_kinks,
    )
    has_left = judges_best and is_above(state.params, run.loss, params, run.best_loss)
    at_minimum = verdict.at_minimum & jnp.logical_not(has_left)
    return verdict._replace(at_minimum=at_minimum, lowest=allowed(verdict.lowest))


def _decided(job: Job, run: Run, verdict: Verdict, ended: Any, finite: Any = True) -> Run:
    status = status_of(job, run, finite=finite, ended=ended, at_minimum=verdict.at_minimum)
    named = jnp.where(ended, verdict.without_effect, no_names())
    return run._replace(status=status, at_minimum=verdict.at_minimum, without_effect=named)


def _find_network(job: Job, params: PyTree) -> _Network:
    leaves = jax.tree.leaves(params)
    if job.objective is None:
        network, hidden = find_network(Program(job.full_loss, params), len(leaves))
    else:
        layout = bind(job.objective, params, job.data, job.args, job.loss.complete).layout
        leaves, network, hidden = layout.leaves, layout.network, layout.hidden
    sizes = [leaf.size * (1 + jnp.iscomplexobj(leaf)) for leaf in leaves]
    ends = np.cumsum(sizes)
    layers = [slice(ends[i] - sizes[i], ends[i]) for i in hidden_matrices(leaves, hidden)]
    return _Network(np.repeat([i in network for i in range(len(leaves))], sizes), layers)
