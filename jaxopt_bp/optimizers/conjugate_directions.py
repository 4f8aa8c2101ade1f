"""The turn from one conjugate direction to the next, shared by both conjugate gradient methods."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.common import check_params, state_scalar
from jaxopt_bp.linesearch.vectors import dot, size, widen, zero_unless, zeros_like


class ScaleByConjugateGradientState(NamedTuple):
    """State of `scale_by_conjugate_gradient`.

    Attributes:
      direction: The last direction p, which points downhill.
      last_gradient: The gradient g from which it was made.
      last_square: gᵀg.
      last_slope: gᵀp.
      beta: The share of the direction before it in p; 0 at a restart.
      since_restart: The number of directions since the last restart, that one included.
    """

    direction: PyTree
    last_gradient: PyTree
    last_square: jax.Array
    last_slope: jax.Array
    beta: jax.Array
    since_restart: jax.Array

    def report(self) -> Report:
        return Report(full_batch_only=True)


class Products(NamedTuple):
    """The inner products of the gradient g, the last one g′ and the last direction p."""

    square: jax.Array  # gᵀg
    overlap: jax.Array  # gᵀg′
    slope: jax.Array  # gᵀp
    last_square: jax.Array  # g′ᵀg′
    last_slope: jax.Array  # g′ᵀp


type Formula = Callable[[Products], tuple[jax.Array, jax.Array]]
"""Gives the numerator and denominator of β."""


def initial_directions(params: PyTree) -> ScaleByConjugateGradientState:
    check_params(params)
    return ScaleByConjugateGradientState(
        direction=zeros_like(widen(params)),
        last_gradient=zeros_like(widen(params)),
        last_square=state_scalar(0, params),
        last_slope=state_scalar(0, params),
        beta=state_scalar(0, params),
        since_restart=jnp.zeros((), jnp.int32),
    )


def turn(
    gradient: PyTree,
    state: ScaleByConjugateGradientState,
    formula: Formula,
    restart_every: int | None = None,
    max_overlap: float | None = None,
) -> ScaleByConjugateGradientState:
    """Makes p = −g + βp. A gradient that is not finite gives p = 0, and a restart after it."""
    gradient = optax.tree.cast_like(widen(gradient), state.last_gradient)
    products = Products(
        dot(gradient, gradient),
        dot(gradient, state.last_gradient),
        dot(gradient, state.direction),
        state.last_square,
        state.last_slope,
    )
    top, bottom = formula(products)
    beta = top / jnp.where(bottom != 0, bottom, 1)
    # An unchanged gradient means that the last direction led nowhere.
    changed = (products.square != products.last_square) | (products.overlap != products.square)
    keep = (bottom != 0) & jnp.isfinite(beta) & changed & (beta * products.slope < products.square)
    keep &= state.since_restart < (size(gradient) if restart_every is None else restart_every)
    if max_overlap is not None:
        keep &= jnp.abs(products.overlap) < jnp.real(max_overlap) * products.square
    beta = jnp.where(keep, beta, 0)

    direction = jax.tree.map(lambda g, p: beta * p - g, gradient, state.direction)
    slope = jnp.where(keep, beta * products.slope, 0) - products.square
    since_restart = jnp.where(keep, state.since_restart + 1, 1)
    turned = ScaleByConjugateGradientState(
        direction, gradient, products.square, slope, beta, since_restart
    )
    return zero_unless(jnp.isfinite(products.square), turned)
