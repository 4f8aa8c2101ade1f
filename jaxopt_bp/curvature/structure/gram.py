"""JᵀJ from Jacobian rows, block by block, with as few multiplications as their structure allows."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import short_sum
from jaxopt_bp.curvature.structure.rows import Outer, Rows, expand

# Smaller layers are cheaper as part of one plain product.
_LARGE_LAYER = 200
# Plain columns are cut into panels so that only the upper blocks are multiplied.
_PANEL_WIDTH = 220
_MOST_PANELS = 4


class Panel(NamedTuple):
    """Neighbouring columns of J: one dense layer, or a plain matrix."""

    layer: Outer | None
    matrix: jax.Array


def gram_blocks(rows: Rows, structured: bool) -> list[list[jax.Array]]:
    """The upper blocks of JᵀJ in packed form. They add up over chunks of rows."""
    panels = _panels(rows, structured)
    return [
        [_diagonal_block(row), *(_block(row, column) for column in panels[i + 1 :])]
        for i, row in enumerate(panels)
    ]


def assemble(blocks: list[list[jax.Array]]) -> jax.Array:
    """A matrix whose upper triangle is that of JᵀJ."""
    stripes = [jnp.concatenate([_unpack(block) for block in row], 1) for row in blocks]
    size = stripes[0].shape[1]
    return jnp.concatenate([jnp.pad(s, ((0, 0), (size - s.shape[1], 0))) for s in stripes])


def is_large_layer(inputs: int, outputs: int, uses: int, residuals: int) -> bool:
    """Whether a layer gets blocks of its own. With many residuals, all gain from summing first."""
    return uses == 1 and inputs * outputs * residuals >= _LARGE_LAYER * (1 + (residuals == 1) / 4)


def _panels(rows: Rows, structured: bool) -> list[Panel]:
    def is_large(part: Outer | jax.Array) -> bool:
        if not isinstance(part, Outer) or part.radial is not None:
            return False
        return is_large_layer(len(part.inputs), *part.sensitivities.shape[:3])

    panels = []
    for large, parts in itertools.groupby(rows, lambda part: structured and is_large(part)):
        if large:
            panels += [Panel(part, expand(part)) for part in parts if isinstance(part, Outer)]
            continue
        matrix = jnp.concatenate([expand(part) for part in parts])
        count = np.clip(len(matrix) // _PANEL_WIDTH, 1, _MOST_PANELS) if structured else 1
        panels += [Panel(None, piece) for piece in jnp.array_split(matrix, int(count))]
    return panels


def _block(row: Panel, column: Panel) -> jax.Array:
    if row.layer is None or column.layer is None or row.layer.sensitivities.shape[2] == 1:
        return row.matrix @ column.matrix.T
    # Σ (a aᵀ) ⊗ (SᵀS) over examples: an example's residuals are summed before the large product.
    inputs = row.layer.inputs * column.layer.inputs[:, 0]
    sensitivities = short_sum(row.layer.sensitivities * column.layer.sensitivities[:, 0], 2)
    product = jax.lax.collapse(inputs, 0, 2) @ jax.lax.collapse(sensitivities, 0, 2).T
    return product.reshape(*inputs.shape[:2], *sensitivities.shape[:2])


def _diagonal_block(panel: Panel) -> jax.Array:
    if panel.layer is None:
        return panel.matrix @ panel.matrix.T
    # Both Kronecker factors are symmetric, which leaves a quarter of the entries.
    inputs, sensitivities = (_lower_products(factor[:, 0]) for factor in panel.layer[:2])
    return (inputs @ short_sum(sensitivities, 1).T)[None]


def _lower_products(factor: jax.Array) -> jax.Array:
    first, second = np.tril_indices(len(factor))
    return _take(factor, first, 0) * _take(factor, second, 0)


def _unpack(block: jax.Array) -> jax.Array:
    """A block's rank tells its form: plain (2), packed diagonal (3) or Kronecker (4)."""
    if block.ndim == 2:
        return block
    if block.ndim == 3:
        inputs, outputs = map(_packed_places, block.shape[1:])
        block = _take(_take(block[0], outputs, 1), inputs, 0)
    rows, columns = block.shape[0] * block.shape[2], block.shape[1] * block.shape[3]
    return block.transpose(0, 2, 1, 3).reshape(rows, columns)


def _packed_places(length: int) -> np.ndarray:
    """Where each entry of a symmetric matrix lies in its packed lower triangle of `length`."""
    row, column = np.indices((int(np.sqrt(2 * length)),) * 2)
    high, low = np.maximum(row, column), np.minimum(row, column)
    return high * (high + 1) // 2 + low


def _take(array: jax.Array, places: np.ndarray, axis: int) -> jax.Array:
    index = (*[slice(None)] * axis, places.astype(np.int32))
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
