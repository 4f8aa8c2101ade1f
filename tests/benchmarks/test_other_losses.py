"""The benchmarks of `convex_loss` and `bfgs` measure what they say."""

import argparse
import math

import pytest

import jaxopt_bp as bp
from benchmarks import likelihoods, quasi_newton, scalar


@pytest.mark.parametrize("name", likelihoods.NETWORKS)
def test_the_peers_get_the_loss_that_we_get(name):
    problem = likelihoods.NETWORKS[name](0)
    ours = bp.convex_loss(problem.outputs_fn, problem.loss_fn)
    assert ours(*problem[2:]) == pytest.approx(problem.loss(*problem[2:]))


@pytest.mark.slow
def test_every_entrant_reaches_the_goal():
    times = quasi_newton.on_function("beale-2", argparse.Namespace(seconds=60))
    assert len(times) == 9 and all(seconds < 60 for (seconds,) in times.values())
    assert set(quasi_newton.FUNCTIONS) < set(scalar.CLASSICS)


def test_the_speedup_is_taken_at_the_rivals_tightest_mark():
    ours = quasi_newton.OUR_DEFAULT
    times = {ours: [1, 2, 3], "a": [1, 9, math.inf], "b": [2, 8, math.inf]}
    assert quasi_newton.speedup(times, ["a", "b"], budget=10) == 4
    assert quasi_newton.speedup(times | {ours: [1, math.inf, math.inf]}, ["b"], budget=10) == 0.8
