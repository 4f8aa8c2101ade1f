import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import X0, assert_no_nan, descend, one_two_one, quadratic

square = lambda x: jnp.sum(x**2)


@pytest.mark.parametrize(
    ("opt", "expected"),
    [
        (bp.steepest_descent(0.1), [[0.2, 0.2], [0.02, 0.08]]),
        (bp.steepest_descent(lambda k: 0.1 / (1 + k)), [[0.2, 0.2], [0.11, 0.14]]),
        (bp.momentum(0.1), [[0.44, 0.44], [0.3368, 0.3392], [0.2072, 0.217952]]),
        (bp.momentum(0.1, decay=0), [[0.2, 0.2], [0.02, 0.08]]),
        # The second step is 0.8 of the first, less 0.2 * 0.05 * (2.76, 2.64).
        (bp.momentum(lambda k: 0.1 / (1 + k)), [[0.44, 0.44], [0.3644, 0.3656]]),
    ],
)
def test_worked_steps_on_the_quadratic(opt, expected):
    assert_allclose(descend(opt, quadratic, X0, len(expected)).params, expected)


def test_a_schedule_shows_its_rate_in_the_state():
    path = descend(bp.steepest_descent(lambda k: 0.1 / (1 + k)), quadratic, X0, 3)
    assert_allclose(path.states.learning_rate, [0.1, 0.05, 0.1 / 3])


def test_a_penalty_is_part_of_the_loss():
    penalised = lambda x: quadratic(x) + 0.5 * square(x)
    params = descend(bp.steepest_descent(0.1), penalised, X0, 200).params
    assert_allclose(params[0], [0.15, 0.15])
    assert_allclose(params[-1], [-5 / 11, 2 / 11])


@pytest.mark.parametrize(
    ("method", "rates"), [(bp.steepest_descent, [0.38, 0.39]), (bp.momentum, [3.4, 3.5])]
)
def test_stability_limit(method, rates):
    last = lambda rate: descend(method(rate), quadratic, X0, 2000).losses[-1]
    below, above = jax.vmap(last)(jnp.array(rates))
    assert_allclose(below, -0.5)
    assert not above < 1e6


@pytest.mark.parametrize(
    ("opt", "steps"),
    [
        (bp.steepest_descent(1.0), 2170),
        (bp.momentum(3.5), 550),
        (bp.variable_learning_rate(7.0, restore_momentum_on_rise=True), 240),
    ],
)
def test_steps_to_fit_the_1_2_1_network(opt, steps):
    losses = descend(opt, one_two_one, np.array([-3.0, -3.0]), 2500).losses
    assert np.argmax(losses < 1e-6) == pytest.approx(steps, rel=0.15)


def test_steepest_descent_does_not_settle_above_the_limit_of_the_1_2_1_network():
    losses = descend(bp.steepest_descent(3.5), one_two_one, np.array([-3.0, -3.0]), 3000).losses
    assert losses[-100:].min() > 1e-6


def test_variable_rate_follows_the_books_problem_12_3():
    opt = bp.variable_learning_rate(
        0.05, 0.2, increase_factor=1.5, decrease_factor=0.5, max_rise=0.05
    )
    params, losses, states = descend(opt, lambda x: x[0] ** 2 + 25 * x[1] ** 2, X0, 3)
    assert_allclose(params, [[0.46, -0.5], [0.46, -0.5], [0.4255, 0.4375]])
    assert_allclose(losses, [6.4616, 6.4616, 4.966207], rtol=1e-6)
    assert_allclose(states.learning_rate, [0.075, 0.0375, 0.05625])
    assert_allclose(states.decay, [0.2, 0, 0.2])
    assert states.info.accepted.tolist() == [True, False, True]
    assert states.info.will_retry.tolist() == [False, True, False]


@pytest.mark.parametrize(("restore", "third"), [(False, 1.0201), (True, -0.99995)])
def test_variable_rate_after_a_small_rise(restore, third):
    opt = bp.variable_learning_rate(
        4.02, 0.5, decrease_factor=0.25, restore_momentum_on_rise=restore
    )
    assert_allclose(descend(opt, square, 1.0, 3).params, [1, -1.01, third])


def test_variable_rate_measures_a_rise_against_the_size_of_a_negative_loss():
    path = descend(bp.variable_learning_rate(1.1, 0.0), lambda x: x**2 - 100, 1.0, 1)
    assert_allclose(path.params, [-1.2])


def test_variable_rate_retreats_from_nan_and_rests_after_convergence():
    loss = lambda p: (jnp.log(p) - np.log(0.01)) ** 2
    params, _, states = descend(bp.variable_learning_rate(1.0), loss, 1.0, 3000)
    assert states.info.will_retry[0]
    assert_allclose(params[-1], 0.01)
    assert_no_nan(states)
    assert 1e-10 < states.learning_rate[-1] < 1
    assert not states.info.accepted[-1] and not states.info.will_retry[-1]


def test_variable_rate_judges_trials_on_the_current_batch():
    batches = jnp.array([1.0, 1, 100, 100, 100])
    path = descend(bp.variable_learning_rate(0.5), lambda p, data: (p - data) ** 2, 0.0, 5, batches)
    assert path.states.info.accepted.all() and path.params[-1] > 50


@pytest.mark.parametrize(("rate", "expected"), [(0.1, [0.8, 0.29, -0.058, 0]), (0.75, [-0.5, 0])])
def test_quickprop_worked_steps(rate, expected):
    params = descend(bp.quickprop(rate), square, 1.0, 2000).params
    assert_allclose(params[: len(expected)], expected, atol=1e-12)
    assert abs(params[-1]) < 1e-12


def test_quickprop_measures_the_step_that_was_really_taken():
    opt = optax.chain(bp.quickprop(1.5), optax.scale(0.5))
    # From 1 to -0.5; the parabola then asks for 0.5, which is halved too.
    assert_allclose(descend(opt, square, 1.0, 2).params, [-0.5, -0.25])


def test_quickprop_does_not_grow_an_uphill_step_made_by_another_link():
    opt = bp.quickprop(0.1)
    _, state = opt.update(jnp.array(2.0), opt.init(1.0), jnp.array(1.0))
    assert_allclose(opt.update(jnp.array(3.0), state, jnp.array(1.5))[0], -0.3)


def test_quickprop_with_a_constant_or_zero_slope():
    path = descend(bp.quickprop(0.1), lambda x: x[0], np.zeros(2), 2)
    assert_allclose(path.params, [[-0.1, 0], [-0.1 - 0.175 - 0.1, 0]])


def test_quickprop_weight_decay_adds_to_the_slope():
    decayed = descend(bp.quickprop(0.05, weight_decay=0.5), quadratic, X0, 4)
    penalised = descend(bp.quickprop(0.05), lambda x: quadratic(x) + 0.25 * square(x), X0, 4)
    assert_allclose(decayed.params, penalised.params)


def test_quickprop_solves_the_encoder_in_a_third_of_the_epochs():
    def errors(layers):
        x = jnp.eye(10)
        for weights in layers:
            x = jax.nn.sigmoid(x @ weights[1:] + weights[0])
        return x - jnp.eye(10)

    def epochs(opt, start):
        path = descend(opt, lambda layers: square(errors(layers)) / 2, start, 400)
        solved = jnp.abs(jax.vmap(errors)(path.params)).max((1, 2)) < 0.4
        return jnp.where(solved.any(), solved.argmax() + 1, 400)

    rng = np.random.default_rng(0)
    starts = [rng.uniform(-1, 1, (25, 11, 5)), rng.uniform(-1, 1, (25, 6, 10))]
    plain, quick = (
        jax.vmap(lambda start, opt=opt: epochs(opt, start))(starts)
        for opt in (bp.steepest_descent(1.7), bp.quickprop(1.7))
    )
    assert plain.mean() == pytest.approx(125, rel=0.2)
    assert quick.mean() <= plain.mean() / 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bp.steepest_descent(-0.1), "learning_rate must lie in"),
        (lambda: bp.steepest_descent("0.1"), "must be a number"),
        (lambda: bp.momentum(0.1, decay=1), "decay must lie in"),
        (lambda: bp.variable_learning_rate(0.1, decrease_factor=1), "decrease_factor"),
        (lambda: bp.variable_learning_rate(optax.constant_schedule(0.1)), "not a schedule"),
        (lambda: bp.quickprop(0.0), "learning_rate must lie in"),
        (lambda: bp.quickprop(0.1).init({"w": jnp.arange(2)}), r"params\['w'\] is not a float"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
