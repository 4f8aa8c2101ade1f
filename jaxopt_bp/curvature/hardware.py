"""What a plan needs to know about a device."""

import math
from typing import NamedTuple

import jax


class Hardware(NamedTuple):
    """A device's profile.

    Attributes:
      memory_limit: Bytes of working memory, unless the user gives a limit.
      chunk_bytes: The size of a chunk of rows on which it works fastest.
      kept_bytes: Beyond this size, computing a Jacobian's rows again is faster than keeping them.
      kernel_rows: The most rows of the m × m matrix to form at once.
      launch_delay: What the many small kernels of an inexact step cost, in multiplications.
    """

    memory_limit: float
    chunk_bytes: int
    kept_bytes: float
    kernel_rows: float
    launch_delay: float


# A CPU works fastest on chunks that stay in its cache, an accelerator on large ones.
CPU = Hardware(4 * 2**30, 4 * 2**20, 16 * 2**20, 256, 0)
ACCELERATOR = Hardware(4 * 2**30, 2**30, math.inf, math.inf, 2e11)


def current_hardware() -> Hardware:
    """The default backend's profile, with half of the device's memory if it reports any."""
    profile = CPU if jax.default_backend() == "cpu" else ACCELERATOR
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return profile if memory is None else profile._replace(memory_limit=memory // 2)
