"""Reads what `fit` and `compare` return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_bp.fit import FitResult

type Runs = FitResult | Mapping[str, FitResult]


def by_name(runs: Any) -> dict[Any, Any]:
    """A lone run has the name None, and so no entry in a legend."""
    if isinstance(runs, Mapping) and not runs:
        raise ValueError("There is nothing to plot: runs is empty.")
    return dict(runs) if isinstance(runs, Mapping) else {None: runs}


def count_points(result: Any) -> int:
    """How many entries of the history are in use."""
    if not isinstance(result, FitResult):
        raise TypeError(
            "runs must be a result of bp.fit, a dict of them by name, or a result of bp.compare, "
            f"but it holds a {type(result).__name__}."
        )
    if np.ndim(result.num_steps):
        raise ValueError(
            "This result holds a batch of fits. Pick one with jax.tree.map(lambda x: x[i], result)."
        )
    return int(result.num_steps) + 1
