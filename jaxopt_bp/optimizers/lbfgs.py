"""The default for a large plain function: Optax's L-BFGS, on what bounds leave free."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._box import Box
from jaxopt_bp._contract import Sealed
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.vectors import dot
from jaxopt_bp.linesearch.wolfe import QUASI_NEWTON, scale_by_wolfe_linesearch


@functools.cache
def lbfgs() -> Sealed:
    """Newton is sooner on smooth losses, but is slow at kinks and cannot pass through callbacks."""
    search = scale_by_wolfe_linesearch(**QUASI_NEWTON)
    direction = optax.GradientTransformationExtraArgs(optax.scale_by_lbfgs().init, _precondition)
    return Sealed(*optax.chain(direction, optax.scale(-1.0), search))


def _precondition(
    updates: PyTree, state: Any, params: PyTree = None, *, bounds: Box | None = None, **_: Any
) -> tuple[PyTree, Any]:
    """Bertsekas's two-metric projection: parameters about to meet a bound follow the gradient."""
    plain = optax.scale_by_lbfgs()
    if bounds is None:
        return plain.update(updates, state, params)
    grad, moved = updates, optax.tree.sub(params, state.params)
    change = optax.tree.sub(grad, state.updates)
    # The slopes of what stood on a bound would make the others' curvature look larger than it is.
    keep = lambda step, slope: jnp.where(step != 0, slope, 0)
    change = jax.tree.map(keep, moved, change)
    curvature = dot(moved, change)
    is_convex = (curvature > 0) & (state.count > 0)
    rate = jnp.where(is_convex, curvature / dot(change, change), 0)

    descent = optax.tree.scale(-rate, grad)
    free = bounds.inward(bounds.moved(params, descent), grad, -1)
    # A step that a bound cut short may have met no positive curvature, and must not be remembered.
    counts = optax.tree.where(is_convex, change, optax.tree.zeros_like(change))
    before = state._replace(updates=optax.tree.sub(free, counts))
    scaled, state = plain.update(free, before, params)
    is_free = lambda own, slope: own == slope
    pick = lambda own, slope, x, step: jnp.where(is_free(own, slope), x, -step.astype(x.dtype))
    return jax.tree.map(pick, free, grad, scaled, descent), state._replace(updates=grad)
