"""Tests run in 64-bit mode; one that needs it off uses the `x32` fixture."""

import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# LAPACK's idle threads would spin on the cores that the other test workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=8)
settings.load_profile("seeded")

jax.config.update("jax_enable_x64", True)


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile as users do, which is slower"
    )


def pytest_configure(config):
    # Most of the suite's time is compilation of tiny programs, where optimisation buys nothing.
    jax.config.update("jax_disable_most_optimizations", not config.getoption("--optimised"))
    option = config.option
    if not (option.file_or_dir or option.keyword or option.markexpr):
        option.markexpr = "not slow"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each case of a test compiles anew, so a bare `pytest` takes only the first."""
    seen = set()
    for item in items:
        if (test := item.nodeid.partition("[")[0]) in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(test)


@pytest.fixture
def x32():
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True)
def few_compiled_programs():
    """Each kernel that JAX keeps is a memory map, and Linux allows a process about 65,000."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def compilations():
    """The names of the programs that XLA compiles during the test."""
    names = []

    def hear(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(hear)
    yield names
    jax.monitoring.unregister_event_duration_listener(hear)
