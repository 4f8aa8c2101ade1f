"""Each mechanism of Levenberg-Marquardt, on numbers that can be worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_bp as bp
from jaxopt_bp.optimizers import damping
from tests.curvature.dense import by_row, flat, forward, linearise, network, rows

SQUARE = bp.squared_error(lambda x, aim: x**2 - aim)
LINE = bp.squared_error(lambda w, row: w[0] * row[0] + w[1] - row[1])
POINTS = np.array([0.0, 1, 2]), np.array([1.0, 2, 4])
GRAM = np.array([[5.0, 3], [3, 3]])


def update(loss, params, data=None, args=None, change=lambda state: state, **options):
    optimizer, params = bp.levenberg_marquardt(**options), jax.tree.map(jnp.asarray, params)
    state = change(optimizer.init(params))
    return optimizer.update(None, state, params, value_fn=loss, data=data, args=args)


@pytest.mark.parametrize(
    ("ratio", "is_easy", "was_halved", "expected"),
    [
        (0.5, False, False, 1),
        (0.75, False, False, 0.875),
        (0.0, False, False, 2),
        (1.0, False, False, 1 / 3),
        (1.0, True, False, 0.1),
        (1.0, True, True, 2),
    ],
)
def test_the_gain_ratio_sets_the_next_damping(ratio, is_easy, was_halved, expected):
    found = damping.after_success("gain_ratio", None, *map(jnp.array, (ratio, is_easy, was_halved)))
    assert found == pytest.approx(expected)


def test_rejections_raise_the_damping_by_2_4_8():
    # For x² = 16 from 1 the step is 30 / (4 + μ), and lowers the loss once it is under 4.57.
    step, state = update(SQUARE, 1.0, args=16.0, initial_damping=0.05, corrections=0)
    assert (step, state.info.attempts) == (pytest.approx(30 / (4 + 0.05 * 2 * 4 * 8)), 4)


def test_a_correction_solves_again_with_the_true_residual():
    # For x² = 2 from 1 with μ = 1: J = 2, the step is 0.4, and its correction to 0.336 is worse.
    step, _ = update(SQUARE, 1.0, args=2.0, initial_damping=1.0, corrections=1)
    assert step == pytest.approx(0.4)
    # With μ near 0 it is 0.5, leaves 0.25, and the correction takes off 0.25 / 2.
    step, _ = update(SQUARE, 1.0, args=2.0, initial_damping=1e-12, corrections=1)
    assert step == pytest.approx(0.375)


def test_corrections_go_on_while_they_gain():
    expected = 0.5
    for _ in range(4):
        expected -= ((1 + expected) ** 2 - 2) / 2
    assert update(SQUARE, 1.0, args=2.0, initial_damping=1e-12)[0] == pytest.approx(expected)


def test_a_half_step_spares_a_factorization():
    # For x² = 16 from 1 the step of 7.5 takes the residual from -15 to 56, and half of it to 6.6.
    step, state = update(SQUARE, 1.0, args=16.0, initial_damping=1e-9)
    assert (step, state.info.attempts) == (pytest.approx(3.75), 1)
    assert state.damping == pytest.approx(2e-9)


def test_momentum_draws_the_step_towards_half_of_the_last():
    change = lambda state: state._replace(last_step=jnp.array([2.0, -1]))
    step, state = update(LINE, np.zeros(2), POINTS, change=change, initial_damping=1.0)
    np.testing.assert_allclose(step, np.linalg.solve(GRAM + np.eye(2), [10 + 1, 7 - 0.5]))
    assert state.damping == pytest.approx(0.1)


def test_from_zeros_each_parameter_is_damped_by_its_own_column():
    step, state = update(LINE, np.zeros(2), POINTS, corrections=0)
    np.testing.assert_allclose(step, np.linalg.solve(GRAM + 1e-3 * np.diag([5, 3]), [10, 7]))
    assert state.damping == pytest.approx(1e-3 / 1e4**2 / 3)


@pytest.mark.parametrize(
    ("start", "squares"),
    [
        # The slope reaches furthest, 2·√5, and the offset is damped for the same relative change.
        ([2.0, -0.5], [5, 80]),
        # No scale exceeds 10,000 times its column.
        ([3.0, 1e-6], [5, 3e8]),
    ],
)
def test_a_poor_start_is_damped_relative_to_each_parameter_and_cautiously(start, squares):
    step, _ = update(LINE, np.array(start), POINTS, corrections=0)
    first = 10 * LINE(np.array(start), POINTS) / (5 * start[0] ** 2)
    expected = np.linalg.solve(GRAM + first * np.diag(squares), [10, 7] - GRAM @ start)
    np.testing.assert_allclose(step, expected)


def test_a_column_that_has_shrunk_keeps_its_largest_scale():
    change = lambda state: state._replace(
        damping=jnp.array(1.0), scaling=state.scaling._replace(columns=jnp.array([6.0]))
    )
    step, state = update(SQUARE, 1.0, args=2.0, change=change, corrections=0)
    assert (step, state.scaling.columns) == (pytest.approx(2 / (4 + 36)), 6)


def test_long_leaves_share_a_scale():
    weights = np.arange(1.0, 9)
    loss = bp.squared_error(lambda p: jnp.append(weights * p[0], 1e6 * weights * p[1]) - 1)
    step, _ = update(loss, [np.zeros(8), np.zeros(8)], corrections=0)
    expected = weights / (weights**2 + 1e-3 * 64)
    np.testing.assert_allclose(flat(step), np.append(expected, 1e-6 * expected))


@pytest.mark.parametrize("unit", [1, 1e5])
def test_a_network_has_one_scale_but_for_the_units_of_its_targets(unit):
    params, x = network((2, 6, 1)), rows(40, 2)
    residual = lambda p, x: forward(p, x) - unit * jnp.sin(x[0])
    residuals, jacobian = linearise(by_row(residual, x), params)
    curvatures = np.sum(jacobian**2, 0)
    hidden = 1 if unit == 1 else residuals @ residuals / curvatures[18:].max()
    squares = np.where(np.arange(25) < 18, hidden, 1)
    matrix = jacobian.T @ jacobian + 1e-3 * np.max(curvatures / squares) * np.diag(squares)
    step, state = update(bp.squared_error(residual), params, x, corrections=0)
    assert state.info.attempts == 1
    np.testing.assert_allclose(
        flat(step), -np.linalg.solve(matrix, jacobian.T @ residuals), rtol=1e-6
    )


@pytest.mark.parametrize(("unit", "is_cleared"), [(1e-9, True), (1, False)])
def test_a_new_network_that_dwarfs_its_targets_has_its_output_layer_cleared(unit, is_cleared):
    params, x = network((2, 6, 1)), rows(40, 2)
    loss = bp.squared_error(lambda p, x, unit: forward(p, x) - unit * jnp.sin(x[0]))
    step, state = update(loss, params, x, unit)
    assert (flat(step) == np.append(np.zeros(18), -flat(params)[18:])).all() == is_cleared
    assert (state.info.loss / unit**2 == pytest.approx(np.sum(np.sin(x[:, 0]) ** 2))) == is_cleared


def test_the_convergence_test_takes_the_step_that_the_damping_hid():
    step, state = update(LINE, np.zeros(2), POINTS, initial_damping=1e30)
    np.testing.assert_allclose(step, [1.5, 5 / 6])
    assert state.info.attempts == 2 and not state.info.stalled
    for _ in range(3):  # The last digit may still gain.
        change, state = update(LINE, step, POINTS)
        step += change
    assert state.info.stalled and state.info.at_minimum


def test_a_nearly_singular_system_turns_precise_within_the_update(x32):
    # The Gram matrix of these columns rounds to a singular one in float32.
    data = np.float32([[1, 1], [1, 1 + 2**-12]]), np.float32([0, 2**-12])
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    step, state = update(loss, np.float32([0, 0]), data, initial_damping=1e-12, solver="cholesky")
    np.testing.assert_allclose(step, [-1, 1], atol=1e-2)
    assert state.precise


@pytest.mark.parametrize("size", [2, 5])
def test_under_vmap_a_precise_neighbour_changes_no_fit(size):
    """The second fit needs retries. With five parameters the form is the dual one."""
    loss = bp.squared_error(lambda x: jnp.stack([10 * (x[1:].sum() - x[0] ** 2), 1 - x[0]]))
    optimizer = bp.levenberg_marquardt(initial_damping=1e-6, corrections=0, solver="cholesky")
    start = jnp.zeros(size).at[:2].set(jnp.array([-1.2, 1]))

    def step(start, precise):
        state = optimizer.init(start)
        state = state._replace(solver=state.solver._replace(precise=precise))
        updates, state = optimizer.update(None, state, start, value_fn=loss)
        return updates, state.info.attempts

    starts, flags = jnp.stack([0.999 * jnp.ones(size), start]), jnp.array([True, False])
    (_, mapped), (_, attempts) = jax.vmap(step)(starts, flags)
    alone = step(start, flags[1])
    assert attempts == alone[1] > 2
    np.testing.assert_allclose(mapped, alone[0], atol=1e-9)
