"""From Optax's call to a linear model, for Gauss-Newton, LM and Bayesian regularisation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import in_blocks
from jaxopt_bp._box import is_blocked
from jaxopt_bp._contract import Call
from jaxopt_bp._report import StepInfo
from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.curvature import LinearModel, Share, bind, find_hardware, linearize, make_plan
from jaxopt_bp.curvature.sharding import Devices, on_devices, place_like
from jaxopt_bp.objectives.restricted import find_objective
from jaxopt_bp.optimizers.frozen import free_leaves

# The checkpoint format that these methods' states follow.
FORMAT_VERSION = 2


class Regularization(NamedTuple):
    """What a step descends besides the residuals, in a model's units. Each may be None.

    Attributes:
      curvature: Its term on the diagonal of the system.
      linear: Half its gradient.
      outside: `outside(step)` is the change in the part of it that the loss leaves out.
      free: False at coordinates that an earlier link froze, or that a bound holds.
      is_outside: Whether that part is there at all.
      free_leaves: For each leaf of the parameters, False if a link froze it.
    """

    curvature: Any
    linear: Any
    outside: Any = None
    free: Any = None
    is_outside: Any = False
    free_leaves: PyTree = None

    def shift(self, damping: jax.Array) -> jax.Array:
        return _plus(self.curvature, damping)

    def gradient(self, model: LinearModel) -> jax.Array:
        """Half the gradient that the step descends."""
        return self.masked(_plus(self.linear, model.gradient))

    def linear_with(self, momentum: jax.Array | None) -> jax.Array | None:
        return self.linear if momentum is None else _plus(self.linear, momentum)

    def merit(self, loss: jax.Array, step: jax.Array) -> jax.Array:
        """What a step with this loss is judged by."""
        return loss if self.outside is None else loss + self.outside(step).astype(loss.dtype)

    def with_decay(self, decay: jax.Array, point: jax.Array) -> Regularization:
        """Adds weight decay that is no part of the loss."""
        return self._replace(
            curvature=_plus(self.curvature, decay),
            linear=_plus(self.linear, decay * point),
            outside=lambda step: self.merit(decay @ (step * (2 * point + step)), step),
            is_outside=True,
        )

    def masked(self, vector: jax.Array) -> jax.Array:
        return vector if self.free is None else jnp.where(self.free, vector, jnp.zeros_like(vector))


def on_linear_model[S](
    method: str,
    body: Callable[..., tuple[PyTree, S]],
    params: PyTree,
    call: Call,
    operands: tuple,
    *,
    solver: str,
    memory_limit: float | None,
    hardware: str | None,
    around: Callable[..., tuple[PyTree, S]] = lambda step, problem, plan, *operands: step(
        *operands
    ),
) -> tuple[PyTree, S]:
    """Runs `body(model, *operands)`, which returns updates and a state, on every device.

    `around(step, problem, plan, *operands)` may do without the model that `step` makes.
    """
    objective, keywords = find_objective(method, call.value_fn)[0], call.keywords
    # Inside `fit` the objective is wrapped, and that decides for itself.
    if objective is call.value_fn and objective.expects_repairs(params, keywords["data"]):
        call = call._replace(value_fn=dataclasses.replace(objective, repairs=True))

    def run(params: PyTree, data: PyTree, shared: Any, devices: Devices) -> tuple[PyTree, S]:
        call, args, operands = shared
        objective, fill_in = find_objective(method, call.value_fn)
        complete = lambda params: fill_in(call.complete(params))
        problem = bind(objective, params, data, args, complete, devices, call.hints.drawn, call.box)
        plan = make_plan(problem, find_hardware(hardware), solver, memory_limit)
        if call.hints.observer is not None:
            call.hints.observer(problem, plan)

        def step(*operands: Any) -> tuple[PyTree, S]:
            one = lambda: body(linearize(problem, plan, Share(*call.hints.share)), *operands)
            return one() if plan.fits_at_once is None else in_blocks(one, plan.fits_at_once)

        return around(step, problem, plan, *operands)

    shared = call._replace(keywords={}, grad=None), keywords.get("args"), operands
    updates, state = on_devices(run, objective, params, keywords.get("data"), shared)
    updates = place_like(updates, params)
    if objective.has_weights or objective.criterion.is_general:
        state = _with_true_loss(state, call, params, updates)
    return updates, state


def _with_true_loss[S](state: S, call: Call, params: PyTree, updates: PyTree) -> S:
    """The trials were judged with held weights, or from another level than the user's."""
    move = optax.apply_updates if call.box is None else call.box.moved
    loss = call.anchored(None).loss(move(params, updates))
    loss = jnp.where(jnp.isnan(loss), jnp.inf, loss).astype(working_dtype(params))
    is_info = lambda node: isinstance(node, StepInfo)
    tell = lambda node: node._replace(loss=loss) if is_info(node) else node
    return jax.tree.map(tell, state, is_leaf=is_info)


def read_regularization(model: LinearModel, updates: PyTree, grad: PyTree) -> Regularization:
    """All that a step descends besides the residuals, and the coordinates that it may move."""
    found = _added_terms(model, updates, grad)
    if model.room is None:
        return found
    low, high = model.room
    free = ~is_blocked(low, high, 0, -found.gradient(model))
    return found._replace(free=found.masked(free))


def _added_terms(model: LinearModel, updates: PyTree, grad: PyTree) -> Regularization:
    """The objective's weight decay, and (updates - grad)·step for what earlier links added."""
    layout, point, decay = model.layout, model.point, model.decay
    own = Regularization(decay, None if decay is None else decay * point)
    if grad is None or updates is None:
        return own
    flags = free_leaves(model.problem.params, updates, grad)
    free = model.problem.spread(model.problem.floating_leaves(flags)) > 0
    incoming, original = model.from_gradient(updates), model.from_gradient(grad)
    added = jnp.where(free & (incoming != original), incoming - original, 0)

    # What is added along the parameters is weight decay, and without its curvature steps diverge.
    size = point / model.column_unit
    slope = added * model.column_unit
    overlap, slopes, sizes = jax.vmap(layout.leaf_sums)(
        jnp.stack([slope * size, slope**2, size**2])
    )
    rates = (overlap / sizes) * (overlap / sizes * overlap / slopes)
    curvature = model.from_shift(layout.spread(list(jnp.where(rates > 0, rates, 0))))
    return Regularization(
        curvature=_plus(own.curvature, curvature),
        linear=_plus(own.linear, added),
        outside=lambda step: step @ (2 * added + curvature * step),
        free=free,
        is_outside=jnp.any(added != 0),
        free_leaves=flags,
    )


def initial_info(params: PyTree) -> StepInfo:
    yes, no = lambda *_: jnp.array(True), lambda: jnp.array(False)
    loss = jnp.array(jnp.inf, working_dtype(params))
    return StepInfo(loss, yes(), jnp.int32(0), no(), no(), yes(), no(), jax.tree.map(yes, params))


def unmoved_info(model: LinearModel, regularization: Regularization) -> StepInfo:
    """The findings before any step is tried."""
    yes, no, free = jnp.array(True), jnp.array(False), regularization.free_leaves
    finite = jnp.isfinite(model.loss) & jnp.isfinite(jnp.sum(regularization.gradient(model)))
    if model.room is not None:  # A held element's column is still part of the system.
        finite &= jnp.isfinite(jnp.sum(model.gradient))
    return StepInfo(
        loss=jnp.where(jnp.isnan(model.loss), jnp.inf, reported_loss(model, model.loss)),
        accepted=no,
        attempts=jnp.int32(0),
        stalled=~finite,
        at_minimum=no,
        finite=finite,
        regularized=jnp.asarray(regularization.is_outside),
        free=jax.tree.map(lambda _: yes, model.problem.params) if free is None else free,
    )


def reported_loss(model: LinearModel, loss: jax.Array) -> jax.Array:
    return model.to_loss(loss).astype(model.layout.dtype)


def _plus(optional: Any, vector: jax.Array) -> jax.Array:
    return vector if optional is None else optional + vector
