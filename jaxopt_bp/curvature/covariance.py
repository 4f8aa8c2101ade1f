"""The covariance s²G⁻¹ of a fit's parameters, from a QR of its Jacobian with unit columns.

G may be singular, as it is for any network. It is shifted by a little more than its rounding, and
a quantity whose variance owes much to that shift is one that the data do not determine.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp.curvature.hardware import find_hardware
from jaxopt_bp.curvature.linearize import LinearModel, linearize
from jaxopt_bp.curvature.plan import MATRIX_COPIES, make_plan, readable_size
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.solvers import triangular
from jaxopt_bp.curvature.solvers.primal import triangle_of
from jaxopt_bp.curvature.structure.layout import Layout

# The root of the shift in rounding units, by the bytes of the dtype.
_RESOLUTION = {4: 60, 8: 10**4}
# The most of a variance that may be due to the shift. The error left is the square of that share.
_MOST_FROM_SHIFT = 0.2
_FAINTEST_IN_NETWORKS = 1e-6


class Covariance(NamedTuple):
    """scale ∘ (C + λC²) ∘ scale, for C = rootᵀ·root. The second term undoes the shift λ.

    Attributes:
      root: Its columns go leaf after leaf.
      scale: The standard error that each parameter would have alone; 0 if it is held.
      resolution: √λ.
    """

    root: jax.Array
    scale: jax.Array
    resolution: Any

    def errors(self, slopes: jax.Array | None = None) -> jax.Array:
        """Of the functions whose gradients are the rows of `slopes`, or else of the parameters."""
        if slopes is None:
            size, first = self.scale, self.root.T
        else:
            slopes = jnp.where(self.scale[None] == 0, 0, slopes * self.scale[None])
            size = jnp.max(jnp.abs(slopes), 1)
            first = slopes / jnp.where(size > 0, size, 1)[:, None] @ self.root.T
        variance, excess = jnp.sum(first**2, 1), jnp.sum(self._second(first) ** 2, 1)
        is_undetermined = excess > _MOST_FROM_SHIFT * variance
        return jnp.where(is_undetermined, jnp.inf, size * jnp.sqrt(variance + excess))

    def correlation(self) -> jax.Array:
        second = self._second(self.root.T)
        matrix = self.root.T @ self.root + second @ second.T
        sizes = jnp.sqrt(jnp.diagonal(matrix))
        sizes = jnp.where(sizes > 0, sizes, 1)
        return jnp.where(jnp.eye(len(sizes), dtype=bool), 1, matrix / sizes[:, None] / sizes[None])

    def _second(self, first: jax.Array) -> jax.Array:
        return (self.resolution * first) @ self.root


class Estimate(NamedTuple):
    """The covariance for s = 1, and what s is estimated from.

    Attributes:
      misfit: The root of the measured groups' loss.
      effective: How many parameters those groups determine, tr(G⁻¹A).
      is_free: Which parameters no bound holds.
      is_finite: The residuals and their derivatives are.
    """

    covariance: Covariance
    misfit: jax.Array
    effective: jax.Array
    is_free: jax.Array
    is_finite: jax.Array


def estimate_covariance(problem: Problem, measured: Problem | None) -> Estimate:
    """`measured` is the same problem with its other groups' weights at zero, if it has any."""
    _check_size(problem)
    model, upper = _factored(problem)
    layout, decay = (
        model.layout,
        jnp.zeros_like(model.point) if model.decay is None else model.decay,
    )
    free = jnp.ones(layout.size, bool)
    if (box := problem.vector_box()) is not None:
        free = box.is_free(layout.flatten(layout.leaves), model.gradient + decay * model.point)
    counts = (
        free if layout.is_network else free & ~_is_rounding(model, jnp.linalg.norm(upper, axis=0))
    )
    upper = jnp.where(counts[None], upper, 0)
    norms = jnp.sqrt(jnp.sum(upper**2, 0) + decay)
    norms = jnp.where(norms > 0, norms, 1)
    resolution = _resolution(layout)
    shift = jnp.sqrt(decay / norms / norms + resolution**2)
    factor = triangular.absorb(upper / norms[None], jnp.diag(shift))
    signed = root = jnp.where(free[None], triangular.inverse_factor(factor.ravel()), 0)
    if problem.objective.criterion.is_general:
        negative = jnp.where(counts[None], _part(problem, model, -1) / norms[None], 0) @ root.T
        values, vectors = jnp.linalg.eigh(
            jnp.eye(layout.size, dtype=root.dtype) - negative.T @ negative
        )
        signed = (
            vectors * jax.lax.rsqrt(jnp.maximum(values, (resolution / 10) ** 2))[None]
        ).T @ root

    own, own_upper = (model, upper) if measured is None else _factored(measured)
    own_upper = jnp.where(
        counts[None], own_upper * (own.column_unit / model.column_unit / norms)[None], 0
    )
    scale = jnp.where(free, 1 / norms / model.column_unit, 0)
    return Estimate(
        Covariance(jax.vmap(layout.to_leaf_order)(signed), layout.to_leaf_order(scale), resolution),
        misfit=(jnp.sqrt(own.data_loss) * own.residual_unit).astype(layout.dtype),
        effective=jnp.sum((own_upper @ root.T) ** 2),
        is_free=layout.to_leaf_order(free),
        is_finite=jnp.isfinite(model.loss) & jnp.all(jnp.isfinite(norms + jnp.sum(upper, 0))),
    )


def _is_rounding(model: LinearModel, norms: jax.Array) -> jax.Array:
    """Which columns of these `norms` are mere rounding, as that of a factor which cancels out.

    Scaled to unit length they would look like any other. A parameter near zero has as little effect
    at its own size, but a longer step changes the residuals as its column says.
    """
    effects = norms * jnp.abs(model.point)
    least = _resolution(model.layout) * (jnp.max(effects) + jnp.sqrt(model.loss)).astype(
        norms.dtype
    )
    lengths = 4 * least / jnp.where(norms > 0, norms, 1)
    if model.room is not None:
        lengths = jnp.where(model.room[1] >= -model.room[0], lengths, -lengths)

    def try_next(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        is_doubtful, is_rounding = carry
        is_moved = (jnp.arange(len(norms)) == jnp.argmax(is_doubtful)) & is_doubtful
        pairs = zip(
            model.evaluate(jnp.where(is_moved, lengths, 0))[1], model.residuals, strict=True
        )
        change = jnp.sqrt(model.devices.total(jnp.sum((new - old) ** 2) for new, old in pairs))
        return is_doubtful & ~is_moved, is_rounding | (is_moved & ~(change > least))

    is_faint = (norms > 0) & (effects < least)
    start = is_faint, jnp.zeros_like(is_faint)
    return jax.lax.while_loop(lambda carry: jnp.any(carry[0]), try_next, start)[1]


def _factored(problem: Problem) -> tuple[LinearModel, jax.Array]:
    model = linearize(problem, make_plan(problem, find_hardware(), "qr"))
    is_general = problem.objective.criterion.is_general
    return model, _part(problem, model, 1) if is_general else _triangle(model)


def _part(problem: Problem, model: LinearModel, sign: int) -> jax.Array:
    """The triangle for one sign of the Hessians of a `Convex` criterion, in the model's units.

    What makes them definite for a step would bias the errors, by 20% for a learnt variance.
    """
    signed = lambda term: term._replace(criterion=dataclasses.replace(term.criterion, part=sign))
    own = linearize(problem._replace(terms=[*map(signed, problem.terms)]), model.plan)
    return _triangle(own) * jnp.atleast_1d(own.column_unit / model.column_unit)[None]


def _triangle(model: LinearModel) -> jax.Array:
    return triangle_of(model, [jacobian.num_chunks for jacobian in model.jacobians])


def _resolution(layout: Layout) -> float:
    """No fit moves a network along its faintest directions, so they use no degrees of freedom."""
    eps = float(jnp.finfo(layout.dtype).eps)
    return max(_RESOLUTION[layout.dtype.itemsize] * eps, _FAINTEST_IN_NETWORKS * layout.is_network)


def _check_size(problem: Problem) -> None:
    layout, limit = problem.layout, find_hardware().memory_limit
    if (needed := MATRIX_COPIES * layout.size**2 * layout.dtype.itemsize) > limit:
        raise ValueError(
            f"The covariance of {layout.size:,} parameters needs {readable_size(needed)}, and "
            f"there is {readable_size(limit)}. Hold some with trainable=, such as a network's "
            "hidden layers; the errors then take those as known."
        )
