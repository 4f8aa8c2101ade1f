"""A few parameters: J is held whole, and each factor is a QR. It supports any shift and any mask.

That is always precise, so the program has no second path to compile.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp.curvature.linearize import LinearModel
from jaxopt_bp.curvature.solvers.contract import Factor, Iterate, System, read_pivots
from jaxopt_bp.curvature.structure.rows import expand


class Dense(System):
    """Jᵀ as one matrix, whose rows the model's units bring near unit length."""

    def __init__(self, model: LinearModel) -> None:
        self._model = model
        terms = [model.in_own_units(jacobian.kept or []) for jacobian in model.jacobians]
        self._columns = jnp.concatenate([jnp.concatenate([*map(expand, r)]) for r in terms], 1)
        self.diagonal = jnp.sum(self._columns**2, 1)

    def factor(self, shift: jax.Array, free: Any = None, precise: Any = False) -> Factor:
        return _OrthogonalFactor(self._model, shift, free, self._columns, self.diagonal)


class _OrthogonalFactor(Factor):
    """[J; √shift] = QR. It keeps Qᵀ and R⁻ᵀ, so no solve goes through Jᵀu.

    Modified Gram-Schmidt gives R as accurately as LAPACK does, and its inverse in the same sweep.
    Under `vmap` it runs across the fits, where LAPACK would be called three times for each.
    """

    def __init__(
        self, model: LinearModel, shift: jax.Array, free: Any, columns: jax.Array, diagonal: Any
    ) -> None:
        super().__init__(model, shift, free)
        size = len(columns)
        columns = columns if free is None else jnp.where(free[:, None], columns, 0)

        def project_out(index: jax.Array, carry: tuple) -> tuple:
            # The rows of √shift undergo the same combinations as those of the identity.
            basis, root, pivots = carry
            column, mixture = (_row(x, index) for x in (basis, root))
            overlaps = basis @ column + root @ (shift * mixture)
            pivot, places = _row(overlaps, index), jnp.arange(size)
            shares = jnp.where(places > index, overlaps / pivot, 0)[:, None]
            pivots = jnp.where(places == index, pivot, pivots)
            return basis - shares * column[None], root - shares * mixture[None], pivots

        start = columns, jnp.eye(size, dtype=shift.dtype), shift
        self._basis, self._root, self._pivots = jax.lax.fori_loop(0, size, project_out, start)
        self.pivots = read_pivots(self._pivots, self.masked(diagonal), shift)

    def advance(
        self, iterate: Iterate, linear: jax.Array | None, share: Any = 0
    ) -> tuple[jax.Array, Any]:
        """One pass suffices for a step, since Qᵀu does not square the condition number."""
        return self._newton(iterate, None, linear)

    def _newton(self, iterate: Iterate, gradient: Any, linear: Any) -> tuple[jax.Array, Any]:
        residuals = jnp.concatenate([each.ravel() for each in iterate.residuals])
        rest = self.masked(self.shift * iterate.step + (0 if linear is None else linear))
        along = self._basis @ residuals + self._root @ rest
        change = (along / self._pivots) @ self._root
        return iterate.step - self.masked(change), None

    def inverse_diagonal(self) -> jax.Array:
        return self.masked(jnp.sum(self._root**2 / self._pivots[:, None], 0))

    def log_determinant(self) -> jax.Array:
        return jnp.sum(self.masked(jnp.log(self._pivots / self.shift)))


def _row(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
