"""Checks that an optimizer's state suits a call of `fit`."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._box import Box
from jaxopt_bp._contract import refuse_bounds
from jaxopt_bp._packing import packed_like, unpacked
from jaxopt_bp._report import StepInfo, all_records, read_report
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit.result import AdaptiveFitState, FitState, extended

_OPTAX_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


def takes_full_params(state: PyTree) -> bool:
    """Our methods need `full_params` under a mask, but Optax's searches would refuse it."""
    kinds = {type(record) for record in all_records(state)}
    return optax.MaskedState in kinds and kinds.isdisjoint(_OPTAX_SEARCHES)


def check_takes_minibatches(state: PyTree) -> None:
    if culprits := [each for each in all_records(state) if read_report(each).full_batch_only]:
        raise ValueError(
            f"This optimizer ({type(culprits[-1]).__name__}) needs the full batch in every step. "
            "With batch_size or a sampler pass optax.adam(1e-3) or bp.momentum(), also in "
            "place of a plain function's default. An objective may also take "
            "bp.levenberg_marquardt()."
        )


def check_takes_bounds(state: PyTree) -> None:
    """This package's methods answer for themselves. Any other has its steps projected."""
    for record in all_records(state):
        name = f"This optimizer ({type(record).__name__})"
        if isinstance(record, optax.ScaleByLBFGSState):
            refuse_bounds(name, "its step need not descend once it is cut short at one")
        if isinstance(record, _OPTAX_SEARCHES):
            refuse_bounds(name, "its line search would try points outside them")


def keeps_to_bounds(state: PyTree, box: Box) -> bool:
    """Whether to pass `bounds=`. Only the least-squares methods need it to hold elements."""
    return not box.only_holds or any(isinstance(each, StepInfo) for each in all_records(state))


def check_accumulation(state: PyTree) -> None:
    """The least-squares methods pass, since they descend whatever gradient they are handed."""
    for record in all_records(state):
        if isinstance(record, optax.MultiStepsState) and not read_report(record).accumulates:
            raise ValueError(
                "optax.MultiSteps cannot wrap a method that tries its steps: the gradient would "
                "come from several batches and the trials from the last alone. Drop MultiSteps, "
                "or accumulate for bp.momentum() or optax.adam()."
            )


def resumed(stored: Any, fresh: FitState) -> FitState:
    """`stored`, if it can stand in for the `fresh` state of this call."""
    if not isinstance(stored, FitState | AdaptiveFitState):
        raise TypeError(
            f"state must be result.state of an earlier fit, not {type(stored).__name__}. Restore "
            "a checkpoint into fit(..., max_steps=0).state, which has the right form, or pass "
            "both to bp.upgrade_state."
        )
    stored = cast(FitState, stored)
    _check_same_kind(stored.params, unpacked(fresh.params), "other parameters")
    _check_same_kind(stored.optimizer, unpacked(fresh.optimizer), "another optimizer")
    # Samplers and `balance` may come and go between calls.
    pairs = zip((stored.sampling, stored.weights), (fresh.sampling, fresh.weights), strict=True)
    form = lambda tree: jax.tree.structure(unpacked(tree))
    kept = [old if form(old) == form(new) else unpacked(new) for old, new in pairs]
    return packed_like(extended(stored, *kept), fresh)


def _check_same_kind(stored: PyTree, fresh: PyTree, what: str) -> None:
    def describe(tree: PyTree) -> str:
        names = dict.fromkeys(type(node).__name__ for node in all_records(tree))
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
