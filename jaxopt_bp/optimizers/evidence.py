"""MacKay's evidence update for weight decays, and the evidence that ends it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp.curvature import Problem, build_system
from jaxopt_bp.objectives.criteria import CrossEntropy
from jaxopt_bp.optimizers.damped_state import LevenbergMarquardtState
from jaxopt_bp.optimizers.least_squares import Forces

_SETTLED = 1e-4
# The update has many fixed points. A decay that starts high and falls slowly, so that the weights
# can follow, ends at a simpler network with a lower test error.
_FIRST_DECAY = 0.3
_FIRST_CEILING = 30.0
_SLOW_CHANGE = 1.15
_FAST_CHANGE = 2.0


class Estimates(NamedTuple):
    """What the curvature at one point says. Vectors have an entry per leaf.

    Attributes:
      wanted: The decay that maximises the evidence.
      determined: The effective number of parameters that share the leaf's decay.
      effective: The effective number of all parameters.
      variance: The noise variance, in the units of the loss.
      noise: The standard deviation of a residual.
      log_evidence: Up to a constant; NaN where the solver cannot tell.
      negligible: A decay below this changes nothing.
    """

    wanted: jax.Array
    determined: jax.Array
    effective: jax.Array
    variance: jax.Array
    noise: jax.Array
    log_evidence: jax.Array
    negligible: jax.Array


def first_decay(problem: Problem) -> jax.Array:
    dtype = problem.layout.dtype
    mean_loss = problem.data_loss.astype(dtype) / float(sum(problem.lengths))
    return jnp.maximum(_FIRST_DECAY * mean_loss, float(jnp.finfo(dtype).tiny) ** 0.5)


def estimate(
    problem: Problem,
    forces: Forces,
    rates: jax.Array,
    decays: jax.Array,
    precise: jax.Array,
    system: Any,
) -> Estimates:
    """`rates` has an entry per leaf; `decays` is 1 at the coordinates that they apply to."""
    layout, eps = problem.layout, float(jnp.finfo(rates.dtype).eps)
    # A trace of damping keeps parameters without decay from making the system singular.
    damping = 1e-6 * jnp.min(rates)
    if problem.plan.form == "dual":
        system = build_system(problem, forces.decay, damping, precise)
    is_strained = jnp.min(rates) < 200 * eps * system.peak
    leverages, log_determinant = system.factor(damping, precise | is_strained).evidence()
    effective = jnp.sum(forces.confine(leverages))

    def by_class(vector: jax.Array) -> jax.Array:
        return _classes(layout.leaves).astype(rates.dtype) @ layout.leaf_sums(decays * vector)

    determined, norms = jnp.maximum(by_class(leverages), 0), by_class(problem.point**2)
    count, data_loss = float(sum(problem.lengths)), problem.data_loss.astype(rates.dtype)
    total = data_loss + rates @ layout.leaf_sums(decays * problem.point**2)
    if isinstance(problem.objective.criterion, CrossEntropy):
        variance, noise, misfit = (
            problem.mean_weight / 2,
            jnp.zeros_like(total),
            2 * total / problem.mean_weight,
        )
    else:
        variance = data_loss / jnp.maximum(count - effective, 1e-3)
        noise, misfit = jnp.sqrt(variance / problem.mean_weight), count * jnp.log(total)
    wanted = jnp.where(norms > 0, determined * variance / norms, rates)
    log_evidence = -(misfit + log_determinant) / 2
    return Estimates(
        wanted, determined, effective, variance, noise, log_evidence, eps**2 * system.peak
    )


def next_rates(
    rates: jax.Array, found: Estimates, inner: LevenbergMarquardtState
) -> tuple[jax.Array, jax.Array]:
    """Moves the decays towards those wanted, and says whether they have arrived."""
    has_caught_up = inner.info.stalled | (inner.damping < 0.01 * jnp.min(rates))
    lowest = rates / jnp.where(has_caught_up, _FAST_CHANGE, _SLOW_CHANGE)
    # Weights that start tiny must have time to grow before their size counts as evidence.
    ceiling = (
        _FIRST_CEILING
        * found.variance
        * _SLOW_CHANGE ** jnp.minimum(inner.count, 300).astype(rates.dtype)
    )
    highest = jnp.clip(jnp.where(has_caught_up, jnp.inf, ceiling), rates, rates * _FAST_CHANGE)
    # With no noise left, or no signal, a decay would drift for ever to no effect.
    moot = jnp.where(found.wanted < rates, rates < found.negligible, found.determined < _SETTLED)
    tolerance = max(_SETTLED, 1e4 * float(jnp.finfo(rates.dtype).eps))
    settled = jnp.all(moot | (jnp.abs(found.wanted - rates) <= tolerance * rates))
    return jnp.where(moot, rates, jnp.clip(found.wanted, lowest, highest)), settled


def _classes(leaves: list[jax.Array]) -> np.ndarray:
    """Which leaves share a decay: all of a linear model, but of a network only its vectors.

    Layers differ in their natural scale, and under one decay a network overfits noisy data.
    """
    is_matrix = np.array([leaf.ndim >= 2 for leaf in leaves])
    shares = ~is_matrix | (is_matrix.sum() < 2)
    return np.eye(len(leaves), dtype=bool) | np.outer(shares, shares)
