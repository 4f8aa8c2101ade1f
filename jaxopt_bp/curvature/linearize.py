"""The linear model of an objective at a point: its residuals, and products with their Jacobian."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._trees import PyTree, rounding_unit, scattered_numbers
from jaxopt_bp.curvature.plan import Plan
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.sharding import ONE_DEVICE, Devices
from jaxopt_bp.curvature.structure.jacobian import Jacobian, Joined, Member, like_small_terms
from jaxopt_bp.curvature.structure.layout import Layout
from jaxopt_bp.curvature.structure.portions import ALL_ROWS, Portioned, Share
from jaxopt_bp.curvature.structure.rows import Outer, Rows
from jaxopt_bp.objectives.term import Term

type Residuals = list[jax.Array]


class LinearModel:
    """The loss as ‖u + J·step‖² plus weight decay, for residuals u that the criterion whitens.

    Vectors are real and follow `layout`. Gradients and curvature are of half the loss.

    Everything here is in the model's own units, in which u and the columns of J are near 1, so
    that their squares fit in float32 whatever the user's units. Those are powers of two, which
    makes the change exact. A network keeps the user's units.

    Attributes:
      residual_unit: The user's residual that counts as 1 here.
      column_unit: The same for each column of J.
      point: The parameters.
      room: The lowest and the highest step that its bounds allow, or None.
      decay: The objective's weight decay at each coordinate, or None.
      jacobians: One for each term, or for a set of small terms.
      lengths: How many residuals each of `jacobians` has, on all devices together.
      mean_weight: The mean factor on a squared residual.
      loss: The loss at `point`. A `convex_loss` may have any sign, so its level stands in for it.
      origin: What `evaluate` gives for no step: `loss`, less that level, which would cost digits.
      offset: What the user's loss has beyond `to_loss(loss)`.
      hides_saddles: The criterion curves downwards somewhere, which JᵀJ cannot show.
      is_flat: It has neither slope nor curvature at any example.
      data_loss: The loss without weight decay.
      residuals: The u of each.
      gradient: Jᵀu, which leaves out weight decay.
    """

    def __init__(
        self, problem: Problem, plan: Plan, terms: list[Term], devices: Devices, share: Share
    ) -> None:
        self.problem, self.plan, self.devices = problem, plan, devices
        self.layout = layout = problem.layout
        sizes = [term.num_rows * term.num_outputs for term in terms]
        divided = devices.divided or [False] * len(terms)
        lengths = [s * devices.size if d else s for s, d in zip(sizes, divided, strict=True)]
        weights = jnp.stack([jnp.mean(term.weight) for term in terms]) @ np.array(
            sizes, layout.dtype
        )
        self.mean_weight = jnp.asarray(weights * (devices.size / sum(lengths)), layout.dtype)
        found = _jacobians(list(zip(terms, layout.layers, plan.terms, strict=True)), layout, share)
        self.jacobians = [jacobian for jacobian, _ in found]
        self.lengths = [sum(lengths[i] for i in indices) for _, indices in found]
        decay, point = problem.decay(), layout.flatten(layout.leaves)

        self.residual_unit: Any = 1.0
        self.column_unit: Any = 1.0
        if not layout.is_network:
            self.residual_unit, self.column_unit = self._choose_units(point, decay)
        self.point = point * (self.column_unit / self.residual_unit)
        self.room = jax.tree.map(
            lambda x: x * (self.column_unit / self.residual_unit), problem.room()
        )
        self.decay = None if decay is None else decay / self.column_unit / self.column_unit
        outputs = [jacobian.outputs for jacobian in self.jacobians]
        self.data_loss, self.residuals = self._judge(outputs)
        penalty = self._penalty(layout.leaves)
        self.loss = self.origin = self.data_loss + penalty
        self.offset: Any = 0.0
        self.hides_saddles: Any = False
        self.is_flat: Any = False
        if problem.objective.criterion.is_general:
            level, true_loss, *counts = devices.total(j.expansion_totals() for j in self.jacobians)
            self.hides_saddles, self.is_flat = counts[0] > 0, counts[1] == 0
            self.data_loss = level / self.residual_unit / self.residual_unit
            self.origin, self.offset = jnp.zeros_like(self.loss) + penalty, true_loss - level
            self.loss = self.data_loss + penalty
        self.gradient = self.vjp(self.residuals)

    def vjp(self, residuals: Residuals) -> jax.Array:
        """Jᵀ·residuals."""
        pairs = zip(self.jacobians, residuals, strict=True)
        return self.devices.total(jacobian.vjp(r) for jacobian, r in pairs) / self.column_unit

    def predict(self, residuals: Residuals, step: jax.Array) -> Residuals:
        """residuals + J·step."""
        pairs = zip(self.jacobians, residuals, strict=True)
        return [r + jacobian.jvp(step / self.column_unit) for jacobian, r in pairs]

    def normal_product(self, vector: jax.Array) -> jax.Array:
        """JᵀJ·vector."""
        products = (j.normal_product(vector / self.column_unit) for j in self.jacobians)
        return self.devices.total(products) / self.column_unit

    def evaluate(self, step: jax.Array) -> tuple[jax.Array, Residuals]:
        """The true loss and residuals after `step`, or as much of it as the bounds allow."""
        leaves = self.problem.moved(self._user_leaves(step))
        loss, residuals = self._judge([jacobian.outputs_at(leaves) for jacobian in self.jacobians])
        return loss + self._penalty(leaves), residuals

    def inside(self, step: jax.Array) -> jax.Array:
        return step if self.room is None else jnp.clip(step, *self.room)

    def in_own_units(self, rows: Rows) -> Rows:
        """Converts rows that one of `jacobians` gave."""
        if self.layout.is_network:
            return rows
        pairs = zip(rows, self.layout.split(self.column_unit), strict=True)
        return [p if isinstance(p, Outer) else p / unit.reshape(-1, 1, 1) for p, unit in pairs]

    def from_step(self, tree: PyTree) -> jax.Array:
        """A change of the parameters, or a point, as a vector."""
        return self.problem.flatten(tree) * (self.column_unit / self.residual_unit)

    def from_gradient(self, tree: PyTree) -> jax.Array:
        """A gradient of the loss, as that of half the loss."""
        return self.problem.flatten(tree) / self.column_unit / self.residual_unit / 2

    def from_shift(self, shift: Any) -> jax.Array:
        """A term on the diagonal of the user's JᵀJ, as a finite one on that of this model."""
        shift = jnp.broadcast_to(shift / self.column_unit / self.column_unit, self.point.shape)
        return jnp.minimum(shift, float(jnp.finfo(shift.dtype).max) ** 0.9)

    def to_step(self, vector: jax.Array) -> PyTree:
        """Undoes `from_step`, with zeros for leaves that are not floating."""
        return self.problem.tree_of(self._user_leaves(vector))

    def to_loss(self, loss: jax.Array) -> jax.Array:
        """A loss of this model, in the user's units."""
        return loss * self.residual_unit * self.residual_unit

    def _user_leaves(self, step: jax.Array) -> list[jax.Array]:
        return self.layout.unflatten(step * (self.residual_unit / self.column_unit))

    def _judge(self, outputs: list[jax.Array]) -> tuple[jax.Array, Residuals]:
        pairs = zip(self.jacobians, outputs, strict=True)
        losses, residuals = zip(*(j.judge(z, self.residual_unit) for j, z in pairs), strict=True)
        return self.devices.total(losses), list(residuals)

    def _penalty(self, leaves: list[jax.Array]) -> Any:
        if self.problem.objective.weight_decay is None:
            return 0
        penalty = self.problem.objective.penalty(self.problem.complete(leaves))
        return penalty / self.residual_unit / self.residual_unit

    def _choose_units(self, point: jax.Array, decay: Any) -> tuple[jax.Array, jax.Array]:
        """One product with scattered numbers sizes all columns, and squares nothing."""

        def sizes(jacobian: Jacobian) -> tuple[jax.Array, jax.Array]:
            _, residuals = jacobian.judge(jacobian.outputs, 1.0)
            probe = scattered_numbers(residuals.shape, residuals.dtype)
            return jnp.sum(jnp.abs(residuals)), jnp.abs(jacobian.vjp(probe))

        layout, size = self.layout, jnp.abs(point)
        residual, columns = self.devices.total(map(sizes, self.jacobians))
        if decay is not None:
            columns += jnp.sqrt(decay)
        residual += rounding_unit(layout.leaves) * jnp.sum(columns * size)
        residual = _power_of_two(residual + jnp.sqrt(self._penalty(layout.leaves)), point.dtype)
        columns = _power_of_two(jnp.where(columns > 0, columns, residual / size), point.dtype)
        # A layer's rows are outer products, whose columns cannot be scaled one by one.
        return residual, jnp.where(layout.in_layers, 1, columns)


def linearize(problem: Problem, plan: Plan, share: Share = ALL_ROWS) -> LinearModel:
    """Evaluates the residuals, and as much of their Jacobian as `plan` keeps."""
    return LinearModel(problem, plan, *terms_on_device(problem, plan), share)


def terms_on_device(problem: Problem, plan: Plan) -> tuple[list[Term], Devices]:
    """The terms that this device evaluates, and the devices whose sums add up to the loss."""
    devices, terms = problem.devices, problem.terms
    if not devices.axes:
        return terms, devices

    def on_device(term: Term, divided: bool) -> Term:
        """Makes the sum over devices count each row once, or gives every device all the rows."""
        is_repeated = not divided and not plan.needs_all_rows
        if is_repeated or (divided and problem.objective.reduction == "mean"):
            term = term._replace(weight=term.weight / devices.size)
        if divided and plan.needs_all_rows:
            rows = jax.tree.map(devices.gather, term.rows)
            return term._replace(rows=rows, num_rows=term.num_rows * devices.size)
        return term

    terms = [on_device(*pair) for pair in zip(terms, devices.divided, strict=True)]
    return terms, ONE_DEVICE if plan.needs_all_rows else devices


def _jacobians(
    members: list[Member], layout: Layout, share: Share
) -> list[tuple[Jacobian, list[int]]]:
    """A Jacobian for each term or set of like terms, with the indices of those."""

    def alone(member: Member) -> Jacobian:
        term, layers, plan = member
        return (
            Portioned(member, layout, share)
            if plan.portions
            else Jacobian(term, layout, layers, plan)
        )

    joined = like_small_terms(members)
    others = sorted(set(range(len(members))).difference(*joined))
    return [(alone(members[i]), [i]) for i in others] + [
        (Joined([members[i] for i in indices], layout), indices) for indices in joined
    ]


def _power_of_two(size: jax.Array, dtype: Any) -> jax.Array:
    """`size` without its mantissa; 1 where it is zero or not finite."""
    limits = jnp.finfo(dtype)
    size = jnp.where((size > 0) & jnp.isfinite(size), size, 1)
    size = jnp.clip(size.astype(dtype), float(limits.tiny) * 2**8, float(limits.max) / 2**8)
    bits = jax.lax.bitcast_convert_type(size, f"int{limits.bits}")
    return jax.lax.bitcast_convert_type(bits >> limits.nmant << limits.nmant, dtype)
