"""Separates the parameters that are trained from the rest of a model."""

import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.objectives.objective import broadcast_prefix


def split_parameters(params: PyTree, trainable: PyTree) -> tuple[PyTree, list[Any], Any]:
    """The trainable tree with None elsewhere, the other leaves likewise, and the structure."""
    params = _numbers_as_arrays(params)
    leaves, structure = jax.tree.flatten(params)
    wanted = _mask(params, trainable)
    trained = [
        allowed and is_param and is_inexact_array(leaf)
        for leaf, allowed, is_param in zip(leaves, wanted, _nnx_params(params), strict=True)
    ]
    if not any(chosen and leaf.size for leaf, chosen in zip(leaves, trained, strict=True)):
        cause = "params holds no floating-point array (write 1.0 for 1, or use astype(float))"
        if any(map(is_inexact_array, leaves)):
            cause = "every floating-point array is empty, excluded by trainable, or no nnx.Param"
        raise ValueError(f"There is nothing to train: {cause}.")
    if trainable is None and (floats := _loose_floats(params)):
        warnings.warn(
            f"params{floats[0]} is a Python float, so it is not trained. Wrap it in jnp.asarray to "
            "train it, or pass trainable= to say that it is fixed.",
            stacklevel=3,
        )
    pairs = list(zip(leaves, trained, strict=True))
    moving = structure.unflatten([leaf if chosen else None for leaf, chosen in pairs])
    return moving, [None if chosen else leaf for leaf, chosen in pairs], structure


def _numbers_as_arrays(params: PyTree) -> PyTree:
    """Where there is no floating array at all, Python's floats must be the parameters."""
    leaves = jax.tree.leaves(params)
    if any(map(is_inexact_array, leaves)):
        return params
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
    flags = broadcast_prefix("trainable", trainable, params)
    for flag in flags:
        if isinstance(flag, jax.core.Tracer) or np.ndim(flag) or isinstance(flag, str):
            raise TypeError(
                f"trainable takes a Python boolean per leaf or subtree, not {flag!r}. Under jit, "
                "close over it instead of passing it as an argument."
            )
    return [bool(flag) for flag in flags]


def _nnx_params(params: PyTree) -> list[bool]:
    """False for each leaf inside an NNX variable that is not a `Param`, such as a running mean."""
    nnx = sys.modules.get("flax.nnx")
    is_other = lambda x: (
        nnx is not None and isinstance(x, nnx.Variable) and not isinstance(x, nnx.Param)
    )
    nodes = jax.tree.leaves(params, is_leaf=is_other)
    return [not is_other(node) for node in nodes for _ in jax.tree.leaves(node)]


def _loose_floats(params: PyTree) -> list[str]:
    """Python floats in plain containers; those in a model object are its settings."""
    is_object = lambda node: not isinstance(node, dict | list | tuple)
    pairs = jax.tree.leaves_with_path(params, is_leaf=is_object)
    return [jax.tree_util.keystr(path) for path, leaf in pairs if type(leaf) is float]
