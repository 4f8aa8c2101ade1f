"""What stays fixed during a call of `fit`, made from its arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._compile import Mixed, interned
from jaxopt_bp._trees import PyTree, is_array, working_dtype
from jaxopt_bp.fit.stopping import Goals
from jaxopt_bp.linesearch.wolfe import scale_by_wolfe_linesearch
from jaxopt_bp.objectives.data import as_arrays, count_rows
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import Restricted
from jaxopt_bp.optimizers.levenberg_marquardt import levenberg_marquardt


class Job(NamedTuple):
    """The problem, the method and the stopping rules. `num_batches` is 1 for the full batch."""

    loss: Restricted
    data: PyTree
    args: PyTree
    optimizer: optax.GradientTransformationExtraArgs
    validation: Any
    goals: Goals
    num_batches: int
    evaluate_every: Any
    record_params: bool

    @property
    def objective(self) -> Objective | None:
        loss = self.loss.loss.tree
        return loss if isinstance(loss, Objective) else None

    def full_loss(self, params: PyTree) -> jax.Array:
        hint = " If these are residuals, wrap the function in bp.squared_error."
        return _one_number(self.loss(params, self.data, self.args), "The loss", hint)

    def validation_loss(self, params: PyTree) -> jax.Array | None:
        if self.validation is None:
            return None
        if callable(self.validation):
            return _one_number(self.validation(self.loss.complete(params)), "validation")
        loss = self.loss
        if self.objective is not None:
            unpenalised = dataclasses.replace(self.objective, weight_decay=None)
            loss = dataclasses.replace(loss, loss=Mixed(unpenalised))
        return _one_number(loss(params, self.validation, self.args), "The loss")


def choose_optimizer(loss: Callable, optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer in a form that takes keywords, and compiles once however often it is built."""
    if optimizer is None:
        optimizer = levenberg_marquardt() if isinstance(loss, Objective) else _scalar_default()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            "optimizer must be an Optax optimizer, made by a call such as "
            f"bp.levenberg_marquardt() or optax.adam(1e-3), not {optimizer!r}."
        )
    if type(optimizer) is optax.MultiSteps:  # It passes keywords on, but does not declare so.
        optimizer = optax.GradientTransformationExtraArgs._make((optimizer.init, optimizer.update))
    return interned(optax.with_extra_args_support(optimizer))


def _scalar_default() -> optax.GradientTransformationExtraArgs:
    """Newton is sooner on smooth losses, but is slow at kinks and cannot pass through callbacks."""
    return optax.lbfgs(
        linesearch=scale_by_wolfe_linesearch(curv_rtol=0.9, first_trial="one", trust_slopes=True)
    )


def prepare_data(loss: Callable, data: PyTree, name: str) -> PyTree:
    """`data` as arrays. That of a plain function may hold settings beside its tables."""
    if data is None:
        return None
    if isinstance(loss, Objective):
        parts = loss.split(data, name)
        for group, part in zip(loss.groups, parts, strict=True):
            if group.per_example and part is not None:
                count_rows(part, group.label(name))
        return loss.join(parts)
    is_setting = lambda leaf: isinstance(leaf, str | int) or callable(leaf)
    is_table = lambda node: type(node) is list and not any(map(is_array, node))
    convert = lambda leaf: leaf if is_setting(leaf) else as_arrays(leaf, name)
    return jax.tree.map(convert, data, is_leaf=is_table)


def on_device(job: Job) -> Job:
    """Copies the tables once, instead of once for each segment of the loop."""
    move = lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
    data, validation = jax.tree.map(move, (job.data, job.validation))
    return job._replace(data=data, validation=validation)


def _one_number(value: Any, name: str, hint: str = "") -> jax.Array:
    is_number = is_array(value) or isinstance(value, int | float)
    if not is_number or jnp.shape(value) != () or jnp.iscomplexobj(value):
        found = jax.typeof(value) if is_number else f"a {type(value).__name__}"
        raise TypeError(f"{name} must return one real number, not {found}.{hint}")
    return jnp.asarray(value, working_dtype(value))
