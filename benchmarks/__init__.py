"""Benchmarks of jaxopt_bp beside its peers. Run one with `python -m benchmarks.NAME --help`."""

import os

# JAX would otherwise claim most of a GPU at start-up and leave none to the PyTorch peer.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
