"""Whether a fit's accuracy survives the precision at which its user will predict."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_bp._compile import Traced, jit_arrays
from jaxopt_bp._jaxprs import Kind
from jaxopt_bp._placement import default_device
from jaxopt_bp._trees import PyTree
from jaxopt_bp.fit.job import Job
from jaxopt_bp.objectives.restricted import Restricted


def check_default_precision(
    job: Job, retrace: Callable[[], Restricted], weights: Any, params: PyTree, loss: float
) -> str | None:
    """Advice, if rounded products would double this `loss`. `retrace` gives the loss with those."""
    setting = jax.default_matmul_precision.value
    is_exact = setting in ("highest", "float32") or (
        not setting and default_device().platform == "cpu"
    )
    traces = job.objective.output_traces if job.objective else (job.loss.loss,)
    if is_exact or not any(isinstance(each, Traced) and _multiplies(each) for each in traces):
        return None
    rounded = float(_evaluate(job._replace(loss=retrace()).weighted(weights), params))
    if not rounded - loss > abs(loss):
        return None
    return (
        f"at JAX's present precision of matrix products the loss is {rounded:.3g}, not {loss:.3g}; "
        'before you predict, call jax.config.update("jax_default_matmul_precision", "highest")'
    )


def _multiplies(traced: Traced) -> bool:
    """Whether it has a product that a device could round. None does that in float64."""
    program, _ = traced.read()
    is_wide = program.types[program.outputs[0]].dtype.itemsize == 8
    return not is_wide and program.contains(Kind.PRODUCT, Kind.CONVOLUTION)


_evaluate = jit_arrays(Job.full_loss)
