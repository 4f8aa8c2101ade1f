"""What the searches and the methods built on them report and check alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._checks import check_count
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, working_dtype


class SearchInfo(NamedTuple):
    """How the last update went.

    Attributes:
      accepted: False if no trial improved on the start, so that the update is zero.
      num_trials: How often the loss was evaluated at a new point.
    """

    accepted: jax.Array
    num_trials: jax.Array

    def report(self, **fields: Any) -> Report:
        """The report of a state that holds this record."""
        return Report(searches=True, rejected=~self.accepted, accumulates=False, **fields)


def initial_info() -> SearchInfo:
    return SearchInfo(jnp.asarray(True), jnp.zeros((), jnp.int32))


def check_budget(name: str, value: object) -> None:
    """A count that only ends a loop may be an array, as `optax.inject_hyperparams` makes it."""
    if not isinstance(value, jax.Array):
        check_count(name, value, least=1)


def check_params(params: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if callable(leaf) or not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is not a floating-point array, so it has no "
                "gradient. Convert it to float, or leave it out of the parameters."
            )


def state_scalar(number: jax.typing.ArrayLike, params: PyTree) -> jax.Array:
    """A new buffer in the working dtype of `params`, so that the state can be donated."""
    return jnp.array(jnp.real(number), working_dtype(params))
