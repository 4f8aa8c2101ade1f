"""The linear model of an objective at a point, and the ways to solve with it.

It knows nothing of Optax's call. In order:

    problem = bind(objective, params, data, args)  # Traces the residuals.
    plan = make_plan(problem, find_hardware())  # From shapes alone.
    model = linearize(problem, plan)
    factor = form_system(model, solver_state).factor(shift, free, precise)
    step = factor.solve(model.residuals)
"""

from jaxopt_bp.curvature.hardware import find_hardware
from jaxopt_bp.curvature.linearize import LinearModel, linearize
from jaxopt_bp.curvature.plan import make_plan, solver_options
from jaxopt_bp.curvature.problem import bind
from jaxopt_bp.curvature.solvers import SolverState, form_system, initial_solver_state, retry
from jaxopt_bp.curvature.solvers.contract import Factor, Iterate, Pivots, System
from jaxopt_bp.curvature.structure.portions import Share

__all__ = [
    "Factor",
    "Iterate",
    "LinearModel",
    "Pivots",
    "Share",
    "SolverState",
    "System",
    "bind",
    "find_hardware",
    "form_system",
    "initial_solver_state",
    "linearize",
    "make_plan",
    "retry",
    "solver_options",
]
