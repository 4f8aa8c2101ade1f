"""One golden-section search, trial by trial."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxopt_bp.linesearch.golden_section import golden_section_trials
from jaxopt_bp.plot import _style

_CURVE_POINTS = 200
# Trials nearer to each other than this share of the axis are too close to number.
_ROOM_FOR_A_NUMBER = 0.03


def line_search(
    function: Callable[[jax.Array], jax.Array],
    *,
    initial_step: float = 1.0,
    tolerance: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draws the search of `scale_by_golden_section`: its interval, and its trials in order.

    Args:
      function: The loss along the line, such as `lambda step: loss(x + step * direction)`.
      initial_step: The first trial.
      tolerance: The fraction of the located interval at which narrowing stops.
      ax: Where to draw; by default, on a new figure.

    Examples:
      >>> import jaxopt_bp as bp
      >>> ax = bp.plot.line_search(lambda step: (step - 2.5) ** 2)
      >>> ax.get_legend().get_texts()[0].get_text()
      'interval [1, 4]'
    """
    trials = golden_section_trials(function, initial_step=initial_step, tolerance=tolerance)
    steps, values, (low, high), best = (np.asarray(field, float) for field in trials)
    if not np.isfinite(values[0]):
        raise ValueError(f"The function is {values[0]} at step 0, so no search can begin.")
    # Locating the interval only doubles or halves; golden section begins at the first other ratio.
    doubles = np.isin(steps[2:] / steps[1:-1], (2, 0.5))
    located = 2 + int(np.cumprod(doubles).sum())

    axes = _style.axes_or_new(ax)
    blue, orange, green, black, *_, sky = _style.COLOURS
    span = axes.axvspan(low, high, color=sky, alpha=0.2, linewidth=0)
    _style.named(span, f"interval [{low:.3g}, {high:.3g}]")
    line = np.linspace(0, 1.05 * steps.max(), _CURVE_POINTS)
    axes.plot(line, jax.lax.map(function, jnp.asarray(line)), color=black, linewidth=1)
    star = {"marker": "*", "color": green, "markersize": 16, "markeredgecolor": black}
    for name, chosen, style in [
        ("locating the interval", slice(located), {"marker": "s", "color": blue}),
        ("golden section", slice(located, None), {"marker": "o", "color": orange}),
        (f"step taken, {best:.4g}", [np.argmax(steps == best)], star),
    ]:
        _style.named(axes.plot(steps[chosen], values[chosen], linestyle="none", **style)[0], name)
    _number(axes, steps, values)
    axes.margins(y=0.1)
    _style.label_axes(axes, "step length", "loss")
    _style.legend(axes)
    return axes


def _number(ax: Axes, steps: np.ndarray, values: np.ndarray) -> None:
    room = _ROOM_FOR_A_NUMBER * steps.max()
    for order, (step, value) in enumerate(zip(steps, values, strict=True)):
        if order and np.isfinite(value) and np.abs(steps[:order] - step).min() > room:
            above = {"xytext": (0, 10), "textcoords": "offset points", "ha": "center"}
            ax.annotate(str(order), (step, value), **above)
