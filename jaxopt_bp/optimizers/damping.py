"""Rules by which Levenberg-Marquardt changes its damping."""

from typing import Any

import jax
import jax.numpy as jnp

SCHEDULES = ("gain_ratio", "marquardt")

# For a step that hardly needed its corrections, or that is too short to show in the loss.
_FASTEST_FALL = 0.1
PROBE = 1e-4
# How strongly a minibatch's verdict moves the damping, and after how many steps that fades.
_VERDICT_WEIGHT, _VERDICT_STEPS = 0.25, 30
_ANNEALING = 2.0


def after_success(
    schedule: str, factor: Any, ratio: jax.Array, is_easy: jax.Array, halved: jax.Array
) -> Any:
    """The multiplier for an accepted step that gained `ratio` times what was predicted."""
    if schedule == "marquardt":
        return 1 / factor
    if schedule == "minibatch":
        return 1
    nielsen = jnp.clip(1 - (2 * ratio - 1) ** 3, jnp.where(is_easy, _FASTEST_FALL, 1 / 3), 2)
    return jnp.where(halved, 2, nielsen)


def after_rejection(schedule: str, factor: Any, growth: jax.Array) -> Any:
    """`growth` starts at 2 and doubles with each rejection in a row."""
    return factor if schedule == "marquardt" else growth


def after_fresh_batch(loss_before: jax.Array, loss_after: jax.Array, count: jax.Array) -> jax.Array:
    """The multiplier for a last step that changed the loss of an unseen batch like this.

    A step always helps on its own batch, so only the next one can judge it. Once the verdicts are
    mere noise, the damping grows as a power of the step count, which averages the batches.
    """
    verdict = jnp.nan_to_num(jnp.sign(loss_after - loss_before))
    age = count + _VERDICT_STEPS
    return jnp.exp(_VERDICT_WEIGHT * verdict * jnp.sqrt(_VERDICT_STEPS / age) + _ANNEALING / age)
