"""Models to train, as pure functions over pytrees: a model holds structure, never weights."""

from jaxopt_bp.models.ascent import Ascent, Perceptron, batch_ascent, online_ascent, perceptron
from jaxopt_bp.models.gates import AND, NOT, OR, circuit
from jaxopt_bp.models.graph import SigmoidGraph
from jaxopt_bp.models.layered import LayeredNetwork
from jaxopt_bp.models.log_linear import LogLinear
from jaxopt_bp.models.scaling import Scaling, min_max_scaling, standard_scaling

__all__ = [
    "AND",
    "NOT",
    "OR",
    "Ascent",
    "LayeredNetwork",
    "LogLinear",
    "Perceptron",
    "Scaling",
    "SigmoidGraph",
    "batch_ascent",
    "circuit",
    "min_max_scaling",
    "online_ascent",
    "perceptron",
    "standard_scaling",
]
