"""A sampler's rows in equal portions, of which a step works on the first few.

Their number is traced, so one program serves a fit from its first few rows to all of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._batching import take_rows
from jaxopt_bp._trees import scramble
from jaxopt_bp.curvature.structure import rows as row_ops
from jaxopt_bp.curvature.structure.jacobian import Jacobian, Member
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.curvature.structure.rows import Rows
from jaxopt_bp.objectives.term import FRUGAL_BYTES

# A portion has about this many residuals for each parameter, and at least so many in all.
ROWS_PER_PARAMETER, _LEAST_RESIDUALS = 1.1, 384
# A row's chance goes with this power of its loss, plus the mean of that.
POWER = 0.5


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
        losses = term.losses(layout.leaves, FRUGAL_BYTES)
        places, factors = _by_priority(losses, size * self.num_active, share.seed)
        places, factors = places[: size * self.num_chunks], factors[: size * self.num_chunks]
        weight = take_rows(term.weight, places) if term.weight.ndim else term.weight
        rows = take_rows(term.rows, places)
        self.term = term._replace(rows=rows, num_rows=len(places), weight=weight)
        self.layout, self.plan, self.kept = layout, plan._replace(keep_rows=False), None
        self._weight = weight * factors
        self._roots = jnp.sqrt(factors).astype(layout.dtype).reshape(self.num_chunks, size)
        self._stored = self._linearize(self._store, plan.keep_rows)

    def _counted(self, array: jax.Array) -> jax.Array:
        """The other rows have outputs of zero, where a loss need not be finite."""
        return jnp.where(self._weight > 0, array, 0)

    def chunk(self, index: Any, seed: Any = 0) -> Rows:
        if self._stored is None:
            return self._compute(index)[0]
        return jax.tree.map(lambda whole: _portion(whole, index), self._stored)

    def _compute(self, index: Any) -> tuple[Rows, jax.Array]:
        rows, outputs = self._rows(self._examples(index * self.plan.chunk), self.plan.chunk)
        return row_ops.scale_rows(rows, _portion(self._roots, index)), outputs

    def _store(self) -> tuple[Rows, jax.Array]:
        compute = jax.jit(self._compute, inline=True)
        blank = lambda like: jnp.zeros((self.num_chunks, *like.shape), like.dtype)

        def write(index: jax.Array, stored: Any) -> Any:
            put = lambda whole, part: jax.lax.dynamic_update_index_in_dim(
                whole, part, index, 0, allow_negative_indices=False
            )
            return jax.tree.map(put, stored, compute(index))

        start = jax.tree.map(blank, compute.eval_shape(jnp.int32(0)))
        rows, outputs = jax.lax.fori_loop(jnp.int32(0), self.num_active, write, start)
        return rows, jax.lax.collapse(outputs.swapaxes(0, 1), 1)

    def _products(self, start: Any) -> tuple[Callable, Callable]:
        index = start // self.plan.chunk
        if self._stored is None:
            (jvp, vjp), roots = super()._products(start), _portion(self._roots, index)
            return lambda v: roots * jvp(v), lambda u: vjp(roots * u)
        rows = self.chunk(index)
        return lambda v: row_ops.jvp(rows, self.layout.split(v)), lambda u: row_ops.vjp(rows, u)

    def _over_blocks[T](self, body: Callable[[T, Any, jax.Array], T], initial: T) -> T:
        size = self.plan.chunk
        step = lambda index, carry: body(carry, index * size, jnp.ones(size, bool))
        return jax.lax.fori_loop(jnp.int32(0), self.num_active, step, initial)


def _by_priority(losses: jax.Array, count: jax.Array, seed: Any) -> tuple[jax.Array, jax.Array]:
    """A random order that favours large `losses`, and the weights with which the first `count` rows
    give any sum over all without bias (priority sampling, after Duffield, Lund and Thorup, 2007).
    """
    sizes, places = jnp.abs(losses) ** POWER, jnp.arange(len(losses), dtype=jnp.uint32)
    chances = 1 + jnp.nan_to_num(sizes / jnp.mean(sizes), nan=1.0)
    words = scramble(places + scramble(jnp.asarray(seed).astype(jnp.uint32) + 1))
    uniform = ((words >> 8) + 1).astype(chances.dtype) * 2.0**-24
    waits, chances, order = jax.lax.sort((uniform / chances, chances, places), num_keys=1)
    cut = waits.at[count].get(mode="fill", fill_value=jnp.inf)
    return order, jnp.where(places < count, jnp.maximum(1, 1 / (cut * chances)), 0)


def _portion(whole: jax.Array, index: Any) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(whole, index, 0, False, allow_negative_indices=False)
