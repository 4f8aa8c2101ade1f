"""Levenberg-Marquardt whose weight decay follows MacKay's evidence update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report, StepInfo
from jaxopt_bp._trees import PyTree, broadcast_prefix, is_inexact_array
from jaxopt_bp.curvature import LinearModel, System, solver_options
from jaxopt_bp.optimizers import evidence
from jaxopt_bp.optimizers.least_squares import Regularization, on_linear_model, read_regularization
from jaxopt_bp.optimizers.levenberg_marquardt import (
    LevenbergMarquardtState,
    Settings,
    checked_options,
    damped_update,
    initial_state,
    placed,
)

# More fitting is overfitting once so many steps have not raised the log evidence. That of a network
# creeps up for hundreds of steps as spare units fade, so there a rise has to be this large.
_PATIENCE, _LEAST_RISE = 30, 1.0
# The fewest and the most steps without decay.
_WARM_UP_STEPS = 8, 50


class BayesianState(NamedTuple):
    """The state of `bayesian_regularization`.

    Attributes:
      weight_decay: The λ of each leaf for the next update; 0 during the warm-up.
      effective_parameters: How many parameters the data determine.
      noise: The estimated standard deviation of a residual; 0 for `cross_entropy`.
      log_evidence: Its value when it last rose by 1, up to a constant.
      since_best: Updates since then.
      inner: The state of Levenberg-Marquardt. Its `info.loss` leaves out the weight decay.
    """

    weight_decay: PyTree
    effective_parameters: jax.Array
    noise: jax.Array
    log_evidence: jax.Array
    since_best: jax.Array
    inner: LevenbergMarquardtState

    @property
    def info(self) -> StepInfo:
        return self.inner.info

    def report(self) -> Report:
        return self.inner.report()._replace(
            full_batch_only=True,
            regularized=True,
            restart=None,
            evidence=(self.effective_parameters, self.noise),
        )


def bayesian_regularization(
    mask: PyTree = None,
    *,
    initial_damping: Any = None,
    corrections: Any = 0,
    max_attempts: Any = 20,
    solver: str = "auto",
    memory_limit: float | None = None,
    hardware: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt that tunes its own weight decay, as MATLAB's `trainbr` does.

    It stands in a chain as `levenberg_marquardt` does and takes the same keywords. It needs the
    full batch and standardised inputs, but no validation set.

    It warms up with plain steps, eight or more for residuals, to find the signal and its units.
    Each later update lowers E + Σ λ‖w‖² for the loss E, and moves λ towards γ_w·E/((m - γ)·‖w‖²).
    Here m counts residuals, γ = tr(JᵀJ(JᵀJ + λ)⁻¹) is the effective number of parameters, and γ_w
    is the share of the weights w. A model with several weight matrices has a λ for each and one
    for all other leaves; any other model has a single λ. `info.stalled` tells `fit` to stop once
    these have settled or the evidence has all but stopped rising for 30 steps. The state reports
    `weight_decay`, `effective_parameters` and `noise`, which are 0 during the warm-up.

    Args:
      mask: Which parameters decay: a pytree prefix of booleans, or a function of the parameters
        that returns one. By default all. Under `optax.inject_hyperparams`, a `mask` or a
        `memory_limit` belongs in `static_args`.
      initial_damping: As in `levenberg_marquardt`.
      corrections: As in `levenberg_marquardt`.
      max_attempts: As in `levenberg_marquardt`.
      solver: As in `levenberg_marquardt`.
      memory_limit: As in `levenberg_marquardt`.
      hardware: As in `levenberg_marquardt`.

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
        resolve=_resolve_mask,
        unbounded="its evidence assumes a posterior that no bound cuts off",
        mask=mask,
        settings=Settings("gain_ratio", None, corrections, max_attempts),
        **checked_options(initial_damping, corrections, max_attempts),
        **solver_options(solver, memory_limit, hardware),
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
    def step(model: LinearModel, updates: PyTree, grad: PyTree, state: Any, *options: Any) -> Any:
        return _step(model, read_regularization(model, updates, grad), state, *options)

    settings = settings._replace(wanted=call.hints.wanted)
    operands = updates, call.grad, state, settings, _decaying_leaves(mask, params)
    updates, state = on_linear_model("bayesian_regularization", step, params, call, operands, **how)
    return updates, state._replace(inner=placed(state.inner, params))


def _resolve_mask(options: dict[str, Any], state: PyTree, params: PyTree) -> dict[str, Any]:
    mask = options["mask"]
    is_function = callable(mask) and jax.tree.structure(mask) != jax.tree.structure(params)
    return options | {"mask": mask(params)} if is_function else options


def _decaying_leaves(mask: PyTree, params: PyTree) -> list[Any] | None:
    if mask is None:
        return None
    flags = broadcast_prefix("mask", mask, params)
    pairs = zip(flags, jax.tree.leaves(params), strict=True)
    flags = [False if flag is None else flag for flag, leaf in pairs if is_inexact_array(leaf)]
    if all(flag is False for flag in flags):
        raise ValueError("mask leaves no parameter to regularise; use levenberg_marquardt.")
    return flags


def _step(
    model: LinearModel,
    regularization: Regularization,
    state: BayesianState,
    settings: Settings,
    flags: Any,
) -> tuple[PyTree, BayesianState]:
    layout, problem = model.layout, model.problem
    decaying = jnp.ones_like(model.point) if flags is None else problem.spread(flags)
    factors = evidence.decay_factors(model, regularization.masked(decaying))
    rates = jnp.stack(problem.packing.firsts(problem.floating_leaves(state.weight_decay)))
    decay = model.from_shift(layout.spread(list(rates)) * factors)
    regularization = regularization.with_decay(decay, model.point)

    def read(system: System) -> tuple[evidence.Estimates, jax.Array]:
        scales = state.inner.scaling.squared_scales(model, system.diagonal)
        precise = state.inner.precise & settings.wanted
        return evidence.estimate(model, system, regularization, rates, factors, precise), scales

    updates, inner, (found, scales) = damped_update(
        model,
        regularization,
        state.inner,
        settings,
        read=read,
        blank=(evidence.blank_estimates(rates), decay),
    )
    info, is_warming_up = inner.info, ~jnp.any(rates > 0)
    precise = inner.precise | (found.ill_conditioned & ~is_warming_up)
    has_caught_up = info.stalled | jnp.all(inner.damping * scales < 0.01 * decay, where=factors > 0)
    moved, settled = evidence.next_rates(rates, found, has_caught_up)
    rates = jnp.where(is_warming_up, _rates_after_warm_up(model, inner, factors), moved)
    weight_decay = problem.tree_of(list(rates), lambda _: jnp.zeros_like(rates[0]))

    # The evidence of other data, or of a run that has ended, is no yardstick.
    is_same_data = jnp.isclose(model.to_loss(model.loss) + model.offset, state.info.loss, 1e-3, 0)
    rises = ~(found.log_evidence <= state.log_evidence + _LEAST_RISE * layout.is_network)
    rises |= ~is_same_data | state.info.stalled
    best = jnp.where(rises, jnp.nan_to_num(found.log_evidence, nan=-jnp.inf), state.log_evidence)
    since_best = jnp.where(rises, 0, state.since_best + 1)
    is_estimated = info.finite & jnp.isfinite(found.effective) & ~is_warming_up
    findings = found.effective, found.noise, best, since_best
    findings = optax.tree.where(is_estimated, findings, state[1:-1])
    is_moved = is_estimated | (is_warming_up & info.finite)
    weight_decay = optax.tree.where(is_moved, weight_decay, state.weight_decay)

    has_ended = is_estimated & ((since_best >= _PATIENCE) | (info.stalled & settled))
    info = info._replace(stalled=has_ended | ~info.finite, at_minimum=has_ended)
    inner = inner._replace(solver=inner.solver._replace(precise=precise), info=info)
    return updates, BayesianState(weight_decay, *findings, inner)  # pyright: ignore


def _rates_after_warm_up(
    model: LinearModel, inner: LevenbergMarquardtState, factors: jax.Array
) -> jax.Array:
    """Zeros, until plain steps have found the signal and the size of the weights that carry it."""
    explained, (least, most) = evidence.explained_loss(model), _WARM_UP_STEPS
    has_signal = (explained > model.data_loss) | (inner.count >= most)
    has_slowed = (inner.count >= least) & (2 * inner.info.loss >= model.to_loss(model.loss))
    # Logits have no units to find, and on separable data would grow without end.
    is_over = inner.info.stalled | (has_signal & (has_slowed | evidence.is_likelihood(model)))
    return jnp.where(is_over, evidence.first_rates(model, factors, explained), 0)
