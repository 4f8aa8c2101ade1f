"""Downhill directions from a Hessian that may be singular or indefinite."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.vectors import dot, norm, size, zero_unless, zeros_like


def dense_direction(
    hessian: jax.Array, gradient: jax.Array, value: jax.Array, longest: jax.Array
) -> jax.Array:
    """Newton's step, modified where the Hessian is not positive definite, within `longest`."""
    factor = jnp.linalg.cholesky(hessian)
    step = -jax.scipy.linalg.cho_solve((factor, True), gradient)
    step = jax.lax.cond(
        jnp.all(jnp.isfinite(step)) & jnp.all(jnp.isfinite(hessian)),
        lambda: step,
        lambda: _modified_step(jnp.where(jnp.isfinite(hessian), hessian, 0), gradient, value),
    )
    return step * (longest / jnp.maximum(jnp.max(jnp.abs(step)), longest))


def _modified_step(hessian: jax.Array, gradient: jax.Array, value: jax.Array) -> jax.Array:
    """Divides by the size of each eigenvalue, so that saddles repel."""
    eigenvalues, basis = jnp.linalg.eigh(hessian)
    eps = jnp.finfo(hessian.dtype).eps
    floor = eps ** (2 / 3) * jnp.max(jnp.abs(eigenvalues))
    floor = _positive_or(floor, _positive_or(jnp.linalg.norm(gradient), 1))
    sizes = jnp.maximum(jnp.abs(eigenvalues), floor)
    slopes = gradient @ basis
    steps = -slopes / sizes

    # On a saddle, or the ridge that leads to it, there is no slope along the way down.
    wanted_fall = jnp.maximum(-(slopes @ steps) / 100, jnp.sqrt(eps) * jnp.abs(value))
    push = jnp.maximum(jnp.abs(steps[0]), _positive_or(jnp.sqrt(wanted_fall / sizes[0]), 1))
    lowest = jnp.where(eigenvalues[0] < -floor, jnp.copysign(push, steps[0]), steps[0])
    return basis @ steps.at[0].set(lowest)


class _Iterate(NamedTuple):
    step: PyTree
    residual: PyTree
    direction: PyTree
    square: jax.Array  # Of the residual.
    step_square: jax.Array
    overlap: jax.Array  # Of the step and the direction.
    direction_square: jax.Array
    num_products: jax.Array
    bent: jax.Array  # The direction has negative curvature.
    done: jax.Array


def truncated_direction(
    hessian_times: Callable[[PyTree], PyTree],
    gradient: PyTree,
    tolerance: jax.Array,
    radius: jax.Array,
    longest: jax.Array,
    stuck: jax.Array,
) -> PyTree:
    """Newton's step by conjugate gradient, cut off at `radius` or at negative curvature.

    Negative curvature is followed as far as a finite `radius`. No one move exceeds `longest`.

    When `stuck`, the gradient offers no way on. It then iterates from an arbitrary vector instead,
    and returns a direction of negative curvature if it meets one, else zeros.
    """
    # Dividing the whole system by the gradient's norm keeps its squares within range.
    unit = 1 / jnp.where(stuck, 1, _positive_or(norm(gradient), 1))
    start = lambda slope, other: jnp.where(stuck, other, -unit * slope)
    residual = jax.tree.map(start, gradient, _mix(gradient))
    square = dot(residual, residual)
    goal = jnp.where(stuck, 1e-8, tolerance**2) * square
    radius = jnp.where(stuck, jnp.inf, radius)
    limit = jnp.where(stuck, min(2 * size(gradient), 100), min(10 * size(gradient), 10_000))

    def iterate(at: _Iterate) -> _Iterate:
        image = hessian_times(at.direction)
        curvature = unit * dot(at.direction, image)
        curved = jnp.isfinite(curvature) & (curvature != 0)
        length = at.square / jnp.where(curved, jnp.abs(curvature), jnp.sqrt(at.square))
        room = at.overlap**2 + at.direction_square * (radius**2 - at.step_square)
        to_edge = (jnp.sqrt(jnp.maximum(room, 0)) - at.overlap) / at.direction_square
        to_edge = jnp.minimum(to_edge, longest * jax.lax.rsqrt(at.direction_square))
        convex = curved & (curvature > 0)
        length = jnp.where(convex | jnp.isinf(radius), jnp.minimum(length, to_edge), to_edge)

        residual = optax.tree.add_scale(at.residual, -length * unit, image)
        square = dot(residual, residual)
        done = ~convex | (length == to_edge) | ~(square > goal) | (at.num_products + 1 >= limit)
        beta = square / at.square
        direction = optax.tree.add_scale(residual, beta, at.direction)
        return _Iterate(
            step=jax.tree.map(
                # While stuck, only the last direction counts.
                lambda step, p: jnp.where(stuck, p, step + length * p),
                at.step,
                at.direction,
            ),
            residual=residual,
            direction=direction,
            square=square,
            # Steihaug's recurrences spare three inner products.
            step_square=at.step_square + length * (2 * at.overlap + length * at.direction_square),
            overlap=beta * (at.overlap + length * at.direction_square),
            direction_square=square + beta**2 * at.direction_square,
            num_products=at.num_products + 1,
            bent=curved & ~convex,
            done=done,
        )

    at = _Iterate(
        step=zeros_like(gradient),
        residual=residual,
        direction=residual,
        square=square,
        step_square=jnp.zeros_like(square),
        overlap=jnp.zeros_like(square),
        direction_square=square,
        num_products=jnp.zeros((), jnp.int32),
        bent=jnp.asarray(False),
        done=~(square > 0),
    )
    at = jax.lax.while_loop(lambda at: ~at.done, iterate, at)
    downhill = jnp.where(dot(gradient, at.step) > 0, -1, jnp.ones_like(square))
    scale = jnp.where(stuck, downhill / _positive_or(norm(at.step), 1), 1)
    return zero_unless(~stuck | at.bent, optax.tree.scale(scale, at.step))


def _mix(like: PyTree) -> PyTree:
    """A fixed vector with no symmetry. It compiles much faster than a random one."""
    leaves, structure = jax.tree.flatten(like)

    def fill(number: int, leaf: jax.Array) -> jax.Array:
        index = jnp.arange(leaf.size, dtype=jnp.uint32).reshape(leaf.shape) + (7919 * number + 1)
        hashed = index * index * jnp.uint32(2654435761)
        real = (hashed >> 16).astype(leaf.real.dtype) / 2**16 - 0.5
        return real + 1j * real**2 if jnp.iscomplexobj(leaf) else real

    return structure.unflatten([fill(*each) for each in enumerate(leaves)])


def _positive_or(number: jax.Array, otherwise: jax.typing.ArrayLike) -> jax.Array:
    return jnp.where(number > 0, number, otherwise)
