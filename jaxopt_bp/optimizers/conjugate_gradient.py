"""Nonlinear conjugate gradient."""

from typing import Any

import optax

from jaxopt_bp._checks import check_choice, check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree
from jaxopt_bp.linesearch.common import check_budget
from jaxopt_bp.linesearch.nested import init_search, run_search
from jaxopt_bp.linesearch.vectors import cast_like
from jaxopt_bp.linesearch.wolfe import scale_by_wolfe_linesearch
from jaxopt_bp.optimizers.conjugate_directions import (
    Formula,
    ScaleByConjugateGradientState,
    initial_directions,
    turn,
)

_FORMULAS: dict[str, Formula] = {
    "polak_ribiere": lambda of: (of.square - of.overlap, of.last_square),
    "fletcher_reeves": lambda of: (of.square, of.last_square),
    "hestenes_stiefel": lambda of: (of.square - of.overlap, of.slope - of.last_slope),
}


def conjugate_gradient(
    *,
    beta: str = "polak_ribiere",
    linesearch: optax.GradientTransformation | None = None,
    restart_every: int | None = None,
    max_overlap: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Searches along conjugate directions, p = −g + βp. For the full batch only.

    With exact searches it minimises a quadratic of n variables in n updates, and it stores only
    three vectors. The loss never rises, whichever search is used:
    if it finds nothing better, the update is zero and the `info.accepted` in the state is False.

    `update` needs `params`, `value` and `value_fn`. The state is a chain's, with the search last,
    so `optax.value_and_grad_from_state` saves a gradient in each step. No option has to be static
    under `optax.inject_hyperparams`.

    Args:
      beta: `"polak_ribiere"`, `"fletcher_reeves"` or `"hestenes_stiefel"`.
      linesearch: `scale_by_wolfe_linesearch()` by default. Any of Optax's searches works too;
        give its zoom search `curv_rtol=0.1`.
      restart_every: Start afresh with p = −g after this many updates; by default, after as many
        as there are parameters. It also restarts whenever p would not point downhill.
      max_overlap: Powell's test: also restart when |gᵀg′| reaches this fraction of gᵀg, for the
        last gradient g′. He proposed 0.2.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxopt_bp as bp
      >>> loss = lambda x: x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]
      >>> opt, x = bp.conjugate_gradient(), jnp.array([0.5, 0.5])
      >>> state = opt.init(x)
      >>> for _ in range(2):
      ...     value, grad = jax.value_and_grad(loss)(x)
      ...     step, state = opt.update(grad, state, x, value=value, grad=grad, value_fn=loss)
      ...     x += step
      >>> print(f"{x[0]:.3f} {x[1]:.3f}")
      -1.000 0.500

    References:
      Nocedal and Wright, Numerical Optimization, 2nd edition, section 5.2.
    """
    if linesearch is None:
        linesearch = scale_by_wolfe_linesearch()
    if not isinstance(linesearch, optax.GradientTransformation):
        raise TypeError(
            "linesearch must be an Optax transformation, such as bp.scale_by_golden_section(), "
            f"not {linesearch!r}."
        )
    return transformation(
        "conjugate_gradient",
        _init,
        _rule,
        needs=("params", "value", "value_fn"),
        unbounded="a step that is cut short at one spoils its conjugate directions",
        linesearch=linesearch,
        **_direction_options(beta, restart_every, max_overlap),
    )


def scale_by_conjugate_gradient(
    *,
    beta: str = "polak_ribiere",
    restart_every: int | None = None,
    max_overlap: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Turns gradients into conjugate directions: `conjugate_gradient` without its search.

    Like `optax.scale_by_lbfgs` it returns −p, which points uphill. Follow it with
    `optax.scale(-1)` and a line search. `update` needs only the gradient. No option has to be
    static under `optax.inject_hyperparams`.

    Args:
      beta: As in `conjugate_gradient`.
      restart_every: As in `conjugate_gradient`.
      max_overlap: As in `conjugate_gradient`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> opt = bp.scale_by_conjugate_gradient(beta="fletcher_reeves")
      >>> _, state = opt.update(jnp.array([2.0, 0.0]), opt.init(jnp.zeros(2)))
      >>> direction, state = opt.update(jnp.array([0.0, 1.0]), state)
      >>> print(direction, state.beta)
      [0.5 1. ] 0.25
    """
    return transformation(
        "scale_by_conjugate_gradient",
        _init_directions,
        _direction_rule,
        needs=(),
        unbounded="a step that is cut short at one spoils its conjugate directions",
        **_direction_options(beta, restart_every, max_overlap),
    )


def _direction_options(beta: str, restart_every: int | None, max_overlap: float | None) -> dict:
    check_choice("beta", beta, _FORMULAS)
    if restart_every is not None:
        check_budget("restart_every", restart_every)
    check_range("max_overlap", max_overlap, 0)
    return {"beta": beta, "restart_every": restart_every, "max_overlap": max_overlap}


def _init_directions(params: PyTree, **_: object) -> ScaleByConjugateGradientState:
    return initial_directions(params)


def _direction_rule(
    updates: PyTree,
    state: ScaleByConjugateGradientState,
    params: PyTree,
    call: Call,
    *,
    beta: str,
    **options: Any,
) -> tuple[PyTree, ScaleByConjugateGradientState]:
    state = turn(updates, state, formula=_FORMULAS[beta], **options)
    return cast_like(optax.tree.scale(-1, state.direction), updates), state


def _init(params: PyTree, *, linesearch: optax.GradientTransformation, **_: object) -> tuple:
    return initial_directions(params), *init_search(linesearch, params)


def _rule(
    updates: PyTree,
    state: tuple,
    params: PyTree,
    call: Call,
    *,
    linesearch: optax.GradientTransformation,
    beta: str,
    **options: Any,
) -> tuple[PyTree, tuple]:
    directions = turn(updates, state[0], formula=_FORMULAS[beta], **options)
    if call.grad is None:
        call = call._replace(grad=updates)
    updates, search_state = run_search(linesearch, directions.direction, state[1:], params, call)
    return updates, (directions, *search_state)
