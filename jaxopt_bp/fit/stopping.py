"""When a fit ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, rounding_unit, working_dtype
from jaxopt_bp.fit.result import Status

RUNNING = -1
# The optimizer has stagnated, and the loop pauses to ask whether this is a minimum.
TO_BE_CHECKED = -2

_SLOW_STEPS = 10
_QUIET_STEPS = 10
_IDLE_STEPS = 300
_REJECTIONS = 3


class Goals(NamedTuple):
    """The user's stopping rules; each may be None."""

    target_loss: Any
    tolerance: Any
    patience: Any


class Progress(NamedTuple):
    """Whether a run still gets anywhere.

    Attributes:
      quiet: Steps in a row that changed nothing to speak of.
      patience: How many of those call for a check.
      slow: Moves in a row that changed the loss by less than the tolerance.
      rejected: Steps in a row that the optimizer rejected.
      mark: The last loss that was clearly the lowest, so that tiny gains add up.
      least_slope: The smallest gradient so far, which shows progress too fine for the loss.
    """

    quiet: jax.Array
    patience: jax.Array
    slow: jax.Array
    rejected: jax.Array
    mark: jax.Array
    least_slope: jax.Array

    def after(
        self,
        goals: Goals,
        before: tuple[PyTree, jax.Array],
        now: tuple[PyTree, jax.Array],
        slope: Any = jnp.inf,
        rejected: Any = False,
        hovers: bool = False,
    ) -> Progress:
        """`before` and `now` are parameters with their loss; `slope` is the gradient's size.

        A method that `hovers` may keep trying steps around a minimum, and so never be still.
        """
        params, loss = now
        noise, change = 16 * rounding_unit(loss) * jnp.abs(loss), jnp.abs(loss - before[1])
        moved = total_size(jax.tree.map(jnp.subtract, params, before[0]))
        is_still = (change <= noise) | (moved <= rounding_unit(params) * total_size(params))
        is_lower, slope = loss < self.mark - noise, jnp.asarray(slope, loss.dtype)
        is_quiet = (is_still | hovers) & ~is_lower & (slope >= self.least_slope)
        is_slow = goals.tolerance is not None and change <= goals.tolerance * jnp.abs(loss)
        return self._replace(
            quiet=jnp.where(is_quiet, self.quiet + 1, 0),
            slow=jnp.where(is_slow, self.slow + jnp.int32(moved > 0), 0),
            rejected=jnp.where(rejected & (moved == 0), self.rejected + 1, 0),
            mark=jnp.where(is_lower, loss, self.mark),
            least_slope=jnp.minimum(self.least_slope, slope),
        )

    def postponed(self) -> Progress:
        """After each check that finds no minimum the next waits longer, so they cost little."""
        return self._replace(patience=2 * self.patience)

    @property
    def has_stagnated(self) -> jax.Array:
        return (self.quiet >= self.patience) | self.is_rejected

    @property
    def is_rejected(self) -> jax.Array:
        return self.rejected >= _REJECTIONS

    @property
    def is_idle(self) -> jax.Array:
        return self.quiet >= _IDLE_STEPS


def initial_progress(loss: jax.Array) -> Progress:
    zero = jnp.int32(0)
    return Progress(zero, jnp.int32(_QUIET_STEPS), zero, zero, loss, jnp.full_like(loss, jnp.inf))


def is_above(params: PyTree, loss: jax.Array, best: PyTree, best_loss: jax.Array) -> jax.Array:
    """Whether a point differs from the best one by more than hovering around it would explain."""
    share = rounding_unit(params) ** (1 / 3)
    distance = total_size(jax.tree.map(jnp.subtract, params, best))
    return (loss - best_loss > share * jnp.abs(best_loss)) & (distance > share * total_size(best))


def total_size(tree: PyTree) -> jax.Array:
    dtype = working_dtype(tree)
    return jnp.asarray(sum(jnp.sum(jnp.abs(x), dtype=dtype) for x in jax.tree.leaves(tree)), dtype)


def decide(
    goals: Goals,
    params: PyTree,
    loss: jax.Array,
    *,
    finite: Any = True,
    ended: Any = False,
    at_minimum: Any = False,
    slow: Any = 0,
    since_best: Any = 0,
    is_level: Any = False,
) -> jax.Array:
    """The status, or RUNNING. `ended` says that the optimizer can make no more progress."""
    rules = [(~(jnp.isfinite(loss) & finite), Status.NON_FINITE)]
    satisfied = at_minimum
    if goals.tolerance is not None:
        attainable = goals.tolerance >= rounding_unit(params)
        is_met = attainable & (slow >= _SLOW_STEPS)
        ended, satisfied = ended | is_met, (satisfied & attainable) | is_met
    if goals.target_loss is not None:
        rules.append((loss <= goals.target_loss, Status.CONVERGED))
        satisfied = False
    if goals.patience is not None:
        rules.append((since_best >= goals.patience, Status.VALIDATION))
    elif is_level is not False:
        rules.append((is_level, Status.STALLED))
    rules += [(ended & satisfied, Status.CONVERGED), (ended, Status.STALLED)]
    status = jnp.int32(RUNNING)
    for holds, outcome in reversed(rules):
        status = jnp.where(holds, jnp.int32(outcome), status)
    return status
