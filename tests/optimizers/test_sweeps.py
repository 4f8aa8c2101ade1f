import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import X0, descend, quadratic


def test_coordinate_descent_worked_sweeps():
    params, losses, _ = descend(bp.coordinate_descent(), quadratic, np.zeros(2), 40)
    assert_allclose(params[:2], [[-0.5, 0.25], [-0.75, 0.375]])
    assert_allclose(losses[:2], [-0.375, -0.46875])
    assert_allclose(params[-1], [-1, 0.5], atol=1e-6)


def test_one_sweep_solves_uncoupled_parameters_of_any_scale():
    target = np.array([-300.0, 2e-3, 0.0, 7.0])
    loss = lambda x: jnp.sum(np.array([1e-3, 1e4, 1, 1]) * (x - target) ** 2)
    assert_allclose(descend(bp.coordinate_descent(), loss, np.zeros(4), 1).params[0], target, 1e-8)


def test_coordinate_descent_leaves_unused_parameters_alone_and_needs_no_smoothness():
    params = descend(bp.coordinate_descent(), lambda x: jnp.abs(x[1] + 0.3), X0, 20).params
    assert_allclose(params[-1], [0.5, -0.3], atol=1e-10)


def test_one_eigenvector_sweep_solves_a_quadratic():
    assert_allclose(descend(bp.eigenvector_descent(), quadratic, X0, 1).params, [[-1, 0.5]])


def test_the_largest_eigenvalue_comes_first():
    # A wall, flat where the sweep begins, stops the second search where the first one ended.
    gentle = np.linalg.eigh([[2, 2], [2, 4]])[1][:, 0]
    walled = lambda x: quadratic(x) + jnp.where(jnp.abs((x - X0) @ gentle) > 1e-9, 100, 0)
    params = descend(bp.eigenvector_descent(), walled, X0, 1).params
    assert_allclose(params, [[0.085410, -0.170820]], atol=1e-6)


def test_eigenvector_descent_leaves_a_saddle_that_holds_coordinate_descent():
    loss = lambda x: (x[0] * x[1] - 1) ** 2
    assert descend(bp.coordinate_descent(), loss, np.zeros(2), 5).losses[-1] == 1
    assert descend(bp.eigenvector_descent(), loss, np.zeros(2), 5).losses[-1] < 1e-12


def test_eigenvector_descent_refuses_what_cannot_fit():
    with pytest.raises(ValueError, match=r"100,000 × 100,000 Hessian.*298 GiB"):
        bp.eigenvector_descent().init(jnp.zeros(100_000))
