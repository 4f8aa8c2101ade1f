"""What `fit` reads from the state of any optimizer."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.fit.result import FitState
from jaxopt_bp.optimizers.least_squares import StepInfo


def nodes(state: PyTree) -> Iterator[Any]:
    """Every named tuple in `state`, outermost first."""
    is_record = lambda node: isinstance(node, tuple) and hasattr(node, "_fields")
    for node in jax.tree.leaves(state, is_leaf=is_record):
        if is_record(node):
            yield node
            yield from nodes(tuple(node))


def find_scalar(state: PyTree, name: str) -> jax.Array | None:
    """The first scalar field or injected hyperparameter of this name."""
    for node in nodes(state):
        found = getattr(node, "hyperparams", {}).get(name, getattr(node, name, None))
        if isinstance(found, jax.Array) and found.ndim == 0 and is_inexact_array(found):
            return found
    return None


def searches(state: PyTree) -> bool:
    """Whether some method tries its steps, and so reports on them in an `info` field."""
    return any("info" in node._fields for node in nodes(state))


def takes_hints(state: PyTree) -> bool:
    """Only Levenberg-Marquardt reads `hints`, and Optax's searches refuse unknown keywords."""
    return any("retry" in node._fields for node in nodes(state))


def takes_full_params(state: PyTree) -> bool:
    """Our methods need `full_params` under a mask, but Optax's searches would refuse it."""
    kinds = {type(node) for node in nodes(state)}
    refusing = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    return optax.MaskedState in kinds and kinds.isdisjoint(refusing)


def last_is_best(state: PyTree) -> bool:
    """Whether the method minimises something other than the loss."""
    return any(getattr(node, "last_is_best", False) for node in nodes(state))


def was_rejected(state: PyTree) -> jax.Array:
    """Whether some method found no step, and not as a routine part of its rule."""
    rejected = jnp.array(False)
    for node in nodes(state):
        if "accepted" in node._fields:
            rejected |= ~node.accepted & jnp.logical_not(getattr(node, "will_retry", False))
    return rejected


def stored_value_and_grad(state: PyTree) -> tuple[jax.Array, PyTree] | None:
    """What a line search found at the new point. Only the last link of a chain knows that point."""
    while type(state) is tuple and state:
        state = state[-1]
    value, grad = getattr(state, "value", None), getattr(state, "grad", None)
    if value is None or grad is None or any(map(jnp.iscomplexobj, jax.tree.leaves(grad))):
        return None
    return value, grad


def check_takes_minibatches(state: PyTree) -> None:
    for node in nodes(state):
        if getattr(node, "full_batch_only", False) or isinstance(node, optax.ScaleByLBFGSState):
            raise ValueError(
                f"This optimizer ({type(node).__name__}) needs the full batch in every step. Drop "
                "batch_size, or use bp.levenberg_marquardt(), bp.momentum() or optax.adam()."
            )


def check_accumulation(state: PyTree) -> None:
    """The least-squares methods pass, since they descend whatever gradient they are handed."""
    accumulated = [node for node in nodes(state) if isinstance(node, optax.MultiStepsState)]
    for node in nodes(accumulated):
        if "info" in node._fields and not isinstance(node.info, StepInfo):
            raise ValueError(
                f"optax.MultiSteps cannot wrap a method that tries its steps ({type(node).__name__}"
                "): the gradient would come from several batches and the trials from the last "
                "alone. Drop MultiSteps, or accumulate for bp.momentum() or optax.adam()."
            )


def resumed(stored: Any, fresh: FitState) -> FitState:
    """`stored`, if it can stand in for the `fresh` state of this call."""
    if not isinstance(stored, FitState):
        raise TypeError(
            f"state must be result.state of an earlier fit, not {type(stored).__name__}. Restore "
            "a checkpoint into fit(..., max_steps=0).state, which has the right form."
        )
    _check_same_kind(stored.params, fresh.params, "other parameters")
    _check_same_kind(stored.optimizer, fresh.optimizer, "another optimizer")
    return stored


def _check_same_kind(stored: PyTree, fresh: PyTree, what: str) -> None:
    def describe(tree: PyTree) -> str:
        names = dict.fromkeys(type(node).__name__ for node in nodes(tree))
        shapes = [f"{jnp.result_type(x)}{list(jnp.shape(x))}" for x in jax.tree.leaves(tree)]
        return ", ".join([*list(names)[:3], *shapes[:6]]) or "nothing"

    kind = lambda tree: (
        jax.tree.structure(tree),
        [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(tree)],
    )
    if kind(stored) != kind(fresh):
        raise ValueError(
            f"state= belongs to {what}: it holds {describe(stored)}, where this call needs "
            f"{describe(fresh)}. Repeat the earlier call's optimizer and trainable, or start "
            "afresh from result.params without state=."
        )


def is_paused(state: PyTree) -> jax.Array:
    """Whether Levenberg-Marquardt returned between two retries of one step."""
    retries = [node.retry.attempts > 0 for node in nodes(state) if "retry" in node._fields]
    return retries[0] if retries else jnp.array(False)
