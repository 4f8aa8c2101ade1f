"""How one example's outputs `z` become a loss, and the curvature that LM gives that loss.

A criterion stands for the Gauss-Newton matrix JᵀBᵀBJ of half its value, with J the Jacobian of `z`
and B = diag(`row_scale`)·`centre`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

# SciPy's rho(t) of t = (r / scale)², arranged to keep its digits, and a finite slope, near zero.
ROBUST_KINDS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "huber": lambda t: jnp.where(t <= 1, t, 2 * jnp.sqrt(jnp.maximum(t, 1)) - 1),
    "soft_l1": lambda t: 2 * t / (jnp.sqrt(1 + t) + 1),
    "cauchy": jnp.log1p,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Squares:
    """The sum of squares."""

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        """The loss over unit², which must not underflow where the loss itself does."""
        return jnp.sum(jnp.square(z / unit))

    def row_scale(self, z: jax.Array) -> jax.Array:
        return jnp.ones_like(z)

    def centre(self, z: jax.Array) -> jax.Array:
        return z

    def num_terms(self, num_outputs: int) -> int:
        """What `reduction="mean"` divides by."""
        return num_outputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Robust(Squares):
    """Σ scale²·rho((z / scale)²), with the curvature of reweighted least squares."""

    scale: Any
    kind: str = dataclasses.field(metadata={"static": True})

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        scale = jnp.asarray(self.scale, z.dtype)
        return (scale / unit) ** 2 * self._of_squares((z / scale) ** 2)

    def row_scale(self, z: jax.Array) -> jax.Array:
        slope = jax.grad(self._of_squares)((z / jnp.asarray(self.scale, z.dtype)) ** 2)
        return jnp.sqrt(jnp.maximum(slope, jnp.finfo(z.dtype).tiny ** 0.5))

    def _of_squares(self, squares: jax.Array) -> jax.Array:
        return jnp.sum(ROBUST_KINDS[self.kind](squares))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """Softmax cross-entropy of logits, whose Hessian diag(p) - ppᵀ is 2BᵀB."""

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        label = example[1].reshape(())
        index = label.astype(jnp.int32)
        valid = (index == label) & (index >= 0) & (index < len(z))
        # A traced label cannot raise, and must not be clipped to some class.
        value = optax.softmax_cross_entropy_with_integer_labels(z, index)
        return jnp.where(valid, value / unit / unit, jnp.nan)

    def row_scale(self, z: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.maximum(jax.nn.softmax(z), jnp.finfo(z.dtype).tiny ** 0.5) / 2)

    def centre(self, z: jax.Array) -> jax.Array:
        return z - jnp.sum(jax.lax.stop_gradient(jax.nn.softmax(z)) * z)

    def num_terms(self, num_outputs: int) -> int:
        return 1


type Criterion = Squares | CrossEntropy
