"""The normal equations of a formula with a few parameters: one pass to form, one sweep to solve.

They square the condition number and keep the user's units, so they serve easy problems alone.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._batching import block_of_rows, fits_last, sum_over, window
from jaxopt_bp._jaxprs import Kind
from jaxopt_bp._trees import PyTree, is_array, working_dtype
from jaxopt_bp.curvature.linearize import terms_on_device
from jaxopt_bp.curvature.plan import Plan
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.objectives.criteria import Squares
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.term import Term

MOST_PARAMETERS, _MOST_GROUPS = 16, 8
# From so many residuals on, it pays to compute what the columns of J share only once.
_LEAST_SHARED = 4096


class Solution(NamedTuple):
    """The step d with H·d = -Jᵀu, for H = JᵀJ + diag(shift), and the diagonal of H⁻¹."""

    step: jax.Array
    inverse_diagonal: jax.Array


def is_small_formula(objective: Objective, params: PyTree) -> bool:
    """Whether a traced objective is no network, and is quick to evaluate and to compile."""
    leaves, dtype = jax.tree.leaves(params), working_dtype(params)
    if sum(map(np.size, leaves)) > MOST_PARAMETERS or len(objective.groups) > _MOST_GROUPS:
        return False
    programs = [traced.read()[0] for traced in objective.output_traces]
    has_matrix = any(np.ndim(leaf) > 1 for leaf in leaves)
    return (
        isinstance(objective.criterion, Squares)
        and not objective.has_weights
        and all(is_array(leaf) and jnp.result_type(leaf) == dtype for leaf in leaves)
        and all(traced.output_types[0].dtype == dtype for traced in objective.output_traces)
        and all(program.is_formula for program in programs)
        and not (has_matrix and any(p.contains(Kind.PRODUCT, Kind.CONVOLUTION) for p in programs))
    )


class NormalEquations:
    """Called at any point, it gives [[JᵀJ, Jᵀu], [uᵀJ, loss]], with the weight decay in it.

    Attributes:
      num_residuals: On all devices together.
      held: About how many numbers a pass holds at once.
    """

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self._problem, self._decay = problem, problem.decay()
        terms, self._devices = terms_on_device(problem, plan)
        self._terms = [
            (t, min(p.chunk, t.num_rows)) for t, p in zip(terms, plan.terms, strict=True)
        ]
        self.num_residuals = self._devices.size * sum(t.num_rows * t.num_outputs for t in terms)
        self.held = (problem.layout.size + 1) * sum(t.num_outputs * rows for t, rows in self._terms)

    def __call__(self, point: jax.Array) -> jax.Array:
        problem, decay = self._problem, self._decay
        matrix = self._devices.total(self._of_term(point, *each) for each in self._terms)
        if decay is None:
            return matrix
        penalty = problem.objective.penalty(problem.complete(problem.layout.unflatten(point)))
        slope = (decay * point)[None]
        return matrix + jnp.block(
            [[jnp.diag(decay), slope.T], [slope, jnp.asarray(penalty, point.dtype)]]
        )

    def _of_term(self, point: jax.Array, term: Term, size: int) -> jax.Array:
        if size == term.num_rows:
            return self._of_rows(point, term, term.rows, np.ones(size, bool))

        def of_block(index: jax.Array) -> jax.Array:
            start, fresh = block_of_rows(index, size, term.num_rows)
            rows = jax.tree.map(lambda leaf: window(leaf, start, size, 0), term.rows)
            return self._of_rows(point, term, rows, fresh)

        return sum_over(of_block, math.ceil(term.num_rows / size))

    def _of_rows(self, point: jax.Array, term: Term, rows: PyTree, fresh: Any) -> jax.Array:
        def whitened(point: jax.Array) -> tuple[jax.Array, jax.Array]:
            leaves = self._problem.layout.unflatten(point)

            def one(example: PyTree) -> tuple[jax.Array, jax.Array]:
                outputs = term.outputs(leaves, example)
                loss = term.weight_of(example) * term.criterion.value(outputs, example)
                return term.whiten(outputs, example), loss

            residuals, losses = term.map(one, rows, len(fresh), -1)
            return jnp.where(fresh[None], residuals, 0).ravel(), jnp.sum(losses, where=fresh)

        # `jacfwd` would lay J out by rows, and let XLA compute what the columns share for each.
        residuals, linear, loss = jax.linearize(whitened, point, has_aux=True)
        if residuals.size >= _LEAST_SHARED:
            residuals, linear = jax.lax.optimization_barrier((residuals, linear))
        columns = jax.vmap(linear)(np.eye(len(point), dtype=point.dtype))
        columns = jnp.concatenate([columns, residuals[None]])
        matrix = columns @ columns.T
        return matrix if type(term.criterion) is Squares else matrix.at[-1, -1].set(loss)


def solve_normal(matrix: jax.Array, shift: jax.Array, free: Any = None) -> Solution:
    """By the sweep operator, which under `vmap` runs across the fits, unlike LAPACK."""
    places = np.arange(len(matrix), dtype=np.int32)
    if free is not None:
        kept = jnp.append(free, True)
        matrix = jnp.where(kept[:, None] & kept[None], matrix, 0)
    matrix += jnp.where(places[:, None] == places[None], jnp.append(shift, 0)[None], 0)

    swept = fits_last(_sweep)(matrix)
    return Solution(-swept[-1, :-1], -diagonal_of(swept))


def _sweep(matrix: jax.Array) -> jax.Array:
    """On all but the last row. Any further axes are fits."""
    places = np.arange(len(matrix), dtype=np.int32).reshape(1, -1, *[1] * (matrix.ndim - 2))

    def on_row(index: jax.Array, matrix: jax.Array) -> jax.Array:
        row, is_pivot = window(matrix, index, 1, 0), places == index
        mixture = jnp.where(is_pivot, -1, row)
        others = jnp.where(is_pivot | is_pivot.swapaxes(0, 1), 0, matrix)
        return others - mixture.swapaxes(0, 1) * (mixture / window(row, index, 1, 1))

    return jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(matrix) - 1), on_row, matrix)


def diagonal_of(matrix: jax.Array) -> jax.Array:
    """Without its last entry."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size - 1,), (len(matrix) + 1,))
