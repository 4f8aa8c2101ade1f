"""One group of an objective, bound to its data."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._derivatives import Modes, find_modes, repairing
from jaxopt_bp._jaxprs import Kind, Program
from jaxopt_bp._trees import PyTree, mesh_of
from jaxopt_bp.objectives.convex import Convex, Expanded, Expansion
from jaxopt_bp.objectives.criteria import Criterion

# Long data is summed in blocks of at most this size, so that even its gradient needs little room.
_BLOCK_ROWS, _BLOCK_BYTES = 2**14, 2**26
# Bytes, by `Program.intermediate_size`, up to which an evaluation takes all rows at once.
WHOLE_BYTES, FRUGAL_BYTES = 2**30, 2**24


class Term(NamedTuple):
    """weight · Σ criterion(function(leaves, example)) over the examples in `rows`.

    A group with no data, or one that takes its data whole, is a single example with no `rows`.

    Attributes:
      name: That of its group.
      program: What `function` computes.
      weight: One number, or one for each example, which is then its last leaf too.
      is_mappable: It can be under `jax.vmap`, which some callbacks cannot.
      repairs: Finite differences stand in for its derivatives where those are not finite.
      is_drawn: Its rows come from a sampler, so that a step may take only some.
      anchor: Gives an example's outputs at which a `Convex` criterion's weights are held; or None.
    """

    name: str | None
    function: Callable[[list[jax.Array], PyTree], jax.Array]
    program: Program
    criterion: Criterion
    rows: PyTree
    num_rows: int
    weight: jax.Array
    is_mappable: bool
    repairs: bool
    is_drawn: bool = False
    anchor: Callable[[PyTree], jax.Array] | None = None

    @property
    def num_outputs(self) -> int:
        return self.program.shape(self.program.outputs[0])[0]

    def outputs(self, leaves: list[jax.Array], example: PyTree) -> jax.Array:
        """By the program, which has fewer operations to differentiate than the function."""
        return self.program.run(self.arguments(leaves, example))[0][0]

    def arguments(self, leaves: list[jax.Array], example: PyTree) -> list[jax.Array]:
        """Those of the program."""
        own = example.example if isinstance(example, Expansion) else example
        return [*leaves, *jax.tree.leaves(own)]

    def expanded(self, outputs: jax.Array) -> Term:
        """A `Convex` term around these `outputs`, which have a column for each example."""
        assert isinstance(self.criterion, Convex)
        rows = self.criterion.expansions(outputs.T, self.rows)
        return self._replace(criterion=Expanded(self.criterion), rows=rows)

    def weight_of(self, example: PyTree) -> jax.Array:
        return jax.tree.leaves(example)[-1] if self.weight.ndim else self.weight

    def whiten(self, outputs: jax.Array, example: PyTree) -> jax.Array:
        """A linear map of `outputs` whose Jacobian J makes JᵀJ the curvature of half the loss."""
        root = self.criterion.root(jax.lax.stop_gradient(outputs), example)
        return jnp.sqrt(self.weight_of(example)) * root.times(outputs)

    def modes(self, leaves: list[jax.Array]) -> Modes:
        if not self.program.contains(Kind.UNKNOWN):
            return Modes()
        example = jax.tree.map(lambda leaf: leaf[0], self.rows)
        return find_modes(lambda leaves: self.outputs(leaves, example), leaves)

    def map(self, function: Callable, examples: PyTree, count: int, axis: int = 0) -> PyTree:
        """`function` of each of `count` examples, stacked along `axis`."""
        if self.is_mappable:
            return jax.vmap(function, out_axes=axis, axis_size=count)(examples)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), jax.lax.map(function, examples))

    def losses(self, leaves: list[jax.Array], budget: int) -> jax.Array:
        """The unweighted loss of each example, within about `budget` bytes."""
        modes = self.modes(leaves) if self.repairs else None

        def one(example: PyTree) -> jax.Array:
            function = lambda leaves: self.function(leaves, example)
            outputs = function(leaves) if modes is None else repairing(function, leaves, modes)
            if self.anchor is None:
                return self.criterion.value(outputs, example)
            return cast(Convex, self.criterion).function(outputs, example, self.anchor(example))

        entries = self.repairs * self.num_outputs * sum(leaf.size for leaf in leaves)
        per_row = (1 + self.program.intermediate_size + 4 * entries) * self.weight.dtype.itemsize
        fits = self.num_rows <= 4 * _BLOCK_ROWS and self.num_rows * per_row <= budget
        if fits or self.num_rows == 1 or not self.is_mappable or mesh_of(self.rows) is not None:
            return self.map(one, self.rows, self.num_rows)
        block = int(np.clip(min(budget // 2, _BLOCK_BYTES) // per_row, 1, _BLOCK_ROWS))
        return jax.lax.map(jax.checkpoint(one), self.rows, batch_size=block)
