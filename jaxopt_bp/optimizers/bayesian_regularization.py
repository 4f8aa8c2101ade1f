"""Levenberg-Marquardt whose weight decay follows MacKay's evidence update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.curvature import Problem, System, build_system, on_problem, place_like
from jaxopt_bp.objectives.criteria import CrossEntropy
from jaxopt_bp.objectives.objective import broadcast_prefix
from jaxopt_bp.optimizers._damped_search import (
    LevenbergMarquardtState,
    Settings,
    damped_update,
    initial_state,
)
from jaxopt_bp.optimizers._least_squares import Forces, StepInfo, read_forces
from jaxopt_bp.optimizers.levenberg_marquardt import checked_options

_SETTLED = 1e-4
_LARGEST_CHANGE = 2.0
_FIRST_DECAY = 1e-4


class BayesianState(NamedTuple):
    """The state of `bayesian_regularization`.

    Attributes:
      weight_decay: The λ of the next update; 0 until the first update has chosen one.
      effective_parameters: How many parameters the data determine.
      noise: The estimated standard deviation of a residual; 0 for `cross_entropy`.
      inner: The state of Levenberg-Marquardt. Its `info.loss` leaves out λ‖w‖².
    """

    weight_decay: jax.Array
    effective_parameters: jax.Array
    noise: jax.Array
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
    full batch, no validation set, and standardised inputs, since all weights share one decay.

    Each update lowers E + λ‖w‖² for the loss E, then sets λ = γ·E / ((m - γ)·‖w‖²). Here m counts
    residuals and γ = tr(JᵀJ(JᵀJ + λI)⁻¹) is the effective number of parameters. The state
    reports `weight_decay`, `effective_parameters` and `noise`.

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
    weight_decay, effective_parameters, noise = (jnp.zeros_like(inner.damping) for _ in range(3))
    return BayesianState(weight_decay, effective_parameters, noise, inner)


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
    decays = jnp.ones_like(problem.point) if flags is None else problem.layout.spread(flags)
    decays = forces.confine(decays)
    norm = jnp.sum(decays * problem.point**2)
    num_residuals = float(sum(problem.lengths))
    data_loss = problem.data_loss.astype(norm.dtype)
    first = _FIRST_DECAY * data_loss / jnp.where(norm > 0, norm, 1)
    rate = jnp.where(state.weight_decay > 0, state.weight_decay, first)
    forces = forces.with_decay(rate * decays, problem.point)
    updates, inner, system = damped_update(problem, forces, state.inner, settings, call.hints)

    effective = _effective_parameters(problem, system, forces, rate, state.inner, flags is not None)
    undecayed = jnp.sum(forces.confine(1 - decays))
    if isinstance(problem.objective.criterion, CrossEntropy):
        variance, noise = problem.mean_weight / 2, jnp.zeros_like(rate)
    else:
        variance = data_loss / jnp.maximum(num_residuals - effective, 1e-3)
        noise = jnp.sqrt(variance / problem.mean_weight)
    wanted = jnp.maximum(effective - undecayed, 0) * variance / norm
    wanted = jnp.where(jnp.isnan(wanted), jnp.inf, wanted)
    limits = jnp.finfo(rate.dtype)
    wanted = jnp.clip(wanted, rate / _LARGEST_CHANGE, rate * _LARGEST_CHANGE)
    wanted = jnp.clip(wanted, float(limits.tiny) ** 0.5, float(limits.max) ** 0.5)

    # With no noise left, or no signal, the decay drifts for ever to no effect.
    size = problem.layout.size
    moot = (wanted < rate) & (rate * norm < float(limits.eps) ** 2 * system.peak * norm / size)
    moot |= (wanted > rate) & (effective - undecayed < _SETTLED)
    settled = moot | (jnp.abs(wanted - rate) <= max(_SETTLED, 1e4 * float(limits.eps)) * rate)
    info = inner.info._replace(stalled=inner.info.stalled & (settled | ~inner.info.finite))
    found = BayesianState(jnp.where(moot, rate, wanted), effective, noise, inner)
    keep = ~info.finite | (inner.retry.attempts > 0) | ~jnp.isfinite(effective)
    found = optax.tree.where(keep, state._replace(inner=inner), found)
    return updates, found._replace(inner=inner._replace(info=info))


def _effective_parameters(
    problem: Problem,
    system: System,
    forces: Forces,
    rate: jax.Array,
    state: LevenbergMarquardtState,
    is_masked: bool,
) -> jax.Array:
    # A trace of damping keeps parameters without decay from making the system singular.
    damping = 1e-4 * rate if is_masked else 1e-9 * rate
    precise = state.precise & (state.damping > 0)
    if is_masked and problem.plan.form == "dual":
        system = build_system(problem, forces.decay, damping, precise)
    solver = system.factor(damping, precise)
    return jnp.where(solver.pivots.failed, jnp.nan, solver.effective_rank())
