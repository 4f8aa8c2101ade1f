"""Separates the parameters that are trained from the rest of a model."""

import numbers
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_bp._bounds import as_prefix, read_bounds
from jaxopt_bp._box import Box
from jaxopt_bp._compile import Mixed
from jaxopt_bp._data import as_array
from jaxopt_bp._packing import check_leaf_count
from jaxopt_bp._trees import (
    PyTree,
    broadcast_prefix,
    entry_name,
    is_array,
    is_inexact_array,
    is_known,
    working_dtype,
)
from jaxopt_bp.objectives.leaves import (
    Tracing,
    is_nnx_variable,
    is_param,
    learnable_leaves,
    misread_starts,
    refuse_start,
)
from jaxopt_bp.objectives.restricted import SetAside


def split_parameters(
    params: PyTree, trainable: PyTree, trace: Tracing | None = None, bounds: Any = None
) -> tuple[PyTree, SetAside, Box | None]:
    """The trainable tree with None elsewhere, the rest, and the box around the first.

    `trace` shows how the loss uses them.
    """
    check_leaf_count(params)
    _check_untied(params)
    had_arrays = any(map(is_inexact_array, jax.tree.leaves(params)))
    params = _numbers_as_arrays(params, had_arrays)
    leaves, structure = jax.tree.flatten(params)
    flags = _flags(params, trainable)
    mask = [bool(np.any(flag)) for flag in flags]
    for place in [] if trace is None else misread_starts(params, mask, trace, had_arrays):
        # Among single numbers, as in {"size": y.max(), "rate": 1.0}, every float is a start.
        is_float = not is_array(leaves[place]) and not isinstance(leaves[place], int)
        if not (_is_list_of_starts(params) or (is_float and not any(map(np.ndim, leaves)))):
            refuse_start(params, place, "exclude it with trainable=")
        leaves[place] = jnp.asarray(
            leaves[place], jnp.result_type(leaves[place], _dtype_beside(leaves))
        )
    pairs = zip(mask, learnable_leaves(structure.unflatten(leaves)), strict=True)
    trained = [allowed and learnable for allowed, learnable in pairs]
    if not any(chosen and leaf.size for leaf, chosen in zip(leaves, trained, strict=True)):
        cause = "params holds no floating-point array (write 1.0 for 1, or use astype(float))"
        if any(map(is_inexact_array, leaves)):
            cause = (
                "every floating-point array is empty, excluded by trainable, or not an nnx.Param"
            )
        raise ValueError(f"There is nothing to train: {cause}.")
    pairs = list(zip(leaves, trained, strict=True))
    moving = structure.unflatten([_strong(leaf) if chosen else None for leaf, chosen in pairs])
    masks = [chosen and flag for chosen, flag in zip(trained, flags, strict=True)]
    box = read_bounds(bounds, structure.unflatten(leaves), masks)
    set_aside = SetAside(Mixed([None if chosen else leaf for leaf, chosen in pairs]), structure)
    return moving, set_aside, box and box.among(trained)


def _numbers_as_arrays(params: PyTree, has_arrays: bool) -> PyTree:
    """Where there is no floating array at all, Python's floats must be the parameters."""
    kinds: tuple[type, ...] = ()
    if not has_arrays:
        kinds = (int, float, complex) if _is_list_of_starts(params) else (float, complex)

    def convert(path: Any, leaf: Any) -> Any:
        is_start = isinstance(leaf, kinds) or hasattr(leaf, "to_numpy")
        if not (is_start or is_inexact_array(leaf)):
            return leaf
        array = as_array(leaf, "params" + keystr(path), is_column=False)
        return jnp.asarray(array * 1.0) if is_start else leaf

    return jax.tree.map_with_path(convert, params)


def _strong(leaf: Any) -> Any:
    """Without a weak type, so that a fit from an earlier one's result compiles nothing."""
    if isinstance(leaf, np.ndarray):
        return as_array(leaf, "params", is_column=False)
    is_loose = isinstance(leaf, jax.Array) and is_known(leaf) and not leaf.committed
    return np.asarray(leaf) if is_loose and leaf.weak_type else leaf


def _is_list_of_starts(params: PyTree) -> bool:
    """Such as [1, y.max(), 0.5], in which every number is a starting value."""
    is_number = lambda x: isinstance(x, numbers.Number) or (is_array(x) and x.ndim == 0)
    return type(params) in (list, tuple) and all(map(is_number, params))


def _dtype_beside(leaves: list[Any]) -> Any:
    floating = list(filter(is_inexact_array, leaves))
    return working_dtype(floating) if floating else float


def _flags(params: PyTree, trainable: PyTree) -> list[Any]:
    """For each leaf a boolean, or an array of them if its elements differ."""
    if trainable is None:
        trainable = True
    elif callable(trainable) and jax.tree_util.treedef_is_leaf(jax.tree.structure(trainable)):
        trainable = trainable(params)
        if trainable is False:
            raise ValueError(
                "There is nothing to train: trainable(params) returned False. It is called once, "
                "on all the parameters; for a test of one leaf, pass jax.tree.map(test, params)."
            )
    flags = broadcast_prefix("trainable", as_prefix(trainable, params), params)
    entries = zip(flags, jax.tree.leaves_with_path(params), strict=True)
    return [_flag(flag, leaf, entry_name(path)) for flag, (path, leaf) in entries]


def _flag(flag: Any, leaf: Any, name: str) -> Any:
    if isinstance(flag, jax.core.Tracer | str) or callable(flag):
        raise TypeError(
            f"trainable takes booleans, or NumPy arrays of them, not {flag!r}. Under jit, close "
            "over it instead of passing it as an argument."
        )
    if not np.ndim(flag):
        return bool(flag)
    flag, shape = np.asarray(flag), np.shape(leaf)
    fits = flag.ndim == len(shape) and np.all(
        (np.equal(flag.shape, shape)) | np.equal(flag.shape, 1)
    )
    if flag.dtype != bool or not fits:
        raise ValueError(
            f"To hold single elements of {name}, trainable needs booleans of shape {shape} there, "
            f"not {flag.dtype} of shape {flag.shape}."
        )
    if flag.all() or not flag.any():
        return bool(flag.any())
    if jnp.iscomplexobj(leaf):
        raise ValueError(f"{name} is complex. To hold single elements, make its parts two leaves.")
    return np.broadcast_to(flag, shape)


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
