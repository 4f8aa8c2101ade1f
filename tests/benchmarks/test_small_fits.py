"""Every entrant reaches the same loss, and the random boxes are in the way."""

import numpy as np
import pytest

from benchmarks import error_bars, harness, nist, small_fits


@pytest.mark.parametrize("solver", [harness.OURS, "ten-lines", "optimistix"])
def test_an_entrant_ends_where_scipy_does(solver, monkeypatch, x32):
    monkeypatch.setattr(harness, "forget_compilations", lambda: None)
    loss = lambda solver: small_fits.prepare(solver, small_fits.MODELS["hill"], "short")["loss"]
    assert loss(solver) == pytest.approx(loss("scipy"), rel=1e-4)


def test_a_box_holds_the_start_and_not_the_minimum():
    best = np.array([2.0, -3.0, 1e-4])
    problem = nist.Problem(None, None, np.outer([0.5, 3], best), best, None)
    for low, high, start in error_bars.random_boxes(0, problem, 20):
        assert np.all((low < start) & (start < high)) and np.any((best < low) | (best > high))
