"""Running any line search inside a method, with the promise that the loss never rises."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.linesearch.common import SearchInfo, initial_info
from jaxopt_bp.linesearch.derivatives import value_at
from jaxopt_bp.linesearch.vectors import cast_like, moves, scalar, zero_unless


class DescentCheckState(NamedTuple):
    """The verdict on a step from a search that may return a worse point, as Optax's do."""

    info: SearchInfo

    def report(self) -> Report:
        return self.info.report()


def init_search(search: optax.GradientTransformation, params: PyTree) -> tuple:
    """The links that `search` adds to a chain's state, with its own state last."""
    state = search.init(params)
    if isinstance(getattr(state, "info", None), SearchInfo):
        return (state,)
    return DescentCheckState(initial_info()), cast_like(state, state)


def run_search(
    search: optax.GradientTransformation,
    direction: PyTree,
    links: tuple,
    params: PyTree,
    call: Call,
) -> tuple[PyTree, tuple]:
    """Scales `direction` with `search`, and returns the update and the next `links`."""
    checks_itself = len(links) == 1
    if checks_itself:
        value = call.value
    else:
        # Optax's searches compute in the dtype of the first parameter.
        direction = cast_like(direction, params)
        value = scalar(call.value, jnp.finfo(jnp.result_type(jax.tree.leaves(params)[0])).dtype)
    updates, state = optax.with_extra_args_support(search).update(
        direction,
        links[-1],
        params,
        value=value,
        grad=cast_like(call.grad, params),
        value_fn=jax.tree_util.Partial(_visible_loss, call),
        full_params=params,
    )
    if checks_itself:
        return updates, (state,)

    updates = cast_like(updates, params)
    reached = value_at(call, optax.apply_updates(params, updates))
    accepted = jnp.isfinite(reached) & (reached < scalar(call.value, working_dtype(params)))
    accepted &= moves(params, updates)
    state = optax.tree.where(accepted, state, _after_rejection(state, search.init(params)))
    check = DescentCheckState(SearchInfo(accepted, jnp.ones((), jnp.int32)))
    return zero_unless(accepted, updates), (check, cast_like(state, links[-1]))


def _visible_loss(call: Call, params: PyTree, full_params: PyTree = None) -> jax.Array:
    """Names `full_params`, which our searches ask for under a mask and Optax's would refuse."""
    return call.loss(params)


def _after_rejection(state: PyTree, fresh: PyTree) -> PyTree:
    """Forgets the loss at the rejected point, but not how far the search had shortened its step."""
    if not hasattr(state, "learning_rate"):
        return fresh
    rate = state.learning_rate
    usable = jnp.isfinite(rate) & (rate > jnp.finfo(rate.dtype).eps)
    return fresh._replace(learning_rate=jnp.where(usable, rate, fresh.learning_rate))
