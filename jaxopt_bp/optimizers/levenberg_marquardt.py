"""Levenberg-Marquardt: propose a step, evaluate it, accept or reject it, test for the end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import shortcut
from jaxopt_bp._checks import check_choice, check_count, check_range
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report, Restart, StepInfo
from jaxopt_bp._trees import PyTree, is_array, working_dtype
from jaxopt_bp.curvature import (
    Factor,
    LinearModel,
    SolverState,
    System,
    initial_solver_state,
    retry,
    solver_options,
)
from jaxopt_bp.curvature.normal import is_small_formula
from jaxopt_bp.curvature.sharding import place_like
from jaxopt_bp.linesearch.vectors import zeros_like
from jaxopt_bp.objectives.restricted import find_objective
from jaxopt_bp.optimizers import convergence, quick_steps
from jaxopt_bp.optimizers import damping as rules
from jaxopt_bp.optimizers.active_set import Face, Pins, no_pins
from jaxopt_bp.optimizers.corrections import Backtracking, Proposal, Trial, corrected_step, evaluate
from jaxopt_bp.optimizers.least_squares import (
    FORMAT_VERSION,
    Regularization,
    initial_info,
    on_linear_model,
    read_regularization,
    unmoved_info,
)

_CORRECTIONS, _MAX_ATTEMPTS = 14, 20
# The share of the last step that the damping draws the next one towards.
MOMENTUM = 0.5
# How often a step is halved before the damping is raised.
HALVINGS = 1
# A new network's output layer is cleared if that leaves less than this share of the loss.
CLEARING = 1e-2
# So few parameters need this many steps only in a valley that another scaling may avoid.
_FEW_PARAMETERS, ATTEMPT_STEPS = 12, 300


class LevenbergMarquardtState(NamedTuple):
    """The state of `levenberg_marquardt`.

    Attributes:
      version: The checkpoint format.
      count: Updates made.
      damping: The μ that the next update tries first; 0 until an update has chosen one.
      last_step: The last update, part of which the next step carries over.
      scaling: What the scales D are made from.
      solver: How the next system is formed.
      info: What the last update found, among it `loss` and `accepted`.
    """

    version: jax.Array
    count: jax.Array  # pyright: ignore[reportIncompatibleMethodOverride]
    damping: jax.Array
    last_step: PyTree
    scaling: rules.Scaling
    solver: SolverState
    info: StepInfo

    @property
    def precise(self) -> jax.Array:
        """Whether the precise factorization is on."""
        return self.solver.precise

    @property
    def is_quick(self) -> jax.Array:
        """For a small formula, whether the quick steps still go on."""
        return self.solver.inexact & (self.scaling.stage == rules.FIRST_ATTEMPT)

    def report(self) -> Report:
        stage, info = self.scaling.stage, self.info
        is_first, is_second = stage == rules.FIRST_ATTEMPT, stage == rules.SECOND_ATTEMPT
        is_overdue = (is_first | is_second) & (self.count >= ATTEMPT_STEPS * (1 + stage))
        is_overdue &= len(self.scaling.columns) <= _FEW_PARAMETERS
        restart = Restart(
            stage != rules.IDENTITY, is_first, is_second, is_overdue, self.scaling.start, _reset
        )
        return Report(
            searches=True,
            rejected=~info.accepted,
            damping=self.damping,
            reads_hints=True,
            regularized=info.regularized,
            info=info,
            restart=restart,
        )


class Settings(NamedTuple):
    schedule: str
    factor: Any
    corrections: Any
    max_attempts: Any
    wanted: Any = True

    @property
    def is_default(self) -> Any:
        """The quick steps would ignore any other settings."""
        is_usual = (self.corrections == _CORRECTIONS) & (self.max_attempts == _MAX_ATTEMPTS)
        return self.schedule == "gain_ratio" and is_usual

    @property
    def corrects(self) -> Any:
        """A Python bool, unless `corrections` is traced."""
        return self.corrections > 0


def levenberg_marquardt(
    *,
    damping: str = "gain_ratio",
    initial_damping: Any = None,
    damping_factor: Any = 10.0,
    corrections: Any = _CORRECTIONS,
    max_attempts: Any = _MAX_ATTEMPTS,
    solver: str = "auto",
    memory_limit: float | None = None,
    hardware: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Levenberg-Marquardt (LM), the fastest way to fit a small or medium network closely.

    LM returns a finished step, so it needs no learning rate. Links after it alter a step that
    assumed that every parameter moves, so in a loop of your own put `optax.freeze` before it, or
    use `optax.partition` and `full_params=`. LM computes its own gradient; links before it act
    through the difference between their output and `grad=`, and without that keyword the incoming
    updates are not read.

    An update solves (JᵀJ + μD²)·d = -Jᵀr + μD²·s/2 for the residuals r, their Jacobian J and the
    last step s. It corrects d for the curvature of r, and halves it once if the loss does not
    fall. If it still does not, μ grows by 2, 4, 8, ... and the solve is repeated. After a gain μ
    is multiplied by 0.1 to 2, by how well that was predicted. If no attempt succeeds the update is
    zero and `state.info.accepted` is False.

    The diagonal D is 1 for a network's weights, unless its targets are far from 1; if they are
    tiny, the first step clears its output layer. For other parameters D follows their sizes and
    the columns of J, so that their units do not matter. Once the predicted gain is below the
    rounding of the loss, nearly undamped steps are tried, and if those gain nothing either
    `state.info.stalled` is True. On a large problem the first steps are inexact, and on long data
    JᵀJ comes from a sample of the rows; the gradient and that last test always take them all.
    On default settings a small formula starts with quick steps, which have no corrections.

    `update` needs `params` and `value_fn`, an `Objective` such as `squared_error` or `convex_loss`
    makes, with its `data` and `args`. It takes `bounds` as `fit` does. Under
    `optax.inject_hyperparams`, a `memory_limit` belongs in `static_args`.

    Args:
      damping: "gain_ratio" follows how well the last step was predicted (Nielsen). "marquardt"
        divides μ by `damping_factor` after a success and multiplies it after a failure, with D = I.
      initial_damping: The first μ, which makes D = I. By default it is 1e-3 of the largest entry
        of diag(JᵀJ)/D², more for a curve that starts far off, or 0.01 for "marquardt".
      damping_factor: The factor of "marquardt".
      corrections: The most corrections to a step. Each reuses the factorization and costs about
        one gradient. Only a network whose factorization costs many gradients takes more than 4,
        and on a GPU 10. With 0 the step is the textbook one: exact, whole, and without s.
      max_attempts: The most dampings that one update tries.
      solver: "auto" chooses by cost and memory. "cholesky" and "qr" factor the smaller of the
        n × n and m × m systems; "dense" holds J, for a few parameters; "cg" forms no matrix.
      memory_limit: Bytes of working memory, under `vmap` for each fit. By default the whole call
        keeps to half of the device's free memory, or to 4 GiB on a CPU.
      hardware: The profile to plan for: "cpu", "gpu", "gpu-slow-float64" or "tpu". By default
        that of the device that it runs on.

    Examples:
      >>> import jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = bp.squared_error(lambda k, row: jnp.exp(-k * row[0]) - row[1])
      >>> t = jnp.linspace(0, 2, 9)
      >>> data, k = (t, jnp.exp(-0.7 * t)), jnp.array(3.0)
      >>> opt = bp.levenberg_marquardt()
      >>> state = opt.init(k)
      >>> for _ in range(10):
      ...     step, state = opt.update(None, state, k, value_fn=loss, data=data)
      ...     k = optax.apply_updates(k, step)
      >>> print(f"{k:.4f}")
      0.7000

    References:
      Hagan and Menhaj, Training feedforward networks with the Marquardt algorithm, 1994.
    """
    check_choice("damping", damping, rules.SCHEDULES)
    check_range("damping_factor", damping_factor, 1)
    if initial_damping is None and damping == "marquardt":
        initial_damping = 0.01
    return transformation(
        "levenberg_marquardt",
        initial_state,
        _rule,
        needs=("params", "value_fn"),
        settings=Settings(damping, damping_factor, corrections, max_attempts),
        **checked_options(initial_damping, corrections, max_attempts),
        **solver_options(solver, memory_limit, hardware),
    )


def checked_options(initial_damping: Any, corrections: Any, max_attempts: Any) -> dict[str, Any]:
    check_range("initial_damping", initial_damping, 0)
    for name, count, least in (("corrections", corrections, 0), ("max_attempts", max_attempts, 1)):
        if not is_array(count):
            check_count(name, count, least)
    return {"initial_damping": initial_damping}


def initial_state(params: PyTree, initial_damping: Any, **_: Any) -> LevenbergMarquardtState:
    dtype, is_given = working_dtype(params), initial_damping is not None
    return LevenbergMarquardtState(
        version=jnp.int32(FORMAT_VERSION),
        count=jnp.int32(0),
        damping=jnp.array(jnp.real(initial_damping) if is_given else 0, dtype),
        last_step=zeros_like(params),
        scaling=rules.initial_scaling(params, is_identity=is_given),
        solver=initial_solver_state(dtype, inexact=True),
        info=initial_info(params),
    )


def _reset(state: PyTree, second: jax.Array) -> PyTree:
    is_mine = lambda node: isinstance(node, LevenbergMarquardtState)

    def reset(old: LevenbergMarquardtState) -> LevenbergMarquardtState:
        fresh = initial_state(old.scaling.start, None)
        stage = jnp.where(second, rules.SECOND_ATTEMPT, rules.FINISHING).astype(jnp.int32)
        return fresh._replace(count=old.count, scaling=fresh.scaling._replace(stage=stage))

    return jax.tree.map(lambda node: reset(node) if is_mine(node) else node, state, is_leaf=is_mine)


def placed(state: LevenbergMarquardtState, params: PyTree) -> LevenbergMarquardtState:
    """`state` with its parameter-shaped parts sharded as `params` are."""
    scaling = state.scaling._replace(start=place_like(state.scaling.start, params))
    return state._replace(last_step=place_like(state.last_step, params), scaling=scaling)


def _rule(
    updates: PyTree,
    state: LevenbergMarquardtState,
    params: PyTree,
    call: Call,
    *,
    settings: Settings,
    initial_damping: Any,
    **how: Any,
) -> tuple[PyTree, LevenbergMarquardtState]:
    def step(model: LinearModel, updates: PyTree, grad: PyTree, state: Any, settings: Any) -> Any:
        regularization = read_regularization(model, updates, grad)
        return damped_update(model, regularization, state, settings, inexact=True)[:2]

    settings = settings._replace(wanted=call.hints.wanted)
    if call.hints.minibatch:
        settings = settings._replace(schedule="minibatch", corrections=0)
    operands = updates, call.grad, state, settings
    is_default = settings.is_default is not False and how["solver"] == "auto"
    is_default &= initial_damping is None and not (call.hints.drawn or call.hints.is_handed_on)
    objective = find_objective("levenberg_marquardt", call.value_fn)[0]
    if is_default and is_small_formula(objective, params):
        how["around"] = quick_steps.quick_or_full
    updates, state = on_linear_model("levenberg_marquardt", step, params, call, operands, **how)
    return updates, placed(state, params)


class _Search(NamedTuple):
    """What the attempts of one update hand on.

    Attributes:
      damping: The μ to try next.
      attempts: How many there have been.
      best: The best trial, or else no step with a gain of zero.
      course: Whether a damped step is next, a check of the convergence test, or nothing.
      solver: How the system must be formed.
      readings: The diagonal of the last system, and whatever the caller read from it.
      pins: The bounds that the step at this damping has met, or None if there are none.
    """

    damping: jax.Array
    attempts: jax.Array
    best: Trial
    course: convergence.Course
    solver: SolverState
    readings: Any
    pins: Pins | None


def damped_update(
    model: LinearModel,
    regularization: Regularization,
    state: LevenbergMarquardtState,
    settings: Settings,
    *,
    inexact: bool = False,
    read: Callable[[System], Any] = lambda _: None,
    blank: Any = None,
) -> tuple[PyTree, LevenbergMarquardtState, Any]:
    """One update, the next state, and `read(system)`, which has the form of `blank`."""
    last_step, damping = regularization.masked(model.from_step(state.last_step)), state.damping
    carried = None if settings.corrects is False else settings.corrects * last_step
    if settings.schedule == "minibatch":
        change = rules.after_fresh_batch(model.evaluate(-last_step)[0], model.origin, state.count)
        damping, carried = damping * change.astype(damping.dtype), last_step

    info, zero = unmoved_info(model, regularization), jnp.zeros_like(model.point)
    search = _Search(
        damping=damping,
        attempts=jnp.int32(0),
        best=Trial(zero, model.loss, jnp.zeros_like(damping)),
        course=convergence.begin(convergence.BEFORE_TEST, info.finite & settings.wanted),
        solver=state.solver.exact(jnp.logical_not(settings.corrects)),
        readings=(zero, blank),
        pins=no_pins(model),
    )
    search = retry(
        model,
        lambda system: _Attempts(model, regularization, system, state, settings, carried).next,
        lambda search: search.course.goes_on,
        search,
        seed=state.count,
        inexact=inexact and settings.corrects is not False,
        finish=lambda system, search: search._replace(readings=(system.diagonal, read(system))),
    )
    is_new = (state.count == 0) & (state.scaling.stage != rules.IDENTITY) & ~search.course.stalled
    best = _or_cleared(model, regularization, is_new, search.best)
    updates, (diagonal, reading) = model.to_step(best.step), search.readings
    state = state._replace(
        count=optax.safe_increment(state.count),
        damping=search.damping,
        last_step=updates,
        scaling=state.scaling.remembering(model, diagonal, search.course.stalled),
        solver=search.solver,
        info=convergence.concluded(info, model, best, search.attempts, search.course),
    )
    return updates, state, reading


def _or_cleared(
    model: LinearModel, regularization: Regularization, is_new: jax.Array, best: Trial
) -> Trial:
    """`best`, or the step that clears the output layer of a new network that dwarfs its targets.

    Ordinary steps would only make its large output weights cancel, and lose the digits.
    """
    is_output = model.layout.in_output_layer
    if not (model.layout.is_network and is_output.any()):
        return best

    def cleared() -> Trial:
        step = regularization.masked(jnp.where(is_output, -model.point, 0))
        trial, _ = evaluate(model, regularization, step)
        left = trial.loss + (model.loss - model.origin)
        is_better = is_new & (trial.gain > best.gain) & (left < CLEARING * model.loss)
        return optax.tree.where(is_better, trial, best)

    return shortcut(is_new, cleared, lambda: best, straight=model.plan.straight)


class _Attempts:
    """The attempts on one system. One loop serves damped steps and the test, and compiles once."""

    def __init__(
        self,
        model: LinearModel,
        regularization: Regularization,
        system: System,
        state: LevenbergMarquardtState,
        settings: Settings,
        carried: jax.Array | None,
    ) -> None:
        self.model, self.regularization, self.system = model, regularization, system
        self.settings, self.carried = settings, carried
        self.test = convergence.ConvergenceTest(model, regularization, system)
        minibatch = settings.schedule == "minibatch"
        self.scales = state.scaling.squared_scales(model, system.diagonal, minibatch)
        diagonal = regularization.masked(system.diagonal)
        self.range = rules.find_range(model, diagonal, self.scales, minibatch)

    def next(self, search: _Search) -> _Search:
        search = search._replace(damping=self.range.clip(search.damping))
        proposal, factor, (is_again, pins) = self._propose(search)
        tried = self._accept(search, proposal.best)
        is_damped = search.course.phase == convergence.BEFORE_TEST
        after = optax.tree.where(
            is_damped, self._adapt(tried, proposal, factor), self._test(tried, proposal, factor)
        )
        return (
            after if pins is None else optax.tree.where(is_again, search, after)._replace(pins=pins)
        )

    def _propose(self, search: _Search) -> tuple[Proposal, Factor, tuple[Any, Pins | None]]:
        """Factors, solves and evaluates: a damped step, or a check of the convergence test.

        A step that leaves the bounds is not evaluated, and gives the pins to solve again with.
        """
        phase, corrections = search.course.phase, self.settings.corrections
        is_damped = phase == convergence.BEFORE_TEST
        damping = jnp.where(is_damped, search.damping * self.scales, self.test.damping(phase))
        damping = self.system.supported(damping)
        # Under `vmap` this runs for fits that are done, too.
        precise = search.solver.precise & search.course.goes_on
        shift = self.regularization.shift(damping)
        face = Face(self.model, self.regularization, search.pins)
        factor = self.system.factor(shift, face.free, precise)
        momentum = None
        if self.carried is not None:
            momentum = jnp.where(search.attempts == 0, -MOMENTUM * damping * self.carried, 0)
        damped = Backtracking(1 / 2, HALVINGS * self.settings.corrects, 0.0)
        backtracking = optax.tree.where(
            is_damped, damped, Backtracking(1 / 8, 20, self.test.rounding)
        )
        usable = convergence.is_usable(factor.pivots, phase) & search.course.goes_on
        pinning = False, None
        if search.pins is not None:
            step = face.solve(factor, self.regularization.linear_with(momentum))
            pinning = face.after(step, usable)
            usable &= ~pinning[0]
        options = face, momentum, corrections, backtracking, self.test.rounding, usable
        return corrected_step(factor, self.regularization, *options), factor, pinning

    def _accept(self, search: _Search, trial: Trial) -> _Search:
        is_better = (trial.gain > search.best.gain) & jnp.isfinite(trial.gain)
        best = optax.tree.where(is_better, trial, search.best)
        return search._replace(best=best, attempts=search.attempts + 1)

    def _adapt(self, search: _Search, proposal: Proposal, factor: Factor) -> _Search:
        """After a damped step: the next μ, or the test if no more than rounding was at stake."""
        schedule, multiple, _, max_attempts, _ = self.settings
        gain, predicted = search.best.gain, jnp.abs(proposal.predicted)
        accepted, is_lost = gain > 0, predicted <= self.test.rounding
        ratio = jnp.where(is_lost, 1, gain / predicted)
        is_easy = is_lost | ((proposal.uncorrected > 0.75 * predicted) & self.settings.corrects)
        if schedule == "minibatch":
            down = rules.after_retries(search.attempts)
        else:
            was_halved = (proposal.fraction < 1) & ~is_lost
            down = rules.after_success(schedule, multiple, ratio, is_easy, was_halved)
        up = jnp.where(is_lost, 1, rules.after_rejection(schedule, multiple, search.attempts))
        change = jnp.real(jnp.where(accepted, down, up)).astype(gain.dtype)

        # A network's tiny gains add up, so it goes on while it finds any.
        tests = is_lost & ~(accepted & self.model.layout.is_network) & (schedule != "minibatch")
        ends = accepted | is_lost | (search.attempts >= max_attempts)
        phase = jnp.where(tests, 0, jnp.where(ends, convergence.MOVES_ON, search.course.phase))
        was_easy = (search.attempts == 1) & (change <= 1 / 2)
        solver = search.solver.after(self.model, self.system, factor.pivots, gain, was_easy)
        course = search.course._replace(phase=phase)
        return search._replace(
            damping=search.damping * change, course=course, solver=solver.exact(tests)
        )

    def _test(self, search: _Search, proposal: Proposal, factor: Factor) -> _Search:
        """After a check: move on from a real gain, stall, or make the next check."""
        course, solver = self.test.after(
            search.course, search.solver, factor, proposal.predicted, proposal.best.gain
        )
        # A damping that hid a real gain must not linger, nor one that rounding has driven up.
        damping = jnp.minimum(search.damping, self.range.first)
        return search._replace(damping=damping, course=course, solver=solver)
