"""A traced loss, seen as a function of its trainable parameters alone."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_bp._box import Box
from jaxopt_bp._compile import Mixed, Traced, arrays_only, full_precision
from jaxopt_bp._contract import unbound
from jaxopt_bp._derivatives import find_modes, repairing
from jaxopt_bp._integers import trace_on_numbers
from jaxopt_bp._packing import unpacked
from jaxopt_bp._trees import PyTree
from jaxopt_bp.objectives.leaves import Tracing
from jaxopt_bp.objectives.mistakes import advising
from jaxopt_bp.objectives.objective import Objective

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SetAside:
    """What is not trained.

    Attributes:
      leaves: An entry per leaf of the full parameters; None where the leaf is trainable.
      structure: The structure of the full parameters.
    """

    leaves: Mixed
    structure: Any = dataclasses.field(metadata=_STATIC)

    def complete(self, params: PyTree) -> PyTree:
        supply = iter(jax.tree.leaves(unpacked(params)))
        leaves = [next(supply) if leaf is None else leaf for leaf in self.leaves.tree]
        return self.structure.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restricted:
    """`loss` with the leaves that are set aside filled in. It holds arrays and traces alone.

    Attributes:
      repairs: A plain function's derivatives are repaired. An objective knows that itself.
      box: The bounds on the trainable parameters, or None. Held elements have no derivative.
    """

    loss: Objective | Traced
    set_aside: SetAside
    repairs: bool = dataclasses.field(default=False, metadata=_STATIC)
    box: Box | None = None

    def __call__(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> jax.Array:
        leaves, structure = jax.tree.flatten(params if self.box is None else self.box.fixed(params))
        function = lambda leaves: self.loss(self.complete(structure.unflatten(leaves)), data, args)
        if self.repairs:
            return repairing(function, leaves, find_modes(function, leaves))
        return function(leaves)

    def complete(self, params: PyTree) -> PyTree:
        return self.set_aside.complete(params)

    @property
    def has_weights(self) -> bool:
        return self.loss.has_weights

    @property
    def has_kinks(self) -> bool:
        """Whether the user's code has an operation whose slope can jump."""
        traces = jax.tree.leaves(self.loss, is_leaf=lambda node: isinstance(node, Traced))
        return any(isinstance(each, Traced) and each.read()[0].has_kinks for each in traces)

    def anchored(self, params: PyTree) -> Restricted:
        """As `Objective.anchored`, for the trainable parameters."""
        if not self.has_weights:
            return self
        full = None if params is None else self.complete(params)
        return dataclasses.replace(self, loss=self.loss.anchored(full))

    def for_update(self, *_: Any, **keywords: Any) -> tuple[Restricted, dict[str, Any]]:
        return self, keywords

    def changed(self, **changes: Any) -> Restricted:
        """With these settings of its objective. A plain function has `repairs` alone."""
        if isinstance(self.loss, Objective):
            return dataclasses.replace(self, loss=dataclasses.replace(self.loss, **changes))
        return dataclasses.replace(self, repairs=changes.get("repairs", self.repairs))


def restrict(
    loss: Callable,
    set_aside: SetAside,
    params: PyTree,
    data: PyTree,
    args: PyTree,
    *,
    batch_size: int | None = None,
    precision: Any = full_precision,
    box: Box | None = None,
) -> Restricted:
    """Traces `loss` as it is now. A plain function is traced for one `batch_size`, or all data."""
    traced = _trace(loss, set_aside.complete(params), data, args, batch_size, precision)
    blank = SetAside(Mixed(arrays_only(set_aside.leaves.tree)), set_aside.structure)
    return Restricted(traced, blank, box=box)


def tracing(loss: Callable, data: PyTree, args: PyTree) -> Tracing:
    def traces(params: PyTree) -> tuple[Traced, ...]:
        traced = _trace(loss, params, data, args, None, full_precision)
        return traced.output_traces if isinstance(traced, Objective) else (traced,)

    return traces


def _trace(
    loss: Callable,
    params: PyTree,
    data: PyTree,
    args: PyTree,
    batch_size: int | None,
    precision: Any,
) -> Objective | Traced:
    if isinstance(loss, Objective):
        return loss.traced(params, loss.split(data), args, precision)
    rows = None if batch_size is None else (batch_size,)
    with advising(), precision():
        return trace_on_numbers(functools.partial(_call, loss), params, data, args, rows=rows)


def _call(loss: Callable, params: PyTree, data: PyTree, args: PyTree) -> Any:
    inputs = [data] if data is not None or _keeps_place_for_data(loss, args) else []
    return loss(params, *inputs, *([] if args is None else [args]))


def _keeps_place_for_data(loss: Callable, args: PyTree) -> bool:
    """Whether `loss(params, data, ...)` must be handed None, where it cannot use a default."""
    second = list(inspect.signature(loss).parameters.values())[1:2]
    return any(p.name == "data" and (args is not None or p.default is p.empty) for p in second)


def unbind(loss: Callable, data: PyTree, args: PyTree) -> tuple[Callable, PyTree, PyTree]:
    """An objective out of its `functools.partial`, with the data and args that this binds."""
    inner, bound = unbound(loss)
    if not isinstance(inner, Objective):
        return loss, data, args
    given = lambda name, value: bound.get(name) if value is None else value
    return inner, given("data", data), given("args", args)


def find_objective(method: str, value_fn: Any) -> tuple[Objective, Callable[[PyTree], PyTree]]:
    """The objective behind `value_fn`, and the way to its full parameters."""
    complete = lambda params: params
    if isinstance(value_fn, Restricted):
        complete, value_fn = value_fn.complete, value_fn.loss
    if not isinstance(value_fn, Objective):
        raise TypeError(
            f"{method} needs the residuals, which a plain loss function hides. Write "
            "residual(params, example) for one example and pass "
            "loss = bp.squared_error(residual) itself as the loss, with data= beside it. "
            "For a likelihood or an energy there is bp.convex_loss, and for any other scalar "
            "function bp.bfgs()."
        )
    return value_fn, complete
