"""The state of Levenberg-Marquardt. Checkpoints store it, so its fields are a format."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.optimizers.least_squares import StepInfo, initial_info

# On long data the curvature is estimated from this many residuals per direction that counts.
LEAST_OVERSAMPLING = 32.0


class Retry(NamedTuple):
    """The search for a damping. It outlives an update only when `fit` pauses one under `vmap`.

    Attributes:
      attempts: Rejections so far; 0 between steps.
      growth: The factor on the damping after the next rejection.
      origin: The damping at which the search began.
    """

    attempts: jax.Array
    growth: jax.Array
    origin: jax.Array


class LevenbergMarquardtState(NamedTuple):
    """The state of `levenberg_marquardt`.

    Attributes:
      count: Updates made.
      damping: The μ that the next update tries first; 0 until the first update has chosen one.
      precise: The normal equations have run out of digits, so the precise factorization is on.
      rough: Steps of a large problem are still cheap, inexact ones.
      rank: About how many directions rise above the damping; 0 asks for every row.
      oversampling: Residuals per such direction from which long data's curvature is estimated.
      last_step: The last update, part of which the next step carries over.
      retry: The search for a damping.
      info: What the last update found, among it `loss` and `accepted`.
    """

    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    damping: jax.Array
    precise: jax.Array
    rough: jax.Array
    rank: jax.Array
    oversampling: jax.Array
    last_step: PyTree
    retry: Retry
    info: StepInfo


def initial_state(params: PyTree, damping: Any) -> LevenbergMarquardtState:
    number = lambda value: jnp.array(value, working_dtype(params))
    return LevenbergMarquardtState(
        count=jnp.int32(0),
        damping=number(0 if damping is None else damping),
        precise=jnp.array(False),
        rough=jnp.array(True),
        rank=number(0),
        oversampling=number(LEAST_OVERSAMPLING),
        last_step=jax.tree.map(lambda leaf: jnp.zeros_like(leaf, jnp.result_type(leaf)), params),
        retry=Retry(jnp.int32(0), number(2), number(0)),
        info=initial_info(params),
    )
