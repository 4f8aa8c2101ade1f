"""The paths of optimizers across an error surface, still or moving."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxopt_bp._checks import check_count, check_range
from jaxopt_bp._trees import is_array
from jaxopt_bp.fit import FitResult
from jaxopt_bp.plot import _style
from jaxopt_bp.plot._runs import Runs, by_name, count_points
from jaxopt_bp.plot.error_surface import ErrorSurface
from jaxopt_bp.plot.relief import check_surface, contours

type Paths = Runs | Mapping[str, Any] | np.ndarray

_MOST_MARKED_STEPS = 60


class _Track(NamedTuple):
    """A path's points, the line through them, and the marker at its head."""

    points: np.ndarray
    line: Any
    head: Any

    def show_until(self, step: int) -> None:
        shown = self.points[: step + 1].T
        for artist, columns in ((self.line, shown), (self.head, shown[:, -1:])):
            (artist.set_data if len(columns) == 2 else artist.set_data_3d)(*columns)
        self.line.set_markevery(_marked_steps(len(self.points), step))


class Animation(FuncAnimation):
    """A Matplotlib animation that plays in Jupyter. `save("paths.gif")` writes it to a file.

    Attributes:
      ax: The axes that it draws on.
    """

    def __init__(self, ax: Axes, *args: Any, **kwargs: Any) -> None:
        self.ax = ax
        super().__init__(self._figure(), *args, **kwargs)

    def _figure(self) -> Figure:
        return self.ax.figure.figure  # The root, also from a subfigure.

    def _repr_html_(self) -> str:
        page = self.to_jshtml(default_mode="once")
        plt.close(self._figure())  # Or a notebook would show a still copy as well.
        return page


def trajectories(surface: ErrorSurface, runs: Paths, *, ax: Axes | None = None) -> Axes:
    """Draws each run's path, from a white dot at its start to a large marker at its end.

    A run that moved other parameters too appears as its shadow on the surface. The window stays
    that of the surface, so a path may leave it.

    Args:
      surface: Says which two parameters to follow.
      runs: A result of `fit` or `compare` with `record_params=True`, an array with a row (x, y)
        for each step, or a dict of results or arrays by name. A run's parameters are either like
        the surface's, or the vector (x, y) alone.
      ax: Axes from `contours` or `surface_3d`. Empty or new ones get the contours first.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss, start = lambda w: w[0] ** 2 + 9 * w[1] ** 2, jnp.ones(2)
      >>> result = bp.fit(loss, start, optimizer=bp.momentum(0.1), record_params=True)
      >>> surface = bp.plot.ErrorSurface(loss, jnp.zeros(2), xlim=(-2, 2), ylim=(-2, 2))
      >>> print(bp.plot.trajectories(surface, result).lines[0].get_xydata()[0])
      [1. 1.]
    """
    return _draw(surface, runs, ax)[0]


def animate(
    surface: ErrorSurface,
    runs: Paths,
    *,
    frames: int = 40,
    seconds: float = 6.0,
    ax: Axes | None = None,
) -> Animation:
    """Plays `trajectories` step by step. As the last line of a notebook's cell, it shows there.

    All runs advance together. If there are more steps than frames, the film begins with single
    steps and speeds up, so that a run of ten steps can be followed beside one of thousands.

    Args:
      surface: As in `trajectories`.
      runs: As in `trajectories`.
      frames: The most pictures.
      seconds: How long it plays.
      ax: As in `trajectories`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> surface = bp.plot.ErrorSurface(lambda w: w @ w, jnp.zeros(2))
      >>> film = bp.plot.animate(surface, [[0.8, 0.8], [0.4, 0.2], [0.0, 0.0]])
      >>> film.to_jshtml().count("data:image/png")
      3
    """
    check_count("frames", frames, 2)
    check_range("seconds", seconds, 0)
    axes, tracks = _draw(surface, runs, ax)
    last = max(len(track.points) for track in tracks) - 1
    count = min(frames, last + 1)
    steps = np.arange(count) + np.geomspace(1, last - count + 2, count).round().astype(int) - 1

    def show(step: int) -> list:
        for track in tracks:
            track.show_until(step)
        axes.set_title(f"step {step:,}", loc="right", fontsize="medium")
        return []

    # Laying the figure out once keeps it from trembling, and halves the time of a frame.
    show(last)
    if ax is None:
        axes.figure.figure.draw_without_rendering()
        axes.figure.figure.set_layout_engine("none")
    return Animation(axes, show, steps.tolist(), interval=1000 * seconds / count, repeat=False)


def _draw(surface: ErrorSurface, runs: Paths, given: Axes | None) -> tuple[Axes, list[_Track]]:
    paths = {name: _points(check_surface(surface), run) for name, run in by_name(runs).items()}
    ax = _style.axes_or_new(given)
    if ax.name == "3d":
        paths = {name: _lifted(surface, points) for name, points in paths.items()}
    elif not ax.has_data():
        contours(surface, ax=ax)
    ax.autoscale(False)
    tracks, taken = [], _style.count_named(ax)
    # Each path is thinner than the one under it, so that those that coincide all show.
    widths = np.linspace(1.2, min(4.5, 0.6 + 0.7 * len(paths)), len(paths))[::-1]
    for index, ((name, points), width) in enumerate(zip(paths.items(), widths, strict=True)):
        style = _style.run_style(taken + index) | {"linewidth": width, "markersize": 3.5 + width}
        (line,) = ax.plot(*points.T, **style, zorder=3)
        ends = {"markeredgecolor": "black", "linestyle": "none", "zorder": 4}
        (head,) = ax.plot(*points[-1:].T, **style | ends | {"markersize": 6 + 2 * width})
        ax.plot(*points[:1].T, marker="o", color="white", **ends)
        if name is not None:
            _style.named(line, name)
        tracks.append(_Track(points, line, head))
        tracks[-1].show_until(len(points))
    _style.legend(ax, below=True)
    return ax, tracks


def _marked_steps(count: int, until: int) -> list[int]:
    """Every step of a short path, and evenly chosen ones of a long path."""
    stride = 1 if count <= _MOST_MARKED_STEPS else 3 * count // _MOST_MARKED_STEPS
    return list(range(0, min(count, until + 1), stride))


def _points(surface: ErrorSurface, run: Any) -> np.ndarray:
    if not isinstance(run, FitResult):
        points = np.asarray(run, float)
        if points.ndim != 2 or points.shape[1] != 2 or not len(points):
            raise ValueError(f"A path needs a row (x, y) for each step, not shape {points.shape}.")
        return points
    count, recorded = count_points(run), run.history.params
    if recorded is None:
        raise ValueError("This run has no path. Call fit or compare with record_params=True.")
    is_pair = lambda params: is_array(params) and params.shape == (2,)
    if is_pair(run.params) and not is_pair(surface.params):
        return np.asarray(recorded, float)[:count]
    # A leaf that was not trained has no history, and stays where it is.
    fill = lambda column, leaf: leaf if column is None else np.asarray(column)[:count]
    whole = jax.tree.map(fill, recorded, run.params, is_leaf=lambda node: node is None)
    return np.broadcast_to(surface.point_of(whole), (count, 2))


def _lifted(surface: ErrorSurface, points: np.ndarray) -> np.ndarray:
    """Adds the height. Axes in three dimensions do not clip, so points outside are left out."""
    low, high = np.transpose([surface.xlim, surface.ylim])
    inside = ((low <= points) & (points <= high)).all(axis=1, keepdims=True)
    return np.where(inside, np.column_stack([points, surface.heights(points)]), np.nan)
