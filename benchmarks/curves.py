"""Textbook curves in random physical units, each with noise and a start within 40% of the truth."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxopt_bp as bp

NUM_POINTS = 60


class Family(NamedTuple):
    """`model(xp, x, *params)`, its truth in natural units, and the range of x.

    A parameter's unit is that of y and that of x, each raised to its entry in `powers`.
    """

    model: Callable[..., Any]
    truth: tuple[float, ...]
    powers: tuple[tuple[int, int], ...]
    span: tuple[float, float]


Y, X, PER_X, NUMBER = (1, 0), (0, 1), (0, -1), (0, 0)
FAMILIES = {
    "line": Family(lambda xp, x, a, b: a + b * x, (5, 1), (Y, (1, -1)), (1, 5)),
    "parabola": Family(
        lambda xp, x, a, b, c: a + (b + c * x) * x, (2, -3, 1), (Y, (1, -1), (1, -2)), (0, 4)
    ),
    "decay": Family(
        lambda xp, x, a, k, c: a * xp.exp(-k * x) + c, (2, 0.7, 0.5), (Y, PER_X, Y), (0, 6)
    ),
    "growth": Family(lambda xp, x, a, k: a * xp.exp(k * x), (1, 0.8), (Y, PER_X), (0, 5)),
    "saturation": Family(
        lambda xp, x, a, tau: a * (1 - xp.exp(-x / tau)), (3, 1), (Y, X), (0.1, 5)
    ),
    "two decays": Family(
        lambda xp, x, a, k, b, m: a * xp.exp(-k * x) + b * xp.exp(-m * x),
        (2, 4, 1, 0.4),
        (Y, PER_X, Y, PER_X),
        (0, 6),
    ),
    "gaussian": Family(
        lambda xp, x, a, centre, width, c: a * xp.exp(-(((x - centre) / width) ** 2) / 2) + c,
        (3, 3, 0.8, 0.5),
        (Y, X, X, Y),
        (0, 7),
    ),
    "lorentzian": Family(
        lambda xp, x, a, centre, width: a / (1 + ((x - centre) / width) ** 2),
        (2, 3, 0.5),
        (Y, X, X),
        (0, 7),
    ),
    "logistic": Family(
        lambda xp, x, a, k, middle: a * (1 + xp.tanh(k * (x - middle) / 2)) / 2,
        (4, 2, 3),
        (Y, PER_X, X),
        (0, 7),
    ),
    "michaelis-menten": Family(lambda xp, x, v, k: v * x / (k + x), (2, 1), (Y, X), (0.1, 8)),
    "hill": Family(
        lambda xp, x, top, half, n: top / (1 + (half / x) ** n), (1, 2, 2), (Y, X, NUMBER), (0.2, 9)
    ),
    "arrhenius": Family(lambda xp, x, a, e: a * xp.exp(-e / x), (900, 20), (Y, X), (2.8, 4)),
    "damped wave": Family(
        lambda xp, x, a, k, w, phase: a * xp.exp(-k * x) * xp.cos(w * x + phase),
        (2, 0.6, 2, 0.5),
        (Y, PER_X, PER_X, NUMBER),
        (0, 6),
    ),
    "stretched decay": Family(
        lambda xp, x, a, tau, beta: a * xp.exp(-((x / tau) ** beta)),
        (1, 1.5, 0.7),
        (Y, X, NUMBER),
        (0.05, 8),
    ),
    "pedestal": Family(
        lambda xp, x, c, a, tau: c + a * xp.exp(-x / tau), (1000, 1, 1.5), (Y, Y, X), (0, 6)
    ),
}


def _objective(family: Family) -> bp.Objective:
    return bp.squared_error(lambda p, row: family.model(jnp, row[0], *p) - row[1])


LOSSES = {name: _objective(family) for name, family in FAMILIES.items()}


class Curve(NamedTuple):
    """One data set and its start, in natural units, with the units that the solvers see."""

    name: str
    x: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    start: np.ndarray
    x_unit: float
    y_unit: float

    @property
    def units(self) -> np.ndarray:
        return np.prod([self.y_unit, self.x_unit] ** np.array(FAMILIES[self.name].powers), 1)

    def residuals(self, params: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return FAMILIES[self.name].model(np, self.x, *params) - self.y

    def loss(self, params: np.ndarray) -> float:
        return float(np.nan_to_num(np.sum(self.residuals(params) ** 2), nan=np.inf))

    def polished_loss(self, params: np.ndarray) -> float:
        """Where SciPy ends from `params`, in natural units and float64."""
        with warnings.catch_warnings(action="ignore"):
            return 2 * optimize.least_squares(self.residuals, params, method="lm").cost

    def is_solved_by(self, params: np.ndarray) -> bool:
        return self.loss(params) <= 1.05 * self.polished_loss(self.truth)

    def can_be_improved(self, params: np.ndarray) -> bool:
        return self.polished_loss(params) < 0.95 * self.loss(params)


def draw(name: str, seed: int, decades: float = 9) -> Curve:
    """The units of x and y each lie within `decades` powers of ten of 1."""
    family, rng = FAMILIES[name], np.random.default_rng([seed, *name.encode()])
    truth = family.truth * rng.uniform(0.8, 1.2, len(family.truth))
    x = np.linspace(*family.span, NUM_POINTS)
    y = family.model(np, x, *truth)
    y = y + 10 ** rng.uniform(-2.5, -1.3) * np.ptp(y) * rng.normal(size=x.shape)
    start = truth * rng.uniform(0.6, 1.4, len(truth))
    return Curve(name, x, y, truth, start, *10 ** rng.uniform(-decades, decades, 2))


def fit(curve: Curve, dtype: str, optimizer: Any = None) -> tuple[np.ndarray, bp.FitResult]:
    """Our answer in natural units, and the result that it came from."""
    start, *data = (
        np.asarray(each, dtype)
        for each in (curve.start * curve.units, curve.x * curve.x_unit, curve.y * curve.y_unit)
    )
    result = bp.fit(LOSSES[curve.name], start, tuple(data), optimizer, progress=False)
    return np.asarray(result.params, float) / curve.units, result


def curve_fit(curve: Curve) -> np.ndarray:
    """SciPy's answer in natural units, from the same physical ones but in float64."""
    model = lambda x, *params: FAMILIES[curve.name].model(np, x, *params)
    data = curve.x * curve.x_unit, curve.y * curve.y_unit
    try:
        with warnings.catch_warnings(action="ignore"):
            return optimize.curve_fit(model, *data, curve.start * curve.units)[0] / curve.units
    except RuntimeError:
        return curve.start
