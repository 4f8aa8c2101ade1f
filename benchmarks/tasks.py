"""The training problems that the benchmarks share. Arrays take JAX's current default dtype.

A task's residual functions do not depend on its seed, so one compiled solver serves every seed.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

Layers = list[tuple[Array, Array]]
Residual = Callable[[Any, Any], Array]

VISCOSITY = 0.01


class Task(NamedTuple):
    """A least-squares problem: residuals of one example by group, their rows, a start, a score."""

    groups: dict[str, Residual]
    data: dict[str, Any]
    params: Any
    error: Callable[[Any], Array]
    marks: tuple[float, ...] = ()
    error_name: str = "relative test error"

    def residuals(self, params: Any, data: dict[str, Any]) -> Array:
        """Every residual of every group, as one vector."""
        with jax.default_matmul_precision("highest"):
            parts = [jax.vmap(f, (None, 0))(params, data[name]) for name, f in self.groups.items()]
        return jnp.concatenate([part.ravel() for part in parts])

    def jacobian(self, vector: Array, data: dict[str, Any]) -> Array:
        """That of `residuals` at the flat parameters `vector`, example by example."""
        _, unravel = ravel_pytree(self.params)
        of_example = lambda f: jax.jacrev(lambda vector, example: f(unravel(vector), example))
        blocks = [
            jax.vmap(of_example(f), (None, 0))(vector, data[name]).reshape(-1, len(vector))
            for name, f in self.groups.items()
        ]
        return jnp.concatenate(blocks)

    def loss(self, params: Any, data: dict[str, Any]) -> Array:
        return jnp.sum(self.residuals(params, data) ** 2)

    def size(self) -> tuple[int, int]:
        """The numbers of residuals and of parameters."""
        residuals = jax.eval_shape(self.residuals, self.params, self.data)
        return residuals.size, sum(leaf.size for leaf in jax.tree.leaves(self.params))


def init_network(sizes: Sequence[int], seed: int) -> Layers:
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(size=(inputs, outputs)) / inputs**0.5, 0.1 * rng.normal(size=outputs))
        for inputs, outputs in itertools.pairwise(sizes)
    ]
    return jax.tree.map(jnp.asarray, layers)


def network(layers: Layers, x: Array, activation: Callable = jnp.tanh) -> Array:
    """Hidden layers and then a linear one, on one example or on a batch."""
    *hidden, (last_weights, last_bias) = layers
    for weights, bias in hidden:
        x = activation(x @ weights + bias)
    return x @ last_weights + last_bias


def misfit(layers: Layers, example: tuple[Array, Array]) -> Array:
    x, y = example
    return network(layers, x) - y


def relative_error(x: Any, exact: Any) -> Callable[[Layers], Array]:
    """Scores a network by its relative L2 distance from `exact` at the points `x`."""
    example = jnp.asarray(x), jnp.asarray(exact)

    def error(layers: Layers) -> Array:
        with jax.default_matmul_precision("highest"):
            return jnp.linalg.norm(misfit(layers, example)) / np.linalg.norm(exact)

    return error


def regression(x: Any, y: Any, hidden: Sequence[int], seed: int) -> Task:
    """Fitting a network to the rows of `x` and `y`, scored on those same rows."""
    return Task(
        groups={"fit": misfit},
        data={"fit": (jnp.asarray(x), jnp.asarray(y))},
        params=init_network((x.shape[1], *hidden, y.shape[1]), seed),
        error=relative_error(x, y),
        error_name="relative training error",
    )


def ridges(sizes: Sequence[int], rows: int, seed: int = 0) -> Task:
    """Sines of random projections, for a network of any `sizes`, inputs and outputs included."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, sizes[0]))
    return regression(x, np.sin(x @ rng.normal(size=(sizes[0], sizes[-1]))), sizes[1:-1], seed)


def read_table(folder: Path, name: str) -> np.ndarray:
    """Reads NAME.csv: a header row, then numbers, with the target in the last column."""
    return np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)


def _decades(first: int, last: int) -> tuple[float, ...]:
    return tuple(float(f"1e-{k}") for k in range(first, last + 1))


def _surrogate(
    function: Callable[[np.ndarray], np.ndarray], inputs: int, seed: int, rows: int, width: int
) -> Task:
    x, test = np.random.default_rng(seed).uniform(-1, 1, (2, rows, inputs))
    return regression(x, function(x), (width, width), seed)._replace(
        error=relative_error(test, function(test)),
        error_name="relative test error",
        marks=_decades(2, 6),
    )


def surface(seed: int, rows: int = 4096, width: int = 24) -> Task:
    """A smooth function of two variables."""
    return _surrogate(lambda x: np.sin(3 * x[:, :1]) * np.cos(2 * x[:, 1:]), 2, seed, rows, width)


def arm(seed: int, rows: int = 1024, width: int = 24) -> Task:
    """Six outputs: the positions of a planar arm's three joints, from their angles."""

    def positions(angles: np.ndarray) -> np.ndarray:
        joints = np.cumsum([1.0, 0.8, 0.6] * np.exp(1j * np.cumsum(angles, axis=1)), axis=1)
        return np.hstack([joints.real, joints.imag])

    return _surrogate(positions, 3, seed, rows, width)


def wide(seed: int, rows: int = 512, width: int = 128) -> Task:
    """Interpolation by a network with about 35 times as many parameters as rows."""
    return ridges((8, width, width, 1), rows, seed)._replace(marks=_decades(2, 6))


def airfoil(seed: int, folder: Path, width: int = 20) -> Task:
    """Self-noise measured by Brooks, Pope and Marcolini (UCI repository, CC BY 4.0).

    The score is the training error: this is a race of optimizers, not of generalisation.
    """
    table = read_table(folder, "airfoil")
    scaled = (table - table.mean(0)) / table.std(0)
    task = regression(scaled[:, :-1], scaled[:, -1:], (width, width), seed)
    # The scaled target has unit mean square, so its relative error is its RMSE.
    return task._replace(
        error=lambda layers: table[:, -1].std() * task.error(layers),
        error_name="training RMSE in dB",
        marks=(1.5, 1.0, 0.7, 0.5),
    )


def derivatives(field: Callable, point: Array, axis: int) -> tuple[Array, Array, Array]:
    """The field's value, slope and curvature along one axis."""
    direction = jnp.zeros_like(point).at[axis].set(1)
    with_slope = lambda x: jax.jvp(field, (x,), (direction,))
    (value, slope), (_, curvature) = jax.jvp(with_slope, (point,), (direction,))
    return value, slope, curvature


def _poisson_inside(layers: Layers, point: Array) -> Array:
    u = lambda x: network(layers, x)
    laplacian = derivatives(u, point, 0)[2] + derivatives(u, point, 1)[2]
    return laplacian + 2 * jnp.pi**2 * jnp.prod(jnp.sin(jnp.pi * point))


def _poisson_edge(layers: Layers, point: Array) -> Array:
    return 2 * network(layers, point)


def poisson(seed: int, rows: int = 2048, width: int = 20) -> Task:
    """Poisson's equation on the unit square, whose solution is sin(πx) sin(πy)."""
    rng = np.random.default_rng(seed)
    inside, test = rng.uniform(0, 1, (2, rows, 2))
    edge = rng.uniform(0, 1, (rows // 4, 2))
    side, axis = rng.integers(2, size=len(edge)), rng.integers(2, size=len(edge))
    edge[np.arange(len(edge)), axis] = side
    return Task(
        groups={"inside": _poisson_inside, "edge": _poisson_edge},
        data={"inside": jnp.asarray(inside), "edge": jnp.asarray(edge)},
        params=init_network((2, width, width, 1), seed),
        error=relative_error(test, np.sin(np.pi * test).prod(axis=1, keepdims=True)),
        marks=_decades(2, 7),
    )


def _burgers_inside(layers: Layers, point: Array) -> Array:
    u, u_x, u_xx = derivatives(lambda x: network(layers, x), point, 0)
    _, u_t, _ = derivatives(lambda x: network(layers, x), point, 1)
    return u_t + u * u_x - VISCOSITY * u_xx


def _burgers_edge(layers: Layers, point: Array) -> Array:
    return 10 * (network(layers, point) + jnp.sin(jnp.pi * point[0]))


def burgers_solution(points: np.ndarray, viscosity: float = VISCOSITY) -> np.ndarray:
    """The Cole-Hopf solution at rows of (x, t), by the trapezoid rule."""
    nodes = np.linspace(-12, 12, 1201)
    origin = points[:, :1] - np.sqrt(4 * viscosity * points[:, 1:]) * nodes
    weight = np.exp(-(nodes**2) - np.cos(np.pi * origin) / (2 * np.pi * viscosity))
    return -np.average(np.sin(np.pi * origin), axis=1, weights=weight, keepdims=True)


def burgers(seed: int, rows: int = 32768, width: int = 20) -> Task:
    """u_t + u u_x = 0.01 u_xx on [-1, 1] × [0, 1], from -sin(πx), with u = 0 at both walls."""
    rng = np.random.default_rng(seed)
    inside = rng.uniform((-1, 0), (1, 1), (rows, 2))
    edge = rng.uniform((-1, 0), (1, 1), (rows // 2, 2))
    edge[::2, 1] = 0
    edge[1::2, 0] = np.sign(edge[1::2, 0])
    grid = np.dstack(np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))).reshape(-1, 2)
    return Task(
        groups={"inside": _burgers_inside, "edge": _burgers_edge},
        data={"inside": jnp.asarray(inside), "edge": jnp.asarray(edge)},
        params=init_network((2, *[width] * 4, 1), seed),
        error=relative_error(grid, burgers_solution(grid)),
        marks=_decades(2, 8),
    )


TASKS: dict[str, Callable[..., Task]] = {
    task.__name__: task for task in (surface, poisson, airfoil, burgers, arm, wide)
}
