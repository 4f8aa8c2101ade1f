"""Per-column scaling of inputs and targets."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp.models._inputs import Array, as_floats, check_finite


class Scaling(NamedTuple):
    """The map x -> (x - center) / scale for each column, and its inverse. It is a pytree.

    A scaling of NumPy or pandas data works in NumPy on such data, so a column with a large offset
    (a timestamp) is centred before JAX rounds it to 32 bits.

    Attributes:
        center: The value in each column that maps to 0.
        scale: The change in each column that maps to 1.
    """

    center: Array
    scale: Array

    def apply(self, x: Any) -> Array:
        """Scales one example or a batch."""
        return (self._columns(x) - self.center) / self.scale

    def invert(self, y: Any) -> Array:
        """Maps scaled values, such as a network's outputs, back to the original units."""
        return self._columns(y) * self.scale + self.center

    def _columns(self, values: Any) -> Array:
        array, columns = as_floats("The data", values), np.shape(self.center)
        if columns and (array.shape or (1,))[-len(columns) :] != columns:
            raise ValueError(
                f"This scaling was made for examples of shape {columns}, "
                f"but the data has shape {array.shape}."
            )
        return array


def min_max_scaling(data: Any) -> Scaling:
    """The scaling that takes each column of `data` to [-1, 1], as MATLAB's `mapminmax` does.

    The rule is y = 2(x - min)/(max - min) - 1. A constant column is only shifted, to 0.

    Args:
        data: Examples along the first axis. A vector is one column.

    Examples:
        >>> from jaxopt_bp.models import min_max_scaling
        >>> scaling = min_max_scaling([[0, 10], [4, 30]])
        >>> scaling.apply([1, 40]).tolist()
        [-0.5, 2.0]
        >>> scaling.invert([-0.5, 2.0]).tolist()
        [1.0, 40.0]
    """
    data = _examples(data)
    half_low, half_high = data.min(axis=0) / 2, data.max(axis=0) / 2  # Halved against overflow.
    return Scaling(half_high + half_low, _one_where(half_high == half_low, half_high - half_low))


def standard_scaling(data: Any) -> Scaling:
    """The scaling that gives each column of `data` mean 0 and standard deviation 1.

    A constant column is only shifted, to 0.

    Args:
        data: Examples along the first axis. A vector is one column.

    Examples:
        >>> from jaxopt_bp.models import standard_scaling
        >>> standard_scaling([1, 5]).apply([1, 3, 7]).tolist()
        [-1.0, 0.0, 2.0]
    """
    data = _examples(data)
    # Measured from the first row, a constant column is exactly 0, with no rounding left to magnify.
    offsets = data - data[0]
    deviation = offsets.std(axis=0)
    return Scaling(data[0] + offsets.mean(axis=0), _one_where(deviation == 0, deviation))


def _examples(data: Any) -> Array:
    array = as_floats("data", data)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"data must hold at least one row, but has shape {array.shape}.")
    check_finite("data", array)
    return array


def _one_where(constant: Array, scale: Array) -> Array:
    return (jnp if isinstance(scale, jax.Array) else np).where(constant, 1, scale)
