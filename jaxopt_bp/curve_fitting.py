"""SciPy's `curve_fit`, as a thin layer over `fit` and `uncertainty`."""

import contextlib
import functools
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxopt_bp._bounds import as_pair, read_bounds
from jaxopt_bp._checks import check_choice
from jaxopt_bp._data import as_array, check_indexes
from jaxopt_bp._jaxprs import is_tracing
from jaxopt_bp._placement import default_device
from jaxopt_bp.fit import FitResult, Status, fit
from jaxopt_bp.objectives.criteria import ROBUST_KINDS
from jaxopt_bp.objectives.losses import robust_error, squared_error
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.standard_errors import Uncertainty, estimate_row, estimates_table, uncertainty

# SciPy's options that choose how it gets to the minimum, and so mean nothing here.
_IGNORED = ("check_finite", "method", "jac", "ftol", "xtol", "gtol", "x_scale", "epsfcn", "factor")
_LEAST_REPORTED_CORRELATION = 0.1


class CurveFit(tuple):
    """Unpacks as `popt, pcov`, and prints as a report. Its arrays are NumPy's.

    Attributes:
      popt: The parameters.
      pcov: Their covariance. A parameter that a bound holds has zeros.
      names: Those of the model's arguments.
      xdata: The points that were fitted.
      ydata: Their values.
      sigma: The error of each, or None.
      result: What `fit` returned.
    """

    popt = property(lambda self: self[0])
    pcov = property(lambda self: self[1])
    names: list[str]
    xdata: Any
    ydata: np.ndarray
    sigma: np.ndarray | None
    result: FitResult
    _model: Callable
    _uncertainty: Uncertainty

    @property
    def standard_errors(self) -> np.ndarray:
        """The roots of the diagonal of `pcov`."""
        return np.sqrt(np.diagonal(self.pcov))

    @functools.cached_property
    def correlation(self) -> np.ndarray:
        """The covariance over the products of the standard errors."""
        with _widest_floats():
            return np.array(self._uncertainty.correlation)

    @property
    def reduced_chi_squared(self) -> float:
        """The loss over the degrees of freedom; NaN if there are none."""
        freedom = round(float(np.asarray(self._uncertainty.degrees_of_freedom)))
        return float(np.asarray(self.result.loss)) / freedom if freedom > 0 else np.nan

    @functools.cached_property
    def r_squared(self) -> float:
        """The share of the variance of `ydata` that the model explains, without weights."""
        with _widest_floats():
            left = np.asarray(_objective(self._model)(self.popt, (self.xdata, self.ydata, None)))
        total = np.var(self.ydata) * self.ydata.size
        return float(1 - left / total) if total > 0 else np.nan

    def predict(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """The fitted curve at `x`, and its standard error."""
        with _widest_floats():
            x = jax.tree.map(jnp.asarray, _as_inputs(x))
            curve = lambda params: jnp.asarray(self._model(x, *params))
            return np.array(curve(self.result.params)), np.array(self._uncertainty.propagate(curve))

    def __repr__(self) -> str:
        entries = zip(self.names, self.popt, self.standard_errors, strict=True)
        is_held = lambda error: error == 0 and self.reduced_chi_squared > 0
        lines = [
            estimates_table([estimate_row(*each, not is_held(each[2])) for each in entries]),
            f"{self.ydata.size:,} points, reduced χ² {self.reduced_chi_squared:.5g}, "
            f"R² {self.r_squared:.6g}",
        ]
        pairs = itertools.combinations(range(len(self.names)), 2)
        strong = [
            each for each in pairs if abs(self.correlation[each]) >= _LEAST_REPORTED_CORRELATION
        ]
        for i, j in sorted(strong, key=lambda pair: -abs(self.correlation[pair]))[:20]:
            lines.append(
                f"correlation {self.correlation[i, j]:+.4f}  {self.names[i]}, {self.names[j]}"
            )
        return "\n".join(lines)


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = (-np.inf, np.inf),
    nan_policy: str | None = None,
    *,
    loss: str = "linear",
    f_scale: float = 1.0,
    maxfev: int | None = None,
    max_nfev: int | None = None,
    **ignored: Any,
) -> CurveFit:
    """Fits `f(xdata, *params)` to `ydata`, as SciPy's function of this name does.

    It computes in float64, whatever JAX's setting, except on a TPU. It raises `RuntimeError` unless
    it ends at a minimum, and warns of parameters that the data do not determine.

    Args:
      f: The model, written with `jax.numpy`. It takes all of `xdata` at once.
      xdata: An array whose last axis goes with `ydata`, or a dict or DataFrame of columns.
      ydata: The measurements.
      p0: The start. By default 1 for each further argument of `f`, or a point inside the bounds.
      sigma: The standard deviation of all measurements or of each, or their covariance matrix.
      absolute_sigma: Trust the size of `sigma`. Otherwise it is scaled to a reduced χ² of 1.
      bounds: `(lower, upper)`, each one number or one for each parameter, or SciPy's `Bounds`.
        Equal bounds hold a parameter.
      nan_policy: "omit" drops the points with a NaN. By default, and with "raise", it is an error.
      loss: "linear", or a `kind` of `robust_error`.
      f_scale: The `scale` of that.
      maxfev: The most steps, by default 10,000.
      max_nfev: The same.
      **ignored: SciPy's `method`, `jac`, `check_finite`, scalings and tolerances have no effect.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> decay = lambda t, size, rate: size * jnp.exp(-rate * t)
      >>> popt, pcov = bp.curve_fit(decay, [0, 1, 2, 3], [2.02, 0.97, 0.51, 0.25])
      >>> print(f"{popt[1]:.3f} ± {pcov[1, 1] ** 0.5:.3f}")
      0.706 ± 0.016
    """
    if unknown := [name for name in ignored if name not in _IGNORED]:
        raise TypeError(f"curve_fit takes no {unknown[0]}=. Its result has the details of the fit.")
    if is_tracing():
        raise TypeError(
            "curve_fit returns NumPy arrays. Under jit or vmap use fit and uncertainty."
        )
    with _widest_floats():
        names, start = _parameters(f, p0, bounds)
        data = x, y, root = _measurements(xdata, ydata, sigma, nan_policy)
        if y.size < len(start):
            raise ValueError(f"{y.size} points cannot determine {len(start)} parameters.")
        try:
            read_bounds(bounds, start)
        except ValueError as error:
            raise ValueError(_by_name(str(error), names)) from None
        objective = _objective(f, loss, f_scale)
        result = fit(objective, start, data, bounds=bounds, max_steps=maxfev or max_nfev or 10_000)
        if not np.asarray(result.at_minimum):
            reason = _by_name(result.message, names)
            if np.asarray(result.status) == Status.MAX_STEPS:
                reason = "out of steps; pass a p0 of the right sizes, or raise maxfev"
            raise RuntimeError(f"Optimal parameters not found: {reason}")
        lacks_noise = y.size == len(start) and not absolute_sigma
        options = {"absolute": absolute_sigma or lacks_noise, "bounds": bounds}
        errors = uncertainty(objective, result.params, data, **options)
        covariance = np.where(lacks_noise, np.inf, errors.covariance)

    found = CurveFit((np.array(result.params), covariance))
    found.names, found.xdata, found.ydata, found.result = names, x, y, result
    found.sigma = np.linalg.norm(root, axis=1) if np.ndim(root) > y.ndim else root
    found._model, found._uncertainty = f, errors
    if lacks_noise or errors.undetermined:
        cause = "no points are left to estimate the noise from"
        if errors.undetermined:
            cause = f"the data do not determine {_by_name(', '.join(errors.undetermined), names)}"
        warnings.warn(f"Some variances are infinite: {cause}.", RuntimeWarning, stacklevel=2)
    return found


def _widest_floats() -> contextlib.AbstractContextManager:
    has_float64 = default_device().platform in ("cpu", "gpu")
    return jax.enable_x64(True) if has_float64 else contextlib.nullcontext()


def _objective(f: Callable, loss: str = "linear", scale: float = 1.0) -> Objective:
    """On the data that `_measurements` gives."""

    def residuals(params: jax.Array, data: tuple) -> jax.Array:
        x, y, root = data
        values = jnp.asarray(f(x, *params))
        if values.shape not in (y.shape, (), (1,)):
            raise ValueError(f"f returned shape {values.shape}, but ydata has shape {y.shape}.")
        if root is None or root.ndim <= y.ndim:
            return values - y if root is None else (values - y) / root
        return solve_triangular(root, values - y, lower=True)

    check_choice("loss", loss, ("linear", *ROBUST_KINDS))
    if loss == "linear":
        return squared_error(residuals, per_example=False)
    return robust_error(residuals, loss, scale, per_example=False)


def _parameters(f: Callable, p0: Any, bounds: Any) -> tuple[list[str], np.ndarray]:
    """Their names and their start."""
    arguments = list(inspect.signature(f).parameters.values())[1:]
    names = [each.name for each in arguments if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if isinstance(p0, Mapping) or np.iscomplexobj(p0):
        raise ValueError(f"p0 is a list of real numbers, not {p0!r}. bp.fit takes any parameters.")
    if p0 is not None:
        start = np.atleast_1d(as_array(p0, "p0", is_column=False)).astype(float)
    elif names:
        sides = [np.array(side, float) for side in as_pair(bounds, len(names))]
        if any(side.shape not in ((), (1,), (len(names),)) for side in sides):
            raise ValueError(f"Each side of bounds is one number, or one for each of {names}.")
        low, high = (np.broadcast_to(side, len(names)) for side in sides)
        with np.errstate(invalid="ignore"):  # SciPy's choice: the middle, or 1 inside a bound.
            choices = np.stack([(low + high) / 2, low + 1, high - 1, np.ones(len(names))])
        start = np.choose(np.argmax(np.isfinite(choices), 0), choices)
    else:
        raise ValueError("The signature of f does not show how many parameters it has. Pass p0.")
    if start.ndim != 1:
        raise ValueError(f"p0 has one number for each parameter, not the shape {start.shape}.")
    return [*names, *(f"p[{i}]" for i in range(len(names), len(start)))][: len(start)], start


def _measurements(xdata: Any, ydata: Any, sigma: Any, nan_policy: str | None) -> tuple:
    """x, y, and the root of their covariance: None, an array like y, or a triangular matrix."""
    check_choice("nan_policy", nan_policy or "raise", ("raise", "omit"))
    check_indexes({"xdata": xdata, "ydata": ydata, "sigma": sigma}, "")
    x, y = _as_inputs(xdata), _as_floats(ydata, "ydata")
    sigma = None if sigma is None else _as_floats(sigma, "sigma")
    if sigma is not None and sigma.size == 1:
        sigma = np.full(y.shape, sigma.item())
    if sigma is not None and sigma.shape not in (y.shape, y.shape * 2 * (y.ndim == 1) or y.shape):
        raise ValueError(f"sigma has shape {sigma.shape}, but ydata has shape {y.shape}.")
    if nan_policy == "omit":
        x, y, sigma = _without_nans(x, y, sigma)
    for path, array in jax.tree.leaves_with_path({"xdata": x, "ydata": y, "sigma": sigma}):
        name = path[0].key + jax.tree_util.keystr(path[1:])  # pyright: ignore
        # An infinite error gives its point no weight.
        is_wrong = np.isnan(array) if array is sigma and array.ndim == 1 else ~np.isfinite(array)
        for index in np.argwhere(is_wrong)[:1].tolist():
            advice = " To drop points with a NaN, pass nan_policy='omit'."
            advice *= bool(np.isnan(array[*index])) and array is not sigma
            raise ValueError(f"{name}{index} is {array[*index]}.{advice}")
    if sigma is None or sigma.shape == y.shape:
        if sigma is not None and np.any(sigma <= 0):
            raise ValueError(f"sigma must be positive, but one is {sigma.min():g}.")
        return x, y, sigma
    with contextlib.suppress(np.linalg.LinAlgError):
        if np.allclose(sigma, sigma.T, rtol=0, atol=1e-6 * np.abs(sigma).max()):
            return x, y, np.linalg.cholesky(sigma)
    raise ValueError("As a matrix, sigma must be symmetric and positive definite.")


def _without_nans(x: Any, y: np.ndarray, sigma: Any) -> tuple:
    columns = [y, *jax.tree.leaves(x)]
    if y.ndim != 1 or any(each.shape[-1:] != y.shape for each in columns):
        raise ValueError(
            "nan_policy='omit' needs ydata to be a vector along the last axis of xdata."
        )
    is_kept = ~np.isnan(np.concatenate([each.reshape(-1, y.size) for each in columns])).any(0)
    if sigma is not None:
        sigma = sigma[np.ix_(*[is_kept] * sigma.ndim)]
    return jax.tree.map(lambda each: each[..., is_kept], x), y[is_kept], sigma


def _as_inputs(xdata: Any) -> Any:
    if isinstance(xdata, Mapping) or hasattr(xdata, "columns"):
        return {name: _as_floats(xdata[name], f"xdata[{name!r}]") for name in xdata}
    return _as_floats(xdata, "xdata")


def _as_floats(numbers: Any, name: str) -> np.ndarray:
    array = np.asarray(as_array(numbers, name))
    return array.astype(np.result_type(array, float), copy=False)


def _by_name(text: str, names: list[str]) -> str:
    return re.sub(r"params\[(\d+)\]", lambda match: names[int(match[1])], text)
