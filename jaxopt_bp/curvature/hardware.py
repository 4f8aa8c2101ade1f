"""What a plan needs to know about a device."""

import math
import re
from typing import Any, Literal, NamedTuple

import jax

from jaxopt_bp._placement import default_device


class Hardware(NamedTuple):
    """A device's profile.

    Attributes:
      memory_limit: Bytes of working memory, unless the user gives a limit.
      chunk_bytes: The size of a chunk of rows on which it works fastest.
      chunk_work: Beyond this many multiplications, a larger chunk only makes a sample coarser.
      least_rows: A product over fewer rows runs below its full rate.
      kept_bytes: Beyond this size, computing a Jacobian's rows again is faster than keeping them.
      kernel_rows: The most rows of the m × m matrix to form at once.
      launch_delay: What the many small kernels of an inexact step cost, in multiplications.
      float64: The rate of its float64 products, beside that of true float32 ones.
      stops_for_host: It waits for the host at each branch, and each trip of an open-ended loop.
    """

    memory_limit: float
    chunk_bytes: int
    chunk_work: float
    least_rows: int
    kept_bytes: float
    kernel_rows: float
    launch_delay: float
    float64: Literal["same", "half", "slow"]
    stops_for_host: bool


# A CPU works fastest on chunks that stay in its cache, an accelerator on large ones.
_CPU = Hardware(
    memory_limit=4 * 2**30,
    chunk_bytes=4 * 2**20,
    chunk_work=math.inf,
    least_rows=384,
    kept_bytes=16 * 2**20,
    kernel_rows=256,
    launch_delay=0,
    float64="half",
    stops_for_host=False,
)
_GPU = _CPU._replace(
    chunk_bytes=2**30,
    chunk_work=1e10,
    least_rows=4096,
    kept_bytes=math.inf,
    kernel_rows=math.inf,
    launch_delay=2e11,
    float64="same",
    stops_for_host=True,
)
PROFILES = {
    "cpu": _CPU,
    "gpu": _GPU,
    "gpu-slow-float64": _GPU._replace(float64="slow"),
    "tpu": _GPU._replace(float64="slow", stops_for_host=False),
}
# Any other GPU is taken to be slow: that guess costs a few Gram matrices, the opposite one dozens.
_FAST_FLOAT64 = re.compile(r"\b(G?[PVAH]100|[AH]800|A30|G?[HB]200|MI[1-3]\d\d[A-Z]?)\b")


def find_hardware(name: str | None = None) -> Hardware:
    """The profile `name`, or the default device's, with half of its free memory if it tells."""
    device = default_device()
    profile, memory = PROFILES[name or _profile_name(device)], device.memory_stats() or {}
    if "bytes_limit" not in memory:
        return profile
    # All hosts must make the same plan.
    in_use = memory.get("bytes_in_use", 0) if jax.process_count() == 1 else 0
    return profile._replace(memory_limit=max(memory["bytes_limit"] - in_use, 0) // 2)


def _profile_name(device: Any) -> str:
    if device.platform in ("cpu", "tpu"):
        return device.platform
    return "gpu" if _FAST_FLOAT64.search(device.device_kind) else "gpu-slow-float64"
