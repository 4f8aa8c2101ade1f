"""What stays fixed during a call of `fit`, made from its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import optax

from jaxopt_bp._box import Box
from jaxopt_bp._contract import Sealed
from jaxopt_bp._data import as_arrays, check_indexes, check_orientation, count_rows
from jaxopt_bp._report import all_records
from jaxopt_bp._trees import PyTree, is_array, mesh_of, one_number
from jaxopt_bp.fit.result import FitState
from jaxopt_bp.fit.stopping import Goals
from jaxopt_bp.linesearch.vectors import size
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted
from jaxopt_bp.objectives.samplers import Samplers
from jaxopt_bp.optimizers.bfgs import BfgsState, bfgs
from jaxopt_bp.optimizers.lbfgs import lbfgs
from jaxopt_bp.optimizers.levenberg_marquardt import levenberg_marquardt

# Here BFGS still wins several times over on a network, and its matrix leaves the cache soon after.
MOST_FOR_BFGS = 1500


class Validation(NamedTuple):
    """The loss without weight decay on held-out data, or the user's own measure with none."""

    loss: Restricted
    data: PyTree


class Job(NamedTuple):
    """The problem and the stopping rules. Every function of the user's is in it as a trace.

    Attributes:
      batch_loss: The loss for a minibatch or a draw, or None.
      num_batches: 1 for the full batch.
      samplers: What draws the rows of each step, or None. `data` then has their held-out rows.
      first_share: The share of those rows that the first steps take.
      balance: For each group whether it is balanced, or None.
      is_handed_on: The run has taken its quick steps already.
      move: The optimizer's part of a step, which `steps.with_optimizer` puts in.
    """

    loss: Restricted
    batch_loss: Restricted | None
    data: PyTree
    args: PyTree
    validation: Validation | None
    goals: Goals
    num_batches: int
    evaluate_every: Any
    record_params: bool
    samplers: Samplers | None = None
    first_share: float = 1.0
    balance: tuple[bool, ...] | None = None
    is_handed_on: bool = False
    move: Any = None

    @property
    def changes_rows(self) -> bool:
        """Whether each step sees other rows."""
        return self.batch_loss is not None

    @property
    def objective(self) -> Objective | None:
        return self.loss.loss if isinstance(self.loss.loss, Objective) else None

    @property
    def box(self) -> Box | None:
        return self.loss.box

    @property
    def seeks_fixed_point(self) -> bool:
        """With weights under `stop_gradient` the loss may rise, and the last point is the best."""
        return self.loss.has_weights

    def anchored(self, params: PyTree) -> Job:
        return self._replace(loss=self.loss.anchored(params))

    def inside(self, params: PyTree) -> PyTree:
        return params if self.box is None else self.box.project(params)

    def free_gradient(self, params: PyTree, grad: PyTree) -> PyTree:
        """`grad`, but zero where a bound blocks the descent."""
        return grad if self.box is None else self.box.inward(params, grad, -1)

    @property
    def drawn(self) -> tuple[int, ...]:
        """The places of the groups whose rows come from a sampler."""
        if self.objective is None or self.samplers is None:
            return ()
        groups = enumerate(self.objective.groups)
        return tuple(place for place, group in groups if group.name in self.samplers.drawn)

    @property
    def repairs(self) -> bool:
        """Whether finite differences stand in for derivatives that are not finite."""
        return (self.objective or self.loss).repairs

    def with_repairs(self) -> Job:
        batch_loss = self.batch_loss and self.batch_loss.changed(repairs=True)
        return self._replace(loss=self.loss.changed(repairs=True), batch_loss=batch_loss)

    def weighted(self, weights: dict[Any, jax.Array] | None) -> Job:
        """With the weights that `balance` has found, if any. Validation keeps the user's."""
        if weights is None or self.objective is None:
            return self
        ordered = tuple(weights[group.name] for group in self.objective.groups)
        batch_loss = self.batch_loss and self.batch_loss.changed(weights=ordered)
        return self._replace(loss=self.loss.changed(weights=ordered), batch_loss=batch_loss)

    def balanced_weights(self, params: PyTree) -> dict[Any, jax.Array]:
        assert self.objective is not None and self.balance is not None
        inputs = self.objective.split(self.data), self.args
        return self.objective.balanced_weights(self.loss.complete, params, inputs, self.balance)

    def share(self, state: FitState) -> jax.Array | None:
        """The share of the samplers' rows that the next step takes."""
        if state.sampling is None:
            return None
        share = (state.sampling.growth * self.first_share).clip(max=1)
        return share.astype(state.sampling.mark.dtype)

    def full_loss(self, params: PyTree) -> jax.Array:
        hint = " If these are residuals, wrap the function in bp.squared_error."
        return one_number(self.loss(params, self.data, self.args), "The loss", hint)

    def validation_loss(self, params: PyTree) -> jax.Array | None:
        if self.validation is None:
            return None
        loss, data = self.validation
        return one_number(loss(params, data, None if data is None else self.args), "validation")


def default_optimizer(loss: Callable, params: PyTree, state: Any) -> Sealed:
    """For the trainable `params`. A plain function that is continued keeps the one that it had."""
    if isinstance(loss, Objective):
        return cast(Sealed, levenberg_marquardt())
    kinds = {type(record) for record in all_records(state)}
    is_small = (
        size([*filter(is_array, jax.tree.leaves(params))]) <= MOST_FOR_BFGS
        and mesh_of(params) is None
    )
    is_dense = BfgsState in kinds or (is_small and optax.ScaleByLBFGSState not in kinds)
    return cast(Sealed, bfgs()) if is_dense else lbfgs()


def with_keywords(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer, made by a call such as "
            f"bp.levenberg_marquardt() or optax.adam(1e-3), not {optimizer!r}."
        )
    if type(optimizer) is optax.MultiSteps:  # It passes keywords on, but does not declare so.
        optimizer = optax.GradientTransformationExtraArgs._make((optimizer.init, optimizer.update))
    return optax.with_extra_args_support(optimizer)


def with_slow_weights(lookahead: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` on ordinary parameters, which are its fast ones. The state has the slow."""

    def init(params: PyTree) -> PyTree:
        return lookahead.init(optax.LookaheadParams(params, params)), params

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **_: Any) -> tuple:
        inner, slow = state
        both, inner = lookahead.update(updates, inner, optax.LookaheadParams(params, slow))
        return both.fast, (inner, optax.apply_updates(slow, both.slow))

    return optax.GradientTransformationExtraArgs(init, update)


def prepare_data(loss: Callable, data: PyTree, name: str, *, by_row: bool = False) -> PyTree:
    """`data` as arrays. That of a plain function may hold settings beside its tables."""
    if data is None:
        return None
    if isinstance(loss, Objective):
        parts = loss.split(data, name)
        for group, part in zip(loss.groups, parts, strict=True):
            if group.per_example and part is not None:
                count_rows(part, group.label(name))
        return loss.join(parts)
    if by_row:
        check_orientation(data, name)
    check_indexes(data, name)
    is_setting = lambda leaf: isinstance(leaf, str | int) or callable(leaf)
    holds_tables = lambda node: any(hasattr(item, "__array__") for item in node)
    is_table = lambda node: type(node) is list and not holds_tables(node)
    convert = lambda path, x: (
        x if is_setting(x) else as_arrays(x, name + jax.tree_util.keystr(path))
    )
    return jax.tree.map_with_path(convert, data, is_leaf=is_table)


def on_device(job: Job) -> Job:
    """Copies the tables once, instead of once for each segment of the loop."""
    move = lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) and leaf.ndim else leaf
    return jax.tree.map(move, job)
