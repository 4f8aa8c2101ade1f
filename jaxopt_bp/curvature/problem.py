"""An objective at one point: its loss, gradient and Jacobian, on one device or many."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxopt_bp._compile import Mixed
from jaxopt_bp._contract import Call
from jaxopt_bp._trees import PyTree, is_inexact_array, mesh_of, split_leaves
from jaxopt_bp.curvature.jacobian import Jacobian
from jaxopt_bp.curvature.layout import Layout
from jaxopt_bp.curvature.plan import make_plan
from jaxopt_bp.objectives.data import count_rows
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.objectives.restricted import find_objective
from jaxopt_bp.objectives.term import Term


class Problem:
    """Vectors here are real and follow `layout`. Gradients and curvature are of half the loss.

    Attributes:
      point: The parameters.
      decay: The objective's weight decay at each coordinate, or None.
      lengths: How many residuals each term has, on all devices together.
      mean_weight: The mean factor on a squared residual.
      data_loss: The loss without weight decay.
      residuals: Each term's whitened residuals.
      gradient: Jᵀ·residuals, which leaves out weight decay.
    """

    def __init__(
        self,
        objective: Objective,
        complete: Callable[[PyTree], PyTree],
        params: PyTree,
        parts: list[PyTree],
        args: PyTree,
        solver: str,
        memory_limit: float | None,
        axes: tuple[str, ...] = (),
        divided: Sequence[bool] = (),
    ) -> None:
        """Under `shard_map` over `axes`, the `divided` parts hold this device's rows alone."""
        self.objective, self.params, self._axes = objective, params, axes
        leaves, self._rebuild = split_leaves(params, is_inexact_array)
        if not sum(leaf.size for leaf in leaves):
            raise ValueError("There is nothing to train: params holds no floating-point array.")
        self._complete = lambda leaves: complete(self._rebuild(leaves))
        terms = objective.bind(self._complete, leaves, parts, args)
        self.layout = layout = Layout(leaves, terms)
        devices = jax.lax.axis_size(axes) if axes else 1
        self.plan = make_plan(terms, layout, solver, memory_limit, devices)
        if axes:
            terms = [self._share(term, d, devices) for term, d in zip(terms, divided, strict=True)]
            self._axes = () if self.plan.form == "dual" else axes
        copies = [devices if self._axes and d else 1 for d in divided or [False] * len(terms)]
        self.lengths = [c * t.num_rows * t.num_outputs for c, t in zip(copies, terms, strict=True)]
        counted = zip(terms, [devices if self._axes else 1] * len(terms), strict=True)
        weights = sum(t.weight * float(c * t.num_rows * t.num_outputs) for t, c in counted)
        self.mean_weight = jnp.asarray(weights / float(sum(self.lengths)), layout.dtype)
        self.jacobians = [
            Jacobian(*each)
            for each in zip(
                terms, [layout] * len(terms), layout.layers, self.plan.terms, strict=True
            )
        ]
        self.point = layout.flatten(leaves)
        rates = {id(leaf): rate for leaf, rate in objective.decays(self._complete(leaves))}
        self.decay = layout.spread([rates.get(id(x), 0) for x in leaves]) if rates else None
        self.data_loss = self.total(jacobian.loss for jacobian in self.jacobians)
        self.loss = self.data_loss + objective.penalty(self._complete(leaves))
        self.residuals = [jacobian.residuals for jacobian in self.jacobians]
        self.gradient = self.pull(self.residuals)

    @property
    def is_divided(self) -> bool:
        """Whether other devices hold other rows."""
        return bool(self._axes)

    def total(self, shares: Any) -> Any:
        """The sum of one pytree per term, over all devices.

        A `cond` or loop that calls this must depend on every sum before it. XLA's CPU runtime
        would otherwise run two such sums at once, and confuse their buffers.
        """
        summed = functools.reduce(lambda a, b: jax.tree.map(jnp.add, a, b), shares)
        return jax.lax.psum(summed, self._axes) if self._axes else summed

    def gather(self, share: jax.Array) -> jax.Array:
        """Every device's `share`, joined along the first axis."""
        return jax.lax.all_gather(share, self._axes, tiled=True) if self._axes else share

    def pull(self, residuals: list[jax.Array]) -> jax.Array:
        return self.total(j.pull(r) for j, r in zip(self.jacobians, residuals, strict=True))

    def without_residuals(self) -> "Problem":
        """The same curvature with no gradient, for solving with another right-hand side."""
        other = copy.copy(self)
        other.residuals, other.gradient = jax.tree.map(
            jnp.zeros_like, (self.residuals, self.gradient)
        )
        return other

    def predict(self, residuals: list[jax.Array], step: jax.Array) -> list[jax.Array]:
        """residuals + J·step."""
        return [r + j.push(step) for j, r in zip(self.jacobians, residuals, strict=True)]

    def evaluate(self, step: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """The loss and the residuals after `step`, added as `optax.apply_updates` will add it."""
        leaves = [
            x + s for x, s in zip(self.layout.leaves, self.layout.unflatten(step), strict=True)
        ]
        losses, residuals = zip(*(j.evaluate(leaves) for j in self.jacobians), strict=True)
        return self.total(losses) + self.objective.penalty(self._complete(leaves)), list(residuals)

    def to_vector(self, tree: PyTree) -> jax.Array:
        pairs = zip(jax.tree.leaves(self.params), jax.tree.leaves(tree), strict=True)
        return self.layout.flatten([leaf for like, leaf in pairs if is_inexact_array(like)])

    def to_tree(self, vector: jax.Array) -> PyTree:
        """`vector` shaped like the parameters, with zeros for leaves that are not floating."""
        moved = self._rebuild(self.layout.unflatten(vector))
        return jax.tree.map(lambda x: x if is_inexact_array(x) else jnp.zeros_like(x), moved)

    def _share(self, term: Term, divided: bool, devices: int) -> Term:
        """Makes the sum over devices count each row once, or gives every device all the rows."""
        is_dual = self.plan.form == "dual"
        if not divided:
            return term if is_dual else term._replace(weight=term.weight / devices)
        if self.objective.reduction == "mean":
            term = term._replace(weight=term.weight / devices)
        if is_dual:
            rows = jax.tree.map(self.gather, term.rows)
            return term._replace(rows=rows, num_rows=term.num_rows * devices)
        return term


def on_problem[S](
    method: str,
    body: Callable[..., tuple[PyTree, S]],
    params: PyTree,
    call: Call,
    operands: tuple,
    *,
    solver: str,
    memory_limit: float | None,
) -> tuple[PyTree, S]:
    """Runs `body(problem, *operands)`, which returns updates and a state.

    On a mesh every device runs it on its own rows, and only sums cross between devices.
    """
    objective, _, bound = find_objective(method, call.value_fn)
    keywords = bound | {key: value for key, value in call.keywords.items() if value is not None}
    parts = objective.split(keywords.get("data"))
    shared = params, call._replace(keywords={}, grad=None), keywords.get("args"), operands

    def run(parts: list[PyTree], shared: Any, *placement: Any) -> tuple[PyTree, S]:
        params, call, args, operands = shared
        objective, fill_in, _ = find_objective(method, call.value_fn)
        complete = lambda params: fill_in(call.complete(params))
        problem = Problem(
            objective, complete, params, parts, args, solver, memory_limit, *placement
        )
        return body(problem, *operands)

    mesh = mesh_of((parts, params))
    if mesh is None:
        return run(parts, shared)

    axes = mesh.explicit_axes or mesh.axis_names
    devices = functools.reduce(lambda count, axis: count * mesh.shape[axis], axes, 1)
    divided = [
        group.per_example
        and part is not None
        and count_rows(part, group.label("data")) % devices == 0
        for group, part in zip(objective.groups, parts, strict=True)
    ]
    specs = [PartitionSpec(axes) if each else PartitionSpec() for each in divided], PartitionSpec()
    inputs = parts, Mixed(shared)
    if mesh.explicit_axes:
        inputs = jax.reshard(inputs, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    updates, state = jax.shard_map(
        lambda parts, shared: run(parts, shared.tree, axes, divided),
        mesh=mesh,
        in_specs=specs,
        out_specs=PartitionSpec(),
        check_vma=False,
    )(*inputs)
    return place_like(updates, params), state


def place_like(tree: PyTree, params: PyTree) -> PyTree:
    """Gives `tree` the explicit sharding of `params`, where they have one."""

    def place(leaf: jax.Array, like: jax.Array) -> jax.Array:
        sharding = jax.typeof(like).sharding
        return jax.reshard(leaf, sharding) if sharding.mesh.explicit_axes else leaf

    return jax.tree.map(place, tree, params)
