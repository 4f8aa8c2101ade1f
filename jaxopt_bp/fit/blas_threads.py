"""Keeps LAPACK's threads out of XLA's way during a fit on the CPU."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp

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
    if jax.default_backend() != "cpu" or not _LEAST_PARAMETERS <= size <= _MOST_PARAMETERS:
        return contextlib.nullcontext()
    return _controller().limit(limits=1, user_api="blas")


@functools.cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController  # Here, to keep the package's import short.

    # Only libraries that are loaded can be found, and JAX loads its LAPACK at the first call.
    jax.lax.linalg.cholesky(jnp.ones((1, 1)), symmetrize_input=False)
    return ThreadpoolController()
