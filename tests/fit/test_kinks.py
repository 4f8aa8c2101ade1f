"""A kink is a success only where it is a minimum."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, lsq_linear

import jaxopt_bp as bp


def fused_lasso(params, targets, penalty):
    return jnp.sum((params - targets) ** 2) / 2 + penalty * jnp.abs(jnp.diff(params)).sum()


@pytest.mark.parametrize("size", [2, 12])
@given(seed=st.integers(0, 2**31), penalty=st.sampled_from([0.5, 5.0, 50.0]))
def test_a_fused_lasso_succeeds_only_at_its_minimum(size, seed, penalty):
    targets = np.random.default_rng(seed).normal(2, 1, size).astype(np.float32)
    differences = np.diff(np.eye(size), axis=0).T
    dual = lsq_linear(differences, targets, (-penalty, penalty), method="bvls").x
    least = fused_lasso(targets - differences @ dual, targets, penalty)
    for start in 0 * targets, targets:
        result = bp.fit(fused_lasso, start, targets, args=np.float32(penalty))
        assert not result.success or result.loss < least + 1e-3 * (1 + least)


def test_a_minimum_at_a_kink_is_a_success():
    result = bp.fit(fused_lasso, np.array([1.0, 3.0]), np.array([1.0, 3.0]), args=5.0)
    assert result.success
    np.testing.assert_allclose(result.params, 2, 1e-4)


def test_a_quantile_regression_ends_at_the_loss_of_the_linear_program():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(60), rng.normal(45, 12, 60)]
    y = x @ [50, 0.8] + 5 * rng.standard_t(2, 60)
    costs, sides = np.r_[0, 0, [0.9] * 60, [0.1] * 60], np.c_[x, np.eye(60), -np.eye(60)]
    least = linprog(costs, A_eq=sides, b_eq=y, bounds=[(None, None)] * 2 + [(0, None)] * 120).fun
    pinball = lambda z, row: jnp.maximum(0.9 * (row[1] - z), 0.1 * (z - row[1]))
    result = bp.fit(bp.convex_loss(lambda p, row: row[0] @ p, pinball), jnp.zeros(2), (x, y))
    assert result.loss == pytest.approx(least, rel=1e-6 if result.success else 0.01)
