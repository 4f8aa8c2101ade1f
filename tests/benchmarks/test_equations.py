"""The references are right, and the rivals really solve an equation."""

import argparse

import jax
import numpy as np
import pytest

import jaxopt_bp as bp
from benchmarks import equations, harness, physics, tasks


def test_the_spectral_solution_has_converged():
    coarse, fine = equations.allen_cahn_solution(4096, 2000), equations.allen_cahn_solution()
    assert np.linalg.norm(coarse[1] - fine[1]) < 1e-6 * np.linalg.norm(fine[1])


def test_the_shock_has_its_published_slope():
    """Basdevant and others (1986) give -152.00516 at t = 1.6037/π."""
    (value,) = tasks.burgers_solution(np.array([[1e-6, 1.6037 / np.pi]]), 0.01 / np.pi)
    np.testing.assert_allclose(value / 1e-6, -152.00516, rtol=1e-6)


@pytest.mark.parametrize("solver", [harness.OURS, "ss-broyden", "nlls-gram", "adam-lbfgs"])
def test_an_entrant_solves_the_inverse_problem(solver, monkeypatch):
    monkeypatch.setattr(physics.solvers, "forget_compilations", lambda: None)
    options = argparse.Namespace(weights=[1.0], rows=[1.0], seeds=1, width=None, marks=[1e-2])
    assert physics.measure(solver, "growth", options, 60)["best_error"] <= 1e-2


@pytest.mark.slow
def test_a_sampler_solves_convection_where_fixed_points_miss_it():
    task = equations.convection(0)
    is_solved = lambda snapshot: jax.jit(task.error)(snapshot.params) < 1e-4
    options = {"callback": is_solved, "callback_every": 10, "max_steps": 400}
    result = bp.fit(bp.squared_error(task.groups), task.params, task.data, **options)
    assert task.error(result.state.params) < 1e-4
