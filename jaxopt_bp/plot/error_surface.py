"""A loss as a function of two of its parameters."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._checks import check_count
from jaxopt_bp._compile import Mixed
from jaxopt_bp._data import as_traced
from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.fit.job import prepare_data
from jaxopt_bp.fit.parameters import split_parameters
from jaxopt_bp.objectives.restricted import SetAside, restrict, unbind

type Choice = int | Callable[[PyTree], Any]

# Added to each index that a choosing function sees, so that arithmetic on one is noticed.
_TAG = math.pi / 10
_POINTS_AT_ONCE = 64


class _Entry(NamedTuple):
    """One number in a pytree: its flat index, the path and shape of its leaf, its place there."""

    flat: int
    path: tuple
    shape: tuple[int, ...]
    place: tuple[int, ...]

    @property
    def name(self) -> str:
        inside = str(list(self.place)) if self.place else ""
        return f"params{jax.tree_util.keystr(self.path)}{inside}"

    def leaf_in(self, tree: PyTree) -> Any:
        return dict(jax.tree.leaves_with_path(tree)).get(self.path)


class ErrorSurface:
    """The loss over two parameters of any pytree, with all others held where they are.

    Draw it with `contours`, `surface_3d`, `trajectories` or `animate`. It is evaluated once.

    Args:
      loss: As in `fit`.
      params: The point that the surface passes through.
      data: As in `fit`.
      x: The parameter along the first axis: a function that picks one number from `params`, such
        as `lambda p: p[0]["w"][0, 1]`, or its index among all the floating-point numbers there.
      y: The parameter along the second axis, likewise.
      xlim: The ends of the first axis. By default they lie to either side of the parameter, by
        its size or by 1, whichever is more.
      ylim: The ends of the second axis, likewise.
      labels: Names for the two axes; by default, the parameters' places in the pytree.
      args: As in `fit`.
      resolution: Grid points along each axis.

    Attributes:
      indices: The two parameters' indices among all the floating-point numbers in `params`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> params = {"b": jnp.array(1.0), "w": jnp.array([2.0, 3.0])}
      >>> loss = lambda p: p["b"] * jnp.sum(p["w"] ** 2)
      >>> surface = bp.plot.ErrorSurface(loss, params, x=lambda p: p["w"][1], y=lambda p: p["b"])
      >>> print(surface.labels, surface.heights([[1.0, 10.0]]))
      ("params['w'][1]", "params['b']") [50.]
    """

    def __init__(
        self,
        loss: Callable[..., jax.Array],
        params: PyTree,
        data: PyTree = None,
        *,
        x: Choice = 0,
        y: Choice = 1,
        xlim: tuple[float, float] | None = None,
        ylim: tuple[float, float] | None = None,
        labels: tuple[str, str] | None = None,
        args: PyTree = None,
        resolution: int = 101,
    ) -> None:
        check_count("resolution", resolution, 2)
        # As `fit` sees them, where a list of Python's numbers is parameters too.
        loss, data, args = unbind(loss, data, args)
        self._data, self._args = prepare_data(loss, data, "data"), as_traced(args)
        moving, set_aside, _ = split_parameters(params, True)
        self.params, structure = set_aside.complete(moving), set_aside.structure
        self._entries = _find("x", x, self.params), _find("y", y, self.params)
        self.indices = self._entries[0].flat, self._entries[1].flat
        if self.indices[0] == self.indices[1]:
            raise ValueError(f"x and y are both {self._entries[0].name}. Choose two parameters.")
        centre = self.point_of(self.params)
        self.xlim, self.ylim = _limits("xlim", xlim, centre[0]), _limits("ylim", ylim, centre[1])
        if labels is not None and (isinstance(labels, str) or len(labels) != 2):
            raise ValueError(f"labels must be two names, one for each axis, not {labels!r}.")
        self.labels = tuple(labels or (entry.name for entry in self._entries))
        self.resolution = resolution
        others = [None if is_inexact_array(x) else x for x in jax.tree.leaves(self.params)]
        self._loss, self._set_aside = loss, SetAside(Mixed(others), structure)

    def params_at(self, point: Any) -> PyTree:
        """The whole pytree, with the two parameters set to the two numbers of `point`."""

        def place(path: tuple, leaf: Any) -> Any:
            for entry, value in zip(self._entries, point, strict=True):
                if entry.path == path:
                    leaf = jnp.asarray(leaf)
                    leaf = leaf.at[entry.place].set(jnp.asarray(value, leaf.dtype))
            return leaf

        return jax.tree.map_with_path(place, self.params)

    def point_of(self, params: PyTree) -> np.ndarray:
        """The two parameters' values in `params`. Leading axes of its leaves come first."""
        columns = []
        for entry in self._entries:
            leaf = entry.leaf_in(params)
            if leaf is None or np.shape(leaf)[np.ndim(leaf) - len(entry.shape) :] != entry.shape:
                raise ValueError(f"These parameters have no {entry.name} like the surface's.")
            columns.append(np.asarray(leaf, float)[..., *entry.place])
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def heights(self, points: Any) -> np.ndarray:
        """The loss at each row (x, y) of `points`."""
        floating = lambda params: list(filter(is_inexact_array, jax.tree.leaves(params)))
        loss = restrict(self._loss, self._set_aside, floating(self.params), self._data, self._args)

        def height(point: jax.Array) -> jax.Array:
            value = loss(floating(self.params_at(point)), self._data, self._args)
            if jnp.shape(value) != ():
                raise TypeError(f"The loss must return one number, not shape {jnp.shape(value)}.")
            return value

        points = jnp.asarray(np.asarray(points, float))
        return np.asarray(jax.lax.map(height, points, batch_size=_POINTS_AT_ONCE), float)

    @functools.cached_property
    def grid(self) -> Grid:
        """The loss on a regular grid over the window."""
        x, y = np.meshgrid(*(np.linspace(*lim, self.resolution) for lim in (self.xlim, self.ylim)))
        z = self.heights(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
        if not np.isfinite(z).any():
            raise ValueError("The loss is not finite anywhere. Check the data, xlim and ylim.")
        return Grid(x, y, np.where(np.isfinite(z), z, np.nan))


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Three matrices as from `numpy.meshgrid`. `loss` is NaN where it is not finite."""

    x: np.ndarray
    y: np.ndarray
    loss: np.ndarray


def _find(axis: str, choice: Choice, params: PyTree) -> _Entry:
    starts, total = {}, 0
    leaves = {path: x for path, x in jax.tree.leaves_with_path(params) if is_inexact_array(x)}
    for path, leaf in leaves.items():
        starts[path], total = total, total + leaf.size

    def numbered(path: tuple, leaf: Any) -> Any:
        if path not in starts:
            return leaf
        return (starts[path] + _TAG + np.arange(leaf.size)).reshape(leaf.shape)

    index = choice
    if callable(choice):
        picked = np.asarray(choice(jax.tree.map_with_path(numbered, params)), float) - _TAG
        if picked.size != 1 or not np.allclose(picked, picked.round(), rtol=0, atol=1e-4):
            raise ValueError(
                f"{axis} must pick one floating-point parameter and leave it unchanged, as "
                f'lambda p: p["w"][0, 1] does. This one returns an array of shape {picked.shape}.'
            )
        index = round(picked.item())
    if not isinstance(index, numbers.Integral) or not -total <= int(index) < total:
        raise ValueError(
            f"{axis} must be a function that picks a parameter, or an index below {total}, the "
            f"number of parameters, not {choice!r}."
        )
    flat = int(index) % total
    path = next(path for path, start in starts.items() if flat < start + leaves[path].size)
    if jnp.iscomplexobj(leaves[path]):
        raise ValueError(f"{axis} picks a complex parameter, which does not fit on one axis.")
    place = np.unravel_index(flat - starts[path], leaves[path].shape)
    return _Entry(flat, path, leaves[path].shape, tuple(map(int, place)))


def _limits(name: str, given: Any, centre: float) -> tuple[float, float]:
    reach = max(1.0, abs(centre))
    ends = np.asarray((centre - reach, centre + reach) if given is None else given, float)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] >= ends[1]:
        raise ValueError(f"{name} must be two finite numbers, the lower first, not {ends}.")
    return float(ends[0]), float(ends[1])
