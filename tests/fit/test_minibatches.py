"""Minibatches use every row, and keep the loss's proportions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_bp as bp
from benchmarks.likelihoods import LOSSES, reference
from tests.fit.curve import EXACT, LOSS, METHODS, NOISY, START, TRUTH, assert_same, status


def reward_rows(p, rows):
    return -jnp.sum(p[rows])


def count_visits(rows, batch_size, steps, key=None):
    """Each step adds 1 to the parameter of each row in its batch."""

    options = {"batch_size": batch_size, "max_steps": steps, "key": key, "record_params": True}
    result = bp.fit(reward_rows, np.zeros(rows), np.arange(rows), optax.sgd(1.0), **options)
    return np.diff(result.history.params, axis=0)


@pytest.mark.parametrize(("rows", "batch_size", "batches"), [(23, 5, 5), (12, 4, 3), (7, 6, 2)])
@given(seed=st.integers(0, 2**31))
def test_each_epoch_uses_every_row(rows, batch_size, batches, seed):
    visits = count_visits(rows, batch_size, 4 * batches, seed)
    assert visits.sum(1).max() <= batch_size
    assert (visits.reshape(4, batches, rows).sum(1) >= 1).all()


def test_the_key_and_the_epoch_order_the_batches():
    visits = count_visits(23, 5, 10, 1)
    assert (visits[:5] != visits[5:]).any()
    assert (visits != count_visits(23, 5, 10, 2)).any()
    for key in (np.int64(1), jax.random.key(1), jax.random.PRNGKey(1)):
        assert_same(count_visits(23, 5, 10, key), visits)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_groups_and_penalties_keep_their_proportions(reduction):
    """With equal rows in each group, a step must follow the gradient of the whole loss."""
    groups = {"many": lambda p, y: p - y, "few": lambda p, y: p - y, "prior": lambda p: p - 7}
    loss = bp.squared_error(groups, weights={"few": 2}, weight_decay=0.5, reduction=reduction)
    data = {"many": np.ones(23), "few": np.full(3, -4.0), "prior": None}
    result = bp.fit(loss, 2.0, data, optax.sgd(1e-3), batch_size=5, max_steps=1)
    share = 1 / 5 if reduction == "sum" else 1
    assert result.params == pytest.approx(2 - 1e-3 * share * jax.grad(loss)(2.0, data))
    assert result.history.batch_loss[1] == pytest.approx(share * loss(2.0, data))
    assert result.loss == result.history.loss[1] == pytest.approx(loss(result.params, data))


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.02)])
def test_it_reaches_the_target_and_continues_exactly(optimizer):
    run = lambda **k: bp.fit(LOSS, START, EXACT, optimizer, batch_size=7, validation=NOISY, **k)
    done = run(target_loss=1e-6, patience=10**4, max_steps=10**4)
    assert status(done) == "CONVERGED"
    assert_same(done.state.params, TRUTH, rtol=1e-2)
    whole, first = run(target_loss=0, max_steps=8, key=3), run(target_loss=0, max_steps=4, key=3)
    second = run(target_loss=0, max_steps=4, state=first.state)
    assert_same((second.state, second.params), (whole.state, whole.params), rtol=1e-12)
    assert whole.history.validation[8] == pytest.approx(LOSS(whole.state.params, NOISY))


def test_an_early_overshoot_does_not_slow_the_whole_fit(x32):
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(600), rng.normal(45, 12, 600), rng.lognormal(10.5, 0.5, 600)]
    data = x, 1.0 * rng.poisson(np.exp(x @ [0, 0.03, 1e-5]))
    params, errors = reference("Poisson", *data)
    loss = bp.convex_loss(lambda p, row: row[0] @ p, LOSSES["Poisson"])
    for key in range(3):
        result = bp.fit(loss, jnp.zeros(3), data, batch_size=64, key=key)
        assert np.abs((result.params - params) / errors).max() < 0.5


def test_a_last_step_that_diverges_is_reported():
    loss = lambda p, y: jnp.sum(jnp.log(p) + y)
    result = bp.fit(loss, 1.0, np.zeros(8), optax.sgd(1.0), batch_size=2, max_steps=1)
    assert (status(result), result.params) == ("NON_FINITE", 1)


@pytest.mark.parametrize(
    "method",
    ["lbfgs", "quickprop", "variable_learning_rate", "conjugate_gradient", "bayesian"],
)
def test_a_full_batch_method_refuses(method):
    with pytest.raises(ValueError, match="needs the full batch"):
        bp.fit(LOSS, START, EXACT, METHODS.get(method, bp.bayesian_regularization)(), batch_size=5)


def test_data_that_cannot_be_cut_is_refused():
    with pytest.raises(ValueError, match="per_example=True"):
        bp.fit(bp.squared_error(lambda p, y: p - y, per_example=False), 0.0, [1, 2], batch_size=1)
