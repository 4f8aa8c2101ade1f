"""A loss seen as a function of its trainable parameters alone."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxopt_bp._compile import Mixed
from jaxopt_bp._trees import PyTree
from jaxopt_bp.objectives.objective import Objective


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restricted:
    """`loss` with the leaves in `set_aside` filled in.

    Attributes:
      loss: The user's loss, a plain function or an `Objective`.
      set_aside: An entry per leaf of the full parameters; None where the leaf is trainable.
      structure: The structure of the full parameters.
    """

    loss: Mixed
    set_aside: Mixed
    structure: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> jax.Array:
        loss = self.loss.tree
        inputs = [data] if data is not None or _keeps_place_for_data(loss, args) else []
        with jax.default_matmul_precision("highest"):
            return loss(self.complete(params), *inputs, *([] if args is None else [args]))

    def complete(self, params: PyTree) -> PyTree:
        supply = iter(jax.tree.leaves(params))
        leaves = [next(supply) if leaf is None else leaf for leaf in self.set_aside.tree]
        return self.structure.unflatten(leaves)

    @property
    def user_functions(self) -> tuple[Callable, ...]:
        return (self.loss.tree,)


def _keeps_place_for_data(loss: Callable, args: PyTree) -> bool:
    """Whether `loss(params, data, ...)` must be handed None, where it cannot use a default."""
    second = list(inspect.signature(loss).parameters.values())[1:2]
    return any(p.name == "data" and (args is not None or p.default is p.empty) for p in second)


def find_objective(
    method: str, value_fn: Any
) -> tuple[Objective, Callable[[PyTree], PyTree], dict[str, Any]]:
    """The objective behind `value_fn`, the way to its full parameters, and keywords bound to it."""
    complete, keywords = lambda params: params, {}
    while not isinstance(value_fn, Objective):
        if isinstance(value_fn, Restricted):
            complete, value_fn = value_fn.complete, value_fn.loss.tree
        elif isinstance(value_fn, functools.partial) and not value_fn.args:
            keywords, value_fn = value_fn.keywords | keywords, value_fn.func
        else:
            raise TypeError(
                f"{method} needs the residuals, which a plain loss function hides. Write "
                "residual(params, example) for one example and pass "
                "loss = bp.squared_error(residual) itself as the loss, with data= beside it. "
                "For any other scalar function use bp.conjugate_gradient() or optax.lbfgs()."
            )
    return value_fn, complete, keywords
