"""A sampler's rows in equal portions, of which a step works on the first few.

Their number is traced, so one program serves a fit from its first few rows to all of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import covering_rows
from jaxopt_bp.curvature.structure import rows as row_ops
from jaxopt_bp.curvature.structure.jacobian import Jacobian, Member
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.curvature.structure.rows import Rows

# A portion has about this many residuals for each parameter, and at least so many in all.
ROWS_PER_PARAMETER, _LEAST_RESIDUALS = 1.1, 384


def count_portions(residuals: int, parameters: int) -> int:
    """With fewer residuals than parameters, a step would cost little less and gain much less."""
    return max(1, int(residuals / max(ROWS_PER_PARAMETER * parameters, _LEAST_RESIDUALS)))


class Share(NamedTuple):
    """The `fraction` of the samplers' rows that a step takes, and the `seed` that picks them."""

    fraction: Any
    seed: Any


ALL_ROWS = Share(1.0, 0)


class Portioned(Jacobian):
    """The Jacobian of a fair sample of a term's rows, weighted to stand for them all.

    Arrays keep their full size. The residuals of the other rows are zero, and never computed.
    """

    def __init__(self, member: Member, layout: Layout, share: Share) -> None:
        term, self._layers, plan = member
        size, self.num_chunks = plan.chunk, plan.portions
        wanted = jnp.round(share.fraction * self.num_chunks).astype(jnp.int32)
        self.num_active = jnp.clip(wanted, 1, self.num_chunks)
        portions = jnp.arange(self.num_chunks)[:, None]
        places = covering_rows(portions, self.num_chunks, size, term.num_rows, share.seed).ravel()
        pick = lambda column: column.at[places].get(mode="promise_in_bounds")
        rows = jax.tree.map(pick, term.rows)
        factor = term.num_rows / size / self.num_active.astype(term.weight.dtype)
        weight = factor * (pick(term.weight) if term.weight.ndim else term.weight)
        rows = (*rows[:-1], weight) if weight.ndim else rows
        self.term = term._replace(rows=rows, num_rows=len(places), weight=weight)
        self.layout, self.plan, self.kept = layout, plan._replace(keep_rows=False), None
        self._weight = jnp.where(jnp.arange(len(places)) < size * self.num_active, weight, 0)
        self._stored: Rows | None = None
        if plan.keep_rows:
            self._stored, outputs = self._store()
            self.outputs = jax.lax.collapse(outputs.swapaxes(0, 1), 1)
        else:
            self.outputs = self.outputs_at(layout.leaves)
        self._scale = jax.vmap(term.criterion.row_scale, 1, 1)(self.outputs)

    def chunk(self, index: Any, seed: Any = 0) -> Rows:
        if self._stored is None:
            return self._rows(self._examples(index * self.plan.chunk), self.plan.chunk)[0]
        take = lambda x: jax.lax.dynamic_index_in_dim(
            x, index, 0, False, allow_negative_indices=False
        )
        return jax.tree.map(take, self._stored)

    def _store(self) -> tuple[Rows, jax.Array]:
        size = self.plan.chunk
        compute = jax.jit(lambda index: self._rows(self._examples(index * size), size), inline=True)
        blank = lambda like: jnp.zeros((self.num_chunks, *like.shape), like.dtype)

        def write(index: jax.Array, stored: Any) -> Any:
            put = lambda whole, part: jax.lax.dynamic_update_index_in_dim(
                whole, part, index, 0, allow_negative_indices=False
            )
            return jax.tree.map(put, stored, compute(index))

        start = jax.tree.map(blank, compute.eval_shape(jnp.int32(0)))
        return jax.lax.fori_loop(jnp.int32(0), self.num_active, write, start)

    def _products(self, start: Any) -> tuple[Callable, Callable]:
        if self._stored is None:
            return super()._products(start)
        rows = self.chunk(start // self.plan.chunk)
        return lambda v: row_ops.jvp(rows, self.layout.split(v)), lambda u: row_ops.vjp(rows, u)

    def _over_blocks[T](self, body: Callable[[T, Any, jax.Array], T], initial: T) -> T:
        size = self.plan.chunk
        step = lambda index, carry: body(carry, index * size, jnp.ones(size, bool))
        return jax.lax.fori_loop(jnp.int32(0), self.num_active, step, initial)
