"""Group weights at which each group adds the same trace to the curvature JᵀJ."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._batching import covering_rows, take_rows
from jaxopt_bp._derivatives import jacobian
from jaxopt_bp.objectives.term import FRUGAL_BYTES, Term

# The rows of a group from which its trace is estimated.
_ROWS = 128


def balancing_factors(
    terms: Sequence[Term], leaves: list[jax.Array], chosen: Sequence[bool]
) -> jax.Array:
    """What to multiply the weight of each term by, which is 1 unless it is `chosen`.

    The others set the level, or else the first that has any curvature.
    """
    traces = jnp.stack([_trace(term, leaves) for term in terms])
    is_usable = (traces > 0) & jnp.isfinite(traces)
    is_held = is_usable & ~np.array(chosen)
    level = jnp.where(
        jnp.any(is_held), jnp.mean(traces, where=is_held), traces[jnp.argmax(is_usable)]
    )
    factors = level / traces
    return jnp.where(is_usable & np.array(chosen) & jnp.isfinite(factors), factors, 1)


def _trace(term: Term, leaves: list[jax.Array]) -> jax.Array:
    modes = term.modes(leaves)

    def of_example(example: Any) -> Any:
        whitened = lambda leaves: (term.whiten(term.outputs(leaves, example), example), None)
        blocks, _ = jacobian(whitened, leaves, term.num_outputs, modes, term.repairs)
        return sum(jnp.sum(jnp.abs(block) ** 2, dtype=term.weight.dtype) for block in blocks)

    if term.rows is None:
        return of_example(None)
    count = min(_ROWS, term.num_rows)
    places = covering_rows(0, term.num_rows // count, count, term.num_rows, 0)
    rows = take_rows(term.rows, places)
    per_row = term.num_outputs * sum(leaf.nbytes for leaf in leaves)
    at_once = int(np.clip(4 * FRUGAL_BYTES // per_row, 1, count)) if term.is_mappable else None
    return term.num_rows * jnp.mean(jax.lax.map(of_example, rows, batch_size=at_once))
