"""How many of the samplers' rows a step takes, and when and how a fit on samplers ends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._trees import PyTree, working_dtype
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import FitState

# Steps between evaluations of the held-out draw: of a least-squares method, and of any other.
EVALUATE_EVERY, EVALUATE_OTHERS_EVERY = 5, 100
# Evaluations in a period over which progress is judged. It is long once a step has all the rows.
_SHORT_PERIOD, _PLATEAU, _LONG_PERIOD = 2, 6, 10
# In a fast period the held-out loss falls by this factor, and in a level one by at most this share.
_FAST, _LEVEL = 8.0, 0.01
# A period is also level if it adds less than this share to the digits that the fit has gained.
_DIMINISHING = 0.015
# A step has fitted its own rows alone if their loss is this many times below the held-out one.
_OVERFIT = 3.0
# Of the loss at zero parameters, a solution leaves at most these shares: in all, and on drawn rows.
_MOST_LEFT, _MOST_LEFT_DRAWN = 0.1, 1e-4


class Sampling(NamedTuple):
    """The part of a fit's state that goes with samplers. Checkpoints store it.

    Attributes:
      origin: The parameters for the held-out draw of samplers that read them, or None.
      growth: How many times more rows a step takes than the first did.
      first: The highest held-out loss that any call of this fit began with.
      mark: The best held-out loss when this period began.
      evaluations: Evaluations since then.
      age: Evaluations since the fit began, was given another problem, or went on after its end.
      is_level: The last period brought no gain, though its steps had all the rows.
    """

    origin: PyTree
    growth: jax.Array
    first: jax.Array
    mark: jax.Array
    evaluations: jax.Array
    age: jax.Array
    is_level: jax.Array

    def anew(self, loss: jax.Array) -> Sampling:
        mark = loss.astype(self.mark.dtype)
        fresh = {"evaluations": jnp.int32(0), "age": jnp.int32(0), "is_level": jnp.array(False)}
        return self._replace(first=jnp.fmax(self.first, mark), mark=mark, **fresh)

    def rescaled(self, factor: jax.Array) -> Sampling:
        """For new weights, which multiply the best loss by this `factor`."""
        factor = factor.astype(self.mark.dtype)
        return self._replace(first=factor * self.first, mark=factor * self.mark)

    def after(self, loss: Any, own_loss: Any, first_share: float) -> Sampling:
        """After an evaluation, with the best `loss` so far and that on a step's rows.

        Plateaus last longer the older a fit is, so the wait for its end grows with its age.
        """
        has_all, evaluations = self.growth * first_share >= 1 - 1e-6, self.evaluations + 1
        least_gain = jnp.fmax(_LEVEL, (self.first / loss) ** _DIMINISHING - 1)
        is_flat = ~(jnp.abs(loss) * least_gain < jnp.abs(self.mark - loss))
        overfits = ~has_all & (_FAST * loss > self.mark) & (loss > _OVERFIT * own_loss)
        # More rows do not help on a plateau, unless it lasts.
        period = jnp.where(is_flat & ~overfits, _PLATEAU, _SHORT_PERIOD)
        period = jnp.where(has_all, jnp.maximum(_LONG_PERIOD, self.age // 3), period)
        growth = jnp.where(~has_all & (is_flat | overfits), 2 * self.growth, self.growth)
        judged = self.anew(loss)._replace(growth=growth, is_level=has_all & is_flat)
        waiting = self._replace(evaluations=evaluations)
        return optax.tree.where(evaluations >= period, judged, waiting)._replace(age=self.age + 1)


def is_solved(job: Job, state: FitState) -> jax.Array:
    """Whether the best point is far better than none at all, which a plateau is not.

    An equation's plateaus lie near the zero function. A bad start may lie far above both, so it is
    the measure only where the loss at zero is not finite.
    """

    def losses(params: PyTree) -> tuple[Any, ...]:
        params = job.inside(params)
        if job.objective is None:
            return (job.full_loss(params),) * 2
        terms = list(job.objective.terms(job.loss.complete(params), job.data, job.args).values())
        return sum(terms), sum(terms[place] for place in job.drawn)

    points = jax.tree.map(lambda x: jnp.stack([x, jnp.zeros_like(x)]), state.best_params)
    (total, at_zero), (drawn, _) = jax.lax.map(losses, points)
    measure = jnp.where(jnp.isfinite(at_zero), at_zero, state.sampling.first)
    return (total < _MOST_LEFT * measure) & (jnp.abs(drawn) <= _MOST_LEFT_DRAWN * measure)


def initial_sampling(params: PyTree, read_params: bool) -> Sampling:
    loss, count = np.zeros((), working_dtype(params)), np.int32(0)
    numbers: Any = np.int32(1), loss, loss, count, count, np.False_
    return Sampling(params if read_params else None, *numbers)
