"""The training loop, its stopping rules and its result."""

from jaxopt_bp.fit.call import fit
from jaxopt_bp.fit.result import FitResult, FitState, History, Status
from jaxopt_bp.fit.segments import Snapshot

__all__ = ["FitResult", "FitState", "History", "Snapshot", "Status", "fit"]
