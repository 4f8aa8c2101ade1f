"""Pictures of losses and of the optimizers that descend them. Needs Matplotlib.

Each function draws on `ax=`, or on a new figure, and returns the axes. Where one takes `runs`,
that is a result of `fit`, a dict of results by name, or a `Comparison`.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "jaxopt_bp.plot needs Matplotlib. Run `pip install matplotlib`, or install this package "
        "with its `plot` extra.",
        name="matplotlib",
    )

from jaxopt_bp.plot.curves import damping, learning_rate, loss, metric
from jaxopt_bp.plot.error_surface import ErrorSurface
from jaxopt_bp.plot.fitted import fitted_curve
from jaxopt_bp.plot.paths import Animation, animate, trajectories
from jaxopt_bp.plot.relief import contours, surface_3d
from jaxopt_bp.plot.search import line_search

__all__ = [
    "Animation",
    "ErrorSurface",
    "animate",
    "contours",
    "damping",
    "fitted_curve",
    "learning_rate",
    "line_search",
    "loss",
    "metric",
    "surface_3d",
    "trajectories",
]
