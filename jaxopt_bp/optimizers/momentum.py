"""Backpropagation with momentum."""

import optax

from jaxopt_bp._checks import check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.vectors import cast_like, scalar, zeros_like
from jaxopt_bp.optimizers.steepest_descent import current_rate, steepest_descent


def momentum(
    learning_rate: optax.ScalarOrSchedule, decay: float = 0.8
) -> optax.GradientTransformationExtraArgs:
    """Steps by a running average of the steps of steepest descent: Δx ← γΔx − (1−γ)αg.

    The factor 1−γ keeps the steady step at −αg, so a constant rate α here is the rate (1−γ)α of
    `optax.sgd`. The largest stable rate is (1+γ)/(1−γ) times that of steepest descent.

    `update` needs only the gradient. No option has to be static under `optax.inject_hyperparams`.

    Args:
      learning_rate: α, or a schedule that maps the number of updates so far to α.
      decay: γ, from 0, which is steepest descent, up to but not including 1.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> opt = bp.momentum(1.0, decay=0.75)
      >>> updates, _ = opt.update(jnp.array([2.0, -4.0]), opt.init(jnp.zeros(2)))
      >>> print(updates)
      [-0.5  1. ]

    References:
      Hagan, Demuth and Beale, Neural Network Design, chapter 12.
    """
    check_range("learning_rate", learning_rate, 0, closed=True)
    check_range("decay", decay, 0, 1, closed=True)
    return transformation(
        "momentum",
        _init,
        _rule,
        needs=(),
        resolve=_current_rate,
        learning_rate=learning_rate,
        decay=decay,
    )


def _current_rate(options: dict, state: PyTree, params: PyTree) -> dict:
    return current_rate(options, state[0], params)


def _init(params: PyTree, *, learning_rate: optax.ScalarOrSchedule, decay: float) -> PyTree:
    return steepest_descent(learning_rate).init(params), optax.ema(decay).init(zeros_like(params))


def _rule(
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    call: Call,
    *,
    learning_rate: optax.ScalarOrSchedule,
    decay: float,
) -> tuple[PyTree, PyTree]:
    average = optax.ema(scalar(decay, working_dtype(updates)), debias=False)
    updates, new_state = optax.chain(steepest_descent(learning_rate), average).update(
        updates, state, params
    )
    return cast_like((updates, new_state), (state[1].ema, state))
