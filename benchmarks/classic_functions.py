"""Classic test functions with their customary starts. The minimum of each is 0.

Most are from Moré, Garbow and Hillstrom, Testing unconstrained optimization software, 1981.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Classic(NamedTuple):
    function: Callable[[Array], Array]
    start: np.ndarray


def rosenbrock(x: Array) -> Array:
    """Independent pairs of variables, each in a curved valley."""
    first, second = x.reshape(2, -1)
    return jnp.sum(100 * (second - first**2) ** 2 + (1 - first) ** 2)


def chained_rosenbrock(x: Array) -> Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def beale(x: Array) -> Array:
    powers = jnp.stack([x[1], x[1] ** 2, x[1] ** 3])
    return jnp.sum((jnp.array([1.5, 2.25, 2.625]) - x[0] * (1 - powers)) ** 2)


def wood(x: Array) -> Array:
    a, b, c, d = x
    valleys = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + 90 * (d - c**2) ** 2 + (1 - c) ** 2
    return valleys + 10 * (b + d - 2) ** 2 + 0.1 * (b - d) ** 2


def powell(x: Array) -> Array:
    """Independent groups of four, with a singular Hessian at the minimum."""
    a, b, c, d = x.reshape(4, -1)
    return jnp.sum((a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4)


def broyden_tridiagonal(x: Array) -> Array:
    """It has local minima too, in which SciPy's CG ends at some sizes, such as 100 and 10,000."""
    padded = jnp.pad(x, 1)
    return jnp.sum(((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1) ** 2)


def liarwhd(x: Array) -> Array:
    """From the CUTE collection: every variable is coupled to the first."""
    return jnp.sum(4 * (x**2 - x[0]) ** 2 + (x - 1) ** 2)


def stretched_quadratic(x: Array) -> Array:
    """Curvatures spread evenly from 1 to 1,000."""
    return jnp.sum(jnp.linspace(1, 1000, x.size) * x**2)


def exponential_sum(x: Array) -> Array:
    """Raydan's strictly convex function, with weights from 1 to 100."""
    return jnp.sum(jnp.linspace(1, 100, x.size) * (jnp.expm1(x) - x))


CLASSICS = {
    "rosenbrock-2": Classic(rosenbrock, np.array([-1.2, 1.0])),
    "beale-2": Classic(beale, np.ones(2)),
    "wood-4": Classic(wood, np.array([-3.0, -1.0, -3.0, -1.0])),
    "chained-rosenbrock-100": Classic(chained_rosenbrock, np.zeros(100)),
    "powell-1000": Classic(powell, np.repeat([3.0, -1.0, 0.0, 1.0], 250)),
    "broyden-1000": Classic(broyden_tridiagonal, np.full(1000, -1.0)),
    "quadratic-10000": Classic(stretched_quadratic, np.ones(10_000)),
    "exponential-10000": Classic(exponential_sum, np.ones(10_000)),
    "liarwhd-100000": Classic(liarwhd, np.full(100_000, 4.0)),
    "rosenbrock-100000": Classic(rosenbrock, np.repeat([-1.2, 1.0], 50_000)),
}
