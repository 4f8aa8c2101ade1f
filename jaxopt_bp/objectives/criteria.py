"""How one example's outputs `z` become a loss, and the curvature that LM gives that loss.

A criterion stands for the Gauss-Newton matrix JᵀBᵀBJ of half its value, with J the Jacobian of `z`
and B its `root`. Those here know theirs, and `convex` finds one for any other.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._trees import short_sum

# SciPy's rho(t) of t = (r / scale)², arranged to keep its digits, and a finite slope, near zero.
ROBUST_KINDS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "huber": lambda t: jnp.where(t <= 1, t, 2 * jnp.sqrt(jnp.maximum(t, 1)) - 1),
    "soft_l1": lambda t: 2 * t / (jnp.sqrt(1 + t) + 1),
    "cauchy": jnp.log1p,
}
# Each criterion has a `kind`: JAX's caches tell dataclasses apart by their fields, not their types.
_STATIC = {"static": True}


class Root(NamedTuple):
    """B·z = coupling·(scale ∘ (z - shares·z)). What is None is left out.

    Attributes:
      inverse: That of `coupling`, transposed.
    """

    scale: jax.Array
    shares: jax.Array | None = None
    coupling: jax.Array | None = None
    inverse: jax.Array | None = None

    def times(self, z: jax.Array) -> jax.Array:
        z = self.scale * (z if self.shares is None else z - jnp.sum(self.shares * z))
        return z if self.coupling is None else short_sum(self.coupling * z[None], 1)

    def residuals(self, slopes: jax.Array) -> jax.Array:
        """The u for which Bᵀu is half of these `slopes` of the loss."""
        u = slopes / 2 / self.scale
        return u if self.inverse is None else short_sum(self.inverse * u[None], 1)


class Criterion(abc.ABC):
    """A smooth loss of one example's outputs.

    Attributes:
      is_likelihood: It is a negative log-likelihood, where others have a noise level to estimate.
      is_general: Nothing is known of its form, so it may have any sign and no lower bound.
      function_name: What its users call the function that gives the outputs.
    """

    is_likelihood, is_general, function_name = True, False, "outputs_fn"

    @abc.abstractmethod
    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        """The loss over unit², which must not underflow where the loss itself does."""

    @abc.abstractmethod
    def root(self, z: jax.Array, example: Any) -> Root: ...

    def slopes(self, z: jax.Array, example: Any) -> jax.Array:
        return jax.grad(self.value)(z, example)

    def residuals(self, z: jax.Array, example: Any, root: Root) -> jax.Array:
        """At any outputs, for the `root` of a linear model."""
        return root.residuals(self.slopes(z, example))

    def num_terms(self, num_outputs: int) -> int:
        """What `reduction="mean"` divides each example's loss by."""
        return 1 if self.is_likelihood else num_outputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Squares(Criterion):
    """The sum of squares."""

    kind: str = dataclasses.field(default="squares", kw_only=True, metadata=_STATIC)
    is_likelihood, function_name = False, "residual"

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        return jnp.sum(jnp.square(z / unit))

    def root(self, z: jax.Array, example: Any) -> Root:
        return Root(jnp.ones_like(z))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Robust(Squares):
    """Σ scale²·rho((z / scale)²), with the curvature of reweighted least squares."""

    scale: Any

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        scale = jnp.asarray(self.scale, z.dtype)
        return (scale / unit) ** 2 * self._of_squares((z / scale) ** 2)

    def root(self, z: jax.Array, example: Any) -> Root:
        slope = jax.grad(self._of_squares)((z / jnp.asarray(self.scale, z.dtype)) ** 2)
        return Root(_positive_root(slope))

    def _of_squares(self, squares: jax.Array) -> jax.Array:
        return jnp.sum(ROBUST_KINDS[self.kind](squares))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CrossEntropy(Criterion):
    """Softmax cross-entropy of logits, whose Hessian is diag(p) - ppᵀ."""

    kind: str = dataclasses.field(default="cross_entropy", metadata=_STATIC)
    function_name = "logits_fn"

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        label = example[1].reshape(())
        index = label.astype(jnp.int32)
        valid = (index == label) & (index >= 0) & (index < len(z))
        # A traced label cannot raise, and must not be clipped to some class.
        value = optax.softmax_cross_entropy_with_integer_labels(z, index)
        return jnp.where(valid, value / unit / unit, jnp.nan)

    def root(self, z: jax.Array, example: Any) -> Root:
        shares = jax.nn.softmax(z)
        return Root(_positive_root(shares / 2), shares)


def _positive_root(curvature: jax.Array) -> jax.Array:
    """Its square root, kept where a slope can be divided by it."""
    return jnp.sqrt(jnp.maximum(curvature, jnp.finfo(curvature.dtype).tiny ** 0.5))
