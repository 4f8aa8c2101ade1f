"""Levenberg-Marquardt whose weight decay follows MacKay's evidence update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.curvature import Problem, on_problem, place_like
from jaxopt_bp.objectives.objective import broadcast_prefix
from jaxopt_bp.optimizers import evidence as _evidence
from jaxopt_bp.optimizers.damped_search import Settings, search_damping
from jaxopt_bp.optimizers.damped_state import LevenbergMarquardtState, initial_state
from jaxopt_bp.optimizers.least_squares import Forces, StepInfo, read_forces
from jaxopt_bp.optimizers.levenberg_marquardt import checked_options

# Steps without a better evidence after which more fitting is overfitting.
_PATIENCE = 30


class BayesianState(NamedTuple):
    """The state of `bayesian_regularization`.

    Attributes:
      weight_decay: The λ of each leaf for the next update; 0 until the first has chosen them.
      effective_parameters: How many parameters the data determine.
      noise: The estimated standard deviation of a residual; 0 for `cross_entropy`.
      log_evidence: The highest so far, up to a constant.
      since_best: Updates since then.
      inner: The state of Levenberg-Marquardt. Its `info.loss` leaves out the weight decay.
    """

    weight_decay: PyTree
    effective_parameters: jax.Array
    noise: jax.Array
    log_evidence: jax.Array
    since_best: jax.Array
    inner: LevenbergMarquardtState

    full_batch_only = True  # pyright: ignore[reportGeneralTypeIssues]
    # It trades loss for simplicity, so the lowest loss is not the best point.
    last_is_best = True  # pyright: ignore[reportGeneralTypeIssues]

    @property
    def info(self) -> StepInfo:
        return self.inner.info


def bayesian_regularization(
    mask: PyTree = None,
    *,
    initial_damping: Any = None,
    corrections: Any = 0,
    max_attempts: Any = 20,
    solver: str = "auto",
    memory_limit: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt that tunes its own weight decay, as MATLAB's `trainbr` does.

    It stands in a chain as `levenberg_marquardt` does and takes the same keywords. It needs the
    full batch and standardised inputs, but no validation set.

    Each update lowers E + Σ λ‖w‖² for the loss E, then sets λ = γ_w·E / ((m - γ)·‖w‖²). Here m
    counts residuals, γ = tr(JᵀJ(JᵀJ + λ)⁻¹) is the effective number of parameters, and γ_w is the
    share of the weights w. A model with several weight matrices has a λ for each and one for all
    other leaves; any other model has a single λ. `info.stalled` tells `fit` to stop once these
    have settled or the evidence has not risen for 30 steps. The state reports `weight_decay`,
    `effective_parameters` and `noise`.

    Args:
      mask: Which parameters decay: a pytree prefix of booleans, or a function of the parameters
        that returns one. By default all. Under `optax.inject_hyperparams`, a `mask` or a
        `memory_limit` belongs in `static_args`.
      initial_damping: As in `levenberg_marquardt`.
      corrections: As in `levenberg_marquardt`.
      max_attempts: As in `levenberg_marquardt`.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxopt_bp as bp
      >>> x = jax.random.normal(jax.random.key(0), (500, 5))
      >>> y = x.sum(1) + 0.3 * jax.random.normal(jax.random.key(1), (500,))
      >>> loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
      >>> result = bp.fit(loss, jnp.zeros(5), (x, y), bp.bayesian_regularization())
      >>> found = result.state.optimizer
      >>> print(f"{found.noise:.1f} {found.effective_parameters:.0f}")
      0.3 5

    References:
      MacKay, A practical Bayesian framework for backpropagation networks, 1992.
    """
    return transformation(
        "bayesian_regularization",
        _init,
        _rule,
        needs=("params", "value_fn"),
        mask=mask,
        settings=Settings("gain_ratio", None, corrections, max_attempts),
        **checked_options(initial_damping, corrections, max_attempts, solver, memory_limit),
    )


def _init(params: PyTree, *, initial_damping: Any, **_: Any) -> BayesianState:
    inner = initial_state(params, initial_damping)
    zero = lambda *_: jnp.zeros_like(inner.damping)
    return BayesianState(
        jax.tree.map(zero, params), zero(), zero(), zero() - jnp.inf, jnp.int32(0), inner
    )


def _rule(
    updates: PyTree,
    state: BayesianState,
    params: PyTree,
    call: Call,
    *,
    mask: PyTree,
    settings: Settings,
    initial_damping: Any,
    **how: Any,
) -> tuple[PyTree, BayesianState]:
    def step(problem: Problem, updates: PyTree, grad: PyTree, state: Any, *options: Any) -> Any:
        return _step(problem, read_forces(problem, updates, grad), state, call, *options)

    operands = updates, call.grad, state, settings, _decaying_leaves(mask, params)
    updates, state = on_problem("bayesian_regularization", step, params, call, operands, **how)
    inner = state.inner._replace(last_step=place_like(state.inner.last_step, params))
    return updates, state._replace(inner=inner)


def _decaying_leaves(mask: PyTree, params: PyTree) -> list[Any] | None:
    if mask is None:
        return None
    is_function = callable(mask) and jax.tree.structure(mask) != jax.tree.structure(params)
    flags = broadcast_prefix("mask", mask(params) if is_function else mask, params)
    pairs = zip(flags, jax.tree.leaves(params), strict=True)
    flags = [False if flag is None else flag for flag, leaf in pairs if is_inexact_array(leaf)]
    if all(flag is False for flag in flags):
        raise ValueError("mask leaves no parameter to regularise; use levenberg_marquardt.")
    return flags


def _step(
    problem: Problem,
    forces: Forces,
    state: BayesianState,
    call: Call,
    settings: Settings,
    flags: Any,
) -> tuple[PyTree, BayesianState]:
    layout = problem.layout
    decays = forces.confine(jnp.ones_like(problem.point) if flags is None else layout.spread(flags))
    stored, structure = jax.tree.flatten(state.weight_decay)
    places = [i for i, leaf in enumerate(jax.tree.leaves(problem.params)) if is_inexact_array(leaf)]
    rates = jnp.stack([stored[i] for i in places])
    rates = jnp.where(rates > 0, rates, _evidence.first_decay(problem))
    forces = forces.with_decay(layout.spread(list(rates)) * decays, problem.point)
    updates, inner, system = search_damping(problem, forces, state.inner, settings, call.hints)

    # Reading `inner` also orders this factorization after the search, as `Problem.total` needs.
    precise = inner.precise | (state.inner.precise & (state.inner.damping > 0))
    found = _evidence.estimate(problem, forces, rates, decays, precise, system)
    rates, settled = _evidence.next_rates(rates, found, inner)
    by_place = dict(zip(places, rates, strict=True))
    weight_decay = structure.unflatten([by_place.get(i, old) for i, old in enumerate(stored)])

    # The evidence of other data, or of a run that has ended, is no yardstick.
    is_same_data = jnp.isclose(problem.loss, state.info.loss, rtol=1e-3, atol=0)
    rises = ~(found.log_evidence <= state.log_evidence) | ~is_same_data | state.info.stalled
    best = jnp.where(rises, jnp.nan_to_num(found.log_evidence, nan=-jnp.inf), state.log_evidence)
    since_best = jnp.where(rises, 0, state.since_best + 1)
    keep = ~inner.info.finite | (inner.retry.attempts > 0) | ~jnp.isfinite(found.effective)
    fields = optax.tree.where(
        keep, state[:-1], (weight_decay, found.effective, found.noise, best, since_best)
    )

    has_peaked = ~keep & (since_best >= _PATIENCE)
    info = inner.info._replace(
        stalled=has_peaked | (inner.info.stalled & (settled | ~inner.info.finite)),
        at_minimum=has_peaked | inner.info.at_minimum,
    )
    return updates, BayesianState(*fields, inner._replace(info=info))  # pyright: ignore[reportCallIssue]
