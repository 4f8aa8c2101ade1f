"""MacKay's evidence update for weight decays: where they start, and how they move."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp.curvature import LinearModel, System
from jaxopt_bp.optimizers.damping import output_unit
from jaxopt_bp.optimizers.least_squares import Regularization, reported_loss

_SETTLED = 1e-4
# The update has many fixed points. A decay that starts high and changes slowly, so that the weights
# can follow, ends at a simpler network with a lower test error. Too high a one ends at the mean.
_FIRST_PENALTY, _FIRST_PENALTY_ON_LOGITS = 0.05, 0.8
_SLOW_CHANGE, _FAST_CHANGE = 1.15, 2.0
# Large hidden weights make needlessly sharp units, and start with up to this much more decay.
_SHARPNESS = 4.0


class Estimates(NamedTuple):
    """What the curvature at one point says, in the user's units. Vectors have an entry per leaf.

    Attributes:
      wanted: The decay that maximises the evidence.
      determined: The effective number of parameters that share the leaf's decay.
      effective: The effective number of all parameters.
      noise: The standard deviation of a residual.
      log_evidence: Up to a constant; NaN where the solver cannot tell.
      negligible: A decay below this changes nothing.
      ill_conditioned: The next estimates need a precise system.
    """

    wanted: jax.Array
    determined: jax.Array
    effective: jax.Array
    noise: jax.Array
    log_evidence: jax.Array
    negligible: jax.Array
    ill_conditioned: jax.Array


def blank_estimates(rates: jax.Array) -> Estimates:
    unknown = jnp.full_like(rates[0], jnp.nan)
    return Estimates(rates, rates, unknown, unknown, unknown, unknown, jnp.array(False))


def is_likelihood(model: LinearModel) -> bool:
    return model.problem.objective.criterion.is_likelihood


def decay_factors(model: LinearModel, decaying: jax.Array) -> jax.Array:
    """The factor on its leaf's decay at each coordinate, given which are `decaying` at all."""
    layout = model.layout
    if not layout.in_output_layer.any():
        return decaying
    # The output bias shares its decay with the hidden ones, but has the units of the targets.
    is_vector = layout.spread([leaf.ndim < 2 for leaf in layout.leaves]) > 0
    return jnp.where(is_vector & layout.in_output_layer, output_unit(model) ** -2, 1) * decaying


def explained_loss(model: LinearModel) -> jax.Array:
    """About how much of the targets' variation the model has taken up."""
    is_output = model.layout.in_output_layer
    weights = jnp.where(is_output, model.point, 0) if is_output.any() else model.point
    if is_likelihood(model):  # Saturated logits have no curvature to show what they explain.
        return jnp.maximum(model.evaluate(-weights)[0] - model.origin, 0)
    outputs = model.predict(optax.tree.zeros_like(model.residuals), weights)
    return model.devices.total(jnp.sum((z - jnp.mean(z, 1, keepdims=True)) ** 2) for z in outputs)


def first_rates(model: LinearModel, factors: jax.Array, explained: jax.Array) -> jax.Array:
    """Decays whose penalty is less than the `explained` loss, so that the fit keeps that."""
    layout, decaying = model.layout, jnp.sign(factors)
    share = _FIRST_PENALTY_ON_LOGITS if is_likelihood(model) else _FIRST_PENALTY
    penalty = share * reported_loss(model, jnp.maximum(explained, model.data_loss))
    squares = _by_class(model, factors * layout.flatten(layout.leaves) ** 2)
    squares = jnp.where(squares > 0, squares / _by_class(model, decaying), 1)
    is_hidden = _by_class(model, decaying * (layout.in_network & ~layout.in_output_layer)) > 0
    sharpness = jnp.where(is_hidden, jnp.clip(jnp.sqrt(squares), 1, _SHARPNESS), 1)
    rates = sharpness * penalty / jnp.maximum(jnp.sum(decaying), 1) / squares
    return jnp.maximum(rates, 1e3 * float(jnp.finfo(rates.dtype).tiny))


def estimate(
    model: LinearModel,
    system: System,
    regularization: Regularization,
    rates: jax.Array,
    factors: jax.Array,
    precise: Any,
) -> Estimates:
    """For the decays `rates`, which `regularization` already holds."""
    layout, limits = model.layout, jnp.finfo(rates.dtype)
    # A trace of damping keeps parameters without decay from making the system singular.
    trace = jnp.where(jnp.max(rates) > 0, model.from_shift(1e-6 * jnp.min(rates)), 1)
    factor = system.factor(regularization.shift(trace), regularization.free, precise)
    leverages, squares = factor.leverages(), factors * layout.flatten(layout.leaves) ** 2
    effective, norms = jnp.sum(leverages), _by_class(model, squares)
    determined = jnp.maximum(_by_class(model, jnp.sign(factors) * leverages), 0)
    count, data_loss = float(sum(model.lengths)), reported_loss(model, model.data_loss)
    total = data_loss + rates @ layout.leaf_sums(squares)
    if is_likelihood(model):
        variance, noise = model.mean_weight / 2, jnp.zeros_like(total)
        misfit = 2 * (total + model.offset) / model.mean_weight
    else:
        variance = data_loss / jnp.maximum(count - effective, 1e-3)
        noise, misfit = jnp.sqrt(variance / model.mean_weight), count * jnp.log(total)
    return Estimates(
        wanted=jnp.where(norms > 0, determined * variance / norms, rates),
        determined=determined,
        effective=effective,
        noise=noise,
        log_evidence=-(misfit + factor.log_determinant()) / 2,
        negligible=jnp.min(
            (float(limits.eps) * jnp.sqrt(system.diagonal) * model.column_unit) ** 2,
            where=system.diagonal > 0,
            initial=jnp.inf,
        ),
        ill_conditioned=factor.pivots.ill_conditioned,
    )


def next_rates(
    rates: jax.Array, found: Estimates, has_caught_up: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves the decays towards those wanted, and says whether they have arrived."""
    change = jnp.where(has_caught_up, _FAST_CHANGE, _SLOW_CHANGE).astype(rates.dtype)
    # With no noise left, or no signal, a decay would drift for ever to no effect.
    moot = jnp.where(found.wanted < rates, rates < found.negligible, found.determined < _SETTLED)
    tolerance = max(_SETTLED, 1e4 * float(jnp.finfo(rates.dtype).eps))
    settled = jnp.all(moot | (jnp.abs(found.wanted - rates) <= tolerance * rates))
    return jnp.where(moot, rates, jnp.clip(found.wanted, rates / change, rates * change)), settled


def _by_class(model: LinearModel, vector: jax.Array) -> jax.Array:
    """For each leaf, the sum over all that share its decay: a linear model, or a network's vectors.

    Layers differ in their natural scale, and under one decay a network overfits noisy data.
    """
    is_matrix = np.array([leaf.ndim >= 2 for leaf in model.layout.leaves])
    shares = ~is_matrix | (is_matrix.sum() < 2)
    classes = np.eye(len(shares), dtype=bool) | np.outer(shares, shares)
    return jnp.asarray(classes, vector.dtype) @ model.layout.leaf_sums(vector)
