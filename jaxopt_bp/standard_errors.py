"""Standard errors of fitted parameters, and of anything predicted from them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._compile import Mixed, Traced, arrays_only, full_precision, jit_arrays
from jaxopt_bp._data import as_traced, count_rows
from jaxopt_bp._derivatives import find_modes, jacobian
from jaxopt_bp._placement import on_device_of
from jaxopt_bp._trees import PyTree, entry_name, is_inexact_array, is_known, is_tracer, ravel_real
from jaxopt_bp.curvature import bind
from jaxopt_bp.curvature.covariance import Covariance, Estimate, estimate_covariance
from jaxopt_bp.curvature.sharding import Devices, on_devices
from jaxopt_bp.fit.job import prepare_data
from jaxopt_bp.fit.parameters import split_parameters
from jaxopt_bp.fit.result import FitResult
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import (
    Restricted,
    SetAside,
    find_objective,
    restrict,
    tracing,
    unbind,
)
from jaxopt_bp.objectives.samplers import first_draw

# A larger leaf, or a matrix among so many parameters, gets one line of a table.
_LONGEST_LISTED, _MANY = 32, 64
_LEAST_FREEDOM = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Uncertainty:
    """What `uncertainty` found, a pytree. Under `vmap` every array gains a leading axis.

    Attributes:
      noise: The s by which all errors are scaled: the standard deviation of a weighted residual.
      degrees_of_freedom: The measured residuals, or a likelihood's examples, less the parameters
        that they determine.
    """

    noise: jax.Array
    degrees_of_freedom: jax.Array
    _params: PyTree
    _set_aside: SetAside
    _errors: Mixed
    _covariance: Covariance
    _flat_errors: jax.Array
    _is_free: jax.Array

    @property
    def params(self) -> PyTree:
        """The parameters that the errors belong to."""
        return self._set_aside.complete(self._params)

    @property
    def standard_errors(self) -> PyTree:
        """Shaped like `params`: 0 where one is held, and infinite where it is undetermined."""
        return self._errors.tree

    @property
    def names(self) -> list[str]:
        """The trained numbers, leaf after leaf, which is the order of the two matrices."""
        return [name for leaf in self._names() for name in leaf[1]]

    @property
    def covariance(self) -> jax.Array:
        """An undetermined parameter has an infinite variance, and NaN beside it."""
        return self._each(_matrices, self._covariance, self._flat_errors)[0]

    @property
    def correlation(self) -> jax.Array:
        """The covariance over the products of the standard errors."""
        return self._each(_matrices, self._covariance, self._flat_errors)[1]

    @property
    def undetermined(self) -> list[str]:
        """The parameters that the data do not determine, in any of the fits of a `vmap`."""
        if is_tracer(self._flat_errors):
            raise TypeError(
                "Names are not known under jit or vmap. Use jnp.isinf(standard_errors)."
            )
        errors = np.asarray(self._flat_errors)
        flags = np.isinf(errors).reshape(-1, errors.shape[-1]).any(0)
        return [name for name, places in self._lines() if flags[places].any()]

    def propagate(self, function: Callable[[PyTree], PyTree]) -> PyTree:
        """The standard error of each number in `function(params)`, such as a fitted curve.

        That leaves out the noise of a new measurement. It is finite wherever the data determine
        the number, even if they do not determine the parameters.
        """

        def one(params: PyTree, set_aside: SetAside, covariance: Covariance) -> PyTree:
            with full_precision():
                traced = Traced(lambda params: function(set_aside.complete(params)), params)
            return _propagate(traced, params, covariance)

        return self._each(one, self._params, self._set_aside, self._covariance)

    def __repr__(self) -> str:
        if not (isinstance(self.noise, jax.Array) and is_known(self.noise)) or self.noise.ndim:
            return f"Uncertainty(standard_errors={self.standard_errors!r})"
        leaves = map(np.asarray, jax.tree.leaves(self._params))
        parts = [part for x in leaves for part in ([x.real, x.imag] if np.iscomplexobj(x) else [x])]
        values = np.concatenate([part.ravel() for part in parts]).astype(float)
        errors, is_free = np.asarray(self._flat_errors), np.asarray(self._is_free)
        rows = []
        for name, places in self._lines():
            if len(places) == 1:
                rows.append(estimate_row(name, *(x[places[0]] for x in (values, errors, is_free))))
            else:
                count = np.sum(np.isinf(errors[places]))
                rows.append((name, f"{len(places):,} numbers", f"{count:,} undetermined"))
        freedom = f"{float(self.degrees_of_freedom):.4g} degrees of freedom"
        return f"{estimates_table(rows)}\nnoise {float(self.noise):.4g}, {freedom}"

    def _each(self, function: Callable, *arguments: PyTree) -> Any:
        for _ in range(self.noise.ndim):
            function = jax.vmap(function)
        return function(*arguments)

    def _names(self) -> list[tuple[str, list[str], int]]:
        """For each leaf its name, those of its numbers, and its rank."""
        found = []
        for path, leaf in jax.tree.leaves_with_path(self._params):
            shape = leaf.shape[self.noise.ndim :]
            parts = [".real", ".imag"] if jnp.iscomplexobj(leaf) else [""]
            names = [entry_name(path, i) + part for part in parts for i in np.ndindex(shape)]
            found.append((entry_name(path), names, len(shape)))
        return found

    def _lines(self) -> list[tuple[str, list[int]]]:
        """The name and the coordinates of each line of a table."""
        lines, start, total = [], 0, self._flat_errors.shape[-1]
        for name, names, rank in self._names():
            places = list(range(start, start := start + len(names)))
            is_long = len(names) > _LONGEST_LISTED or (
                total > _MANY and len(names) > 4 * (rank < 2)
            )
            lines += (
                [(name, places)]
                if is_long
                else [(n, [i]) for n, i in zip(names, places, strict=True)]
            )
        return lines


def uncertainty(
    loss: Objective,
    params: PyTree,
    data: PyTree = None,
    args: PyTree = None,
    *,
    absolute: bool = False,
    measured: Any = None,
    trainable: PyTree = None,
    bounds: Any = None,
) -> Uncertainty:
    """The standard errors of fitted `params`, from the linear model of `loss` there.

    The covariance is s²G⁻¹, where G is JᵀJ of all groups plus the weight decay. The noise s² is
    the measured groups' loss over their degrees of freedom: their residuals less tr(G⁻¹A), for
    their own JᵀJ = A. A robust loss has its reweighted J. `cross_entropy` and `convex_loss`
    are taken for negative log-likelihoods, whose covariance is (JᵀHJ)⁻¹ with H as it is, even if
    indefinite. It works under `jit` and `vmap`, where what would be an error gives NaN.

    Args:
      loss: The objective that was fitted.
      params: Its minimum, such as `result.params`.
      data: As in `fit`. A sampler is drawn once.
      args: As in `fit`.
      absolute: The residuals have been divided by their known errors, so that s is 1.
      measured: The names of the groups that are measurements, as against an equation or a
        penalty. By default all.
      trainable: As in `fit`. What is held counts as known.
      bounds: As in `fit`. So does a parameter that a bound holds.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = bp.squared_error(lambda p, row: p[0] + p[1] * row[0] - row[1])
      >>> data = ([0, 1, 2, 3], [1, 2, 4, 5])
      >>> found = bp.uncertainty(loss, bp.fit(loss, jnp.ones(2), data).params, data)
      >>> at_middle = found.propagate(lambda p: p[0] + 1.5 * p[1])
      >>> print(f"{found.standard_errors[1]:.3f} {at_middle:.3f}")
      0.141 0.158
    """
    if isinstance(params, FitResult):
        raise TypeError("uncertainty takes the fitted parameters: pass result.params.")
    objective, data, args = unbind(loss, data, args)
    if not isinstance(objective, Objective):
        raise TypeError(
            "uncertainty needs the residuals, which a plain function hides. Pass the objective "
            "that bp.squared_error makes of them, or for a likelihood bp.convex_loss."
        )
    chosen = _measured_groups(objective, measured)
    data = prepare_data(objective, first_draw(data, params, objective.has_groups), "data")
    args = as_traced(args)
    moving, set_aside, box = split_parameters(
        params, trainable, tracing(objective, data, args), bounds
    )
    restricted = restrict(objective, set_aside, moving, data, args, box=box)
    inputs = arrays_only(data), arrays_only(args)
    with on_device_of((moving, inputs)):
        found, is_finite = _estimate(restricted, moving, *inputs, chosen, bool(absolute))
    if is_known(is_finite):
        _check(found, is_finite, absolute or objective.criterion.is_likelihood)
    blank = lambda leaf: np.zeros_like(leaf) if is_known(leaf) else jnp.zeros_like(leaf)
    others = [blank(x) if is_inexact_array(x) else x for x in set_aside.leaves.tree]
    errors = SetAside(Mixed(others), set_aside.structure).complete(found.standard_errors)
    return dataclasses.replace(found, _set_aside=set_aside, _errors=Mixed(errors))


def estimate_row(name: str, value: float, error: float, is_free: bool) -> tuple[str, str, str]:
    """The value has two more digits than its error leaves, and six at least."""
    is_plain = 0 < error < np.inf and 0 < abs(value) < np.inf
    digits = int(np.clip(np.log10(abs(value)) - np.log10(error) + 3, 6, 15)) if is_plain else 6
    text = "undetermined" if np.isinf(error) else f"{error:.3g}"
    return name, f"{value:.{digits}g}", text if is_free else "held"


def estimates_table(rows: list[tuple[str, str, str]]) -> str:
    rows = [("parameter", "value", "standard error"), *rows]
    first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(f"{a:<{first}}  {b:>{second}}  {c:>{third}}" for a, b, c in rows)


def _measured_groups(objective: Objective, measured: Any) -> tuple[bool, ...]:
    if measured is None:
        return (True,) * len(objective.groups)
    chosen = objective.choose(measured, "measured")
    if not any(chosen):
        raise ValueError("measured names no group. Name those that hold measurements.")
    return chosen


@functools.partial(jit_arrays, is_hasty=lambda *_: True)
def _estimate(
    loss: Restricted, params: PyTree, data: PyTree, args: PyTree, chosen: tuple, absolute: bool
) -> tuple[Uncertainty, jax.Array]:
    objective = find_objective("uncertainty", loss)[0]

    def run(params: PyTree, data: PyTree, shared: Any, devices: Devices) -> Estimate:
        loss, args = shared
        whole, complete = find_objective("uncertainty", loss)
        problem = lambda each: bind(each, params, data, args, complete, devices, box=loss.box)
        weights = tuple(w * is_in for w, is_in in zip(whole.weights, chosen, strict=True))
        own = None if all(chosen) else problem(dataclasses.replace(whole, weights=weights))
        return estimate_covariance(problem(whole), own)

    loss = loss.changed(repairs=objective.expects_repairs(params, data))
    found = on_devices(run, objective, params, data, (loss, args))
    rows, outputs = _count_measurements(objective, data, chosen)
    counts = (
        jnp.where(w > 0, float(n * k), 0)
        for w, n, k in zip(objective.weights, rows, outputs, strict=True)
    )
    freedom = sum(counts).astype(found.effective.dtype) - found.effective  # pyright: ignore
    if absolute or objective.criterion.is_likelihood:
        noise = jnp.full_like(freedom, _known_noise(objective, rows, chosen))
    else:
        noise = jnp.where(freedom > _LEAST_FREEDOM, found.misfit / jnp.sqrt(freedom), jnp.nan)
    noise = jnp.where(found.is_finite, noise, jnp.nan)
    # G is the curvature of half the loss, which is right for χ², twice a likelihood's.
    scale = noise * found.covariance.scale / (2**0.5 if objective.criterion.is_likelihood else 1)
    covariance = found.covariance._replace(scale=scale)
    errors = covariance.errors()
    shaped = Mixed(ravel_real(params)[1](errors))
    fields: Any = noise, freedom, params, None, shaped, covariance, errors, found.is_free
    return Uncertainty(*fields), found.is_finite


def _count_measurements(objective: Objective, data: PyTree, chosen: tuple) -> tuple[list, list]:
    """For each group its rows, or 0 unless it is `chosen`, and the real residuals in a row."""
    entries = zip(objective.groups, objective.split(data), chosen, strict=True)
    rows = [
        is_in * (count_rows(part) if group.per_example and part is not None else 1)
        for group, part, is_in in entries
    ]
    sizes = (traced.output_types[0].size for traced in objective.output_traces)
    return rows, [*map(objective.criterion.num_terms, sizes)]


def _known_noise(objective: Objective, rows: list[int], chosen: tuple) -> float:
    """1, but for the factor by which a mean differs from a sum."""
    if objective.reduction == "sum":
        return 1.0
    terms = (objective.criterion.num_terms(t.output_types[1].tree) for t in objective.output_traces)
    sizes = {count * each for count, each in zip(rows, terms, strict=True) if count}
    if len(sizes) > 1:
        raise ValueError(
            "With reduction='mean', groups of unequal size are not weighted by their known errors. "
            "Fit with reduction='sum'."
        )
    return sizes.pop() ** -0.5


def _check(found: Uncertainty, is_finite: jax.Array, knows_noise: bool) -> None:
    if not np.asarray(is_finite):
        raise ValueError(
            "The residuals or their derivatives are not finite at params. "
            "fit(loss, params, data).message says where."
        )
    if not (knows_noise or np.asarray(found.degrees_of_freedom) > _LEAST_FREEDOM):
        raise ValueError(
            "No degrees of freedom are left to estimate the noise from: the parameters can fit "
            "every measurement. Divide the residuals by known errors, and pass absolute=True."
        )


@jit_arrays
def _matrices(covariance: Covariance, errors: jax.Array) -> tuple[jax.Array, jax.Array]:
    is_known_pair = jnp.isfinite(errors)[:, None] & jnp.isfinite(errors)[None]
    on_diagonal = jnp.eye(len(errors), dtype=bool)
    correlation = jnp.where(is_known_pair | on_diagonal, covariance.correlation(), jnp.nan)
    return correlation * errors[:, None] * errors[None], correlation


@jit_arrays
def _propagate(function: Traced, params: PyTree, covariance: Covariance) -> PyTree:
    point, unravel = ravel_real(params)
    values, shaped = ravel_real(function(params))
    flat = lambda point: ravel_real(function(unravel(point)))[0]
    repairs = len(point) <= _MANY
    modes = find_modes(flat, point)
    slopes, _ = jacobian(lambda point: (flat(point), None), point, len(values), modes, repairs)
    return shaped(covariance.errors(slopes.astype(point.dtype)))
