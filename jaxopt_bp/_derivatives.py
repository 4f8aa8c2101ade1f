"""Jacobians of any function: in whichever mode it allows, and past entries of 0·∞."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp._jaxprs import Kind, Program, hoist_constants
from jaxopt_bp._trees import PyTree, ravel_real

type Leaves = list[jax.Array]

_PASSES_AT_ONCE = 32


class Modes(NamedTuple):
    """How a function can be differentiated.

    Attributes:
      forward: It has `jax.jvp`.
      reverse: It has `jax.vjp`.
      products: It has both products with its Jacobian, perhaps by transposing `jax.vjp`.
      passes: How many passes may run at once.
    """

    forward: bool = True
    reverse: bool = True
    products: bool = True
    passes: int = _PASSES_AT_ONCE


def find_modes(function: Callable[[PyTree], jax.Array], point: PyTree) -> Modes:
    """Tries each, since a loop, a callback or a custom rule may rule either out."""

    def pull_back(point: PyTree, cotangent: Any = None) -> PyTree:
        outputs, pullback = jax.vjp(function, point)
        return pullback(outputs if cotangent is None else cotangent)

    def transposed(point: PyTree) -> PyTree:
        cotangents, pullback = jax.vjp(lambda c: pull_back(point, c), function(point))
        return pullback(cotangents)

    forward = can_trace(lambda point: jax.jvp(function, (point,), (point,)), point)
    # If neither works, reverse mode gives the error that the user knows from `jax.grad`.
    reverse = not forward or can_trace(pull_back, point)
    return Modes(forward, reverse, reverse and (forward or can_trace(transposed, point)))


def can_trace(function: Callable[..., Any], *arguments: PyTree) -> bool:
    try:
        return Program(function, *arguments).can_run
    except Exception:  # Each library refuses a transformation with an error of its own.
        return False


def may_need_repair(program: Program) -> bool:
    """Whether a finite value could have a derivative of 0·∞."""
    return program.contains(Kind.SINGULAR, Kind.ROOT, Kind.DIVIDE, Kind.UNKNOWN)


def jacobian(
    function: Callable, point: PyTree, size: int, modes: Modes, repairs: bool = False
) -> tuple[PyTree, Any]:
    """The Jacobian of `size` outputs, like `jax.jacrev(function, has_aux=True)(point)`.

    With `repairs`, finite differences stand in for its entries that are not finite.
    """
    if not jax.tree.leaves(point):  # The function reads only parameters that are not trained.
        return point, function(point)[1]
    if not repairs:
        return _by_passes(function, point, size, modes)
    with_outputs = lambda point: (lambda both: (both[0], both))(function(point))
    blocks, (outputs, extra) = _by_passes(with_outputs, point, size, modes)
    flat, unravel = ravel_pytree(point)
    matrix = jax.vmap(lambda row: ravel_pytree(row)[0])(blocks).astype(flat.dtype)
    matrix = _repaired(lambda flat: function(unravel(flat))[0], flat, outputs, matrix)
    return jax.vmap(unravel)(matrix), extra


def repairing(function: Callable[[Leaves], jax.Array], leaves: Leaves, modes: Modes) -> jax.Array:
    """`function(leaves)`, a real array whose derivatives by `leaves` are repaired likewise."""
    body, constants = hoist_constants(function, leaves)

    @jax.custom_jvp
    def value(inputs: list[Any]) -> jax.Array:
        return body(inputs)

    def value_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        (inputs,), (changes,) = primals, tangents
        varied = {i: x for i, x in enumerate(changes) if not isinstance(x, SymbolicZero)}
        own = {i: varied.pop(i) for i in list(varied) if i >= len(constants)}
        at = lambda moved, inputs: body([moved.get(i, x) for i, x in enumerate(inputs)])
        outputs = value(inputs)
        change = jnp.zeros_like(outputs)
        if varied:
            here = {i: inputs[i] for i in varied}
            change += _push_forward(lambda x: at(x, inputs), here, varied, modes)
        if own:
            point, unravel = ravel_real({i: inputs[i] for i in own})
            flat = lambda point, inputs: at(unravel(point), inputs).ravel()
            others = [None if i in own else x for i, x in enumerate(inputs)]
            matrix = _twice_differentiable(flat, point, others, outputs.size, modes)
            change += (matrix @ ravel_real(own)[0]).reshape(outputs.shape).astype(outputs.dtype)
        return outputs, change

    value.defjvp(value_jvp, symbolic_zeros=True)
    return value([*constants, *leaves])


def _twice_differentiable(
    function: Callable, point: jax.Array, others: list, size: int, modes: Modes
) -> jax.Array:
    """The repaired Jacobian by `point`. Where it needed repair, its own derivatives count as 0."""

    def exact(point: jax.Array, others: list) -> tuple[jax.Array, jax.Array]:
        return _by_passes(lambda x: (function(x, others),) * 2, point, size, modes)

    @jax.custom_jvp
    def matrix(point: jax.Array, others: list) -> jax.Array:
        entries, outputs = exact(point, others)
        return _repaired(lambda x: function(x, others), point, outputs, entries)

    def matrix_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        inputs, structure = jax.tree.flatten(primals)
        is_sound = jnp.all(jnp.isfinite(exact(*primals)[0]))
        # Selected on both sides, so that no NaN passes in either mode.
        sound = lambda x: jnp.where(is_sound, x, 0)
        changes = enumerate(jax.tree.leaves(tangents))
        varied = {i: sound(x) for i, x in changes if not isinstance(x, SymbolicZero)}
        at = lambda moved: exact(*structure.unflatten(moved.get(*x) for x in enumerate(inputs)))[0]
        change = _push_forward(at, {i: inputs[i] for i in varied}, varied, modes)
        return matrix(*primals), sound(change)

    matrix.defjvp(matrix_jvp, symbolic_zeros=True)
    return matrix(point, others)


def _push_forward(function: Callable, point: PyTree, change: PyTree, modes: Modes) -> jax.Array:
    """`jax.jvp`'s tangent, if need be as the transpose of the reverse derivative."""
    if modes.forward or not modes.products:
        return jax.jvp(function, (point,), (change,))[1]
    outputs, pullback = jax.vjp(function, point)
    return jax.vjp(pullback, jnp.zeros_like(outputs))[1]((change,))[0]


def _repaired(
    function: Callable, point: jax.Array, outputs: jax.Array, matrix: jax.Array
) -> jax.Array:
    """`matrix`, outputs × coordinates, with finite differences wherever it is not finite."""
    length = float(jnp.finfo(point.dtype).eps) ** (1 / 3) * jnp.where(point != 0, abs(point), 1)

    def slopes(index: jax.Array) -> jax.Array:
        is_moved = jnp.arange(len(point)) == index // 2
        moved = point + jnp.where(is_moved, jnp.where(index % 2 == 0, length, -length), 0)
        return ((function(moved) - outputs) / jnp.sum(moved - point)).astype(matrix.dtype)

    def repair(matrix: jax.Array) -> jax.Array:
        both = jax.lax.map(slopes, jnp.arange(2 * len(point)))
        ahead, behind = both[::2].T, both[1::2].T
        # At a kink the mean may be zero, which would hold the parameter there.
        is_smooth = jnp.isfinite(ahead + behind) & (jnp.sign(ahead) == jnp.sign(behind))
        one_side = jnp.where(
            jnp.isfinite(ahead) & ((ahead != 0) | jnp.isnan(behind)), ahead, behind
        )
        found = jnp.where(is_smooth, (ahead + behind) / 2, one_side)
        return jnp.where(jnp.isfinite(matrix), matrix, found)

    is_needed = ~jnp.all(jnp.isfinite(matrix)) & jnp.all(jnp.isfinite(outputs))
    return jax.lax.cond(any_in_batch(is_needed), repair, lambda matrix: matrix, matrix)


def _by_passes(function: Callable, point: PyTree, size: int, modes: Modes) -> tuple[PyTree, Any]:
    """`jacrev` or `jacfwd`, whichever takes fewer passes, `modes.passes` of them at a time."""
    flat, unravel = ravel_pytree(point)
    forward = not modes.reverse or (modes.forward and flat.size < size)
    count = flat.size if forward else size
    if count <= modes.passes:
        return (jax.jacfwd if forward else jax.jacrev)(function, has_aux=True)(point)

    def in_batches(product: Callable[[jax.Array], PyTree], dtype: Any) -> PyTree:
        along = lambda index: product(jax.nn.one_hot(index, count, dtype=dtype))
        return jax.lax.map(along, jnp.arange(count), batch_size=modes.passes)

    if forward:
        _, linear, extra = jax.linearize(function, point, has_aux=True)
        columns = in_batches(lambda tangent: linear(unravel(tangent)), flat.dtype)
        return jax.vmap(unravel, 1)(columns.astype(flat.dtype)), extra
    outputs, pullback, extra = jax.vjp(function, point, has_aux=True)
    return in_batches(lambda cotangent: pullback(cotangent)[0], outputs.dtype), extra
