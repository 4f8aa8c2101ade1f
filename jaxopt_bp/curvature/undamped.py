"""An objective's undamped linear model at any point: its numerical rank, and its step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature.hardware import find_hardware
from jaxopt_bp.curvature.linearize import linearize
from jaxopt_bp.curvature.plan import make_plan
from jaxopt_bp.curvature.problem import bind
from jaxopt_bp.curvature.sharding import Devices, on_devices, place_like
from jaxopt_bp.curvature.solvers import form_system, initial_solver_state
from jaxopt_bp.curvature.solvers.contract import SINGULAR_PIVOT
from jaxopt_bp.objectives.restricted import Restricted, find_objective


class Undamped(NamedTuple):
    """What the linear model says without damping.

    Attributes:
      rank: How many directions of J, with unit columns, rise above rounding. It can be fractional.
      step: Gauss-Newton's step along them.
      promise: The share of the loss that it predicts to remove.
    """

    rank: jax.Array
    step: PyTree
    promise: jax.Array


def solve_undamped(
    loss: Restricted, params: PyTree, free: PyTree, data: PyTree, args: PyTree
) -> Undamped:
    """`free` is shaped like `params`, and is zero where one is held."""

    def solve(params: PyTree, data: PyTree, shared: Any, devices: Devices) -> Undamped:
        loss, free, args = shared
        objective, complete = find_objective("fit", loss)
        problem = bind(objective, params, data, args, complete, devices)
        plan = make_plan(problem, find_hardware())
        plan = plan if plan.form == "dense" else make_plan(problem, find_hardware(), "qr")
        model, dtype = linearize(problem, plan), problem.layout.dtype
        system = form_system(model, initial_solver_state(dtype))
        columns = jnp.where(system.diagonal > 0, system.diagonal, 1)
        shift = system.supported(SINGULAR_PIVOT * float(jnp.finfo(dtype).eps) ** 2 * columns)
        decay = 0 if model.decay is None else model.decay
        factor = system.factor(shift + decay, model.from_step(free) != 0)
        step = factor.solve(model.residuals, decay * model.point)
        promise = -((model.gradient + decay * model.point) @ step) / model.loss
        return Undamped(jnp.sum(factor.leverages()), model.to_step(step), promise)

    objective = find_objective("fit", loss)[0]
    found = on_devices(solve, objective, params, data, (loss, free, args))
    return found._replace(step=place_like(found.step, params))
