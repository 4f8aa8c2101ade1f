"""Levenberg-Marquardt and the other variations on backpropagation, as Optax optimizers."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxopt_bp._upgrade import upgrade_state
from jaxopt_bp.comparison import Comparison, Timing, compare
from jaxopt_bp.curve_fitting import CurveFit, curve_fit
from jaxopt_bp.explanation import Explanation, explain
from jaxopt_bp.fit import FitResult, FitState, History, Snapshot, Status, fit
from jaxopt_bp.linesearch.exact import scale_by_exact_linesearch
from jaxopt_bp.linesearch.golden_section import golden_section_trials, scale_by_golden_section
from jaxopt_bp.linesearch.wolfe import scale_by_wolfe_linesearch
from jaxopt_bp.objectives.losses import convex_loss, cross_entropy, robust_error, squared_error
from jaxopt_bp.objectives.objective import Objective
from jaxopt_bp.optimizers.bayesian_regularization import bayesian_regularization
from jaxopt_bp.optimizers.bfgs import bfgs
from jaxopt_bp.optimizers.conjugate_gradient import conjugate_gradient, scale_by_conjugate_gradient
from jaxopt_bp.optimizers.coordinate_descent import coordinate_descent
from jaxopt_bp.optimizers.eigenvector_descent import eigenvector_descent
from jaxopt_bp.optimizers.gauss_newton import gauss_newton, scale_by_gauss_newton
from jaxopt_bp.optimizers.levenberg_marquardt import levenberg_marquardt
from jaxopt_bp.optimizers.momentum import momentum
from jaxopt_bp.optimizers.newton import newton
from jaxopt_bp.optimizers.quickprop import quickprop
from jaxopt_bp.optimizers.scaled_conjugate_gradient import scaled_conjugate_gradient
from jaxopt_bp.optimizers.steepest_descent import steepest_descent
from jaxopt_bp.optimizers.variable_learning_rate import variable_learning_rate
from jaxopt_bp.standard_errors import Uncertainty, uncertainty

__all__ = [
    "Comparison",
    "CurveFit",
    "Explanation",
    "FitResult",
    "FitState",
    "History",
    "Objective",
    "Snapshot",
    "Status",
    "Timing",
    "Uncertainty",
    "bayesian_regularization",
    "bfgs",
    "compare",
    "conjugate_gradient",
    "convex_loss",
    "coordinate_descent",
    "cross_entropy",
    "curve_fit",
    "eigenvector_descent",
    "explain",
    "fit",
    "gauss_newton",
    "golden_section_trials",
    "levenberg_marquardt",
    "models",
    "momentum",
    "newton",
    "quickprop",
    "robust_error",
    "scale_by_conjugate_gradient",
    "scale_by_exact_linesearch",
    "scale_by_gauss_newton",
    "scale_by_golden_section",
    "scale_by_wolfe_linesearch",
    "scaled_conjugate_gradient",
    "squared_error",
    "steepest_descent",
    "uncertainty",
    "upgrade_state",
    "variable_learning_rate",
]

if TYPE_CHECKING:
    from jaxopt_bp import models
    from jaxopt_bp import plot as plot
else:

    def __getattr__(name: str) -> ModuleType:
        # These wait for their first use: no optimizer needs them, and Matplotlib is optional.
        if name in ("models", "plot"):
            return importlib.import_module(f"jaxopt_bp.{name}")
        raise AttributeError(f"module 'jaxopt_bp' has no attribute {name!r}")
