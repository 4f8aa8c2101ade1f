"""The step of a least-squares method inside bounds, by an active set.

A parameter on a bound that blocks its descent is held. If the step of the others would cross a
bound, the parameter that meets one is pinned there, and the rest are solved for again. Cutting the
step short instead would leave them adjusted to a move that it never makes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp.curvature import Factor, LinearModel
from jaxopt_bp.optimizers.least_squares import Regularization

# The most factorizations that pin parameters, for one damping.
MOST_ROUNDS = 6


class Pins(NamedTuple):
    """How far the search for a step inside the bounds has come.

    Attributes:
      step: The best step so far that is inside.
      is_pinned: Which coordinates it takes to a bound, where they stay.
      rounds: Factorizations so far.
    """

    step: jax.Array
    is_pinned: jax.Array
    rounds: jax.Array


def no_pins(model: LinearModel) -> Pins | None:
    """None if there is no bound to meet."""
    if model.problem.box is None or model.problem.box.only_holds:
        return None
    return Pins(jnp.zeros_like(model.point), jnp.zeros(model.point.shape, bool), jnp.int32(0))


class Face:
    """The linear model with the pinned coordinates on their bounds.

    Attributes:
      free: The other coordinates that may move, or None for all.
      move: The pinned part of the step, or None.
      is_unmoved: That part is zero.
      residuals: Those predicted after it.
    """

    def __init__(self, model: LinearModel, regularization: Regularization, pins: Any) -> None:
        self._model, self._regularization, self._pins = model, regularization, pins
        self.is_unmoved: Any = True
        self.free, self.move, self.residuals = regularization.free, None, model.residuals
        if pins is not None:
            self.free = regularization.free & ~pins.is_pinned
            self.move = jnp.where(pins.is_pinned, pins.step, 0)
            self.is_unmoved = jnp.all(self.move == 0)
            change = model.predict(optax.tree.zeros_like(model.residuals), self.move)
            self.residuals, self._pull = optax.tree.add(model.residuals, change), model.vjp(change)

    def solve(self, factor: Factor, linear: jax.Array | None) -> jax.Array:
        step = factor.solve(self.residuals, linear)
        return step if self.move is None else step + self.move

    def forgone(self, factor: Factor, step: jax.Array, momentum: jax.Array | None = None) -> Any:
        """How much less `step` is predicted to gain than if it solved the whole system."""
        if self.move is None:
            return 0
        slope = self._regularization.gradient(self._model) + (0 if momentum is None else momentum)
        return self._pull @ step + self.move @ (factor.shift * self.move + slope)

    def after(self, step: jax.Array, is_usable: jax.Array) -> tuple[jax.Array, Pins]:
        """Whether to solve again because `step` leaves the box, and the pins to go on with."""
        pins, inside = self._pins, self._model.inside(step)
        crosses = (inside != step) & jnp.isfinite(step) & is_usable & ~pins.is_pinned
        shares = jnp.where(
            crosses, (inside - pins.step) / jnp.where(crosses, step - pins.step, 1), 1
        )
        # One at a time, each round is sure to gain. Too many for that are pinned together.
        share = jnp.where(jnp.sum(crosses) > MOST_ROUNDS - pins.rounds, 1, jnp.min(shares))
        meets = crosses & (shares <= share)
        reached = jnp.where(
            meets, inside, self._model.inside(pins.step + share * (step - pins.step))
        )
        is_again = jnp.any(meets) & (pins.rounds < MOST_ROUNDS)
        more = Pins(reached, pins.is_pinned | meets, pins.rounds + 1)
        return is_again, optax.tree.where(is_again, more, optax.tree.zeros_like(pins))
