"""Differential equations on which physics-informed networks are known to struggle.

Each is a `Task` whose collocation points are samplers, scored against an exact or a converged
spectral solution. Points are (x, t) or (x, y). Conditions carry the usual factor of 10.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.tasks import Task, burgers_solution, derivatives, init_network, network

type Field = Callable[[Array], Array]
type Sampler = Callable[[Array], Array]

CONDITION = 10.0


def conditions(task: Task) -> list[str]:
    """The groups that hold initial and boundary conditions."""
    return [name for name in task.groups if name not in ("inside", "measured")]


def with_fixed_points(task: Task, seed: Any) -> Task:
    """The same problem on one draw of each sampler."""
    keys = jax.random.split(jax.random.key(seed), len(task.data))
    pairs = zip(task.data.items(), keys, strict=True)
    return task._replace(data={name: x(key) if callable(x) else x for (name, x), key in pairs})


def _boxes(rows: int, *corners: Sequence[Sequence[float]]) -> Sampler:
    """Uniform points in one box after another. A flat box is an edge."""
    low, high = np.repeat(np.array(corners, float), rows // len(corners), 0).swapaxes(0, 1)
    return lambda key: low + (high - low) * jax.random.uniform(key, low.shape)


def _grid(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return np.dstack(np.meshgrid(xs, ys)).reshape(-1, 2)


def _task(
    groups: dict[str, tuple[Callable, Any]], params: Any, model: Callable, points: Any, exact: Any
) -> Task:
    """`groups` pairs each residual with its data; `model(params, point)` is scored."""

    def error(params: Any) -> Array:
        with jax.default_matmul_precision("highest"):
            found = jax.vmap(model, (None, 0))(params, points)
        return jnp.linalg.norm(found.ravel() - np.ravel(exact)) / np.linalg.norm(exact)

    residuals, data = ({name: pair[i] for name, pair in groups.items()} for i in range(2))
    return Task(residuals, data, params, error, error_name="relative error of the solution")


def _on_ring(layers: Any, point: Array) -> Array:
    """A network of period 2 in x, for t from 0 to 1."""
    angle = jnp.pi * point[0]
    return network(layers, jnp.stack([jnp.cos(angle), jnp.sin(angle), 2 * point[1] - 1]))


def _evolution(
    equation: Callable[[Field, Array], Array],
    initial: Callable[[Array], Array],
    solution: tuple[np.ndarray, np.ndarray],
    shape: tuple[int, int, int],
) -> Task:
    """A periodic problem that is of first order in time. `shape` is the seed, rows and width."""
    seed, rows, width = shape
    inside = lambda layers, point: equation(functools.partial(_on_ring, layers), point)
    start = lambda layers, point: CONDITION * (_on_ring(layers, point) - initial(point[0]))
    groups = {
        "inside": (inside, _boxes(rows, [(-1, 0), (1, 1)])),
        "start": (start, _boxes(rows // 8, [(-1, 0), (1, 0)])),
    }
    return _task(groups, init_network((3, width, width, width, 1), seed), _on_ring, *solution)


def convection(seed: int, rows: int = 4096, width: int = 20) -> Task:
    """A sine that goes round its ring 40/2π times (Krishnapriyan and others, 2021)."""
    speed, points = 40 / np.pi, _grid(np.linspace(-1, 1, 128), np.linspace(0, 1, 101))
    exact = np.sin(np.pi * (points[:, 0] - speed * points[:, 1]))
    along_flow = lambda u, point: jax.jvp(u, (point,), (jnp.array([speed, 1], point.dtype),))[1]
    sine = lambda x: jnp.sin(jnp.pi * x)
    return _evolution(along_flow, sine, (points, exact), (seed, rows, width))


@functools.cache
def allen_cahn_solution(modes: int = 8192, steps: int = 4000) -> tuple[np.ndarray, np.ndarray]:
    """By Strang splitting: diffusion is exact in Fourier space, and the reaction pointwise."""
    x, dt = np.linspace(-1, 1, modes, endpoint=False), 1 / steps
    decay = np.exp(-1e-4 * (np.pi * np.fft.rfftfreq(modes, 1 / modes)) ** 2 * dt)
    react = lambda u: u / np.sqrt(u**2 + (1 - u**2) * np.exp(-5 * dt))
    frames = [x**2 * np.cos(np.pi * x)]
    for _ in range(100):
        u = frames[-1]
        for _ in range(steps // 100):
            u = react(np.fft.irfft(decay * np.fft.rfft(react(u))))
        frames.append(u)
    stride = modes // 256
    return _grid(x[::stride], np.linspace(0, 1, 101)), np.array(frames)[:, ::stride].ravel()


def allen_cahn(seed: int, rows: int = 4096, width: int = 20) -> Task:
    """u_t = 1e-4 u_xx + 5 (u - u³) from x² cos(πx), which forms thin fronts."""

    def equation(u: Field, point: Array) -> Array:
        value, _, u_xx = derivatives(u, point, 0)
        return derivatives(u, point, 1)[1] - 1e-4 * u_xx - 5 * (value - value**3)

    initial = lambda x: x**2 * jnp.cos(jnp.pi * x)
    return _evolution(equation, initial, allen_cahn_solution(), (seed, rows, width))


def wave(seed: int, rows: int = 4096, width: int = 20) -> Task:
    """u_tt = 4 u_xx on the unit square, with modes 1 and 5 (Rathore and others, 2024)."""
    model = lambda layers, point: network(layers, 2 * point - 1)
    mode = lambda k, point: jnp.sin(k * jnp.pi * point[0]) * jnp.cos(2 * k * jnp.pi * point[1])
    exact = lambda point: mode(1, point) + mode(5, point) / 2

    def inside(layers: Any, point: Array) -> Array:
        u = functools.partial(model, layers)
        return derivatives(u, point, 1)[2] - 4 * derivatives(u, point, 0)[2]

    def start(layers: Any, point: Array) -> Array:
        value, speed, _ = derivatives(functools.partial(model, layers), point, 1)
        return CONDITION * jnp.concatenate([value - exact(point), speed])

    walls = _boxes(rows // 8, [(0, 0), (0, 1)], [(1, 0), (1, 1)])
    groups = {
        "inside": (inside, _boxes(rows, [(0, 0), (1, 1)])),
        "start": (start, _boxes(rows // 8, [(0, 0), (1, 0)])),
        "walls": (lambda layers, point: CONDITION * model(layers, point), walls),
    }
    points = _grid(*[np.linspace(0, 1, 101)] * 2)
    params = init_network((2, width, width, width, 1), seed)
    return _task(groups, params, model, points, jax.vmap(exact)(points))


def _edges(rows: int, low: tuple[float, float], high: tuple[float, float]) -> Sampler:
    first, second = (low[0], high[1]), (high[0], low[1])
    return _boxes(rows, [low, first], [second, high], [low, second], [first, high])


def helmholtz(seed: int, rows: int = 4096, width: int = 20, network: Callable = network) -> Task:
    """Δu + u = f on [-1, 1]², for u = sin(πx) sin(4πy) (Wang, Teng and Perdikaris, 2021)."""
    exact = lambda point: jnp.sin(jnp.pi * point[0]) * jnp.sin(4 * jnp.pi * point[1])

    def inside(layers: Any, point: Array) -> Array:
        u = functools.partial(network, layers)
        (value, _, u_xx), (_, _, u_yy) = derivatives(u, point, 0), derivatives(u, point, 1)
        return u_xx + u_yy + value - (1 - 17 * jnp.pi**2) * exact(point)

    edge = lambda layers, point: CONDITION * network(layers, point)
    groups = {
        "inside": (inside, _boxes(rows, [(-1, -1), (1, 1)])),
        "edge": (edge, _edges(rows // 4, (-1, -1), (1, 1))),
    }
    points = _grid(*[np.linspace(-1, 1, 101)] * 2)
    params = init_network((2, width, width, width, 1), seed)
    return _task(groups, params, network, points, jax.vmap(exact)(points))


def helmholtz_sines(seed: int, rows: int = 8192, width: int = 30) -> Task:
    """The same with a larger network of sines, for the highest accuracy."""
    return helmholtz(seed, rows, width, lambda layers, point: network(layers, 4 * point, jnp.sin))


def shock(seed: int, rows: int = 4096, width: int = 20) -> Task:
    """Burgers' equation with a viscosity of 0.01/π (Raissi, Perdikaris and Karniadakis, 2019)."""
    viscosity = 0.01 / np.pi

    def inside(layers: Any, point: Array) -> Array:
        u = functools.partial(network, layers)
        value, u_x, u_xx = derivatives(u, point, 0)
        return derivatives(u, point, 1)[1] + value * u_x - viscosity * u_xx

    edge = lambda layers, point: CONDITION * (network(layers, point) + jnp.sin(jnp.pi * point[0]))
    start, walls = [(-1, 0), (1, 0)], ([(-1, 0), (-1, 1)], [(1, 0), (1, 1)])
    groups = {
        "inside": (inside, _boxes(rows, [(-1, 0), (1, 1)])),
        "edge": (edge, _boxes(rows // 8, start, start, *walls)),
    }
    points = _grid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    params = init_network((2, width, width, width, 1), seed)
    return _task(groups, params, network, points, burgers_solution(points, viscosity))


def kovasznay(seed: int, rows: int = 2048, width: int = 20) -> Task:
    """Steady Navier-Stokes flow behind a grid at a Reynolds number of 40: (u, v, pressure)."""
    reynolds, low, high = 40, (-0.5, -0.5), (1.0, 1.5)
    rate = reynolds / 2 - np.sqrt(reynolds**2 / 4 + 4 * np.pi**2)

    def exact(point: Array) -> Array:
        wake, angle = jnp.exp(rate * point[0]), 2 * jnp.pi * point[1]
        u, v = 1 - wake * jnp.cos(angle), rate / (2 * jnp.pi) * wake * jnp.sin(angle)
        return jnp.stack([u, v, (1 - wake**2) / 2])

    def inside(layers: Any, point: Array) -> Array:
        flow = functools.partial(network, layers)
        (f, f_x, f_xx), (_, f_y, f_yy) = derivatives(flow, point, 0), derivatives(flow, point, 1)
        momentum = (f[0] * f_x + f[1] * f_y - (f_xx + f_yy) / reynolds)[:2]
        return jnp.stack([momentum[0] + f_x[2], momentum[1] + f_y[2], f_x[0] + f_y[1]])

    edge = lambda layers, point: CONDITION * (network(layers, point) - exact(point))
    groups = {
        "inside": (inside, _boxes(rows, [low, high])),
        "edge": (edge, _edges(rows // 8, low, high)),
    }
    points = _grid(*np.linspace(low, high, 101).T)
    params = init_network((2, width, width, width, 3), seed)
    return _task(groups, params, network, points, jax.vmap(exact)(points))


def growth(seed: int, rows: int = 80, width: int = 12) -> Task:
    """An inverse problem: the rate r of u' = r·u(1 - u), from 30 measurements with noise 0.02.

    The error is that of u and r together, against the exact curve that fits the same data.
    """
    from scipy.optimize import curve_fit

    logistic = lambda t, rate, first: 1 / (1 + (1 / first - 1) * np.exp(-rate * t))
    times = np.linspace(0, 1, 30)
    values = logistic(times, 5, 0.1) + 0.02 * np.random.default_rng(seed).normal(size=30)
    rate, first = curve_fit(logistic, times, values, (5, 0.1))[0]

    def inside(params: Any, t: Array) -> Array:
        u, slope, _ = derivatives(functools.partial(network, params["layers"]), t, 0)
        return slope - params["rate"] * u * (1 - u)

    measured = lambda params, row: network(params["layers"], row[:1]) - row[1]
    groups = {
        "inside": (inside, _boxes(rows, [(0,), (1,)])),
        "measured": (measured, jnp.stack([times, values], 1)),
    }
    params = {"layers": init_network((1, width, width, 1), seed), "rate": jnp.ones(())}
    points = np.linspace(0, 1, 101)[:, None]
    model = lambda params, t: jnp.append(network(params["layers"], t), params["rate"] / rate)
    exact = np.hstack([logistic(points, rate, first), np.ones_like(points)])
    return _task(groups, params, model, points, exact)


def deeponet(seed: int, rows: int = 4096, width: int = 20) -> Task:
    """An operator network for s' = f, s(0) = 0, which sees f at 8 sensors (Lu and others, 2021).

    An example is a point y and the 4 coefficients of a cosine series f.
    """
    orders = np.arange(4)
    forcing = lambda example, y: jnp.cos(jnp.pi * orders * y[..., None]) @ example[1:]

    def model(params: Any, example: Array) -> Array:
        branch = network(params["branch"], forcing(example, jnp.linspace(0, 1, 8)))
        return branch @ network(params["trunk"], 2 * example[:1] - 1)

    def inside(params: Any, example: Array) -> Array:
        at = lambda y: model(params, example.at[0].set(y))
        return jax.jacfwd(at)(example[0]) - forcing(example, example[0])

    start = lambda params, example: CONDITION * model(params, example)
    low, high = -1 / (1 + orders), 1 / (1 + orders)
    groups = {
        "inside": (inside, _boxes(rows, [(0, *low), (1, *high)])),
        "start": (start, _boxes(rows // 8, [(0, *low), (0, *high)])),
    }
    params = {
        "branch": init_network((8, width, 10), seed),
        "trunk": init_network((1, width, width // 2, 10), 1000 + seed),
    }
    points = np.random.default_rng(0).uniform((0, *low), (1, *high), (4096, 5))
    exact = np.sum(points[:, 1:] * points[:, :1] * np.sinc(orders * points[:, :1]), 1)
    return _task(groups, params, model, points, exact)


EQUATIONS: dict[str, Callable[..., Task]] = {
    equation.__name__: equation
    for equation in (convection, wave, helmholtz, allen_cahn, shock, kovasznay, growth, deeponet)
}
# It takes minutes, and runs only when it is asked for.
EQUATIONS_AND_FINEST = EQUATIONS | {"helmholtz_sines": helmholtz_sines}
