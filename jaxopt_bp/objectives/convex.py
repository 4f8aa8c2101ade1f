"""The criterion for any smooth loss of the outputs, with a root made from its Hessian."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._jaxprs import Program
from jaxopt_bp._trees import PyTree, short_sum
from jaxopt_bp.objectives.criteria import Criterion, Root

# The most outputs of one example that a loss may couple, and the most whose factor is unrolled.
MOST_COUPLED, _UNROLLED = 512, 4
# Along an output without curvature, an undamped step promises this many times the loss's size.
REACH = 1e4
_NUMBERS_AT_ONCE = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Convex(Criterion):
    """A user's loss, which need be neither convex nor positive.

    Attributes:
      function: `function(z, example, anchor)` is the loss, with any weights under `stop_gradient`
        as they are at the outputs `anchor`. Each term has its own, and the objective has None.
      is_separable: It is a sum of functions of single outputs.
      part: 1 or -1 for a root of the Hessian's positive or negative part, and no more than that.
    """

    function: Any = dataclasses.field(default=None, metadata={"static": True})
    is_separable: bool = dataclasses.field(default=False, metadata={"static": True})
    part: int = dataclasses.field(default=0, metadata={"static": True})
    is_general = True

    def bound(self, function: Callable, z: Any, example: PyTree, name: str) -> Convex:
        """For one term's `function`, and outputs and examples of these types."""
        gradient = lambda z, example: jax.grad(function)(z, example, None)
        is_separable = z.size == 1 or Program(gradient, z, example).is_elementwise
        if z.size > MOST_COUPLED and not is_separable:
            raise ValueError(
                f"{name} takes {z.size:,} outputs at once, and its Hessian may couple at most "
                f"{MOST_COUPLED}. Put them in rows of the data, or return one array and sum a "
                "function of its single elements."
            )
        return dataclasses.replace(self, function=function, is_separable=is_separable)

    def value(self, z: jax.Array, example: Any, unit: Any = 1.0) -> jax.Array:
        return self.function(z, example, None) / unit / unit

    def root(self, z: jax.Array, example: Any) -> Root:
        return self._root(z, example, 0.0)[0]

    def _root(self, z: jax.Array, example: Any, floor: Any) -> tuple[Root, Any]:
        """With whether the Hessian is indefinite. Its diagonal keeps its size, from `floor` up."""
        if self.is_separable:
            half = jax.grad(lambda z: jnp.sum(self.slopes(z, example)))(z) / 2
        else:
            half = jax.hessian(self.value)(z, example) / 2
        half = jnp.nan_to_num(half, posinf=0, neginf=0)
        if self.part:
            return _positive_part(self.part * half), False
        diagonal = half if self.is_separable else jnp.diag(half)
        scale, is_concave = jnp.sqrt(jnp.maximum(jnp.abs(diagonal), floor)), diagonal < -floor
        if self.is_separable:
            return Root(scale), jnp.any(is_concave)
        *factors, is_whole = _definite_factor(_correlations(half, scale))
        return Root(scale, None, *factors), jnp.any(is_concave) | ~is_whole

    def expansions(self, outputs: jax.Array, rows: PyTree) -> Expansion:
        """Around `outputs`, which have a row for each example."""
        values, slopes = jax.vmap(jax.value_and_grad(self.value))(outputs, rows)
        sizes = jnp.abs(values) + jnp.sum(jnp.abs(slopes * outputs), 1)
        typical = jnp.mean(sizes, where=jnp.isfinite(sizes))
        sizes += jnp.where(typical > 0, typical, 1)

        def one(z: jax.Array, example: Any, slopes: Any, size: Any) -> tuple:
            # A slope needs some curvature to be divided by, so that the gradient stays whole.
            floor = jnp.maximum(slopes / size * slopes / (4 * REACH), _least_curvature(z))
            root, is_indefinite = self._root(z, example, floor)
            level = jnp.sum(root.residuals(slopes) ** 2)
            is_flat = jnp.all(root.scale**2 <= 2 * _least_curvature(z))
            return root, jnp.fmin(level, size), is_indefinite, ~is_flat

        columns = outputs, rows, slopes, sizes
        block = _NUMBERS_AT_ONCE // outputs.shape[1] ** 2
        if self.is_separable or len(outputs) <= block:
            found = jax.vmap(one)(*columns)
        else:
            found = jax.lax.map(lambda each: one(*each), columns, batch_size=block)
        return Expansion(rows, outputs, values, slopes, *found)


class Expansion(NamedTuple):
    """An example with its loss expanded to second order. It is made once for each linear model.

    Near a kink or an inflection, a root that was made again from outputs with other rounding would
    no longer match the residuals.

    Attributes:
      level: How far the expansion falls, within reason. It stands for the loss of a least-squares
        problem, which it is for squares, and is never negative.
      is_indefinite: The root hides a direction in which the loss curves downwards.
      has_effect: The loss has some slope or curvature here.
    """

    example: PyTree
    outputs: jax.Array
    value: jax.Array
    slopes: jax.Array
    root: Root
    level: jax.Array
    is_indefinite: jax.Array
    has_effect: jax.Array


@dataclasses.dataclass(frozen=True)
class Expanded(Criterion):
    """A `Convex` whose examples are `Expansion`s, and whose value is the change from those."""

    convex: Convex

    def value(self, z: jax.Array, example: Expansion, unit: Any = 1.0) -> jax.Array:
        return self._change(z, example) / unit / unit

    def root(self, z: jax.Array, example: Expansion) -> Root:
        return example.root

    def slopes(self, z: jax.Array, example: Expansion) -> jax.Array:
        return jax.grad(self.convex.function)(z, example.example, example.outputs)

    def residuals(self, z: jax.Array, example: Expansion, root: Root) -> jax.Array:
        return jnp.zeros_like(z) if self.convex.part else super().residuals(z, example, root)

    def _change(self, z: jax.Array, origin: Expansion) -> jax.Array:
        """A likelihood's terms cancel, so over a short step its slopes know the change better."""
        value, step = self.convex.function(z, origin.example, origin.outputs), z - origin.outputs
        ends = short_sum((origin.slopes + self.slopes(z, origin)) * step, 0) / 2
        middle = short_sum(self.slopes(origin.outputs + step / 2, origin) * step, 0)
        direct, simpson = value - origin.value, (ends + 2 * middle) / 3
        terms = jnp.abs(origin.value) + origin.level + short_sum((origin.root.scale * z) ** 2, 0)
        doubt, eps = jnp.abs(direct - simpson), float(jnp.finfo(z.dtype).eps)
        is_rounding = (10 * jnp.abs(simpson - ends) <= doubt) & (doubt <= 1e3 * eps * terms)
        return jnp.where(is_rounding, simpson, direct)


def _least_curvature(z: jax.Array) -> float:
    """Outputs may have any units, so this is as small as leaves a root to divide by."""
    return 1e3 * float(jnp.finfo(z.dtype).tiny)


def _correlations(matrix: jax.Array, scale: jax.Array) -> jax.Array:
    inverse = jnp.where(scale > 0, 1 / scale, 0)
    return matrix * inverse[:, None] * inverse[None]


def _definite_factor(correlations: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """U and U⁻ᵀ for a UᵀU with ones on its diagonal, and whether it keeps the rest.

    An indefinite matrix loses it. For a mean and a variance that comes close to Fisher's
    information.
    """
    size, dtype = len(correlations), correlations.dtype
    identity = jnp.eye(size, dtype=dtype)
    # This keeps a singular matrix from failing by rounding.
    shrunk = (1 - 16 * size * float(jnp.finfo(dtype).eps)) * correlations
    both = _cholesky(jnp.where(identity > 0, 1, shrunk))
    is_whole = jnp.all(jnp.isfinite(both))
    both = jnp.where(is_whole, both, jnp.tile(identity, 2))
    return jnp.triu(both[:, :size]), both[:, size:], is_whole


def _cholesky(matrix: jax.Array) -> jax.Array:
    """[U, U⁻ᵀ], or NaN. Under `vmap` it runs across the examples, where LAPACK takes each alone."""
    size, places = len(matrix), np.arange(len(matrix))

    def eliminate(rows: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        row = rows[index] * jax.lax.rsqrt(rows[index, index])
        rows -= jnp.where(places > index, row[:size], 0)[:, None] * row[None]
        return jnp.where((places == index)[:, None], row[None], rows), None

    start = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], 1)
    return jax.lax.scan(eliminate, start, jnp.asarray(places), unroll=size <= _UNROLLED)[0]


def _positive_part(half: jax.Array) -> Root:
    """Of a matrix, or of a diagonal."""
    if half.ndim == 1:
        return Root(jnp.sqrt(jnp.maximum(half, 0)))
    scale = jnp.sqrt(jnp.abs(jnp.diag(half)))
    values, vectors = jnp.linalg.eigh(_correlations(half, scale))
    is_real = values > 16 * len(half) * float(jnp.finfo(half.dtype).eps)
    coupling = jnp.sqrt(jnp.where(is_real, values, 0))[:, None] * vectors.T
    return Root(scale, None, coupling)
