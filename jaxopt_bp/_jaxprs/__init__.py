"""What a traced function computes. No other package reads jaxprs or names a primitive."""

from jaxopt_bp._jaxprs.body import Body, hoist_constants, is_tracing
from jaxopt_bp._jaxprs.holding import find_weights, run_holding
from jaxopt_bp._jaxprs.program import Kind, Operation, Program

__all__ = [
    "Body",
    "Kind",
    "Operation",
    "Program",
    "find_weights",
    "hoist_constants",
    "is_tracing",
    "run_holding",
]
