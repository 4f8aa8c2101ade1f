"""Whether a point where an optimizer has stagnated is a minimum, judged by the true loss.

Derivatives only choose where to look: back along Newton's step, and both ways along whatever has
almost no curvature. There a minimum has walls, a saddle falls, and a plateau is open on one side.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp._trees import nudges, rounding_unit, scattered_numbers
from jaxopt_bp.curvature import hessian as hessians
from jaxopt_bp.curvature.hessian import Function, Hessian, sizes_of
from jaxopt_bp.curvature.undamped import Undamped
from jaxopt_bp.fit import kinks

_MOST_DENSE_PARAMETERS = 400
# The most single parameters that are probed, and so named.
_MOST_NAMED = 8
_NUM_EIGENVECTORS, _NUM_MIXTURES, _NUM_NUDGES, _NUM_FAR_POINTS = 3, 4, 4, 8
# In tolerances: the most that a weak direction costs at the parameters' size, a sure rise, and a
# sure gain.
_WEAK, _WALL, _SURE = 1e3, 100, 10
_NUM_RUNGS, _LEAST_DECADES = 32, 32
# As a share of the loss.
_LARGE_PROMISE, _SURE_SHARE = 0.1, 0.01
# As a share of Newton's step.
_SHORT_STEP = 1 / 64
# In rounding units of the squares of the model's terms.
_SURE_SIZE = 10
# A parameter has run far if it has grown or shrunk by this factor.
_FAR = 30
# Ranks are fractional, and a direction is lost once this share of it is.
_RANK_LOST = 0.25
# The parameters of a peak: its height, its place and its width.
_WHOLE_SHAPE = 3

_NEWTON_FRACTIONS = 4.0 ** np.arange(2, -8, -1)
_SLOPE_FRACTIONS = 16.0 ** np.arange(-1, -7, -1)
# Lengths inwards and outwards, where 1 takes a parameter to zero.
_SHORT = [*4.0 ** np.arange(-6, 0), 0.5]
_TO_ZERO = [*_SHORT, *(1 - 4.0 ** -np.array([1, 2, 3, 5, 8, 11]))]
_LENGTHS = np.array([[*_TO_ZERO, 17 / 16, 2, 4], -np.array([*_SHORT, *4.0 ** np.arange(9)])])
# The factors on a held parameter before each Gauss-Newton step, inwards and outwards.
_WALK = np.array([[1 / 2, 1, 1, 1, 1] * 8, [2, 1, 1, 1, 1] * 8])

type GaussNewton = Callable[[jax.Array, jax.Array], Undamped]


class Verdict(NamedTuple):
    """What `examine` found.

    Attributes:
      at_minimum: The point is a minimum.
      without_effect: Coordinates that the loss does not depend on there, padded with -1.
      lowest: The lowest point that it tried, or the point itself unless that is really lower.
      is_suspect: It lies in a valley where the linear model promises much. That may be too narrow
        to follow, or a true minimum at which two terms of the model coincide.
    """

    at_minimum: jax.Array
    without_effect: jax.Array
    lowest: Any
    is_suspect: Any = False


def no_names() -> jax.Array:
    return jnp.full(_MOST_NAMED, -1, jnp.int32)


class _Place(NamedTuple):
    """A point and its loss, with how far rounding moves that and the least change that counts."""

    loss_fn: Function
    point: jax.Array
    eps: float
    loss: jax.Array
    noise: jax.Array
    tolerance: jax.Array


class _Findings(NamedTuple):
    """What the trials so far have shown.

    Attributes:
      falls: Some trial gained more than rounding.
      is_lost: A parameter has run off until it has no effect.
      without_effect: For each coordinate, whether the loss is flat along it.
      in_valley: Likewise, for a direction that it shares with others.
      lowest: The lowest loss, and its point.
      promises: There is a valley, and Gauss-Newton's step predicts a large gain.
    """

    falls: jax.Array
    is_lost: jax.Array
    without_effect: jax.Array
    in_valley: jax.Array
    lowest: tuple[jax.Array, jax.Array]
    promises: jax.Array

    def having_tried(self, points: jax.Array, losses: jax.Array) -> _Findings:
        best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
        found = losses[best], points[best]
        return self._replace(lowest=optax.tree.where(found[0] < self.lowest[0], found, self.lowest))


def examine(
    loss_fn: Function,
    point: jax.Array,
    *,
    start: jax.Array,
    eps: float,
    free: jax.Array,
    in_network: np.ndarray,
    layers: list[slice],
    lenient: Any,
    has_kinks: bool,
    gauss_newton: GaussNewton | None,
) -> Verdict:
    """A minimum is a point where no trial gains more than rounding, and that is no plateau.

    Args:
      loss_fn: The loss, which must ignore the coordinates that are not free.
      point: The parameters.
      start: Where the fit began.
      eps: The parameters' rounding unit.
      free: Which of them the optimizer may move.
      in_network: Which belong to a network, where some idle units are no fault.
      layers: Its hidden weight matrices, none of which may be idle as a whole.
      lenient: The method has given up, so a digit less of the loss suffices.
      has_kinks: The loss has an operation whose slope can jump.
      gauss_newton: If there are residuals, their linear model at a point, for a mask.
    """
    gradient, product = hessians.derivatives(loss_fn, point)
    if len(point) <= _MOST_DENSE_PARAMETERS:
        hessian = hessians.dense_hessian(product, point, 1, _NUM_EIGENVECTORS)
    else:
        hessian = hessians.iterative_hessian(product, point, 100)
    size = sizes_of(point)
    effect = jnp.where(free, jnp.abs(hessian.diagonal * size) * size, jnp.inf)

    place, found = _backtrack(loss_fn, point, eps, gradient, hessian, lenient)
    if has_kinks and len(point) <= kinks.MOST_PARAMETERS:
        found = _leave_kinks(place, gradient, hessian, product, found)
    found = _survey(place, hessian, effect, in_network, found)
    if gauss_newton is not None:
        found = found._replace(falls=found.falls | _is_staircase(place, gradient, hessian))
        follow = functools.partial(_follow_valley, gauss_newton, place, start, free, effect)
        is_wanted = any_in_batch(jnp.any(found.in_valley))
        found = jax.lax.cond(is_wanted, follow, lambda found: found, found)
    influence = effect + jnp.abs(gradient) * size
    is_idle = (influence <= eps * place.tolerance) & in_network
    is_plateau = found.is_lost | (2 * jnp.sum(is_idle) > jnp.sum(free & in_network))
    # Some parameters may never have an effect, but not all.
    is_plateau |= jnp.any(found.without_effect) & jnp.all((influence == 0) | ~free)
    for layer in layers:
        is_plateau |= jnp.all(influence[layer] <= eps * jnp.abs(place.loss))
    is_plateau &= jnp.abs(place.loss) > place.noise
    (named,) = jnp.nonzero(found.without_effect, size=_MOST_NAMED, fill_value=-1)
    at_minimum = ~found.falls & ~is_plateau & jnp.isfinite(place.loss)
    return Verdict(at_minimum, named.astype(jnp.int32), found.lowest[1], found.promises)


def _backtrack(
    loss_fn: Function,
    point: jax.Array,
    eps: float,
    gradient: jax.Array,
    hessian: Hessian,
    lenient: Any,
) -> tuple[_Place, _Findings]:
    """Measures the rounding, and tries Newton's step and, for kinks, the signs of the slopes."""
    size, column = sizes_of(point), lambda numbers: jnp.asarray(numbers, point.dtype)[:, None]
    steps = jnp.concatenate(
        [
            jnp.zeros_like(point)[None],
            nudges(point, eps, _NUM_NUDGES),
            column(_NEWTON_FRACTIONS) * hessian.descend(gradient)[None],
            column(_SLOPE_FRACTIONS) * (-jnp.sign(gradient) * size)[None],
        ]
    )
    losses = jax.lax.map(loss_fn, point[None] + steps)
    loss, unit = losses[0], rounding_unit(losses)
    nudged = jnp.abs(losses[: 1 + _NUM_NUDGES] - loss)
    noise = jnp.max(nudged, where=jnp.isfinite(nudged), initial=0) + unit * jnp.abs(loss)
    digits = jnp.where(lenient, 4 * unit ** (2 / 3), 100 * unit).astype(loss.dtype)
    tolerance = digits * jnp.abs(loss) + noise + 1e3 * jnp.finfo(loss.dtype).tiny

    # A gain far beyond what the slope explains is rounding that the nudges were too short to show.
    gains = jnp.nan_to_num(jnp.minimum(loss - losses, -2 * (steps @ gradient).astype(loss.dtype)))
    gain, step = jnp.max(gains), steps[jnp.argmax(gains)]
    # Near a loss of zero, even the parameters' last few digits are most of it.
    is_short = (jnp.abs(step) <= eps ** (1 / 3) * size) | (jnp.abs(point + step) <= size / 4)
    last_digits = jnp.sum(jnp.abs(hessian.diagonal * size) * size) * eps ** (4 / 3)
    falls = (gain > tolerance) & ~(jnp.all(is_short) & (gain <= last_digits))
    # Only rounding stops a likelihood whose variance shrinks to nothing.
    falls |= (loss < 0) & ~(last_digits <= -loss)

    no, none = jnp.array(False), jnp.zeros(len(point), bool)
    place = _Place(loss_fn, point, eps, loss, noise, tolerance)
    found = _Findings(falls, no, none, none, (loss - tolerance, point), no)
    return place, found.having_tried(point[None] + steps, losses)


def _leave_kinks(
    place: _Place, gradient: jax.Array, hessian: Hessian, product: Function, found: _Findings
) -> _Findings:
    """Looks further where a smooth function with this slope would have fallen."""
    step = hessian.descend(gradient)
    unexplained = jnp.abs(gradient + product(step)) @ sizes_of(place.point)
    is_kink = ~found.falls & ~(jnp.abs(gradient @ step) + unexplained <= _SURE * place.tolerance)
    goal = place.loss - place.tolerance
    point, loss = kinks.search_along_kinks(place.loss_fn, place.point, goal, is_kink)
    return found.having_tried(point[None], loss[None])._replace(falls=found.falls | (loss < goal))


def _is_staircase(place: _Place, gradient: jax.Array, hessian: Hessian) -> jax.Array:
    """Whether a sum of squares rises, over a short step, by far more than its slopes allow.

    Even across a kink, the change lies between what the slopes at the two ends predict. If not,
    rounding has made a staircase of the loss, and each stair would pass for a minimum.
    """
    point, loss, size = place.point, place.loss, sizes_of(place.point)
    steps = _SHORT_STEP * jnp.outer(np.array([1, -1], point.dtype), hessian.descend(gradient))
    slope_of = hessians.gradient_of(place.loss_fn, point)
    after, beyond = jax.lax.map(lambda x: (place.loss_fn(x), slope_of(x)), point[None] + steps)
    near, far, level = steps @ gradient, jnp.sum(steps * beyond, 1), jnp.abs(loss)
    excess = jnp.max(after - loss - jnp.maximum(jnp.maximum(near, far), 0))
    is_promising = -near[0] > jnp.maximum(_SHORT_STEP * _SURE_SHARE * level, place.tolerance)
    is_rough = jnp.fmax(excess, place.noise) > _SURE_SHARE * level
    # A loss near the rounding of the model's terms is rough at a true minimum too.
    is_large = level > _SURE_SIZE * place.eps * jnp.sum(jnp.abs(hessian.diagonal * size) * size)
    return is_large & (is_rough | (is_promising & (excess > place.tolerance)))


def _survey(
    place: _Place, hessian: Hessian, effect: jax.Array, in_network: np.ndarray, found: _Findings
) -> _Findings:
    """Probes the weakest parameters, the weakest eigenvectors, and mixtures of weak parameters."""
    point, size, weak = place.point, sizes_of(place.point), _WEAK * place.tolerance
    candidates = jnp.where(in_network, jnp.inf, effect)
    weakest = jax.lax.top_k(-candidates, min(len(point), _MOST_NAMED))[1]
    singles = jax.nn.one_hot(weakest, len(point), dtype=point.dtype) * size[None]
    # Several parameters may have an effect only together, as the layers of a zero network do.
    mixtures = scattered_numbers((_NUM_MIXTURES, len(point)), point.dtype)
    mixtures *= jnp.where(effect <= weak, size, 0)[None]
    directions = jnp.concatenate([singles, hessian.lowest, mixtures])
    own = (hessian.diagonal * size * size)[weakest]
    curvatures = jnp.concatenate([own, hessian.curvatures, jnp.zeros_like(mixtures[:, 0])])

    # Each direction takes the parameter that it changes most to zero.
    relative = directions / _nonzero(point)[None]
    leading = jnp.take_along_axis(relative, jnp.argmax(jnp.abs(relative), 1)[:, None], 1)
    directions, curvatures = -directions / leading, curvatures / leading[:, 0] / leading[:, 0]
    wanted = jnp.concatenate(
        [
            candidates[weakest] <= weak,
            curvatures[len(weakest) : -_NUM_MIXTURES] <= weak,
            jnp.full(_NUM_MIXTURES, jnp.sum(effect <= weak) > 1),
        ]
    )

    def probe_next(carry: tuple[jax.Array, _Findings]) -> tuple[jax.Array, _Findings]:
        wanted, found = carry
        index = jnp.argmax(wanted)
        direction = jnp.where(wanted[index], directions[index], 0)
        kind = index < len(weakest), index >= len(wanted) - _NUM_MIXTURES
        return wanted.at[index].set(False), _probe(
            place, direction, curvatures[index], *kind, found
        )

    return jax.lax.while_loop(lambda carry: jnp.any(carry[0]), probe_next, (wanted, found))[1]


def _probe(
    place: _Place,
    direction: jax.Array,
    curvature: jax.Array,
    is_single: jax.Array,
    is_mixture: jax.Array,
    found: _Findings,
) -> _Findings:
    """Follows the loss far both ways, and asks of a single parameter if it matters elsewhere."""
    point, dtype, wall = place.point, place.point.dtype, _WALL * place.tolerance
    to_wall = jnp.nan_to_num(jnp.sqrt(2 * wall / jnp.abs(curvature)), posinf=0).astype(dtype)
    lengths = jnp.append(jnp.asarray(_LENGTHS.ravel(), dtype), jnp.stack([to_wall, -to_wall]))
    far = jnp.where(is_single, _scattered_around(point, 3), point[None])
    doubled = jnp.where(direction[None] != 0, 2 * far, far)
    shrunk = jnp.where(is_single & (direction[None] != 0), _ladder(point), point[None])
    along = point[None] + lengths[:, None] * direction[None]
    trials = jnp.concatenate([along, far, doubled, shrunk])
    losses = jax.lax.map(place.loss_fn, trials)
    changes, at_wall, before, after, on_ladder = jnp.split(
        losses - place.loss, np.cumsum([_LENGTHS.size, 2, len(far), len(far)])
    )
    changes = changes.reshape(_LENGTHS.shape)

    # Rounding grows with the parameters.
    allowed = place.tolerance + place.noise * jnp.asarray(np.abs(_LENGTHS), changes.dtype)
    departs = ~(jnp.abs(changes) <= allowed)
    # Only the first departure counts: a lower basin beyond a wall takes nothing from this one.
    first = jnp.take_along_axis(changes, jnp.argmax(departs, 1)[:, None], 1)[:, 0]
    as_predicted = (jnp.abs(at_wall) > wall / 4) & (jnp.abs(at_wall) < 4 * wall)
    falls = jnp.any(jnp.any(departs, 1) & (first < 0))
    falls |= (curvature < 0) & jnp.any(as_predicted & (at_wall < 0))
    is_flat = ~jnp.all(as_predicted & (at_wall > 0))

    differs = jnp.abs(after - before) > place.eps**0.5 * jnp.abs(before + place.loss)
    matters = jnp.any(departs[0]) | jnp.any(differs) | jnp.any(jnp.abs(on_ladder) > wall)
    is_open = ~jnp.any(departs[1] & ~jnp.isnan(changes[1]))
    # A width or a time constant runs off towards zero, beyond which the loss jumps.
    jumps = ~(jnp.abs(changes[0, len(_TO_ZERO)]) <= wall)
    has_vanished = ~jnp.any(departs[0, : len(_TO_ZERO)]) & jumps
    is_lost = is_single & is_flat & ((is_open & matters) | has_vanished)
    is_level = is_flat & ~jnp.any(departs[:, : len(_SHORT)])
    is_named = is_lost | (is_level & ~is_mixture & (falls | (is_single & is_open)))
    moved = jnp.abs(direction) > sizes_of(point) / 4
    return found.having_tried(trials, losses)._replace(
        falls=found.falls | falls,
        is_lost=found.is_lost | is_lost,
        without_effect=found.without_effect | (is_named & moved),
        in_valley=found.in_valley | (is_flat & ~is_single & ~is_mixture & moved),
    )


def _follow_valley(
    gauss_newton: GaussNewton,
    place: _Place,
    start: jax.Array,
    free: jax.Array,
    effect: jax.Array,
    found: _Findings,
) -> _Findings:
    """Looks along a curved valley, which no straight probe follows.

    One parameter is held at other sizes while the rest adapt. If that gains nothing, they may
    still have run off together. A redundant model has such valleys too, but its Jacobian lacks
    that direction everywhere.
    """
    point, origin = place.point, jnp.where(start != 0, start, place.point)
    is_held = jnp.arange(len(point)) == jnp.argmax(jnp.where(found.in_valley, effect, -1))
    elsewhere = [point[None], origin[None], _scattered_around(origin, 1)]
    elsewhere += [_scattered_around(point, decades) for decades in (3, 6, 9)]
    num_ranked = sum(map(len, elsewhere))
    # One loop serves the ranks and both walks, so that the solve compiles once.
    origins = jnp.concatenate([*elsewhere, jnp.tile(point, (_WALK.size, 1))])
    factors = jnp.asarray(np.append(np.ones(num_ranked), _WALK), point.dtype)
    is_walk = np.arange(len(origins)) >= num_ranked
    goes_on = is_walk & ((np.arange(len(origins)) - num_ranked) % _WALK.shape[1] > 0)

    def visit(last: jax.Array, stop: tuple) -> tuple[jax.Array, tuple]:
        origin, factor, is_walk, goes_on = stop
        here = jnp.where(goes_on, last, origin) * jnp.where(is_held, factor, 1)
        model = gauss_newton(here, free & ~(is_held & is_walk))
        there = here + model.step
        return there, (model, there, place.loss_fn(there))

    _, (models, points, losses) = jax.lax.scan(visit, point, (origins, factors, is_walk, goes_on))
    is_valley = jnp.any(found.in_valley)  # Under `vmap` it may be another fit's.
    sure = _SURE * place.tolerance
    is_lower = is_valley & is_walk & (losses < place.loss - sure)
    growth = jnp.abs(point / origin)
    is_far = (growth > _FAR) | (growth < 1 / _FAR)
    # From a start of zero no distance is far, so there the other parameters must tell.
    has_run = found.in_valley & (is_far | ((start == 0) & jnp.any(is_far)))
    has_lost_rank = jnp.any(models.rank[:num_ranked] > models.rank[0] + _RANK_LOST)
    # A peak far from its data lacks a direction wherever one looks. Few redundancies are so wide.
    lost = has_run & (has_lost_rank | (jnp.sum(found.in_valley & is_far) >= _WHOLE_SHAPE))
    promise = models.promise[0]
    return found.having_tried(points, jnp.where(is_lower, losses, jnp.inf))._replace(
        falls=found.falls | jnp.any(is_lower),
        promises=is_valley & (promise > _LARGE_PROMISE) & (promise * jnp.abs(place.loss) > sure),
        is_lost=found.is_lost | jnp.any(lost),
        without_effect=found.without_effect | lost,
    )


def _ladder(point: jax.Array) -> jax.Array:
    """Each coordinate at ever smaller sizes, with both signs, however far it has run."""
    decades = jnp.maximum(2 * jnp.log10(sizes_of(point)), _LEAST_DECADES)
    shares = jnp.arange(1, _NUM_RUNGS + 1, dtype=point.dtype)[:, None] / _NUM_RUNGS
    sizes = 10 ** (jnp.log10(sizes_of(point))[None] - shares * decades[None])
    return jnp.concatenate([sizes, -sizes])


def _scattered_around(point: jax.Array, decades: float) -> jax.Array:
    exponents = decades * scattered_numbers((_NUM_FAR_POINTS, len(point)), point.dtype)
    return _nonzero(point)[None] * 10**exponents


def _nonzero(point: jax.Array) -> jax.Array:
    return jnp.where(point != 0, point, 1)
