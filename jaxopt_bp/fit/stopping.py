"""When a fit ends."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import any_lane
from jaxopt_bp._trees import PyTree, ravel_real, rounding_unit, working_dtype
from jaxopt_bp.fit.result import Status

RUNNING = -1
_QUIET_STEPS = 10
# Long enough to sit out a warm-up or an accumulation of gradients.
_QUIET_STEPS_AWAY_FROM_A_MINIMUM = 300
_REJECTIONS = 3


class Goals(NamedTuple):
    """The user's stopping rules; each may be None."""

    target_loss: Any
    tolerance: Any
    patience: Any


class Pace(NamedTuple):
    """Whether a run still gets anywhere.

    Attributes:
      quiet: Steps in a row that changed nothing to speak of.
      rejected: Steps in a row that the optimizer rejected.
      least_slope: The smallest gradient so far, which shows progress that the loss is too coarse for.
    """

    quiet: jax.Array
    rejected: jax.Array
    least_slope: jax.Array

    def after(
        self,
        goals: Goals,
        before: tuple[PyTree, Any],
        now: tuple[PyTree, Any],
        slope: Any,
        rejected: Any,
    ) -> "Pace":
        """`before` and `now` are parameters with their loss; `slope` is the gradient's size."""
        eps, change = rounding_unit(now[0]), jnp.abs(now[1] - before[1])
        moved = total_size(jax.tree.map(jnp.subtract, now[0], before[0]))
        quiet = (change <= 16 * eps * jnp.abs(now[1])) | (moved <= eps * total_size(now[0]))
        quiet &= slope >= self.least_slope
        if goals.tolerance is not None and goals.target_loss is None:
            quiet |= change <= goals.tolerance * jnp.abs(now[1])
        return Pace(
            jnp.where(quiet, self.quiet + 1, 0),
            jnp.where(rejected & (moved == 0), self.rejected + 1, 0),
            jnp.minimum(self.least_slope, jnp.asarray(slope, self.least_slope.dtype)),
        )

    @property
    def wants_check(self) -> jax.Array:
        return ((self.quiet > 0) & (self.quiet % _QUIET_STEPS == 0)) | (
            self.rejected >= _REJECTIONS
        )

    @property
    def gave_up(self) -> jax.Array:
        return (self.quiet >= _QUIET_STEPS_AWAY_FROM_A_MINIMUM) | (self.rejected >= _REJECTIONS)


def total_size(tree: PyTree) -> jax.Array:
    dtype = working_dtype(tree)
    return jnp.asarray(sum(jnp.sum(jnp.abs(x), dtype=dtype) for x in jax.tree.leaves(tree)), dtype)


def probe_minimum(
    wanted: jax.Array,
    loss_fn: Callable[[PyTree], jax.Array],
    params: PyTree,
    loss: Any,
    grad: PyTree,
) -> jax.Array:
    """If `wanted`, whether short downhill moves of three lengths all fail to lower the loss."""
    eps = rounding_unit(params)

    def probe() -> jax.Array:
        point, unravel = ravel_real(params)
        downhill = jnp.where(ravel_real(grad)[0] > 0, -1, 1).astype(point.dtype)
        own, unit = jnp.abs(point), jnp.maximum(jnp.abs(point), 1)
        lengths = jnp.stack([eps**0.5 * own, eps**0.5 * unit, eps**0.25 * unit])
        losses = jax.lax.map(lambda length: loss_fn(unravel(point + length * downhill)), lengths)
        is_plateau = jnp.all(losses == loss) & (loss != 0) & jnp.all(ravel_real(grad)[0] == 0)
        return ~jnp.any(losses < loss - 100 * eps * jnp.abs(loss)) & ~is_plateau

    return wanted & jax.lax.cond(any_lane(wanted), probe, lambda: jnp.array(False))


def decide(
    goals: Goals,
    params: PyTree,
    loss: jax.Array,
    finite: Any = True,
    ended: Any = False,
    at_minimum: Any = False,
    quiet: Any = 0,
    since_best: Any = 0,
) -> jax.Array:
    """The status, or RUNNING. `ended` says that the optimizer can make no more progress."""
    satisfied = at_minimum if goals.target_loss is None else False
    rules = [(~(jnp.isfinite(loss) & finite), Status.NON_FINITE)]
    if goals.target_loss is not None:
        rules.append((loss <= goals.target_loss, Status.CONVERGED))
    if goals.tolerance is not None:
        attainable = goals.tolerance >= rounding_unit(params)
        satisfied &= attainable
        if goals.target_loss is None:
            rules.append(((quiet >= _QUIET_STEPS) & attainable, Status.CONVERGED))
    if goals.patience is not None:
        rules.append((since_best >= goals.patience, Status.VALIDATION))
    rules += [(ended & satisfied, Status.CONVERGED), (ended, Status.STALLED)]
    status = jnp.int32(RUNNING)
    for holds, outcome in reversed(rules):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status
