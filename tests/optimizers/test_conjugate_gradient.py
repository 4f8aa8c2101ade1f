import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import (
    X0,
    accepted,
    assert_no_nan,
    descend,
    one_two_one,
    quadratic,
    rosenbrock,
)

BETAS = {"hestenes_stiefel": -0.48, "fletcher_reeves": 0.26, "polak_ribiere": -0.24}


@pytest.mark.parametrize(
    "options",
    [
        *({"beta": beta} for beta in BETAS),
        {"linesearch": bp.scale_by_exact_linesearch()},
        {"linesearch": bp.scale_by_golden_section()},
    ],
)
def test_two_worked_steps_solve_the_quadratic(options):
    params, _, (directions, search) = descend(bp.conjugate_gradient(**options), quadratic, X0, 2)
    assert_allclose(params, [[-0.1, -0.1], [-1, 0.5]])
    assert_allclose(search.learning_rate, [0.2, 1.25])
    assert_allclose(directions.beta, [0, 0.04])
    assert_allclose(directions.direction[1], [-0.72, 0.48])


@pytest.mark.parametrize(("name", "beta"), BETAS.items())
def test_an_inexact_step_tells_the_formulas_apart(name, beta):
    chained = optax.chain(bp.scale_by_conjugate_gradient(beta=name), optax.scale(-0.1))
    for opt in chained, bp.conjugate_gradient(beta=name, linesearch=optax.scale(0.1)):
        params = descend(opt, quadratic, X0, 2).params
        assert_allclose(params[1], 0.2 + 0.1 * (-np.array([1.8, 1.2]) - 3 * beta))


@pytest.mark.parametrize(
    ("options", "counts"),
    [({}, [1, 2, 1, 2]), ({"restart_every": 3}, [1, 2, 3, 1]), ({"max_overlap": 0.2}, [1] * 4)],
)
def test_restarts(options, counts):
    turn = bp.scale_by_conjugate_gradient(beta="fletcher_reeves", **options)
    states = descend(optax.chain(turn, optax.scale(-0.01)), quadratic, X0, 4).states
    assert states[0].since_restart.tolist() == counts


@pytest.mark.parametrize(
    ("beta", "second"),
    [
        ("fletcher_reeves", [-3.0, 0.0]),  # The direction would point uphill.
        ("fletcher_reeves", [1.0, 0.0]),  # Nothing moved.
        ("hestenes_stiefel", [1.0, 1.0]),  # The denominator is zero.
    ],
)
def test_a_useless_beta_gives_the_gradient(beta, second):
    turn = bp.scale_by_conjugate_gradient(beta=beta)
    _, state = turn.update(jnp.array([1.0, 0.0]), turn.init(X0))
    assert_allclose(turn.update(jnp.array(second), state)[0], second)


@pytest.mark.parametrize(
    "opt", [bp.conjugate_gradient(), bp.scaled_conjugate_gradient(initial_damping=1e-12)]
)
def test_n_updates_solve_a_quadratic_of_n_variables(opt):
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(12, 6)), rng.normal(size=12)
    params = descend(opt, lambda x: jnp.sum((root @ x - target) ** 2), np.zeros(6), 6).params
    assert_allclose(params[-1], np.linalg.lstsq(root, target)[0], atol=1e-8)


@pytest.mark.parametrize("opt", [bp.conjugate_gradient(), bp.scaled_conjugate_gradient()])
def test_fits_the_1_2_1_network(opt):
    assert_allclose(descend(opt, one_two_one, np.array([5.0, 3.0]), 60).params[-1], [10, 1], 1e-5)


@pytest.mark.parametrize(
    ("search", "converges"),
    [
        (optax.scale_by_zoom_linesearch(20, curv_rtol=0.1), True),
        (optax.scale_by_zoom_linesearch(2, curv_rtol=0.1), False),
        (optax.scale_by_backtracking_linesearch(2, store_grad=True), False),
    ],
)
def test_optax_searches_work_inside_and_cannot_raise_the_loss(search, converges):
    opt, start = bp.conjugate_gradient(linesearch=search), np.array([-1.5, 2.0])
    params, losses, states = descend(opt, rosenbrock, start, 100)
    assert (np.diff(losses, prepend=rosenbrock(start)) <= 0).all()
    assert (np.diff(params, axis=0)[~accepted(states)[1:]] == 0).all()
    assert losses[-1] < (1e-15 if converges else rosenbrock(start))
    assert_no_nan(states)


def test_slopes_steer_where_float32_blurs_the_loss():
    lifted = lambda x: 1e5 + quadratic(x)
    params = descend(bp.conjugate_gradient(), lifted, np.float32([-0.9, 0.6]), 3).params
    assert_allclose(params[-1], [-1, 0.5], atol=1e-4)


def test_the_state_holds_the_next_loss_and_gradient():
    opt = bp.conjugate_gradient()
    state = descend(opt, quadratic, X0, 1).states
    assert_allclose(optax.tree.get(state, "value"), [-0.05])
    assert_allclose(optax.tree.get(state, "grad"), [[0.6, -0.6]])


def test_mollers_damping_rule():
    # With curvature 2 and damping 2 the step is half the exact one, and the gain is 1.5.
    opt = bp.scaled_conjugate_gradient(initial_damping=2.0)
    params, _, states = descend(opt, lambda x: x**2, 1.0, 2)
    assert_allclose(params, [0.5, 0.1])
    assert_allclose(states.damping, [0.5, 0.125])
    # Negative curvature is turned round.
    params = descend(bp.scaled_conjugate_gradient(), jnp.cos, 0.5, 1).params
    assert_allclose(params, [0.5 + np.tan(0.5)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": "polak"}, "'polak_ribiere'"),
        ({"linesearch": "golden"}, "linesearch must be"),
        ({"linesearch": bp.scale_by_golden_section}, "linesearch must be"),
        ({"restart_every": 0}, "at least 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bp.conjugate_gradient(**options)
