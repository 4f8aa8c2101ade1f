"""The damping μ·D² of Levenberg-Marquardt: the scale D of each parameter, and the rules for μ."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree, reduce_together, working_dtype
from jaxopt_bp.curvature import LinearModel
from jaxopt_bp.linesearch.vectors import size

SCHEDULES = ("gain_ratio", "marquardt")
# The stages of a `Scaling`.
FIRST_ATTEMPT, SECOND_ATTEMPT, FINISHING, IDENTITY = range(4)

# The first μ as a share of the largest curvature, and the most that a poor start raises that to.
FIRST_DAMPING, MOST_CAUTIOUS = 1e-3, 100.0
# For a step that hardly needed its corrections, or that is too short to show in the loss.
FASTEST_FALL = 0.1
# How far above a column's norm its scale may lie: relative, shared in a leaf, or shared by all.
RELATIVE_RANGE, LEAF_RANGE, EVEN_RANGE = 1e4, 1e3, 1e6
# Several leaves this long, or this many parameters in all, are taken for coefficients of one kind.
LONG_LEAF, MANY_PARAMETERS = 8, 64
# Output weights between these sizes leave a network's damping μI.
_LEAST_PLAIN_UNIT, _MOST_PLAIN_UNIT = 0.01, 30.0
# How strongly a minibatch's verdict moves the damping, and after how many steps that fades.
_VERDICT_WEIGHT, _VERDICT_STEPS = 0.25, 30
_ANNEALING, _KEPT_RISE = 2.0, 4.0


class Scaling(NamedTuple):
    """What the scales D are made from.

    Attributes:
      stage: 0 in the first attempt of a fit, 1 in the second, and 2 after both. 3 makes D = I.
      start: The parameters that the state was made for.
      columns: The largest norm so far of each column of J, leaf after leaf.
    """

    stage: jax.Array
    start: PyTree
    columns: jax.Array

    def remembering(self, model: LinearModel, diagonal: jax.Array, forgets: Any) -> Scaling:
        if model.layout.in_network.all():
            return self
        earlier = self._replace(columns=jnp.where(forgets, 0, self.columns))
        norms = jnp.nan_to_num(earlier._norms(model, diagonal))
        return self._replace(columns=model.layout.to_leaf_order(norms))

    def squared_scales(
        self, model: LinearModel, diagonal: jax.Array, minibatch: bool = False
    ) -> jax.Array:
        """D², in the model's units, for a JᵀJ with this `diagonal`."""
        norms = self._norms(model, diagonal)
        sizes = jnp.maximum(jnp.abs(model.point), jnp.abs(model.from_step(self.start)))
        # Under a μ that never falls far, a parameter damped for being small would stay small.
        # A likelihood's coefficients start at zero, and many belong near it.
        is_general = model.problem.objective.criterion.is_general
        sizes = None if minibatch or (is_general and not model.layout.is_network) else sizes
        if model.layout.is_network:
            scales = _network_scales(model, diagonal, norms, sizes)
        else:
            scales = _curve_scales(model, norms, sizes, self.stage == SECOND_ATTEMPT)
        scales = jnp.where((scales > 0) & jnp.isfinite(scales), scales, 1)
        scales = jnp.minimum(scales, float(jnp.finfo(scales.dtype).max) ** 0.4)
        identity = model.from_shift(jnp.ones((), diagonal.dtype))
        return jnp.where(self.stage == IDENTITY, identity, scales**2)

    def _norms(self, model: LinearModel, diagonal: jax.Array) -> jax.Array:
        earlier = model.layout.from_leaf_order(self.columns)
        return jnp.maximum(jnp.sqrt(diagonal) * model.column_unit, earlier)


def initial_scaling(params: PyTree, is_identity: bool) -> Scaling:
    floating = [
        x for x in jax.tree.leaves(params) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)
    ]
    start = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), params)
    stage = jnp.int32(IDENTITY if is_identity else FIRST_ATTEMPT)
    return Scaling(stage, start, jnp.zeros(size(floating), working_dtype(params)))


def _curve_scales(
    model: LinearModel, norms: jax.Array, sizes: jax.Array | None, is_second: jax.Array
) -> jax.Array:
    """The first attempt's scales do not depend on units. The second's are as even as may be."""
    layout, columns = model.layout, norms / model.column_unit
    (largest, reach), _ = reduce_together([norms, columns if sizes is None else columns * sizes])
    even = jnp.minimum(largest / model.column_unit, EVEN_RANGE * columns)
    first = relative_scales(columns, sizes, reach)
    long_leaves = sum(part.size >= LONG_LEAF for part in layout.parts)
    if long_leaves > 1 or layout.size > min(MANY_PARAMETERS, sum(model.lengths)):
        shared = [jnp.full(piece.size, jnp.max(piece, initial=0)) for piece in layout.split(norms)]
        first = jnp.minimum(jnp.concatenate(shared) / model.column_unit, LEAF_RANGE * columns)
    return jnp.where(is_second, even, first)


def _network_scales(
    model: LinearModel, diagonal: jax.Array, columns: jax.Array, sizes: jax.Array | None
) -> jax.Array:
    """1 throughout, unless the targets have units that the output layer has to take on."""
    in_network, is_output = model.layout.in_network, model.layout.in_output_layer
    hidden = output_unit(model, diagonal) if is_output.any() else 1
    scales = jnp.where(is_output, 1, hidden).astype(diagonal.dtype)
    if in_network.all():
        return scales
    # Other parameters are measured against the hidden weights, which are about 1.
    unit = jnp.max(columns / scales, where=in_network, initial=0)
    return jnp.where(in_network, scales, relative_scales(columns, sizes, unit * hidden) / unit)


def relative_scales(columns: jax.Array, sizes: jax.Array | None, reach: jax.Array) -> jax.Array:
    """Damps each parameter's change relative to its size, within a range above its column."""
    if sizes is None:
        return columns
    highest = jnp.where(columns > 0, RELATIVE_RANGE * columns, jnp.inf)
    return jnp.fmax(jnp.fmin(reach / sizes, highest), columns)


def output_unit(model: LinearModel, diagonal: jax.Array | None = None) -> jax.Array:
    """The size that the output weights have, or by `diagonal` need; 1 where that is ordinary."""
    is_output = model.layout.in_output_layer
    curvatures = jnp.where(is_output, jnp.inf if diagonal is None else diagonal, 0)
    (largest,), (squares,) = reduce_together(
        maxima=[curvatures.astype(model.point.dtype)],
        sums=[jnp.where(is_output, model.point**2, 0)],
    )
    needed = model.data_loss.astype(largest.dtype) / largest
    size = jnp.sqrt(jnp.maximum(squares / int(is_output.sum()), needed))
    # Beyond the ordinary sizes it catches up quickly, but without a jump.
    large = jnp.maximum(jnp.minimum((size / _MOST_PLAIN_UNIT) ** 2, size), 1)
    small = jnp.minimum(jnp.maximum((size / _LEAST_PLAIN_UNIT) ** 2, size), 1)
    return jnp.where(size > 0, large * small, 1)


class Range(NamedTuple):
    """Where μ starts, and the level below which it would no longer change any step."""

    first: jax.Array
    floor: jax.Array

    def clip(self, damping: jax.Array) -> jax.Array:
        """`damping`, or the first one if that is 0."""
        damping = jnp.maximum(jnp.where(damping > 0, damping, self.first), self.floor)
        return jnp.minimum(damping, 1e-3 * float(jnp.finfo(damping.dtype).max))


def find_range(model: LinearModel, diagonal: jax.Array, scales: jax.Array, bold: bool) -> Range:
    """For a JᵀJ with this `diagonal`, and these squared `scales`."""
    limits, curvatures = jnp.finfo(diagonal.dtype), diagonal / scales
    negated = jnp.where(curvatures > 0, -curvatures, -jnp.inf)
    (most, least, reach), _ = reduce_together([curvatures, negated, diagonal * model.point**2])
    share = FIRST_DAMPING
    if not (bold or model.layout.is_network):
        share = cautious_share(model.loss.astype(reach.dtype), reach)
    floor = float(limits.eps) ** 2 * jnp.minimum(-least, most)
    return Range(share * most, jnp.fmax(floor, 1e3 * float(limits.tiny)))


def cautious_share(loss: jax.Array, reach: jax.Array) -> jax.Array:
    """Far from the data, a bold first step would throw a curve's parameters about."""
    share = jnp.clip(10 * loss / reach, FIRST_DAMPING, MOST_CAUTIOUS)
    return jnp.where(reach > 0, share, FIRST_DAMPING)


def after_success(
    schedule: str, factor: Any, ratio: jax.Array, is_easy: jax.Array, was_halved: Any
) -> Any:
    """The multiplier for an accepted step that gained `ratio` times what was predicted."""
    if schedule == "marquardt":
        return 1 / factor
    nielsen = jnp.clip(1 - (2 * ratio - 1) ** 3, jnp.where(is_easy, FASTEST_FALL, 1 / 3), 2)
    return jnp.where(was_halved, 2, nielsen)


def after_retries(attempts: jax.Array) -> jax.Array:
    """The multiplier after a minibatch's step, which takes back most of what its rejections added.

    No other rule lowers μ quickly there, so one early overshoot would slow the whole fit.
    """
    return jnp.minimum(1, _KEPT_RISE * 2.0 ** (attempts * (1 - attempts) // 2))


def after_rejection(schedule: str, factor: Any, rejections: jax.Array) -> Any:
    """The multiplier after so many rejections in a row."""
    return factor if schedule == "marquardt" else 1 << jnp.minimum(rejections, 30)


def after_fresh_batch(loss_before: jax.Array, loss_after: jax.Array, count: jax.Array) -> jax.Array:
    """The multiplier for a last step that changed the loss of an unseen batch like this.

    A step always helps on its own batch, so only the next one can judge it. Once the verdicts are
    mere noise, the damping grows as a power of the step count, which averages the batches.
    """
    verdict = jnp.nan_to_num(jnp.sign(loss_after - loss_before))
    age = count + _VERDICT_STEPS
    return jnp.exp(_VERDICT_WEIGHT * verdict * jnp.sqrt(_VERDICT_STEPS / age) + _ANNEALING / age)
