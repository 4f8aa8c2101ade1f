"""A fitted curve over its data, with its band and its residuals."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxopt_bp._data import as_array
from jaxopt_bp._trees import PyTree
from jaxopt_bp.curve_fitting import CurveFit
from jaxopt_bp.plot import _style
from jaxopt_bp.standard_errors import Uncertainty

_GRID_POINTS, _BAND_WIDTH = 400, 2


def fitted_curve(
    found: CurveFit | Uncertainty,
    model: Callable[[PyTree, jax.Array], jax.Array] | None = None,
    x: Any = None,
    y: Any = None,
    *,
    sigma: Any = None,
    labels: tuple[str, str] = ("x", "y"),
    ax: Axes | None = None,
) -> Axes:
    """Draws the data, the curve, a band of two standard errors, and the residuals below.

    The residuals' panel is `ax.child_axes[0]`. Further calls on one `ax` add their curves.

    Args:
      found: A result of `curve_fit`, which needs nothing else, or of `uncertainty`.
      model: With the latter, `model(params, x)` for one number `x`.
      x: Likewise, the points.
      y: Their measurements.
      sigma: The errors of those, for error bars.
      labels: The names of the two axes.
      ax: Where to draw; by default, on a new figure.

    Examples:
      >>> import jaxopt_bp as bp
      >>> found = bp.curve_fit(lambda x, a, b: a + b * x, [0, 1, 2, 3], [1, 2, 4, 5])
      >>> bp.plot.fitted_curve(found).child_axes[0].get_ylabel()
      'residual'
    """
    if isinstance(found, CurveFit):
        predict, x, y = found.predict, found.xdata, found.ydata
        sigma = found.sigma if sigma is None else sigma
    elif isinstance(found, Uncertainty) and not any(each is None for each in (model, x, y)):
        predict = lambda x: _predict(found, model, x)
    else:
        raise TypeError("fitted_curve takes a result of curve_fit, or (uncertainty, model, x, y).")
    if np.ndim(x) != 1 or np.shape(y) != np.shape(x) or np.iscomplexobj(y):
        raise ValueError(
            "fitted_curve draws a real y for each number x, but they have shapes "
            f"{np.shape(x)} and {np.shape(y)}."
        )
    x, y = np.asarray(x, float), np.asarray(y, float)
    grid = np.linspace(x.min(), x.max(), _GRID_POINTS)
    (curve, errors), fitted = predict(grid), predict(x)[0]

    above = _style.axes_or_new(ax)
    below = (
        above.child_axes[0]
        if above.child_axes
        else above.inset_axes((0, -0.36, 1, 0.32), sharex=above)
    )
    style = _style.run_style(len(above.containers))
    points = {"fmt": style["marker"], "color": style["color"], "markersize": 3, "elinewidth": 0.8}
    above.errorbar(x, y, sigma, **points)
    below.errorbar(x, y - fitted, sigma, **points)
    above.plot(grid, curve, color=style["color"], linewidth=style["linewidth"])
    shading = {"color": style["color"], "alpha": 0.25, "linewidth": 0}
    band = above.fill_between(
        grid, curve - _BAND_WIDTH * errors, curve + _BAND_WIDTH * errors, **shading
    )
    below.fill_between(grid, -_BAND_WIDTH * errors, _BAND_WIDTH * errors, **shading)
    if len(above.containers) == 1:
        _style.named(band, f"fit ± {_BAND_WIDTH} standard errors")
        below.axhline(0, color="0.4", linewidth=0.8)
    above.tick_params(labelbottom=False)
    _style.label_axes(above, "", labels[1])
    _style.label_axes(below, labels[0], "residual")
    _style.legend(above)
    above.figure.draw_without_rendering()  # A constrained layout needs two passes to fit an inset.
    return above


def _predict(found: Uncertainty, model: Any, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    points = jnp.asarray(as_array(x, "x"))
    curve = lambda params: jax.vmap(lambda x: jnp.reshape(model(params, x), ()))(points)
    return np.asarray(curve(found.params)), np.asarray(found.propagate(curve))
