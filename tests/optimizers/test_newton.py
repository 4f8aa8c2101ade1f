import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import X0, assert_no_nan, descend, quadratic, rosenbrock

STARTS = np.array([[-1.5, 0], [1.15, 0.75], [0.75, 0.75], [1.5, 0]])
SOLVERS = pytest.mark.parametrize("solver", ["dense", "cg"])


def quartic(x):
    return (x[1] - x[0]) ** 4 + 8 * x[0] * x[1] - x[0] + x[1] + 3


@pytest.mark.parametrize("safeguard", [True, False])
def test_one_step_solves_a_quadratic_at_any_scale(safeguard):
    opt = bp.newton(safeguard=safeguard)
    first = lambda scale: descend(opt, lambda x: scale * quadratic(x), X0, 1).params[0]
    assert_allclose(jax.vmap(first)(jnp.array([1e-9, 1, 1e9])), [[-1, 0.5]] * 3)


@SOLVERS
def test_pure_newton_finds_each_stationary_point_of_the_quartic(solver):
    opt = bp.newton(safeguard=False, solver=solver)
    params, losses, _ = jax.vmap(lambda start: descend(opt, quartic, start, 6))(STARTS)
    assert_allclose(params[2:, 0], [[-0.125, 0.125], [0.608696, -0.608696]], atol=1e-6)
    assert_allclose(params[:, -1, 1], [0.418783, 0.418783, 0.134797, -0.553580], atol=1e-6)
    assert_allclose(losses[:, -1], [2.926658, 2.926658, 3.129515, 0.943827], atol=1e-6)
    assert np.abs(jax.vmap(jax.grad(quartic))(params[:, -1])).max() < 1e-10


@SOLVERS
def test_the_safeguard_ends_only_at_minima(solver):
    starts = np.vstack([STARTS, [-0.13479722, 0.13479722]])
    path = jax.vmap(lambda start: descend(bp.newton(solver=solver), quartic, start, 30))(starts)
    assert np.isclose(path.losses[:, -1:], [2.926658, 0.943827]).any(axis=1).all()
    assert np.abs(jax.vmap(jax.grad(quartic))(path.params[:, -1])).max() < 1e-7


@SOLVERS
def test_leaves_an_exact_saddle_and_the_ridge_that_leads_to_it(solver):
    loss = lambda x: 1 + x[0] ** 2 + (x[1] ** 2 - 1) ** 2
    starts = np.array([[0.0, 0.0], [1.0, 0.0]])
    path = jax.vmap(lambda start: descend(bp.newton(solver=solver), loss, start, 20))(starts)
    assert_allclose(np.abs(path.params[:, -1]), [[0, 1]] * 2, atol=1e-7)


@SOLVERS
def test_singular_and_zero_hessians(solver):
    huber = lambda r: jnp.where(jnp.abs(r) < 1, r**2 / 2, jnp.abs(r) - 0.5)
    run = lambda start: descend(bp.newton(solver=solver), lambda x: huber(x.sum() - 3), start, 10)
    path = jax.vmap(run)(np.array([[1.0, 1.5], [-500, 0]]))
    assert_allclose(path.params[:, -1].sum(-1), 3)
    assert_no_nan(path)


@SOLVERS
def test_extreme_curvatures_do_not_overflow_float32(solver):
    almost_flat = lambda x: jnp.sum(jnp.logaddexp(x, -x))
    assert_allclose(
        descend(bp.newton(solver=solver), almost_flat, np.float32([30, -8]), 20).params[-1],
        0,
        atol=1e-3,
    )
    steep = lambda x: 1e12 * rosenbrock(x)
    assert_allclose(
        descend(bp.newton(solver=solver), steep, np.float32([-1.2, 1]), 60).params[-1], 1, atol=1e-3
    )


def test_pure_newton_stays_put_on_a_singular_hessian():
    path = descend(bp.newton(safeguard=False), lambda x: x[0] ** 2 + x[1], X0, 1)
    assert_allclose(path.params, [X0])
    assert not path.states.info.accepted[0]


def test_a_hessian_wider_than_one_batch_of_columns():
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(60, 37)), rng.normal(size=60)
    path = descend(bp.newton(), lambda x: jnp.sum((root @ x - target) ** 2), np.zeros(37), 1)
    assert_allclose(path.params[0], np.linalg.lstsq(root, target)[0])


def test_pure_newton_iterates_to_the_saddle_of_a_large_quadratic():
    curvatures = np.concatenate([np.linspace(-3, -1, 1500), np.linspace(1, 20, 1500)])
    loss = lambda x: jnp.sum(curvatures * (x - 1) ** 2)
    assert_allclose(descend(bp.newton(safeguard=False), loss, np.zeros(3000), 1).params, 1)


def test_many_parameters_need_no_matrix():
    pairs = lambda x: jax.vmap(rosenbrock)(x).sum()
    path = descend(bp.newton(), pairs, np.tile([-1.2, 1.0], (25_000, 1)), 60)
    assert_allclose(path.params[-1], 1, atol=1e-8)
    with pytest.raises(ValueError, match=r'50,000 × 50,000.*solver="cg"'):
        bp.newton(solver="dense").init(jnp.zeros(50_000))
