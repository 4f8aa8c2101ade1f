"""Levenberg-Marquardt and Gauss-Newton: worked numbers, hard cases, and their place in a chain."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_bp as bp

LINE = bp.squared_error(lambda w, row: row[1] - w[0] * row[0] - w[1])
POINTS = np.array([0.0, 1, 2]), np.array([1.0, 2, 4])
BOTH = pytest.mark.parametrize("make", [bp.levenberg_marquardt, bp.gauss_newton])


def textbook(**options):
    return bp.levenberg_marquardt(damping="marquardt", corrections=0, **options)


def steps(optimizer, loss, params, batches, state=None):
    """The parameters and the state after each batch, called as `optax.lbfgs` is."""
    state, trail = optimizer.init(params) if state is None else state, []
    for data in batches:
        value, grad = jax.value_and_grad(loss)(params, data)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, data=data
        )
        params = optax.apply_updates(params, updates)
        trail.append((params, state))
    return trail


def one_two_one(free, p):
    sigmoid = jax.nn.sigmoid
    network = lambda w1, w2: sigmoid(w2 * sigmoid(w1 * p - 5) + sigmoid(10 * p + 5) - 1)
    return network(10.0, 1.0) - network(*free)


SURFACE, INPUTS = bp.squared_error(one_two_one), np.linspace(-2, 2, 41)


def test_line_fit():
    ((params, state),) = steps(bp.gauss_newton(), LINE, jnp.zeros(2), [POINTS])
    np.testing.assert_allclose([*params, state.info.loss], [1.5, 5 / 6, 1 / 6])
    for optimizer in (textbook(initial_damping=1.0), bp.levenberg_marquardt(initial_damping=1.0)):
        np.testing.assert_allclose(
            steps(optimizer, LINE, jnp.zeros(2), [POINTS])[0][0], [19 / 15, 0.8]
        )


def test_marquardts_schedule_on_the_one_two_one_surface():
    trail = steps(textbook(damping_factor=5.0), SURFACE, jnp.array([-3.0, -3.0]), [INPUTS] * 14)
    params, state = trail[0]
    np.testing.assert_allclose(
        [*params, state.info.loss], [-1.665843, -2.077859, 0.800003], atol=1e-6
    )
    assert state.damping == pytest.approx(0.002)
    np.testing.assert_allclose(trail[-1][0], [10, 1], atol=1e-5)
    assert sum(state.info.attempts - 1 for _, state in trail) == 8
    np.testing.assert_allclose(
        steps(textbook(), SURFACE, jnp.array([-3.0, -3.0]), [INPUTS] * 14)[-1][0],
        [10, 1],
        atol=1e-5,
    )


@pytest.mark.parametrize("start", [-4.0, 0.0, 14.0])
def test_starts_that_end_at_the_local_minimum(start):
    result = bp.fit(SURFACE, jnp.full(2, start), INPUTS, textbook(damping_factor=5.0))
    np.testing.assert_allclose(
        [*result.params, result.loss], [0.882828, 38.618724, 0.093422], rtol=1e-5
    )


def test_a_jacobian_of_too_low_a_rank():
    loss = bp.squared_error(lambda w, row: row[1] - w[2] * (w[0] * row[0] + w[1]) ** 2 - w[3])
    start, data = jnp.array([1.0, 0, 2, 1]), (np.array([1.0, 2]), np.array([1.0, 2]))
    np.testing.assert_allclose(jax.grad(loss)(start, data), [240, 128, 60, 18])
    ((params, state),) = steps(textbook(), loss, start, [data])
    np.testing.assert_allclose(
        params - start, [-0.353134, -0.124247, -0.088284, -0.002451], atol=1e-6
    )
    assert (loss(start, data), state.info.loss) == pytest.approx((53, 2.869239))
    shortest = np.linalg.pinv([[-4, -4, -1, -1], [-16, -8, -4, -1]]) @ [2, 7]
    np.testing.assert_allclose(
        steps(bp.gauss_newton(), loss, start, [data])[0][0] - start, shortest, atol=1e-6
    )


def test_corrections_save_steps_in_a_curved_valley():
    loss, start = (
        bp.squared_error(lambda x: jnp.stack([100 * (x[1] - x[0] ** 2), 1 - x[0]])),
        jnp.array([-1.2, 1]),
    )
    plain, corrected = (
        bp.fit(loss, start, None, bp.levenberg_marquardt(corrections=k), target_loss=1e-20)
        for k in (0, 4)
    )
    assert corrected.success and 2 * corrected.num_steps < plain.num_steps


@pytest.mark.parametrize(
    "optimizer", [bp.levenberg_marquardt(initial_damping=1e-3), bp.gauss_newton()]
)
def test_a_trial_that_is_not_finite_is_rejected(optimizer):
    trail = steps(
        optimizer, bp.squared_error(lambda p: jnp.log(p / 0.01)), jnp.array(1.0), [None] * 20
    )
    assert trail[0][1].info.attempts > 1 and trail[-1][0] == pytest.approx(0.01)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(trail))


def test_a_failed_factorization_is_a_rejection_and_the_damping_stays_sane(x32):
    loss, x = bp.squared_error(lambda p, x: (p[0] + p[1] - 3) * x), jnp.arange(1.0, 11)
    optimizer = bp.levenberg_marquardt(initial_damping=1e-12)

    def step(carry, _):
        updates, state = optimizer.update(None, carry[1], carry[0], value_fn=loss, data=x)
        return (carry[0] + updates, state), (carry[0] + updates, state)

    _, (params, states) = jax.lax.scan(
        step, (jnp.zeros(2), optimizer.init(jnp.zeros(2))), length=2000
    )
    assert states.info.attempts[0] > 1 and states.damping[0] > 1e-12
    np.testing.assert_allclose(params[5:].sum(1), 3, rtol=1e-5)
    assert np.all(states.damping > 0) and np.all(states.damping < 1e3)
    assert not states.info.accepted[-1] and states.info.stalled[-1]


ROSENBROCK = bp.squared_error(lambda x: jnp.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]))


@pytest.mark.parametrize(
    "optimizer",
    [
        bp.levenberg_marquardt(max_attempts=2),
        textbook(max_attempts=1, initial_damping=1e-9),
        bp.gauss_newton(),
    ],
)
@given(start=st.tuples(*[st.floats(-50, 50)] * 2))
def test_the_loss_never_rises_and_a_rejection_is_a_zero_update(optimizer, start):
    before = jnp.array(start)
    for after, state in steps(optimizer, ROSENBROCK, before, [None] * 30):
        assert ROSENBROCK(after) <= ROSENBROCK(before)
        assert state.info.accepted == bool(np.any(after != before))
        assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))
        before = after


@BOTH
def test_trials_are_judged_on_the_current_batch(make):
    loss, batches = (
        bp.squared_error(lambda p, y: p - y),
        [np.ones(1)] * 12 + [np.full(1, 100.0)] * 3,
    )
    trail = steps(make(), loss, jnp.array(0.0), batches)
    assert trail[-1][0] == pytest.approx(100, abs=1e-3)
    assert trail[12][1].info.loss == pytest.approx(loss(trail[12][0], batches[-1]))


@BOTH
def test_a_batch_with_nan_leaves_no_trace(make):
    bad = POINTS[0], POINTS[1] * np.nan
    (same, state), (params, _) = steps(make(), LINE, jnp.zeros(2), [bad, POINTS])
    assert not same.any() and not state.info.finite and not state.info.accepted
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))
    np.testing.assert_allclose(params, steps(make(), LINE, jnp.zeros(2), [POINTS])[0][0], 1e-14)


def test_gauss_newton_without_its_safeguard_may_go_uphill():
    start = jnp.array([-1.2, 1.0])
    ((params, _),) = steps(bp.gauss_newton(safeguard=False), ROSENBROCK, start, [None])
    np.testing.assert_allclose(params, [1, -3.84])


SPLIT = bp.squared_error(lambda w, row: row[1] - w["slope"] * row[0] - w["offset"])
ZEROS = {"slope": jnp.array(0.0), "offset": jnp.array(0.0)}


@BOTH
def test_an_earlier_freeze_holds_its_leaf_and_the_rest_is_fitted(make):
    chain = optax.chain(optax.freeze({"slope": False, "offset": True}), make())
    params, _ = steps(chain, SPLIT, ZEROS, [POINTS] * 6)[-1]
    assert params["offset"] == 0 and params["slope"] == pytest.approx(2)


def test_earlier_weight_decay_is_not_ignored():
    chain = optax.chain(optax.add_decayed_weights(2.0), bp.levenberg_marquardt())
    result = bp.fit(LINE, jnp.zeros(2), POINTS, chain)
    np.testing.assert_allclose(result.state.params, [19 / 15, 0.8], atol=1e-6)


def test_multi_steps_follows_the_gradient_of_every_micro_batch():
    loss, optimizer = (
        bp.squared_error(lambda p, y: p - y),
        optax.MultiSteps(bp.levenberg_marquardt(), 2),
    )
    optimizer = optax.GradientTransformationExtraArgs(optimizer.init, jax.jit(optimizer.update))
    trail = steps(optimizer, loss, jnp.array(0.0), [np.array([1.0]), np.array([5.0])] * 6)
    assert trail[-1][0] == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize(("count", "damping"), [(9, 0.0), (9, 0.5), (2, 0.5)])
def test_scale_by_gauss_newton_preconditions_any_update(count, damping):
    matrix, vector = np.random.default_rng(0).normal(size=(count, 4)), jnp.arange(4.0)
    loss, piece = bp.squared_error(lambda w, row: row @ w - 1), bp.scale_by_gauss_newton(damping)
    found, _ = piece.update(vector, piece.init(vector), jnp.ones(4), value_fn=loss, data=matrix)
    np.testing.assert_allclose(
        found, np.linalg.solve(2 * matrix.T @ matrix + 2 * damping * np.eye(4), vector)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"damping": "nielsen"}, "'gain_ratio', 'marquardt'"),
        ({"solver": "svd"}, "'auto', 'cholesky'"),
        ({"initial_damping": -1.0}, "initial_damping must lie"),
        ({"damping_factor": 0.1}, "damping_factor must lie"),
        ({"corrections": -1}, "at least 0"),
        ({"memory_limit": 0}, "memory_limit must lie"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bp.levenberg_marquardt(**options)


def test_a_plain_function_is_refused_with_the_way_to_wrap_it():
    with pytest.raises(TypeError, match=r"bp\.squared_error\(residual\)"):
        steps(bp.levenberg_marquardt(), lambda w, data: jnp.sum(w**2), jnp.ones(2), [None])


def test_gauss_newton_on_few_residuals_with_decay_on_some_leaves():
    matrix = np.random.default_rng(0).normal(size=(4, 10))
    residual = lambda p, row: row @ p["w"] + p["b"] - row[0] ** 2
    loss = bp.squared_error(residual, weight_decay={"b": 0.0, "w": 0.1})
    ((params, _),) = steps(
        bp.gauss_newton(), loss, {"b": jnp.array(0.0), "w": jnp.ones(10)}, [matrix]
    )
    design = np.c_[np.ones(4), matrix]
    expected = np.linalg.solve(
        design.T @ design + np.diag([0] + [0.1] * 10), design.T @ matrix[:, 0] ** 2
    )
    np.testing.assert_allclose([params["b"], *params["w"]], expected, atol=1e-5)


def test_scale_by_gauss_newton_keeps_an_update_far_smaller_than_the_gradient(x32):
    loss, start = bp.squared_error(lambda w: jnp.array([1.0, 100]) * (w - 3.1)), jnp.zeros(2)
    piece = bp.scale_by_gauss_newton()
    found, _ = piece.update(1e-8 * jax.grad(loss)(start), piece.init(start), start, value_fn=loss)
    np.testing.assert_allclose(found, -3.1e-8, rtol=1e-5)


def test_the_incoming_updates_may_be_none_beside_a_gradient():
    optimizer, start = bp.levenberg_marquardt(initial_damping=1.0), jnp.zeros(2)
    step, _ = optimizer.update(
        None, optimizer.init(start), start, grad=start, value_fn=LINE, data=POINTS
    )
    np.testing.assert_allclose(step, [19 / 15, 0.8])
