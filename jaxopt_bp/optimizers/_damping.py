"""Rules by which Levenberg-Marquardt changes its damping."""

from typing import Any

import jax
import jax.numpy as jnp

SCHEDULES = ("gain_ratio", "marquardt")

# For a step that hardly needed its corrections, or that is too short to show in the loss.
_FASTEST_FALL = 0.1
PROBE = 1e-4
# On minibatches a step is judged on the next batch. Where it helps only half of the time the
# damping rises, which anneals the noise away.
_HELPED, _HURT = 0.8, 1.35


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


def after_fresh_batch(loss_before: jax.Array, loss_after: jax.Array) -> jax.Array:
    """The multiplier for a last step that changed the loss of an unseen batch like this."""
    return jnp.where(
        loss_after < loss_before, _HELPED, jnp.where(loss_after > loss_before, _HURT, 1)
    )
