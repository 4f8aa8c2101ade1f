"""The true Hessian of any scalar function of a vector: scaled, and solved with precisely."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._jaxprs import hoist_constants
from jaxopt_bp._trees import scattered_numbers

type Function = Callable[[jax.Array], jax.Array]

_SCALING_SWEEPS = 12
# Eigenvalues within this many rounding units of the largest have few digits, or none.
_FEW_DIGITS = 1e3
_NO_DIGITS = 100


class Hessian(NamedTuple):
    """A Hessian H, in whichever form its size allows.

    Attributes:
      diagonal: Its diagonal, or an estimate of that.
      solve: `solve(vector)` is H⁻¹·vector, and whether that was found. Where parameters are
        redundant H is singular, and any solution serves.
      descend: `descend(gradient)` is Newton's step, turned downhill where H curves downwards.
      lowest: As rows, directions of the least curvature once H is scaled, if any are known.
      curvatures: The curvature along each, or zero where rounding hides it.
    """

    diagonal: jax.Array
    solve: Callable[[jax.Array], tuple[jax.Array, Any]]
    descend: Function
    lowest: jax.Array
    curvatures: jax.Array


def sizes_of(point: jax.Array) -> jax.Array:
    """The only hint at a parameter's units is its own size, unless that is zero."""
    return jnp.where(point != 0, jnp.abs(point), 1)


def gradient_of(function: Function, point: jax.Array) -> Function:
    """In reverse mode, unless `function` has a `while_loop` that allows only the forward one."""
    try:
        return _traced(jax.grad(function), point)
    except ValueError:
        return jax.jacfwd(function)


def derivatives(function: Function, point: jax.Array) -> tuple[jax.Array, Function]:
    """The gradient at `point`, and the product with the Hessian there."""
    try:
        # Both passes are in reverse mode, which is all that a `jax.custom_vjp` allows.
        gradient, vjp = jax.vjp(jax.grad(function), point)
        return gradient, _traced(lambda vector: vjp(vector)[0], point)
    except ValueError, TypeError, NotImplementedError:
        gradient_at = gradient_of(function, point)

    def by_differences(vector: jax.Array) -> jax.Array:
        longest = jnp.max(jnp.abs(vector) / sizes_of(point))
        length = float(jnp.finfo(point.dtype).eps) ** (1 / 3) / jnp.where(longest > 0, longest, 1)
        ahead, behind = jax.lax.map(gradient_at, point + length * jnp.stack([vector, -vector]))
        return (ahead - behind) / (2 * length)

    return gradient_at(point), by_differences


def map_rows(function: Function, row: Callable[[jax.Array], Any], count: int, at_once: int) -> Any:
    """Stacks `function(row(index))`, in equal batches: a remainder would be compiled again."""
    batches = max(1, -(-count // at_once))
    indices = jnp.arange(batches * -(-count // batches), dtype=jnp.int32).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(lambda index: function(row(index))), indices)
    return jax.lax.collapse(results, 0, 2)[:count]


def dense_hessian(
    product: Function, point: jax.Array, at_once: int, num_lowest: int = 0
) -> Hessian:
    """Diagonalises H, and where that runs out of digits does so again in the basis found.

    The second pass takes new products along directions that the first has already separated, so
    it recovers what forming H had rounded away, as QR does for JᵀJ.
    """
    size, eps = len(point), float(jnp.finfo(point.dtype).eps)
    count = min(size, num_lowest)

    def one_pass(carry: tuple) -> tuple:
        passes, basis, _, first = carry
        images = map_rows(product, lambda index: basis[index], size, at_once)
        matrix = jnp.nan_to_num(images @ basis.T, nan=0, posinf=0, neginf=0)
        entries = jnp.abs(jnp.diagonal(matrix))
        entries = jnp.where(entries > 0, entries, jnp.max(jnp.abs(matrix), 1))
        scale = jnp.where((passes == 0) & (entries > 0), jax.lax.rsqrt(entries), 1)
        values, vectors = jnp.linalg.eigh(scale[:, None] * matrix * scale[None])
        basis = (vectors.T * scale[None]) @ basis
        unit = eps * jnp.maximum(jnp.max(jnp.abs(values)), 1)
        resolved = jnp.where(jnp.abs(values) > _NO_DIGITS * unit, values, 0)
        again = (passes == 0) & (jnp.min(jnp.abs(values)) < _FEW_DIGITS * unit)
        found = jnp.diagonal(matrix) / sizes / sizes, basis[:count], resolved[:count]
        first = jax.tree.map(lambda new, old: jnp.where(passes == 0, new, old), found, first)
        stretch = jnp.where(again, jax.lax.rsqrt(jnp.maximum(jnp.abs(values), unit)), 1)
        return passes + jnp.where(again, 1, 2), stretch[:, None] * basis, resolved, first

    sizes = sizes_of(point)
    basis = jnp.diag(sizes)
    start = jnp.int32(0), basis, sizes, (sizes, basis[:count], sizes[:count])
    _, basis, values, (diagonal, lowest, curvatures) = jax.lax.while_loop(
        lambda carry: carry[0] < 2, one_pass, start
    )
    inverses = jnp.where(values != 0, 1 / values, 0)
    return Hessian(
        diagonal,
        lambda vector: ((inverses * (basis @ vector)) @ basis, True),
        lambda gradient: -(jnp.abs(inverses) * (basis @ gradient)) @ basis,
        lowest,
        curvatures,
    )


def iterative_hessian(product: Function, point: jax.Array, iterations: int) -> Hessian:
    """Conjugate gradient, on H with its rows and columns brought to like sizes by random probes."""
    limits = jnp.finfo(point.dtype)
    probes = jnp.sign(scattered_numbers((_SCALING_SWEEPS, len(point)), point.dtype))

    def sweep(scale: jax.Array, probe: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = jnp.nan_to_num(jnp.abs(scale * product(scale * probe)))
        # A single probe may cancel by chance, so no sweep goes more than part of the way.
        return jnp.where(rows > 0, scale * rows**-0.35, scale), rows > 0

    scale, has_rows = jax.lax.scan(sweep, sizes_of(point), probes)

    def solve(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        """JAX's `cg` promises nothing where H curves downwards, nor says whether it converged."""

        def iterate(carry: tuple) -> tuple:
            count, step, residual, direction, _ = carry
            image = scale * product(scale * direction)
            curvature, squares = direction @ image, residual @ residual
            rate = squares / jnp.abs(curvature)
            residual = residual - rate * image
            step = jnp.where(jnp.isfinite(rate), step + rate * direction, step)
            direction = residual + residual @ residual / squares * direction
            return count + 1, step, residual, direction, curvature > 0

        def goes_on(carry: tuple) -> jax.Array:
            count, _, residual, _, is_convex = carry
            is_unsolved = jnp.linalg.norm(residual) > float(limits.eps) ** (2 / 3)
            return is_convex & is_unsolved & (count < iterations)

        length = jnp.maximum(jnp.max(jnp.abs(scale * vector)), limits.tiny)
        right = scale * vector / length
        first = jnp.int32(0), jnp.zeros_like(point), right, right, jnp.array(True)
        _, step, residual, _, _ = jax.lax.while_loop(goes_on, iterate, first)
        return length * scale * step, jnp.linalg.norm(residual) <= float(limits.eps) ** (1 / 3)

    diagonal = jnp.where(jnp.any(has_rows, 0), scale**-2, 0)
    none = jnp.zeros((0, len(point)), point.dtype)
    return Hessian(diagonal, solve, lambda gradient: -solve(gradient)[0], none, none[:, 0])


def _traced(function: Function, like: jax.Array) -> Function:
    """Traces `function` now, which raises if it cannot be, and not again."""
    hoisted, constants = hoist_constants(function, like)
    return lambda vector: hoisted(constants, vector)
