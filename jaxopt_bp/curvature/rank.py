"""An objective's numerical rank and its Gauss-Newton step, at any point."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature.hardware import current_hardware
from jaxopt_bp.curvature.linearize import linearize
from jaxopt_bp.curvature.plan import make_plan
from jaxopt_bp.curvature.problem import bind
from jaxopt_bp.curvature.sharding import Devices, on_devices, place_like
from jaxopt_bp.curvature.solvers import form_system, initial_solver_state
from jaxopt_bp.curvature.solvers.contract import SINGULAR_PIVOT
from jaxopt_bp.objectives.restricted import Restricted, find_objective


def rank_and_step(
    loss: Restricted, params: PyTree, free: PyTree, data: PyTree, args: PyTree
) -> tuple[jax.Array, PyTree]:
    """How many directions of J, with unit columns, rise above rounding, and the step along them.

    The rank can be fractional. `free` is shaped like `params`, and is zero where one is held.
    """

    def solve(params: PyTree, data: PyTree, shared: Any, devices: Devices) -> tuple:
        loss, free, args = shared
        objective, complete, _ = find_objective("fit", loss)
        problem = bind(objective, params, data, args, complete, devices)
        plan = make_plan(problem, current_hardware())
        plan = plan if plan.form == "dense" else make_plan(problem, current_hardware(), "qr")
        model, dtype = linearize(problem, plan), problem.layout.dtype
        system = form_system(model, initial_solver_state(dtype))
        columns = jnp.where(system.diagonal > 0, system.diagonal, 1)
        shift = system.supported(SINGULAR_PIVOT * float(jnp.finfo(dtype).eps) ** 2 * columns)
        decay = 0 if model.decay is None else model.decay
        factor = system.factor(shift + decay, model.from_step(free) != 0)
        step = factor.solve(model.residuals, decay * model.point)
        return jnp.sum(factor.leverages()), model.to_step(step)

    objective = find_objective("fit", loss)[0]
    rank, step = on_devices(solve, objective, params, data, (loss, free, args))
    return rank, place_like(step, params)
