"""One term linearised at the parameters: its rows kept whole, or recomputed chunk by chunk."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._batching import any_in_batch, block_of_rows, scattered_rows, sum_over, window
from jaxopt_bp._derivatives import Modes
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature.structure import rows as row_ops
from jaxopt_bp.curvature.structure.layers import Layer, num_vectors
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.curvature.structure.rows import Rows
from jaxopt_bp.objectives.criteria import Squares
from jaxopt_bp.objectives.term import Term

# So many small terms are worth joining, into chunks of up to so many examples.
_LEAST_JOINED, _JOINED_CHUNK = 4, 2048


class TermPlan(NamedTuple):
    """How one term's rows are handled.

    Attributes:
      keep_rows: Its Jacobian is computed once and kept, not recomputed chunk by chunk.
      rows_fit: The rows of one example are affordable at all.
      chunk: Examples in a chunk of Jacobian rows.
      block: Examples in a block of residuals or of Jacobian products.
      structured: Its share of JᵀJ is large enough to be worth many blocks.
      sampled: That share may be estimated from some of the chunks.
      modes: How it is differentiated.
      portions: Into how many chunks a sampler's rows are cut, of which a step takes some; or 0.
    """

    keep_rows: bool
    rows_fit: bool
    chunk: int
    block: int
    structured: bool
    sampled: bool
    modes: Modes
    portions: int = 0


type Member = tuple[Term, dict[int, Layer], TermPlan]


class Jacobian:
    """The Jacobian J of one term's whitened residuals u, such that Jᵀu is half its gradient.

    Residuals have the shape outputs × examples.

    Attributes:
      outputs: The term's outputs at the parameters.
      kept: All rows, where the plan keeps them.
      num_active: How many of its `num_chunks` chunks of rows count.
    """

    def __init__(
        self, term: Term, layout: Layout, layers: dict[int, Layer], plan: TermPlan
    ) -> None:
        self.term, self.layout, self.plan, self._layers = term, layout, plan, layers
        self.num_chunks = math.ceil(term.num_rows / plan.chunk)
        self.num_active: Any = self.num_chunks
        self._weight = term.weight
        self.kept = self._linearize(
            lambda: self._rows(self.term.rows, term.num_rows), plan.keep_rows
        )

    def _linearize(
        self, all_rows: Callable[[], tuple[Rows, jax.Array]], keeps: bool
    ) -> Rows | None:
        """Sets the outputs and the root there, and returns the rows if it `keeps` them."""
        rows = None
        if self.term.criterion.is_general:
            self.outputs = self.outputs_at(self.layout.leaves)
            self.term = self.term.expanded(self.outputs)
            rows = all_rows()[0] if keeps else None
        elif keeps:
            rows, self.outputs = all_rows()
        else:
            self.outputs = self.outputs_at(self.layout.leaves)
        self._root = jax.vmap(self.term.criterion.root, (1, 0), -1)(self.outputs, self.term.rows)
        return rows

    def expansion_totals(self) -> list[jax.Array]:
        """Of a `Convex` term: the level, the true loss, and the weighted count of each flag."""
        rows = self.term.rows
        columns = rows.level, rows.value, rows.is_indefinite, rows.has_effect
        return [self._total(column.astype(rows.level.dtype)) for column in columns]

    def judge(self, outputs: jax.Array, unit: Any) -> tuple[jax.Array, jax.Array]:
        """The loss of `outputs` over unit², and their residuals over `unit`, whitened as here."""
        term, weight, unit = self.term, self._weight, jnp.asarray(unit, outputs.dtype)
        values = jax.vmap(term.criterion.value, (1, 0, None))(outputs, term.rows, unit)
        residuals = jax.vmap(term.criterion.residuals, (1, 0, -1), 1)(
            outputs, term.rows, self._root
        )
        residuals = jnp.sqrt(weight) * self._counted(residuals) / unit
        return self._total(values), residuals.astype(self.layout.dtype)

    def _total(self, values: jax.Array) -> jax.Array:
        weight, values = self._weight, self._counted(values)
        return weight @ values if weight.ndim else weight * jnp.sum(values)

    def _counted(self, array: jax.Array) -> jax.Array:
        """Along its last axis, the entries of the examples that this Jacobian covers."""
        return array

    def vjp(self, residuals: jax.Array) -> jax.Array:
        """Jᵀ·residuals."""
        if self.kept is not None:
            return row_ops.vjp(self.kept, residuals)

        def add(total: jax.Array, start: Any, fresh: jax.Array) -> jax.Array:
            cotangent = window(residuals, start, len(fresh), 1) * fresh
            return total + self._products(start)[1](cotangent)

        return self._over_blocks(add, jnp.zeros(self.layout.size, self.layout.dtype))

    def jvp(self, vector: jax.Array) -> jax.Array:
        """J·vector."""
        if self.kept is not None:
            return row_ops.jvp(self.kept, self.layout.split(vector))

        def write(moved: jax.Array, start: Any, fresh: jax.Array) -> jax.Array:
            block = self._products(start)[0](vector)
            return jax.lax.dynamic_update_slice_in_dim(moved, block, start, 1)

        return self._over_blocks(write, jnp.zeros(self.outputs.shape, self.layout.dtype))

    def normal_product(self, vector: jax.Array) -> jax.Array:
        """JᵀJ·vector."""
        if self.kept is not None:
            return self.vjp(self.jvp(vector))

        def add(total: jax.Array, start: Any, fresh: jax.Array) -> jax.Array:
            jvp, vjp = self._products(start)
            return total + vjp(jvp(vector) * fresh)

        return self._over_blocks(add, jnp.zeros_like(vector))

    def chunk(self, index: Any, seed: Any = 0) -> Rows:
        """One of `num_chunks` sets of rows. Where the plan samples, each is a fair sample."""
        size, count = self.plan.chunk, self.term.num_rows
        if self.kept is not None and self.num_chunks == 1:
            return self.kept
        if self.kept is not None and not self.plan.sampled:
            start, fresh = block_of_rows(index, size, count)
            rows = row_ops.map_examples(lambda x: window(x, start, size, x.ndim - 1), self.kept)
        else:
            places = scattered_rows(index, self.num_chunks, size, seed)
            fresh = places < count
            take = lambda x, *where: x.at[where].get(mode="clip", wrap_negative_indices=False)
            if self.kept is None:
                rows, _ = self._rows(jax.tree.map(lambda x: take(x, places), self.term.rows), size)
            else:
                rows = row_ops.settled(
                    row_ops.map_examples(lambda x: take(x, ..., places), self.kept)
                )
        if count % size == 0:
            return rows
        return row_ops.scale_rows(rows, fresh.astype(self.layout.dtype))

    def sum_chunks[T](self, function: Callable[[Rows], T]) -> T:
        """The sum of `function` over the chunks."""
        if self.num_chunks == 1:
            return function(self.chunk(0))
        return sum_over(lambda index: function(self.chunk(index)), self.num_active)

    def _rows(self, examples: PyTree, count: int) -> tuple[Rows, jax.Array]:
        how = self.term, self.layout, self._layers, self.plan.modes
        rows, outputs = row_ops.compute_rows(*how, examples, count)
        return row_ops.settled(rows), outputs

    def outputs_at(self, leaves: list[jax.Array]) -> jax.Array:
        term = self.term

        if self.plan.keep_rows or self.plan.block == term.num_rows:
            return _outputs(term, leaves, term.rows, term.num_rows)

        def write(outputs: jax.Array, start: Any, fresh: jax.Array) -> jax.Array:
            block = _outputs(term, leaves, self._examples(start), len(fresh))
            return jax.lax.dynamic_update_slice_in_dim(outputs, block, start, 1)

        shape = term.num_outputs, term.num_rows
        return self._over_blocks(write, jnp.zeros(shape, term.weight.dtype))

    def _products(self, start: Any) -> tuple[Callable, Callable]:
        """Products with the Jacobian of one block, and with its transpose."""
        term, layout, examples = self.term, self.layout, self._examples(start)
        rows = lambda: self._rows(examples, self.plan.block)[0]
        if not self.plan.modes.products:
            kept = rows()
            return lambda v: row_ops.jvp(kept, layout.split(v)), lambda u: row_ops.vjp(kept, u)

        def whitened(leaves: list[jax.Array]) -> jax.Array:
            one = lambda example: term.whiten(term.outputs(leaves, example), example)
            return term.map(one, examples, self.plan.block, 1).astype(layout.dtype)

        outputs, pullback = jax.vjp(whitened, layout.leaves)
        vjp = lambda cotangent: layout.flatten([jnp.conj(x) for x in pullback(cotangent)[0]])
        if self.plan.modes.forward:
            jvp = lambda v: jax.jvp(whitened, (layout.leaves,), (layout.unflatten(v),))[1]
        else:
            jvp = lambda v: jax.vjp(vjp, jnp.zeros_like(outputs))[1](v)[0]
        if not term.repairs:
            return jvp, vjp

        # Only rows can be repaired, and few blocks need that.
        def checked(product: jax.Array, by_rows: Callable[[], jax.Array]) -> jax.Array:
            is_spoiled = any_in_batch(~jnp.isfinite(jnp.sum(product)))
            return jax.lax.cond(is_spoiled, by_rows, lambda: product)

        return (
            lambda v: checked(jvp(v), lambda: row_ops.jvp(rows(), layout.split(v))),
            lambda u: checked(vjp(u), lambda: row_ops.vjp(rows(), u)),
        )

    def _examples(self, start: Any) -> PyTree:
        return jax.tree.map(lambda leaf: window(leaf, start, self.plan.block, 0), self.term.rows)

    def _over_blocks[T](self, body: Callable[[T, Any, jax.Array], T], initial: T) -> T:
        size, count = self.plan.block, self.term.num_rows
        step = lambda index, carry: body(carry, *block_of_rows(index, size, count))
        if size == count:
            return step(0, initial)
        return jax.lax.fori_loop(0, math.ceil(count / size), step, initial)


class Joined(Jacobian):
    """Small terms of unlike code as one, so that all that follows their rows is compiled once.

    Each example has its term's weight. Without layers, each residual is an example of its own.
    """

    def __init__(self, members: list[Member], layout: Layout) -> None:
        self.layout, self._is_plain = layout, not members[0][1]
        self._terms = [term for term, _, _ in members]
        found = [
            row_ops.compute_rows(_unweighted(t), layout, layers, plan.modes, t.rows, t.num_rows)
            for t, layers, plan in members
        ]
        rows = row_ops.map_examples(self._join, *(rows for rows, _ in found))
        joined = self._join(*(outputs for _, outputs in found))
        counts = [outputs.size // len(joined) for _, outputs in found]
        owners = np.repeat(np.arange(len(members)), counts)
        weights = jnp.stack([term.weight for term in self._terms])[owners]
        rows = row_ops.settled(row_ops.scale_rows(rows, jnp.sqrt(weights).astype(layout.dtype)))
        self.term = self._terms[0]._replace(rows=None, num_rows=len(weights), weight=weights)
        most = min(sum(plan.chunk for _, _, plan in members), _JOINED_CHUNK)
        self.num_chunks = self.num_active = math.ceil(len(weights) / most)
        self._weight = weights
        self.plan = members[0][2]._replace(chunk=math.ceil(len(weights) / self.num_chunks))
        self.kept = self._linearize(lambda: (rows, joined), keeps=True)

    def outputs_at(self, leaves: list[jax.Array]) -> jax.Array:
        return self._join(
            *(_outputs(term, leaves, term.rows, term.num_rows) for term in self._terms)
        )

    def _join(self, *arrays: jax.Array) -> jax.Array:
        fold = lambda x: x.reshape(*x.shape[:-2], 1, x.shape[-2] * x.shape[-1])
        return jnp.concatenate([fold(x) if self._is_plain else x for x in arrays], -1)


def like_small_terms(members: list[Member]) -> list[list[int]]:
    """The indices of each set of terms that is worth joining."""
    sets: dict[Any, list[int]] = {}
    for index, (term, layers, plan) in enumerate(members):
        uses = tuple((leaf, num_vectors(term.program, layer)) for leaf, layer in layers.items())
        is_small = plan.keep_rows and not (plan.structured or plan.sampled or term.weight.ndim)
        is_small &= isinstance(term.criterion, Squares) and not plan.portions
        form = term.weight.dtype, uses, uses and term.num_outputs
        sets.setdefault(form if is_small else index, []).append(index)
    return [indices for indices in sets.values() if len(indices) >= _LEAST_JOINED]


def _unweighted(term: Term) -> Term:
    return term._replace(weight=jnp.ones_like(term.weight))


def _outputs(term: Term, leaves: list[jax.Array], examples: PyTree, count: int) -> jax.Array:
    return term.map(lambda example: term.outputs(leaves, example), examples, count, 1)
