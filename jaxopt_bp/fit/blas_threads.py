"""Keeps LAPACK's threads out of XLA's way during a fit on the CPU."""

import contextlib
import functools
import sys
from typing import Any

import jax

from jaxopt_bp._placement import default_device
from jaxopt_bp._trees import PyTree

# Larger factorizations gain more from their threads than the rest of a step loses.
_MOST_PARAMETERS = 2000
# Smaller ones get no threads.
_LEAST_PARAMETERS = 33


def quiet_blas(params: PyTree) -> contextlib.AbstractContextManager:
    """A context in which small factorizations run on one thread.

    After each threaded call, OpenBLAS's workers spin for tens of milliseconds on the cores that
    XLA needs next. That is a third of the time of a small Levenberg-Marquardt step.
    """
    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    # JAX 0.11 imports SciPy's LAPACK when it compiles a factorization, and JAX 0.12 has its own.
    is_loaded = default_device().platform == "cpu" and "scipy.linalg" in sys.modules
    if not is_loaded or not _LEAST_PARAMETERS <= size <= _MOST_PARAMETERS:
        return contextlib.nullcontext()
    return _controller().limit(limits=1, user_api="blas")


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController  # Here, to keep the package's import short.

    return ThreadpoolController()
