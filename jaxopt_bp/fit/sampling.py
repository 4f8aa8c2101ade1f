"""How many of the samplers' rows a step takes, and when a fit on samplers has levelled off."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._trees import PyTree, working_dtype

# Steps between evaluations of the held-out draw: of a least-squares method, and of any other.
EVALUATE_EVERY, EVALUATE_OTHERS_EVERY = 5, 100
# Evaluations in a period over which progress is judged: while rows can be added, and at least after.
_SHORT_PERIOD, _LONG_PERIOD = 2, 10
# The factors by which the held-out loss falls in a period that is fast, or not quite level.
FAST, _LEVEL = 2.0, 1.01
# A step has fitted its own rows alone if their loss is this many times below the held-out one.
OVERFIT = 3.0


class Sampling(NamedTuple):
    """The part of a fit's state that goes with samplers. Checkpoints store it.

    Attributes:
      origin: The parameters for the held-out draw of samplers that read them, or None.
      growth: How many times more rows a step takes than the first did.
      mark: The best held-out loss when this period began.
      evaluations: Evaluations since then.
      is_level: The last period brought no gain, though its steps had all the rows.
    """

    origin: PyTree
    growth: jax.Array
    mark: jax.Array
    evaluations: jax.Array
    is_level: jax.Array

    def anew(self, loss: jax.Array) -> "Sampling":
        mark = loss.astype(self.mark.dtype)
        return self._replace(mark=mark, evaluations=jnp.int32(0), is_level=jnp.array(False))

    def after(self, loss: Any, own_loss: Any, first_share: float, age: Any) -> "Sampling":
        """After evaluation number `age`, with the best `loss` so far and that on a step's rows.

        Plateaus last longer the older a fit is, so the wait for its end grows with its age.
        """
        has_all, counted = (
            self.growth * first_share >= 1,
            self._replace(evaluations=self.evaluations + 1),
        )
        period = jnp.where(has_all, jnp.maximum(_LONG_PERIOD, age // 3), _SHORT_PERIOD)
        is_flat = ~(jnp.abs(loss) * (_LEVEL - 1) < self.mark - loss)
        is_slow = (FAST * loss > self.mark) & (loss > OVERFIT * own_loss)
        growth = jnp.where(~has_all & (is_flat | is_slow), 2 * self.growth, self.growth)
        judged = self.anew(loss)._replace(growth=growth, is_level=has_all & is_flat)
        return optax.tree.where(counted.evaluations >= period, judged, counted)


def initial_sampling(params: PyTree, read_params: bool) -> Sampling:
    mark = np.array(np.inf, working_dtype(params))
    return Sampling(params if read_params else None, np.int32(1), mark, np.int32(0), np.False_)
