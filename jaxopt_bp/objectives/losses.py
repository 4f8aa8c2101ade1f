"""The public objectives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
import numpy as np

from jaxopt_bp._checks import check_choice, check_range
from jaxopt_bp._trees import PyTree
from jaxopt_bp.objectives.convex import Convex
from jaxopt_bp.objectives.criteria import ROBUST_KINDS, Criterion, CrossEntropy, Robust, Squares
from jaxopt_bp.objectives.group import Group
from jaxopt_bp.objectives.objective import Objective

_MOST_GROUPS = 256

type Functions = Callable[..., PyTree] | Mapping[str, Callable[..., PyTree]]


def squared_error(
    residual: Functions,
    *,
    weights: Mapping[str, Any] | None = None,
    reduction: str = "sum",
    weight_decay: PyTree = 0.0,
    per_example: bool | Mapping[str, bool] = True,
) -> Objective:
    """The sum of squared residuals: Σ‖r‖² + weight_decay·‖params‖².

    The result is called as `loss(params, data=None, args=None)`. `data` is a pytree whose leaves
    share a leading axis of examples. `args` is a traced pytree that all examples share.

    Args:
      residual: `residual(params, example)` returns an array or a pytree of arrays for ONE
        example. Without data it is called as `residual(params)`. If `args` is given, it comes
        last. A dict of such functions makes groups; `data` is then a dict with the same keys,
        with None for a group that has no rows, such as a penalty ‖h(params)‖².
      weights: A factor on the loss of each group named; the others have 1.
      reduction: "sum", or "mean" to divide each group by its number of residuals.
      weight_decay: A number, or a pytree prefix of the parameters with a number per subtree.
      per_example: False hands all of `data` to one call, for residuals that couple rows. Their
        Jacobian costs much more. A dict sets this by group.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> def residual(params, example):
      ...     x, y = example
      ...     return params["slope"] * x - y
      >>> loss = bp.squared_error(residual)
      >>> float(loss({"slope": jnp.array(2.0)}, ([1.0, 2.0], [1.0, 2.0])))
      5.0
    """
    return _objective(Squares(), residual, weights, reduction, weight_decay, per_example)


def robust_error(
    residual: Functions,
    kind: str = "huber",
    scale: Any = 1.0,
    *,
    weights: Mapping[str, Any] | None = None,
    reduction: str = "sum",
    weight_decay: PyTree = 0.0,
    per_example: bool | Mapping[str, bool] = True,
) -> Objective:
    """A loss that outliers do not dominate: Σ scale²·rho((r / scale)²) over all residuals r.

    This is twice the cost of `scipy.optimize.least_squares(loss=kind, f_scale=scale)`, so it
    equals `squared_error` for small residuals. The other arguments are those of `squared_error`.

    Args:
      residual: As in `squared_error`.
      kind: "huber" (rho = t up to 1, then 2√t - 1), "soft_l1" (2√(1 + t) - 2) or "cauchy"
        (log(1 + t)).
      scale: The size of residual at which outliers begin.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = bp.robust_error(lambda centre, y: centre - y)
      >>> float(loss(jnp.array(0.0), [0.5, 10.0]))
      19.25
    """
    check_choice("kind", kind, ROBUST_KINDS)
    if np.ndim(scale):
        raise ValueError("scale is one number. For one per output, divide the residuals by them.")
    if not isinstance(scale, jax.core.Tracer):
        check_range("scale", np.asarray(scale).item(), 0)
        scale = np.float64(scale)
    return _objective(
        Robust(scale, kind=kind), residual, weights, reduction, weight_decay, per_example
    )


def cross_entropy(
    logits_fn: Functions,
    *,
    weights: Mapping[str, Any] | None = None,
    reduction: str = "sum",
    weight_decay: PyTree = 0.0,
) -> Objective:
    """The classification loss Σ -log softmax(logits)[label] + weight_decay·‖params‖².

    Levenberg-Marquardt uses its generalised Gauss-Newton matrix. The other arguments are those
    of `squared_error`; "mean" divides by the number of examples.

    Args:
      logits_fn: `logits_fn(params, x)` returns one logit per class for ONE input. `data` is
        `(inputs, labels)` with integer labels from 0. A label out of range is an error, or makes
        the loss NaN where it is traced.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = bp.cross_entropy(lambda w, x: x @ w)
      >>> round(float(loss(jnp.zeros((3, 2)), (jnp.ones((1, 3)), [1]))), 4)
      0.6931
    """
    return _objective(CrossEntropy(), logits_fn, weights, reduction, weight_decay, True)


def convex_loss(
    outputs_fn: Functions,
    loss_fn: Functions,
    *,
    weights: Mapping[str, Any] | None = None,
    reduction: str = "sum",
    weight_decay: PyTree = 0.0,
    per_example: bool | Mapping[str, bool] = True,
) -> Objective:
    """Any smooth loss of a model's outputs: Σ loss_fn(outputs_fn(params, example), example).

    It suits a negative log-likelihood or an energy. Levenberg-Marquardt uses JᵀHJ, for the
    Jacobian J of the outputs and the Hessian H of `loss_fn` in them. Where H is indefinite, it
    keeps the size of the diagonal and drops the rest. The gradient is always the true
    one. Give `loss_fn` all that is convex, such as a link function, and `outputs_fn` the rest.

    The other arguments are those of `squared_error`; "mean" divides by the number of examples.

    Args:
      outputs_fn: Called as the residual of `squared_error` is. It returns an array or a pytree.
      loss_fn: `loss_fn(outputs, example)` returns a scalar for ONE example. It gets `args` last if
        it has a place for them, and without data needs no example. With groups it may be a dict.
        It may couple 512 outputs, and sum a function of any number of them.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> log_rate = lambda p, row: p[0] + p[1] * row[0]
      >>> poisson = lambda z, row: jnp.exp(z) - row[1] * z
      >>> data = ([0, 0, 1, 1], [1, 3, 5, 7])
      >>> a, b = bp.fit(bp.convex_loss(log_rate, poisson), jnp.zeros(2), data).params
      >>> print(f"{jnp.exp(a):.2f} {jnp.exp(a + b):.2f}")
      2.00 6.00
    """
    objective = _objective(Convex(), outputs_fn, weights, reduction, weight_decay, per_example)
    names = [group.name for group in objective.groups]
    named: Any = loss_fn if isinstance(loss_fn, Mapping) else dict.fromkeys(names, loss_fn)
    if set(named) != set(names):
        raise ValueError(
            f"loss_fn has the groups {list(named)}, so outputs_fn must be a dict with those keys."
        )
    if not all(map(callable, named.values())):
        raise TypeError(f"loss_fn must be a function, or a dict of functions, not {loss_fn!r}.")
    groups = (dataclasses.replace(group, loss_fn=named[group.name]) for group in objective.groups)
    return dataclasses.replace(objective, groups=tuple(groups))


def _objective(
    criterion: Criterion,
    functions: Functions,
    weights: Mapping[str, Any] | None,
    reduction: str,
    weight_decay: PyTree,
    per_example: bool | Mapping[str, bool],
) -> Objective:
    check_choice("reduction", reduction, ("sum", "mean"))
    named: Mapping[Any, Any] = functions if isinstance(functions, Mapping) else {None: functions}
    if not named or not all(map(callable, named.values())):
        raise TypeError(f"Expected a function, or a dict of functions, not {functions!r}.")
    if len(named) > _MOST_GROUPS:
        raise ValueError(
            f"{len(named):,} groups are more than the {_MOST_GROUPS} that an objective takes: "
            "each is compiled by itself. Stack their rows in one group, with a column that "
            "indexes each row's own parameters or weight."
        )
    if not isinstance(per_example, Mapping):
        per_example = dict.fromkeys(named, per_example)
    if unknown := [name for name in per_example if name not in named]:
        raise ValueError(f"per_example names {unknown}, but the groups are {list(named)}.")
    groups = tuple(Group(name, f, bool(per_example.get(name, True))) for name, f in named.items())
    objective = Objective(criterion, (np.float64(1),) * len(groups), None, groups, reduction)
    no_decay = isinstance(weight_decay, int | float) and weight_decay == 0
    return objective.replace(weights=weights, weight_decay=None if no_decay else weight_decay)
