"""What every solver offers: a `System`, formed once, and a `Factor` of it for each shift."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import shortcut
from jaxopt_bp._trees import reduce_together
from jaxopt_bp.curvature.linearize import LinearModel, Residuals

# A precise factor has digits left in a pivot that is this many eps² of its diagonal entry.
LEAST_PIVOT = 64
# Below this many, the pivot of an undamped system may be rounding where the true one is zero.
SINGULAR_PIVOT = 10**4
# Cholesky needs this many eps, by the bytes of the dtype. The remedy costs float64 more.
LEAST_PLAIN_PIVOT = {4: 200, 8: 20}
# In float64 a step's corrections do the work of iterative refinement.
REFINED = ("float32",)


class Pivots(NamedTuple):
    """What the squared diagonal of a triangular factor says about its system.

    Attributes:
      ratio: The smallest pivot relative to its diagonal entry, whatever the units.
      rank: About how many directions rise above the shift.
    """

    ratio: jax.Array
    rank: jax.Array

    @property
    def ill_conditioned(self) -> jax.Array:
        """The normal equations have too few digits left in the working dtype."""
        least = LEAST_PLAIN_PIVOT[self.ratio.dtype.itemsize]
        return ~(self.ratio > least * float(jnp.finfo(self.ratio.dtype).eps))

    @property
    def singular(self) -> jax.Array:
        return ~(self.ratio > SINGULAR_PIVOT * float(jnp.finfo(self.ratio.dtype).eps) ** 2)

    @property
    def failed(self) -> jax.Array:
        return ~(self.ratio > 2 * LEAST_PIVOT * float(jnp.finfo(self.ratio.dtype).eps) ** 2)


def read_pivots(pivots: jax.Array, entries: jax.Array, shift: jax.Array) -> Pivots:
    """From the squared diagonal of the factor of a matrix whose own is `entries` + `shift`."""
    (negated,), (rank,) = reduce_together([-pivots / (entries + shift)], [1 - shift / pivots])
    return Pivots(-negated, rank)


class Iterate(NamedTuple):
    """A step, the residuals that it leads to, and whatever else the solver carries along."""

    step: jax.Array
    residuals: Residuals
    memory: Any = None


class Factor(abc.ABC):
    """H = JᵀJ + diag(shift) over the free coordinates, ready to solve with.

    Attributes:
      pivots: How the factorization went. Nothing else means anything if it `failed`.
      precise: It has all the digits that this form can give.
      is_iterative: Each solve is a loop of products with J.
      work: What it cost, as a share of a factor from all the rows.
    """

    pivots: Pivots
    precise: Any = True
    is_iterative = False
    work: Any = 1

    def __init__(self, model: LinearModel, shift: jax.Array, free: Any) -> None:
        self.model, self.shift, self.free = model, shift, free

    def solve(self, residuals: Residuals, linear: jax.Array | None = None) -> jax.Array:
        """The step d that minimises ‖residuals + J·d‖² + Σ shift·d² + 2·linear·d."""
        first = self.start(residuals, linear)
        found = self._newton(first, self.model.vjp(first.residuals), linear)
        return self._refined(first, found, linear)[0]

    def start(self, residuals: Residuals, linear: jax.Array | None) -> Iterate:
        """The iterate to `advance` from, for the problem of `solve`."""
        return Iterate(jnp.zeros_like(self.shift), residuals)

    def advance(
        self, iterate: Iterate, linear: jax.Array | None, share: Any = 0
    ) -> tuple[jax.Array, Any]:
        """The next step and memory, by Newton's rule on Jᵀu + shift·step + linear = 0.

        From `start` this gives the solution. Given the true residuals after a step, it corrects
        that step for their curvature. A positive `share` says that they are that share of the
        model's own, whose gradient is known.
        """
        model = self.model
        known, anew = lambda: share * model.gradient, lambda: model.vjp(iterate.residuals)
        is_cheap = model.plan.straight or all(j.kept is not None for j in model.jacobians)
        gradient = shortcut(share <= 0, anew, known, straight=is_cheap)
        found = self._newton(iterate, gradient, linear)
        return self._refined(iterate, found, linear) if self.shift.dtype in REFINED else found

    def masked(self, vector: jax.Array) -> jax.Array:
        return vector if self.free is None else jnp.where(self.free, vector, 0)

    def inverse_diagonal(self) -> jax.Array:
        """The diagonal of H⁻¹; zero where held. A solver defines this or `leverages`."""
        return self.masked((1 - self.leverages()) / self.shift)

    def leverages(self) -> jax.Array:
        """The diagonal of H⁻¹JᵀJ: how far the data, and not the shift, decide each coordinate."""
        return self.masked(1 - self.shift * self.inverse_diagonal())

    @abc.abstractmethod
    def log_determinant(self) -> jax.Array:
        """log det(H) - Σ log(shift), which has no units; NaN where the solver cannot tell."""

    def _refined(self, iterate: Iterate, found: tuple, linear: Any) -> tuple[jax.Array, Any]:
        """Rounding in Jᵀu is magnified by the square of the condition number.

        So an ill-conditioned system gets a second pass, which sees only what the first left over.
        """
        model, (step, memory) = self.model, found

        def again() -> tuple[jax.Array, Any]:
            left_over = model.predict(iterate.residuals, step - iterate.step)
            return self._newton(Iterate(step, left_over, memory), model.vjp(left_over), linear)

        is_needed = self.pivots.ill_conditioned
        return shortcut(is_needed, again, lambda: found, straight=model.plan.straight)

    def _newton(self, iterate: Iterate, gradient: Any, linear: Any) -> tuple[jax.Array, Any]:
        """One pass of `advance`, where `gradient` is Jᵀ·iterate.residuals."""
        excess = gradient + self.shift * iterate.step + (0 if linear is None else linear)
        return iterate.step - self.masked(self._divide(self.masked(excess))), None

    def _divide(self, vector: jax.Array) -> jax.Array:
        """H⁻¹·vector, for solvers that keep this class's `_newton`."""
        raise NotImplementedError


class System(abc.ABC):
    """The curvature JᵀJ of a linear model, in one of its forms.

    Attributes:
      diagonal: The diagonal of JᵀJ.
      can_be_precise: It was formed with the digits for a precise factor.
      sampled: It was estimated from some of the rows; a Python False if it never is.
    """

    diagonal: jax.Array
    can_be_precise: Any = True
    sampled: Any = False

    @abc.abstractmethod
    def factor(self, shift: jax.Array, free: Any = None, precise: Any = False) -> Factor:
        """For a positive `shift` and a mask that the form supports. With any other it fails."""

    def supported(self, shift: jax.Array) -> jax.Array:
        """The least shift that the form supports and that is nowhere below `shift`."""
        return shift
