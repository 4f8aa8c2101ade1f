"""The numerical rank of an objective's Jacobian."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_bp._trees import PyTree
from jaxopt_bp.curvature.hardware import current_hardware
from jaxopt_bp.curvature.linearize import linearize
from jaxopt_bp.curvature.plan import make_plan
from jaxopt_bp.curvature.problem import bind
from jaxopt_bp.curvature.sharding import Devices, on_devices
from jaxopt_bp.curvature.solvers import form_system, initial_solver_state
from jaxopt_bp.curvature.solvers.contract import SINGULAR_PIVOT
from jaxopt_bp.objectives.restricted import Restricted, find_objective


def numerical_rank(loss: Restricted, params: PyTree, data: PyTree, args: PyTree) -> jax.Array:
    """How many directions of J, with unit columns, rise above rounding. It can be fractional."""

    def count(params: PyTree, data: PyTree, shared: Any, devices: Devices) -> jax.Array:
        objective, complete, _ = find_objective("fit", shared[0])
        problem = bind(objective, params, data, shared[1], complete, devices)
        plan = make_plan(problem, current_hardware())
        plan = plan if plan.form == "dense" else make_plan(problem, current_hardware(), "qr")
        dtype = problem.layout.dtype
        system = form_system(linearize(problem, plan), initial_solver_state(dtype))
        columns = jnp.where(system.diagonal > 0, system.diagonal, 1)
        shift = system.supported(SINGULAR_PIVOT * float(jnp.finfo(dtype).eps) ** 2 * columns)
        return jnp.sum(system.factor(shift).leverages())

    return on_devices(count, find_objective("fit", loss)[0], params, data, (loss, args))
