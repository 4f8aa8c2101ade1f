"""The status tells the truth."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from tests.fit.curve import EXACT, LOSS, NOISY, OPTIMUM, START, T, assert_same, status


def test_the_rounding_floor_is_a_stall_but_a_success(x32):
    start, data = np.float32(START), tuple(np.float32(NOISY))
    result = bp.fit(LOSS, start, data, tolerance=1e-30, target_loss=1e-30, max_steps=100_000)
    assert (status(result), bool(result.success)) == ("STALLED", True)
    assert result.num_steps < 200
    assert result.loss == np.nanmin(result.history.loss)
    assert_same(result.params, OPTIMUM, rtol=1e-4)
    assert "success" in repr(result)


def test_it_stops_at_the_first_step_that_meets_the_target():
    result = bp.fit(LOSS, START, EXACT, optax.sgd(0.02), target_loss=1e-3)
    assert status(result) == "CONVERGED"
    assert result.loss <= 1e-3 < result.history.loss[result.num_steps - 1]
    met = bp.fit(LOSS, START, EXACT, optax.sgd(0.02), target_loss=100)
    assert (status(met), met.num_steps) == ("CONVERGED", 0)


def test_tolerance_counts_moves_alone():
    optimizer = optax.MultiSteps(optax.sgd(0.02), 12)
    result = bp.fit(LOSS, START, NOISY, optimizer, tolerance=1e-4, max_steps=10**5)
    losses = np.asarray(result.history.loss[: result.num_steps + 1 : 12])
    changes = -np.diff(losses) / losses[1:]
    assert status(result) == "CONVERGED"
    assert changes[-10:].max() <= 1e-4 < changes[-11]


def test_divergence_returns_the_best_point():
    result = bp.fit(LOSS, START, EXACT, optax.sgd(5.0))
    assert (status(result), bool(result.success)) == ("NON_FINITE", False)
    assert result.loss == np.nanmin(result.history.loss) == LOSS(result.params, EXACT)


# A method that cannot move, at points that look like a minimum to a careless test.
RESTS = {
    "slope": (lambda x: jnp.sum((x - 1) ** 2), [0, 0], False),
    "narrow valley": (lambda x: 1 + 1e9 * (x[0] - x[1]) ** 2 + (x.sum() - 4) ** 2, [1, 1], False),
    "mixed units": (lambda x: (x[0] - 1e9) ** 2 + (1e9 * x[1] - 2) ** 2, [1e9, 1e-9], False),
    "saddle": (lambda x: (x[0] * x[1] + 1) ** 2, [0, 0], False),
    "plateau": (lambda x: jnp.sum((jnp.tanh(x) - 0.5) ** 2), [50, 50], False),
    "redundant": (lambda x: 1 + (x.sum() - 3) ** 2, [1, 2], True),
    "flat bottom": (lambda x: jnp.sum((x - 1) ** 4) - 1e6, [1, 1], True),
    "kink": (lambda x: 1 + jnp.sum(jnp.abs(x)), [0, 0], True),
}


@pytest.mark.parametrize("name", RESTS)
def test_only_a_minimum_is_a_success(name):
    loss, point, is_minimum = RESTS[name]
    result = bp.fit(loss, np.array(point, float), optimizer=optax.set_to_zero(), max_steps=50)
    assert result.success == is_minimum


def test_a_search_that_finds_nothing_stalls():
    result = bp.fit(RESTS["saddle"][0], np.zeros(2), max_steps=10**5)
    assert (status(result), bool(result.success)) == ("STALLED", False)
    assert result.num_steps < 20


def test_progress_too_fine_for_one_step_is_not_a_stall(x32):
    loss = lambda x: 1000 + jnp.cos(x[0]) + (x[1] - 1e5) ** 2
    result = bp.fit(loss, np.array([0.01, 1e5]), optimizer=optax.sgd(2e-3), max_steps=20_000)
    assert status(result) == "CONVERGED"
    assert result.params[0] == pytest.approx(np.pi, abs=0.02)


def test_validation_returns_its_best_and_keeps_patience_between_calls():
    held_out = T, 0.8 * EXACT[1]
    loss = LOSS.replace(weight_decay=0.01)
    run = lambda **k: bp.fit(loss, START, EXACT, optax.sgd(1e-3), validation=held_out, **k)
    result = run(patience=7)
    best = np.nanargmin(result.history.validation)
    assert (status(result), result.num_steps) == ("VALIDATION", best + 7)
    assert best > 0
    assert result.history.validation[best] == pytest.approx(LOSS(result.params, held_out))
    assert result.loss == result.history.loss[best] == pytest.approx(loss(result.params, EXACT))

    first = run(patience=7, max_steps=best + 3)
    second = run(patience=7, state=first.state)
    assert (status(second), second.num_steps) == ("VALIDATION", 4)
    assert_same((second.params, second.state), (result.params, result.state), rtol=1e-12)
    assert run(patience=5, state=second.state).num_steps == 5


def test_validation_may_be_a_function_of_the_parameters():
    distance = lambda p: jnp.abs(p["x"] - p["aim"])
    params = {"x": jnp.zeros(()), "aim": jnp.array(3)}
    result = bp.fit(lambda p: -p["x"], params, None, optax.sgd(1.0), validation=distance)
    assert (status(result), result.params["x"], result.num_steps) == ("VALIDATION", 3, 103)
    with pytest.raises(ValueError, match="validation loss is not finite"):
        bp.fit(lambda p: -p["x"], params, None, optax.sgd(1.0), validation=lambda p: jnp.nan)


def test_bayesian_regularization_returns_its_last_point_not_the_lowest_loss():
    result = bp.fit(LOSS, OPTIMUM, NOISY, bp.bayesian_regularization())
    assert status(result) == "CONVERGED"
    assert result.loss > result.history.loss[0]
    assert_same(result.params, result.state.params)
    assert "3.0 effective parameters, noise 0.05" in repr(result)
