"""Opens the states that earlier releases stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._report import all_records
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit.result import AdaptiveFitState, FitState
from jaxopt_bp.optimizers.bfgs import BfgsState
from jaxopt_bp.optimizers.damping import IDENTITY
from jaxopt_bp.optimizers.gauss_newton import GaussNewtonState
from jaxopt_bp.optimizers.lbfgs import lbfgs
from jaxopt_bp.optimizers.least_squares import FORMAT_VERSION
from jaxopt_bp.optimizers.levenberg_marquardt import LevenbergMarquardtState

type Path = tuple[str, ...]

_MOVED_TO_SOLVER = {
    "precise": "precise",
    "rough": "inexact",
    "rank": "rank",
    "oversampling": "oversampling",
}


def upgrade_state(stored: PyTree, like: PyTree) -> PyTree:
    """Turns a state of any earlier format into today's.

    Levenberg-Marquardt then goes on with the damping μI that it was using, and a plain function
    with L-BFGS if that was its default. A state of today's format, or of an optimizer whose state
    has not changed, comes back with the same values.

    Args:
      stored: The checkpoint as nested dicts and lists, which is how Orbax restores it with no
        target. It may hold other things beside the state, if `like` does.
      like: What a new run would store: `fit(..., max_steps=0).state`, or `optimizer.init(params)`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> info = dict(loss=1.0, accepted=True, attempts=1, stalled=False, at_minimum=False)
      >>> stored = {"learning_rate": 0.5, "info": info | {"finite": True}}
      >>> state = bp.upgrade_state(stored, bp.gauss_newton().init(jnp.zeros(2)))
      >>> print(state.version, state.learning_rate)
      2 0.5
    """
    found = _by_path(stored)
    like = _with_earlier_default(found, like)
    wanted = _by_path(like)
    is_versioned = lambda node: isinstance(node, LevenbergMarquardtState | GaussNewtonState)
    for root, node in _by_path(like, is_versioned).items():
        if not is_versioned(node):
            continue
        version = int(np.max(found.get((*root, "version"), 1)))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This state has format {version}, but this release reads up to {FORMAT_VERSION}. "
                "Upgrade jaxopt_bp."
            )
        if version == 1:
            _from_format_1(found, root, node)
    for problem, paths in (("lacks", wanted.keys() - found), ("has extra", found.keys() - wanted)):
        if paths:
            raise ValueError(
                f"The stored state {problem} {'.'.join(min(paths))}. Make `like` with the saved "
                "run's optimizer, parameters and trainable."
            )
    leaves = [_as_leaf(path, found[path], leaf) for path, leaf in wanted.items()]
    return jax.tree.structure(like).unflatten(leaves)


def _with_earlier_default(found: dict[Path, Any], like: PyTree) -> PyTree:
    """`like`, with L-BFGS in place of BFGS in each fit that was stored with that."""

    def one(path: Any, node: Any) -> Any:
        if not is_fit(node) or (*_names(path), "optimizer", "0", "weights_memory") not in found:
            return node
        is_dense = any(isinstance(each, BfgsState) for each in all_records(node.optimizer))
        return node._replace(optimizer=lbfgs().init(node.params)) if is_dense else node

    is_fit = lambda node: isinstance(node, FitState | AdaptiveFitState)
    return jax.tree.map_with_path(one, like, is_leaf=is_fit)


def _from_format_1(found: dict[Path, Any], root: Path, fresh: Any) -> None:
    """Moves the fields under `root`, and takes the new ones from `fresh`."""
    is_damped = isinstance(fresh, LevenbergMarquardtState)
    new = [("version",), ("info", "regularized"), ("info", "free"), *[("scaling",)] * is_damped]
    for path, leaf in _by_path(fresh).items():
        if any(path[: len(prefix)] == prefix for prefix in new):
            found[(*root, *path)] = leaf
    if is_damped and (*root, "rough") in found:
        for old, name in _MOVED_TO_SOLVER.items():
            found[(*root, "solver", name)] = found.pop((*root, old))
        # These only served within one update.
        for name in ("attempts", "growth", "origin"):
            del found[(*root, "retry", name)]
        has_begun = np.asarray(found[(*root, "damping")]) > 0
        found[(*root, "scaling", "stage")] = jnp.where(has_begun, IDENTITY, fresh.scaling.stage)


def _by_path(tree: PyTree, is_leaf: Any = None) -> dict[Path, Any]:
    """A checkpoint keeps the names on the way to each leaf, but not the types of the containers."""
    return {_names(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf)}


def _names(path: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _as_leaf(path: Path, value: Any, like: Any) -> Any:
    if not isinstance(like, jax.Array):
        return value
    dtype = getattr(value, "dtype", like.dtype)
    if np.shape(value) != like.shape or dtype != like.dtype:
        raise ValueError(
            f"The stored {'.'.join(path)} is {dtype}{list(np.shape(value))}, where this run needs "
            f"{like.dtype}{list(like.shape)}. Repeat the saved run's parameters and 64-bit mode."
        )
    array = jnp.asarray(value, like.dtype)
    return jax.device_put(array, like.sharding) if like.committed else array
