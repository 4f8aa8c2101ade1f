"""The rivals really solve a problem, and the plan of a whole run keeps to its time."""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import __main__ as everything
from benchmarks import harness, plain_solvers, race, tasks

RIVALS = ["plain-lm", "plain-lm-corrected", "ss-bfgs", "ss-broyden", "ssbroyden-optimistix"]


@pytest.mark.parametrize("rows", [40, 8])
@pytest.mark.parametrize("solver", [harness.OURS, *RIVALS])
def test_an_entrant_reaches_the_mark(solver, rows, monkeypatch):
    monkeypatch.setattr(race.solvers, "forget_compilations", lambda: None)
    record = race.measure(solver, [tasks.ridges((1, 4, 1), rows)], [1e-3], budget=60)
    assert record["best_error"] <= 1e-3


@pytest.mark.parametrize("broyden", [False, True])
def test_a_self_scaled_update_meets_the_secant_equation(broyden):
    rng = np.random.default_rng(0)
    inverse, hessian = (np.cov(rng.normal(size=(4, 9))) for _ in range(2))
    step = rng.normal(size=4)
    modelled = step @ np.linalg.solve(inverse, step)
    found = plain_solvers.update_inverse(inverse, step, hessian @ step, modelled, broyden)
    np.testing.assert_allclose(found @ hessian @ step, step)
    assert np.linalg.eigvalsh(found).min() > 0


def test_the_quick_plan_for_a_gpu_has_every_case_within_eight_minutes():
    options = argparse.Namespace(quick=True, seeds=3, seconds=3.0, data=Path(), out=Path())
    jobs = everything.plan(options, on_accelerator=True)
    names = [job.arguments[2] for job in jobs]
    assert names == ["tall", "multi", "wide", "airfoil", *["burgers"] * 3]
    assert sum(job.longest_seconds for job in jobs) < 8 * 60


@pytest.mark.slow
def test_the_parent_leaves_the_device_to_its_children():
    # This setting is refused once JAX has opened any device.
    code = (
        "import jax, benchmarks.__main__ as everything; everything.main(['--plan']);"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    run = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert run.returncode == 0
