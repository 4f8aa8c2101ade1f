"""A run's loss, metrics, damping and learning rate, against its steps or seconds."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxopt_bp._checks import check_choice
from jaxopt_bp.comparison import Comparison
from jaxopt_bp.plot import _style
from jaxopt_bp.plot._runs import Runs, by_name, count_points


class _Curve(NamedTuple):
    name: Any
    position: int
    steps: np.ndarray
    values: np.ndarray
    is_validation: bool = False


def loss(runs: Runs, *, against: str = "steps", ax: Axes | None = None) -> Axes:
    """Draws the loss of each run, and its validation loss, dashed, if it has one.

    The loss axis is logarithmic unless a loss is negative. The other axis is logarithmic when
    the runs differ in length by more than a factor of ten. `ax.set_xscale` overrides that.

    Args:
      runs: A result of `fit`, a dict of them by name, or a `Comparison`.
      against: "steps", or for a `Comparison` "seconds", which leave out compilation.
      ax: Where to draw; by default, on a new figure.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> result = bp.fit(jnp.square, 1.0, optimizer=bp.steepest_descent(0.25), max_steps=2)
      >>> print(bp.plot.loss(result).lines[0].get_ydata())
      [1.     0.25   0.0625]
    """
    validation = [x._replace(is_validation=True) for x in _from_history(runs, "validation")]
    curves = sorted(_from_history(runs, "loss") + validation, key=lambda curve: curve.position)
    return _draw(runs, curves, "loss", against, ax)


def damping(runs: Runs, *, against: str = "steps", ax: Axes | None = None) -> Axes:
    """Draws the damping of each run that has one, such as Levenberg-Marquardt's μ.

    The arguments are those of `loss`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> result = bp.fit(bp.squared_error(lambda x: x**2 - 2), jnp.ones(1))
      >>> bp.plot.damping(result).get_ylabel()
      'damping'
    """
    curves = _from_history(runs, "damping")
    if not curves:
        raise ValueError("No run has a damping, as bp.levenberg_marquardt() does.")
    return _draw(runs, curves, "damping", against, ax)


def learning_rate(runs: Runs, *, against: str = "steps", ax: Axes | None = None) -> Axes:
    """Draws the learning rate, or the line search's step length, of each run that reports one.

    The arguments are those of `loss`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> result = bp.fit(jnp.square, 1.0, optimizer=bp.variable_learning_rate(0.1), max_steps=9)
      >>> bp.plot.learning_rate(result).get_ylabel()
      'learning rate'
    """
    curves = _from_history(runs, "learning_rate")
    if not curves:
        raise ValueError(
            "No run reports a learning rate. To record a fixed or scheduled one, build the "
            "optimizer as optax.inject_hyperparams(optax.adam)(learning_rate=...)."
        )
    return _draw(runs, curves, "learning rate", against, ax)


def metric(runs: Comparison, name: str, *, against: str = "steps", ax: Axes | None = None) -> Axes:
    """Draws one of the `metrics` of `compare`, which it records at each reading of its clock.

    Args:
      runs: A `Comparison`.
      name: The metric's key.
      against: As in `loss`.
      ax: As in `loss`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> optimizers, metrics = {"momentum": bp.momentum(0.1)}, {"distance": abs}
      >>> race = bp.compare(jnp.square, 1.0, None, optimizers, metrics=metrics, max_steps=9)
      >>> bp.plot.metric(race, "distance", against="seconds").get_ylabel()
      'distance'
    """
    if not isinstance(runs, Comparison) or not any(runs.metrics.values()):
        raise ValueError("Metrics are recorded by bp.compare(..., metrics={name: function}).")
    recorded = list(next(iter(runs.metrics.values())))
    if name not in recorded:
        raise ValueError(f"There is no metric {name!r}, only {recorded}.")
    curves = [
        _Curve(run, position, timing.steps, timing.metrics[name])
        for position, (run, timing) in enumerate(runs.timings.items())
    ]
    return _draw(runs, curves, name, against, ax)


def _from_history(runs: Runs, field: str) -> list[_Curve]:
    curves = []
    for position, (name, result) in enumerate(by_name(runs).items()):
        count = count_points(result)
        if (column := getattr(result.history, field)) is not None:
            curves.append(_Curve(name, position, np.arange(count), np.asarray(column)[:count]))
    return curves


def _draw(runs: Runs, curves: list[_Curve], title: str, against: str, given: Axes | None) -> Axes:
    check_choice("against", against, ("steps", "seconds"))
    places = [curve.steps for curve in curves]
    if against == "seconds":
        if not isinstance(runs, Comparison):
            raise ValueError("fit keeps no clock. For seconds, plot the result of bp.compare.")
        places = [runs.timings[curve.name].seconds_at(curve.steps) for curve in curves]
    ax = _style.axes_or_new(given)
    taken = _style.count_named(ax)
    for x, curve in zip(places, curves, strict=True):
        style = _style.run_style(taken + curve.position)
        if curve.is_validation:
            style |= {"linestyle": "--", "markerfacecolor": "white"}
        (line,) = ax.plot(x, curve.values, markevery=(0.02 * curve.position, 0.15), **style)
        if curve.is_validation:
            _style.named(line, "validation" if curve.name is None else f"{curve.name}, validation")
        elif curve.name is not None or len(curves) > 1:
            _style.named(line, "training" if curve.name is None else curve.name)
    _choose_scales(ax, against)
    _style.label_axes(ax, against, title)
    ax.grid(alpha=0.3)
    _style.legend(ax)
    return ax


def _choose_scales(ax: Axes, against: str) -> None:
    values = np.concatenate([line.get_ydata() for line in ax.lines])
    values = values[np.isfinite(values)]
    if (values > 0).any() and not (values < 0).any():
        # A run that blows up would squeeze all others into a line.
        starts = np.array([np.asarray(line.get_ydata())[0] for line in ax.lines])
        if 0 < (start := starts[np.isfinite(starts)].max(initial=0)) < values.max() / 1e6:
            ax.set_ylim(values[values > 0].min() / 2, start * 1e6)
        ax.set_yscale("log", nonpositive="mask")
    else:
        ax.set_yscale("linear")
    ends = [end for line in ax.lines if (end := np.asarray(line.get_xdata()).max()) > 0]
    is_spread = bool(ends) and max(ends) > 10 * min(ends)
    if is_spread and against == "seconds":
        ax.set_xscale("log", nonpositive="mask")
    elif is_spread:
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)  # Keeps step 0 in the picture.
        ax.set_xlim(0, 1.3 * max(ends))
    elif against == "steps":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
