"""Separates the parameters that are trained from the rest of a model."""

import warnings
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.objectives.leaves import is_nnx_variable, is_param, learnable_leaves
from jaxopt_bp.objectives.objective import broadcast_prefix


def split_parameters(params: PyTree, trainable: PyTree) -> tuple[PyTree, list[Any], Any]:
    """The trainable tree with None elsewhere, the other leaves likewise, and the structure."""
    _check_untied(params)
    has_arrays = any(map(is_inexact_array, jax.tree.leaves(params)))
    params = params if has_arrays else _numbers_as_arrays(params)
    leaves, structure = jax.tree.flatten(params)
    mask = _mask(params, trainable)
    pairs = zip(mask, learnable_leaves(params), strict=True)
    trained = [allowed and learnable for allowed, learnable in pairs]
    if not any(chosen and leaf.size for leaf, chosen in zip(leaves, trained, strict=True)):
        cause = "params holds no floating-point array (write 1.0 for 1, or use astype(float))"
        if any(map(is_inexact_array, leaves)):
            cause = (
                "every floating-point array is empty, excluded by trainable, or not an nnx.Param"
            )
        raise ValueError(f"There is nothing to train: {cause}.")
    _warn_of_loose_numbers(params, mask, float if has_arrays else int)
    pairs = list(zip(leaves, trained, strict=True))
    moving = structure.unflatten([leaf if chosen else None for leaf, chosen in pairs])
    return moving, [None if chosen else leaf for leaf, chosen in pairs], structure


def _numbers_as_arrays(params: PyTree) -> PyTree:
    """Where there is no floating array at all, Python's floats must be the parameters."""
    leaves = jax.tree.leaves(params)
    # In a plain list such as [1, 0.5, 0], the whole numbers are starting values too.
    is_list = type(params) in (list, tuple) and len(params) == len(leaves)
    kinds = (int, float, complex) if is_list else (float, complex)

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, kinds) or hasattr(leaf, "to_numpy"):
            return jnp.asarray(np.asarray(leaf) * 1.0)
        return leaf

    return jax.tree.map(convert, params)


def _mask(params: PyTree, trainable: PyTree) -> list[bool]:
    if trainable is None:
        trainable = True
    elif callable(trainable) and jax.tree_util.treedef_is_leaf(jax.tree.structure(trainable)):
        trainable = trainable(params)
        if trainable is False:
            raise ValueError(
                "There is nothing to train: trainable(params) returned False. It is called once, "
                "on all the parameters; for a test of one leaf, pass jax.tree.map(test, params)."
            )
    flags = broadcast_prefix("trainable", trainable, params)
    for flag in flags:
        if isinstance(flag, jax.core.Tracer | str) or np.ndim(flag) or callable(flag):
            raise TypeError(
                f"trainable takes a Python boolean per leaf or subtree, not {flag!r}. Under jit, "
                "close over it instead of passing it as an argument."
            )
    return [bool(flag) for flag in flags]


def _check_untied(params: PyTree) -> None:
    """As a pytree, an NNX variable that two layers share becomes two that would drift apart."""
    seen: dict[int, Any] = {}
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_nnx_variable):
        if is_nnx_variable(node) and is_param(node) and seen.setdefault(id(node), path) != path:
            raise ValueError(
                f"params{keystr(path)} and params{keystr(seen[id(node)])} are one shared variable. "
                "To keep them tied, fit the state from nnx.split(model), and call nnx.merge in "
                "the loss."
            )


def _warn_of_loose_numbers(params: PyTree, mask: list[bool], kind: type) -> None:
    """Python numbers in plain containers; those in a model object are its settings."""
    is_object = lambda node: not isinstance(node, dict | list | tuple)
    loose = {path for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_object)}
    for (path, leaf), allowed in zip(jax.tree.leaves_with_path(params), mask, strict=True):
        if allowed and type(leaf) is kind and path in loose:
            warnings.warn(
                f"params{keystr(path)} is a Python {kind.__name__}, so it is not trained. "
                f"Write jnp.asarray({float(leaf)}) to train it, or pass trainable= to say that it "
                "is fixed.",
                stacklevel=4,
            )
            return
