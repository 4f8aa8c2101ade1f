"""What rounding hides from a search, and when slopes may speak in place of the loss."""

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, rounding_unit
from jaxopt_bp.linesearch.vectors import norm

# As a share of the parameters' norm, in ulps. Shorter steps only wander around a minimum.
_LEAST_ULPS = 0.25


def rounding_error(value: jax.Array) -> jax.Array:
    """How far rounding may shift a loss: many ulps, since small residuals come of cancellation."""
    return 1000 * jnp.finfo(value.dtype).eps * jnp.abs(value)


def clears_rounding(params: PyTree, updates: PyTree) -> jax.Array:
    """Whether a step is too long to have come of rounding in the gradient alone."""
    return norm(updates) > _LEAST_ULPS * rounding_unit(params) * norm(params)
