"""The forms of a linear model's system, and the state that chooses how carefully to form one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._batching import any_in_batch
from jaxopt_bp.curvature.linearize import LinearModel
from jaxopt_bp.curvature.solvers.cg import ConjugateGradient
from jaxopt_bp.curvature.solvers.contract import Pivots, System
from jaxopt_bp.curvature.solvers.dense import Dense
from jaxopt_bp.curvature.solvers.dual import Dual
from jaxopt_bp.curvature.solvers.primal import Primal

# On long data the curvature is estimated from this many residuals per direction that counts.
LEAST_OVERSAMPLING = 32.0


class SolverState(NamedTuple):
    """How the next system is formed. Checkpoints store it, so its fields are a format.

    Attributes:
      precise: The normal equations have run out of digits, so the precise factorization is on.
      inexact: A large problem still takes cheap steps by conjugate gradient.
      rank: About how many directions rise above the shift; 0 asks for every row.
      oversampling: Residuals per such direction from which long data's curvature is estimated.
    """

    precise: jax.Array
    inexact: jax.Array
    rank: jax.Array
    oversampling: jax.Array

    def exact(self, wanted: Any = True) -> SolverState:
        """Where `wanted`, gives up sampling for the next system and inexact steps for good."""
        rank = jnp.where(wanted, 0, self.rank)
        return self._replace(inexact=self.inexact & jnp.logical_not(wanted), rank=rank)

    def after(
        self, model: LinearModel, system: System, pivots: Pivots, gain: jax.Array, was_easy: Any
    ) -> SolverState:
        """After a trial that took `gain` off the loss. One that was not easy asks for more rows."""
        accepted = gain > 0
        state = self._replace(precise=pivots.ill_conditioned | (self.precise & ~accepted))
        if system.sampled is not False:
            growth = jnp.where(system.sampled & ~was_easy, 2, 0.9)
            oversampling = jnp.clip(self.oversampling * growth, LEAST_OVERSAMPLING, 1e6)
            found = pivots.rank, oversampling
            rank, oversampling = optax.tree.where(accepted, found, (self.rank, self.oversampling))
            state = state._replace(rank=rank, oversampling=oversampling)
        if (cost := model.plan.inexact_cost) is not None:
            # An exact step halves the loss at best.
            pays = ~accepted | (gain > cost / 2 * model.loss)
            state = state._replace(
                inexact=self.inexact & pays & isinstance(system, ConjugateGradient)
            )
        return state


def initial_solver_state(dtype: Any, *, inexact: bool = False) -> SolverState:
    numbers = jnp.zeros((), dtype), jnp.array(LEAST_OVERSAMPLING, dtype)
    return SolverState(jnp.array(False), jnp.array(inexact), *numbers)


def form_system(model: LinearModel, state: SolverState, seed: Any = 0) -> System:
    """The curvature in the form that the model's plan chose. `seed` picks a sample's rows."""
    match model.plan.form:
        case "dense":
            return Dense(model)
        case "primal":
            return Primal(model, state.precise, state.rank * state.oversampling, seed)
        case "dual":
            return Dual(model)
    return ConjugateGradient(model)


def retry[T: Any](
    model: LinearModel,
    attempts_on: Callable[[System], Callable[[T], T]],
    goes_on: Callable[[T], jax.Array],
    search: T,
    *,
    seed: Any = 0,
    inexact: bool = False,
    finish: Callable[[System, T], T] = lambda _, search: search,
) -> T:
    """Repeats `attempts_on(system)` while the search `goes_on`, on as few systems as will do.

    `search.solver` is a `SolverState`, and another system is formed when it asks for a better
    one. Only with `inexact` is the program for inexact steps compiled. `finish` is the last to
    see each system.
    """

    def on(system: System, suffices: Callable[[SolverState], Any], search: T) -> T:
        continues = lambda search: goes_on(search) & suffices(search.solver)
        return finish(system, jax.lax.while_loop(continues, attempts_on(system), search))

    def exactly(search: T) -> T:
        system = form_system(model, search.solver, seed)

        def suffices(state: SolverState) -> jax.Array:
            lacks_rows = system.sampled & (state.rank * state.oversampling <= 0)
            return (system.can_be_precise | ~state.precise) & ~lacks_rows

        return on(system, suffices, search)

    def either(search: T) -> T:
        cheaply = lambda search: on(ConjugateGradient(model), lambda s: s.inexact, search)
        return jax.lax.cond(any_in_batch(~search.solver.inexact), exactly, cheaply, search)

    plan = model.plan
    if plan.form == "dense":
        return exactly(search)._replace(solver=search.solver)
    if inexact and plan.inexact_cost is not None:
        return jax.lax.while_loop(goes_on, either, search)
    is_sampled = any(jacobian.plan.sampled for jacobian in model.jacobians)
    if is_sampled or (plan.form == "primal" and plan.precision == "float64 if needed"):
        return jax.lax.while_loop(goes_on, exactly, search)
    return exactly(search)  # There is no better system to ask for.
