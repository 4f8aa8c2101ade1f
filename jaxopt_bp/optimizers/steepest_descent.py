"""Plain backpropagation: a step down the gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.common import check_params, state_scalar
from jaxopt_bp.linesearch.vectors import cast_like, scalar


class ScheduledRateState(NamedTuple):
    """State of `steepest_descent` with a schedule; with a constant rate it has none.

    Attributes:
      num_updates: The number of updates so far.
      learning_rate: The rate of the last update.
    """

    num_updates: jax.Array
    learning_rate: jax.Array

    def report(self) -> Report:
        return Report(learning_rate=self.learning_rate)


def steepest_descent(
    learning_rate: optax.ScalarOrSchedule,
) -> optax.GradientTransformationExtraArgs:
    """Steps by −αg.

    On a quadratic a constant rate converges exactly when α < 2/λ, for the Hessian's largest
    eigenvalue λ. Minibatches call for a declining rate, such as `lambda k: 0.1 / (1 + k)`.

    `update` needs only the gradient. No option has to be static under `optax.inject_hyperparams`.

    Args:
      learning_rate: α, or a schedule that maps the number of updates so far to α.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> opt = bp.steepest_descent(0.25)
      >>> updates, _ = opt.update(jnp.array([2.0, -4.0]), opt.init(jnp.zeros(2)))
      >>> print(updates)
      [-0.5  1. ]

    References:
      Rumelhart, Hinton and Williams, Learning representations by back-propagating errors, 1986.
    """
    check_range("learning_rate", learning_rate, 0, closed=True)
    return transformation(
        "steepest_descent",
        _init,
        _rule,
        needs=(),
        resolve=current_rate,
        learning_rate=learning_rate,
    )


def current_rate(options: dict[str, Any], state: PyTree, params: PyTree) -> dict[str, Any]:
    """`options` with a schedule that only returns what the user's gives for this `state`."""
    if not callable(schedule := options["learning_rate"]):
        return options
    rate = jnp.asarray(schedule(state.num_updates))
    return options | {"learning_rate": jax.tree_util.Partial(_constant, rate)}


def _constant(rate: jax.Array, count: jax.Array) -> jax.Array:
    return rate


def _init(params: PyTree, *, learning_rate: optax.ScalarOrSchedule) -> PyTree:
    check_params(params)
    if not callable(learning_rate):
        return optax.EmptyState()
    count = jnp.zeros((), jnp.int32)
    return ScheduledRateState(count, state_scalar(learning_rate(count), params))


def _rule(
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    call: Call,
    *,
    learning_rate: optax.ScalarOrSchedule,
) -> tuple[PyTree, PyTree]:
    if callable(learning_rate):
        rate = scalar(learning_rate(state.num_updates), state.learning_rate.dtype)
        state = ScheduledRateState(jnp.asarray(optax.safe_increment(state.num_updates)), rate)
    else:
        rate = scalar(learning_rate, working_dtype(updates))
    return cast_like(optax.tree.scale(-rate, updates), updates if params is None else params), state
