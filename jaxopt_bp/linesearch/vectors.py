"""Parameter pytrees as real vectors. Arithmetic is in float32 at least, whatever is stored."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._trees import PyTree, working_dtype


def widen(tree: PyTree) -> PyTree:
    """`tree` in its working precision."""
    dtype = working_dtype(tree)
    return jax.tree.map(
        lambda x: jnp.asarray(x, jnp.promote_types(jnp.result_type(x), dtype)), tree
    )


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """As `optax.tree.cast_like`, but also for Python numbers, and never weakly typed."""
    return jax.tree.map(lambda x, other: jnp.asarray(x, jnp.result_type(other)), tree, like)


def zeros_like(tree: PyTree) -> PyTree:
    """As `optax.tree.zeros_like`, but never weakly typed."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, jnp.result_type(x)), tree)


def scalar(number: jax.typing.ArrayLike, dtype: np.dtype) -> jax.Array:
    """A real scalar. Options need it: `inject_hyperparams` gives them the parameters' dtype."""
    return jnp.asarray(jnp.real(number), dtype)


def size(tree: PyTree) -> int:
    """How many real numbers `tree` holds."""
    return sum(jnp.size(x) * (2 if jnp.iscomplexobj(x) else 1) for x in jax.tree.leaves(tree))


def dot(left: PyTree, right: PyTree) -> jax.Array:
    """The real inner product."""
    return scalar(optax.tree.vdot(widen(left), widen(right)), working_dtype(left))


def norm(tree: PyTree) -> jax.Array:
    return jnp.sqrt(dot(tree, tree))


def zero_unless(keep: jax.Array, tree: PyTree) -> PyTree:
    """Selects, since multiplying by zero would keep a NaN."""
    return jax.tree.map(lambda x: jnp.where(keep, x, 0), tree)


def scaled_update(step: jax.Array, direction: PyTree, params: PyTree) -> PyTree:
    """`step * direction` in the dtypes of `params`."""
    return cast_like(optax.tree.scale(step, direction), params)


def along(params: PyTree, step: jax.Array, direction: PyTree) -> PyTree:
    """The point that applying `scaled_update` leads to, rounded in the same way."""
    return optax.apply_updates(params, scaled_update(step, direction, params))


def moves(params: PyTree, updates: PyTree) -> jax.Array:
    """Whether `updates` is large enough to survive being added to `params`."""
    changed = jax.tree.map(lambda x, update: jnp.any(x + update != x), params, updates)
    return functools.reduce(jnp.logical_or, jax.tree.leaves(changed), jnp.asarray(False))
