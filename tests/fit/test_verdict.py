"""A success is a minimum, a minimum is a success, and a doubtful fit gets a second attempt."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import least_squares

import jaxopt_bp as bp
from jaxopt_bp.fit import minimum
from tests.curvature.dense import misfit, network, rows
from tests.fit.curve import LOSS, NOISY, OPTIMUM, START, T, assert_same, status

# NIST's BoxBOD, whose certified minimum is 1168.0089.
BOX = bp.squared_error(lambda p, row: p[0] * (1 - jnp.exp(-p[1] * row[0])) - row[1])
BOX_DATA = np.array([1.0, 2, 3, 5, 7, 10]), np.array([109.0, 149, 149, 191, 213, 224])
PLATEAU = np.array([170.0, 60])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("start", [(1, 1), (1, 0.1), (1, 8), PLATEAU])
def test_boxbod_leaves_its_plateau(start, dtype):
    with jax.enable_x64(dtype == "float64"):
        result = bp.fit(BOX, np.array(start, dtype), BOX_DATA)
    assert status(result) == "CONVERGED" and result.loss == pytest.approx(1168.0089, rel=1e-5)


@pytest.mark.parametrize(
    "optimizer", [bp.levenberg_marquardt(damping="marquardt"), bp.gauss_newton(), optax.lbfgs()]
)
def test_a_method_that_stays_on_a_plateau_fails_and_names_the_parameter(optimizer, x32):
    loss = bp.squared_error(lambda p, row: BOX.groups[0].function([p["top"], p["k"][1]], row))
    result = bp.fit(
        loss, {"top": jnp.array(170.0), "k": jnp.array([1.0, 200])}, BOX_DATA, optimizer
    )
    assert (status(result), result.success) == ("STALLED", False)
    assert "no effect   params['k'][0], params['k'][1]" in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tau"), [("float32", -7e13), ("float32", 1e28), ("float64", -1e120)]
)
def test_a_parameter_is_lost_however_far_it_has_run(dtype, tau):
    t = np.linspace(0, 5e-8, 50)
    data = t, 8e3 * np.exp(-t / 1e-8) + 50 + 20 * np.cos(np.arange(50))
    loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-row[0] / p[1]) + p[2] - row[1])
    with jax.enable_x64(dtype == "float64"):
        for optimizer in (None, bp.gauss_newton()):
            result = bp.fit(loss, np.array([800, tau, 800], dtype), data, optimizer)
            assert result.success == (result.loss < 400 * 50) and (result.success or optimizer)


def test_the_one_two_one_network_does_not_call_its_valley_a_minimum(x32):
    sigmoid = jax.nn.sigmoid
    net = lambda w, b, p: sigmoid(sigmoid(w * p + b) + sigmoid(10 * p + 5) - 1)
    loss = bp.squared_error(lambda free, p: net(*free, p) - net(10.0, -5.0, p))
    inputs = np.linspace(-2, 2, 41)
    result = bp.fit(loss, jnp.array([0.0, -8]), inputs)
    assert result.success
    assert_same(result.params, np.array([10, -5]), rtol=1e-3)
    stuck = bp.fit(loss, jnp.array([1251.0, -626]), inputs, bp.gauss_newton())
    assert stuck.success == (stuck.loss < 1e-9)


def test_parameters_that_run_off_together_are_no_minimum():
    """An exponential approaches a line as its size grows without end and its rate vanishes."""
    loss = bp.squared_error(lambda p, x: p[0] + p[1] * jnp.exp(-p[2] * x) - 1 + x)
    x = np.linspace(0, 1, 12)
    result = bp.fit(loss, jnp.ones(3), x, bp.gauss_newton(), max_steps=5000)
    assert np.abs(result.params).max() > 1e3 and not result.success


@pytest.mark.slow
def test_a_curved_valley_is_followed_where_no_short_step_shows_a_gain(x32):
    """Two decays of nearly one rate, whose large sizes cancel."""
    t = np.linspace(0, 320, 33)
    model = lambda p, t, exp: p[0] + p[1] * exp(-p[3] * t) + p[2] * exp(-p[4] * t)
    truth = np.array([0.375, 1.94, -1.46, 0.0129, 0.0221])
    loss = bp.squared_error(lambda p, row: model(p, row[0], jnp.exp) - row[1])
    y = model(truth, t, np.exp) + 1e-3 * np.cos(t)
    start = np.array([0.382, 400, -399.53, 0.01668, 0.016717])
    result = bp.fit(loss, start, (t, y))
    assert result.success and result.loss < 1e-6 * np.sum(np.cos(t) ** 2)
    stuck = bp.fit(loss, start, (t, y), bp.gauss_newton())
    assert stuck.success == (stuck.loss < 1.05 * result.loss)


@pytest.mark.slow
def test_a_valley_is_followed_out_of_a_loss_that_rounding_has_made_jagged(x32):
    """Richards' curve near its Gompertz limit, where 1 + exp(...) keeps few digits."""
    t = np.arange(1.0, 16)
    model = lambda p, t, exp: p[0] / (1 + exp(p[1] - p[2] * t)) ** (1 / p[3])
    y = model([700, 5.3, 0.76, 1.28], t, np.exp) + 20 * np.cos(2 * t)
    loss = bp.squared_error(lambda p, row: model(p, row[0], jnp.exp) - row[1])
    for shape in (1e-3, 5e-4):
        result = bp.fit(loss, np.array([723, 2.5 + np.log(shape), 0.45, shape]), (t, y))
        assert result.success and result.loss < 400 * np.sum(np.cos(2 * t) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_term_too_many_is_no_failure_once_nothing_can_be_gained(dtype):
    t = np.linspace(0, 4, 60)
    loss = bp.squared_error(lambda p, row: p[:2] @ jnp.exp(-p[2:] * row[0]) - row[1])
    y = 2 * np.exp(-t - 0.02 * t**2)  # It bends the way that no sum of two such decays can.
    with jax.enable_x64(dtype == "float64"):
        positive = bp.squared_error(lambda p, row: loss.groups[0].function(p**2, row))
        result = bp.fit(positive, np.array([1, 0.8, 0.9, 1.1], dtype), (t, y))
    one = least_squares(lambda p: p[0] * np.exp(-p[1] * t) - y, [2, 1])
    assert result.success and result.loss == pytest.approx(2 * one.cost, rel=1e-3)


def peak(size):
    """A peak that starts beside the data, where it has next to no effect."""
    x = np.linspace(0, 10, size)
    loss = bp.squared_error(
        lambda p, row: p[0] * jnp.exp(-(((row[0] - p[1]) / p[2]) ** 2)) - row[1]
    )
    return loss, (x, 2 * np.exp(-((x - 4) ** 2)) + 0.01 * np.cos(7 * x))


@pytest.mark.slow
def test_a_peak_that_starts_outside_the_data_is_found(x32):
    loss, data = peak(60)
    result = bp.fit(loss, jnp.array([1.0, 40, 1]), data)
    assert result.success
    assert_same(np.abs(result.params), np.array([2, 4, 1]), rtol=0.01)


def two_attempts():
    """A start from which the first attempt at BoxBOD ends on the plateau."""
    start = np.array([0.001, 1])
    result = bp.fit(BOX, start, BOX_DATA)
    return start, result, int(np.flatnonzero(np.diff(result.history.loss) > 0)[0])


def test_both_attempts_share_one_history_and_one_budget_and_resume_exactly():
    start, whole, turn = two_attempts()
    assert whole.history.loss[turn] == pytest.approx(9771.5) and whole.success
    for steps in (turn, turn + 1):
        cut = bp.fit(BOX, start, BOX_DATA, max_steps=steps)
        assert (status(cut), cut.num_steps) == ("MAX_STEPS", steps)
        assert cut.loss == whole.history.loss[turn] == pytest.approx(BOX(cut.params, BOX_DATA))
        rest = bp.fit(BOX, start, BOX_DATA, state=cut.state)
        assert_same(rest.state, whole.state, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 200])
def test_under_vmap_each_fit_makes_its_own_attempts(count):
    start, alone, _ = two_attempts()
    starts = np.where(np.arange(count)[:, None] % 3 == 1, start, [100, 0.75])
    batch = jax.vmap(lambda start: bp.fit(BOX, start, BOX_DATA))(starts)
    assert batch.success.all() and (batch.num_steps[::3] < alone.num_steps).all()
    assert_same(batch.loss, np.full(count, 1168.0089), rtol=1e-7)
    steps = int(alone.num_steps) - 2  # The last digits decide when it ends.
    for history in batch.history.loss[1::3]:
        assert_same(history[:steps], alone.history.loss[:steps], rtol=1e-6)


def large_residuals(x):
    squares = x**2
    sums = squares[:4] + 2 * squares[1:5] + 3 * squares[2:6] + 4 * squares[3:7] + 5 * squares[7]
    return jnp.append(3 - 4 * x[:4], sums)


Y = np.array([1.0, 2.5, 2.9, 4.2])
X = np.arange(1.0, 5)
LEFT_OVER = Y @ Y - (X @ Y) ** 2 / (X @ X)
MINIMA = {
    "large residuals": (large_residuals, np.ones(8), 10.2389734213),
    "redundant sum": (lambda p: (p[0] + p[1]) * X - Y, [0, 0], LEFT_OVER),
    "redundant product, from afar": (lambda p: p[0] * p[1] * X - Y, [1e-3, 1e-3], LEFT_OVER),
    "redundant ratio": (lambda p: p[0] * X / p[1] - Y, [500, 1], LEFT_OVER),
    "unused": (lambda p: p[0] * X - Y, [0, 7], LEFT_OVER),
    "a feature of zeros": (lambda p: p[0] * X + p[1] * (0 * X) - Y, [0, 7], LEFT_OVER),
    "a square at zero": (lambda p: jnp.append(p[0] * X - Y, 1 + p[1] ** 2), [0, 2], LEFT_OVER + 1),
    "a truth of zero": (lambda p: p[0] + p[1] * (X - 2.5) - np.array([1, 2, 2, 1]), [1, 1], 1),
    "singular and exact": (lambda p: jnp.stack([p[0] ** 2, p[0] * p[1], p[1] - 1]), [1, 2], 0),
    "Freudenstein and Roth": (
        lambda p: (
            p[0]
            + jnp.stack(
                [-13 + ((5 - p[1]) * p[1] - 2) * p[1], -29 + ((1 + p[1]) * p[1] - 14) * p[1]]
            )
        ),
        [0.5, -2],
        48.98425,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("name", MINIMA)
def test_a_true_minimum_is_a_success(name, plain, dtype, monkeypatch):
    residual, start, least = MINIMA[name]
    loss = (lambda p: jnp.sum(residual(p) ** 2)) if plain else bp.squared_error(residual)
    # JAX remembers a captured NumPy array's dtype from one mode to the other.
    monkeypatch.setitem(globals(), "X", X.copy())
    monkeypatch.setitem(globals(), "Y", Y.copy())
    with jax.enable_x64(dtype == "float64"):
        result = bp.fit(loss, np.array(start, dtype))
    assert status(result) == "CONVERGED" and result.loss <= least * (1 + 1e-5) + 1e-12
    assert ("no effect   params[1]" in repr(result)) == (name in ("unused", "a feature of zeros"))


@pytest.mark.parametrize("loss_of", [bp.squared_error, lambda f: lambda p: jnp.sum(f(p) ** 2)])
def test_a_saddle_is_left_or_is_no_success(loss_of):
    result = bp.fit(loss_of(lambda p: p[0] * p[1] * X - Y), np.zeros(2))
    assert result.success == (result.loss == pytest.approx(LEFT_OVER))


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_a_network_of_zeros_is_no_success(optimizer):
    start = jax.tree.map(jnp.zeros_like, network((2, 6, 5, 1)))
    assert not bp.fit(bp.squared_error(misfit), start, rows(50, 2), optimizer).success


@pytest.mark.parametrize("most_dense", [0, 400])
def test_a_plain_loss_on_a_pedestal_is_solved_or_is_no_success(most_dense, x32, monkeypatch):
    monkeypatch.setattr(minimum, "_MOST_DENSE_PARAMETERS", most_dense)
    t = np.linspace(0, 100, 200)
    y = 101325 + 20 * np.exp(-t / 30)
    loss = lambda p: jnp.sum((p[0] + p[1] * jnp.exp(-t / p[2]) - y) ** 2)
    result = bp.fit(loss, np.array([1e5, 1, 10]))
    assert result.success == (result.loss < 0.5)
    assert bp.fit(loss, np.array([101325.0, 20, 30])).success


def test_a_plain_loss_whose_hessian_cannot_be_traced():
    host = lambda f, x: jax.pure_callback(f, jax.typeof(x), x, vmap_method="sequential")
    cosh = jax.custom_vjp(lambda x: host(np.cosh, x))
    cosh.defvjp(lambda x: (cosh(x), x), lambda x, cotangent: (host(np.sinh, x) * cotangent,))
    loss = lambda p: jnp.sum(cosh(p - 2))
    assert bp.fit(loss, np.zeros(3)).success
    assert not bp.fit(loss, np.ones(3), None, optax.set_to_zero(), max_steps=30).success


def test_weight_decay_before_the_method_gives_the_regularised_minimum():
    chain = optax.chain(optax.add_decayed_weights(5.0), bp.levenberg_marquardt())
    result = bp.fit(LOSS, OPTIMUM, NOISY, chain)
    assert status(result) == "CONVERGED" and result.loss == pytest.approx(
        LOSS(result.params, NOISY)
    )
    assert_same(result.params, bp.fit(LOSS.replace(weight_decay=2.5), START, NOISY).params, 1e-6)


def test_a_method_that_has_left_its_best_point_has_not_converged_there():
    chain = optax.chain(optax.add_decayed_weights(5.0), optax.sgd(0.02))
    assert not bp.fit(LOSS, OPTIMUM, NOISY, chain, max_steps=3000).success


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [bp.levenberg_marquardt, bp.gauss_newton, bp.bayesian_regularization]
)
def test_a_chain_of_one_link_changes_nothing(make):
    start, _, _ = two_attempts()
    outcome = lambda result: (result.params, result.status, result.num_steps, result.history)
    bare = bp.fit(BOX, start, BOX_DATA, make())
    for wrapped in (optax.chain(optax.chain(make())), optax.named_chain(("only", make()))):
        result = bp.fit(BOX, start, BOX_DATA, wrapped)
        assert_same(outcome(result), outcome(bare), rtol=1e-14)
        assert repr(result) == repr(bare)


def test_a_constraint_after_the_method_is_never_broken():
    chain = optax.chain(bp.levenberg_marquardt(), optax.keep_params_nonnegative())
    result = bp.fit(LOSS, START + 0.2, (T, NOISY[1] - 0.8), chain)
    assert result.params.min() >= 0 and not result.success


@pytest.mark.slow
def test_a_loss_that_rounding_has_made_a_staircase_is_no_minimum(x32):
    """Near its Gompertz limit, Richards' curve raises 1 + 1e-5 to the power of a million."""
    richards = lambda p, x, exp=jnp.exp: p[0] / (1 + exp(p[1] - p[2] * x)) ** (1 / p[3])
    xs = np.arange(1.0, 16)
    ys = richards([700, 5.3, 0.76, 1.3], xs, np.exp) + 20 * np.sin(5 * xs)
    loss = bp.squared_error(lambda p, row: richards(p, row[0]) - row[1])
    best = bp.fit(loss, np.array([700, 5, 0.75, 1.3]), (xs, ys)).loss
    starts = [[720, -10.3, 0.44, shape] for shape in np.geomspace(5e-7, 1e-4, 30)]
    results = [bp.fit(loss, np.array(start), (xs, ys)) for start in starts]
    stuck = [result for result in results if result.loss > 1.05 * best]
    # Which stair a fit ends on depends on rounding, and a few look just like a kink.
    assert len(stuck) > 10
    assert sum(bool(result.success) for result in stuck) <= 3


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_network_whose_first_layer_is_saturated_has_not_converged(is_plain, x32):
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    net, y = bp.models.LayeredNetwork([2, 12, 8, 1]), np.sin(3 * x[:, :1]) * x[:, 1:]
    squares = bp.squared_error(lambda p, row: net(p, row[0]) - row[1], reduction="mean")
    loss = (lambda p, data: squares(p, data)) if is_plain else squares
    for seed in range(3):
        result = bp.fit(loss, net.init(jax.random.key(seed)), (x + 1000, y))
        assert result.loss == pytest.approx(y.var(), rel=1e-3) and not result.success


@pytest.mark.parametrize("offset", [1e3, 1e5])
def test_a_decay_that_has_become_a_line_is_no_success(offset, x32):
    data, optimizer = (
        (2.5 * T, jnp.float32(NOISY[1] + offset)),
        bp.levenberg_marquardt(solver="dense"),
    )
    result = bp.fit(LOSS, np.array([1.0, 0, 0]), data, optimizer)
    assert result.loss < 0.1 or not result.success


@pytest.mark.parametrize("centre", [1, 1e4])
def test_a_peak_that_has_run_off_is_no_success(centre, x32):
    t, noise = np.linspace(0, 10, 50), np.random.default_rng(0).normal(0, 0.03, 50)
    loss = bp.squared_error(lambda p, row: p[0] / (1 + ((row[0] - p[1]) / p[2]) ** 2) - row[1])
    data = np.float32(t + 1e4), np.float32(3 / (1 + (t - 5) ** 2) + noise)
    result = bp.fit(loss, np.array([1.0, centre, 1]), data)
    assert result.loss < 0.1 or not result.success
