import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from jaxopt_bp.models import LogLinear, batch_ascent, online_ascent, perceptron

XS, YS = np.array([[1, 0], [0, 1], [1, 1]]), np.arange(3)
MODEL = LogLinear(3)
both = pytest.mark.parametrize(
    "model", [MODEL, LogLinear(3, lambda x, y: jnp.outer(jax.nn.one_hot(y, 3), x))]
)
trainers = pytest.mark.parametrize("train", [batch_ascent, online_ascent, perceptron])


@both
def test_batch_ascent(model):
    weights, history = batch_ascent(model, XS, YS, 0.3, passes=1)
    assert_allclose(weights, [[0.1, -0.2], [-0.2, 0.1], [0.1, 0.1]])
    assert_allclose(history, [-3.295837], atol=1e-6)
    assert_allclose(model.log_likelihood(weights, XS, YS), -2.925431, atol=1e-6)


@both
def test_online_ascent(model):
    expected = [
        [[0.2, 0], [-0.1, 0], [-0.1, 0]],
        [[0.2, -0.1], [-0.1, 0.2], [-0.1, -0.1]],
        [[0.090544, -0.209456], [-0.209456, 0.090544], [0.118913, 0.118913]],
    ]
    weights = np.zeros((3, 2))
    for x, y, after in zip(XS, YS, expected, strict=True):
        weights, _ = online_ascent(model, [x], [y], 0.3, passes=1, weights=weights)
        assert_allclose(weights, after, atol=1e-6)
    assert_allclose(online_ascent(model, XS, YS, 0.3, passes=1).weights, weights)


@both
def test_perceptron(model):
    assert_array_equal(perceptron(model, XS, YS, passes=1).weights, [[0, -1], [-1, 0], [1, 1]])
    weights, mistakes = perceptron(model, XS, YS, passes=6)
    assert_array_equal(mistakes, [2, 3, 1, 0, 0, 0])
    assert_array_equal(weights, [[1, -2], [-1, 1], [0, 1]])


def test_perceptron_never_settles_on_inseparable_data():
    assert perceptron(MODEL, [[1, 0], [1, 0], [0, 1]], YS, passes=6).mistakes.min() > 0


@pytest.mark.parametrize(
    ("train", "batches"), [(batch_ascent, [[0, 1, 2]]), (online_ascent, [[0], [1], [2]])]
)
def test_a_schedule_counts_updates_across_passes(train, batches):
    schedule, weights = lambda t: 1 / (1 + t), np.zeros((3, 2))
    for t, rows in enumerate(batches * 4):
        errors = np.eye(3)[rows] - softmax(XS[rows] @ weights.T, axis=1)
        weights += schedule(t) * errors.T @ XS[rows]
    assert_allclose(train(MODEL, XS, YS, schedule, passes=4).weights, weights, atol=1e-6)


def test_structured_examples_and_features_reach_the_observed_frequencies():
    features = lambda x, y: {"same": x["word"] == y, "prior": x["count"] * jax.nn.one_hot(y, 2)}
    model = LogLinear(2, features)
    xs = {"word": [0, 0, 0, 0, 1, 1, 1], "count": np.ones(7)}
    weights, _ = batch_ascent(model, xs, [0, 0, 0, 1, 1, 1, 0], 0.3, passes=300)
    assert_allclose(model.probabilities(weights, xs)[3:5, 0], [3 / 4, 1 / 3], atol=1e-8)
    assert_array_equal(model.predict(weights, xs), xs["word"])


def test_many_features_are_scored_in_chunks():
    grid = np.linspace(0, 1, 2**17)
    model = LogLinear(2, lambda x, y: y * (x + grid))
    xs, ys = np.linspace(-1, 1, 40), np.arange(40) % 2
    weights, _ = batch_ascent(model, xs, ys, 1.0, passes=1)
    assert_allclose(weights, (ys - 0.5) @ xs + (ys - 0.5).sum() * grid)


def test_large_scores_do_not_overflow():
    assert_allclose(MODEL.log_likelihood([[1e4, 0], [0, 0], [0, 0]], XS, YS), -1e4 - np.log(3))


@trainers
def test_new_data_and_rates_do_not_compile_again(train, x32, compilations):
    model = lambda: LogLinear(3, lambda x, y: x * y)
    first = train(model(), XS, YS, 0.3, passes=2)
    compilations.clear()
    again = train(model(), pd.DataFrame(XS), pd.Series([0.0, 1, 2]), 0.3, passes=2)
    train(model(), 2 * XS, YS[::-1], 0.1, passes=2)
    assert not compilations
    assert first.weights.dtype == np.float32
    assert_array_equal(first.weights, again.weights)


def test_a_variable_that_the_features_capture_is_not_frozen():
    sign = 1
    model = LogLinear(2, lambda x, y: sign * x * y)
    assert model.predict(1.0, [1.0]) == 1
    sign = -1
    assert model.predict(1.0, [1.0]) == 0


@trainers
def test_traced_labels_out_of_range_give_nan(train):
    run = jax.jit(jax.vmap(lambda ys: train(MODEL, XS, ys, 0.3, passes=1).weights))
    weights = np.asarray(run(np.array([YS, [0, 1, 3], [0, -1, 2]])))
    assert np.isnan(weights).any(axis=(1, 2)).tolist() == [False, True, True]


@trainers
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ys": [0, 1, 3]}, r"0 to 2, but ys\[2\] is 3"),
        ({"ys": [-1, 1, 1]}, r"ys\[0\] is -1"),
        ({"ys": [0, 0.5, 1]}, "whole numbers"),
        ({"ys": ["a", "b", "c"]}, "must hold numbers"),
        ({"ys": [0, 1]}, "3 examples"),
        ({"xs": {"a": [1, 2, 3], "b": [1, 2]}}, "equally many"),
        ({"xs": []}, "one or more examples"),
        ({"xs": [[0, 0], [1, np.nan], [1, 1]]}, "NaN or infinity in row 1"),
        ({"weights": np.zeros((3, 1))}, r"shapes \(3, 2\), not \(3, 1\)"),
        ({"learning_rate": -1}, "learning_rate must lie"),
        ({"passes": 0}, "passes must be at least 1"),
    ],
)
def test_errors(train, change, message):
    with pytest.raises(ValueError, match=message):
        train(MODEL, **{"xs": XS, "ys": YS, "learning_rate": 0.1} | change)
