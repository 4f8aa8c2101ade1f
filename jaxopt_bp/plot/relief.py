"""An error surface as a contour map or in three dimensions."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap

from jaxopt_bp.plot import _style
from jaxopt_bp.plot.error_surface import ErrorSurface

# Light greys, lightest at the bottom, leave every colour to the paths drawn on top.
_SHADES = ListedColormap(mpl.colormaps["Greys"](np.linspace(0, 0.5, 256)))
_BANDS = 14


def contours(
    surface: ErrorSurface,
    *,
    levels: Sequence[float] | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draws an error surface as a contour map, lightest where the loss is lowest.

    Args:
      surface: What to draw.
      levels: The loss on each contour, rising. By default they crowd towards the bottom, so that
        a shallow valley shows beside high walls.
      colorbar: Add a scale of the loss.
      ax: Where to draw; by default, on a new figure.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> surface = bp.plot.ErrorSurface(lambda w: w[0] ** 2 + 9 * w[1] ** 2, jnp.zeros(2))
      >>> bp.plot.contours(surface).get_xlabel()
      'params[0]'
    """
    grid = check_surface(surface).grid
    edges = _levels(grid.loss) if levels is None else np.asarray(levels, float)
    if edges.ndim != 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ValueError(f"levels must be two or more rising values of the loss, not {levels!r}.")
    axes = _style.axes_or_new(ax)
    extend = "neither" if levels is None else "both"
    shading = {"cmap": _SHADES, "norm": BoundaryNorm(edges, _SHADES.N), "extend": extend}
    bands = axes.contourf(grid.x, grid.y, grid.loss, edges, **shading)
    axes.contour(bands, colors="0.4", linewidths=0.4, linestyles="solid")
    if colorbar:
        digits = np.log10(np.abs(edges).max() / (edges[-1] - edges[0])) + 3
        axes.figure.colorbar(bands, ax=axes, label="loss", format=f"%.{max(3, round(digits))}g")
    _frame(axes, surface)
    return axes


def surface_3d(surface: ErrorSurface, *, ax: Axes | None = None) -> Axes:
    """Draws an error surface in three dimensions. Turn it with `ax.view_init`.

    Args:
      surface: What to draw.
      ax: Axes made with `projection="3d"`; by default, those of a new figure.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> surface = bp.plot.ErrorSurface(lambda w: w[0] ** 2 + 9 * w[1] ** 2, jnp.zeros(2))
      >>> bp.plot.surface_3d(surface).get_zlabel()
      'loss'
    """
    grid = check_surface(surface).grid
    if ax is not None and ax.name != "3d":
        raise ValueError('surface_3d needs axes from figure.add_subplot(projection="3d").')
    axes = _style.axes_or_new(ax, "3d")
    axes.computed_zorder = False  # Or the surface would hide the paths that lie on it.
    mesh = {"edgecolor": "0.35", "linewidth": 0.2, "rcount": 40, "ccount": 40}
    axes.plot_surface(grid.x, grid.y, grid.loss, cmap=_SHADES, zorder=1, **mesh)
    _frame(axes, surface)
    axes.set_zlabel("loss")
    axes.xaxis.labelpad = axes.yaxis.labelpad = axes.zaxis.labelpad = 10
    axes.locator_params(nbins=5)
    axes.set_box_aspect(None, zoom=0.9)  # Leaves room for the label of the upright axis.
    return axes


def check_surface(surface: Any) -> ErrorSurface:
    if not isinstance(surface, ErrorSurface):
        raise TypeError(
            "The first argument must be bp.plot.ErrorSurface(loss, params, data), not a "
            f"{type(surface).__name__}."
        )
    return surface


def _levels(heights: np.ndarray) -> np.ndarray:
    low, high = np.nanmin(heights), np.nanmax(heights)
    span = high - low or max(1.0, abs(low))
    # Half of the bands lie below the median, however steep the walls are.
    middle = np.clip((np.nanmedian(heights) - low) / span, 1e-3, 0.25)
    edges = low + span * np.linspace(0, 1, _BANDS + 1) ** -np.log2(middle)
    return np.unique([*edges[:-1], max(edges[-1], high)])


def _frame(ax: Axes, surface: ErrorSurface) -> None:
    ax.set(xlim=surface.xlim, ylim=surface.ylim)
    _style.label_axes(ax, *surface.labels)
