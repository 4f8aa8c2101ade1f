import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from jaxopt_bp import comparison

SLOW, FAST = bp.steepest_descent(0.01), bp.steepest_descent(0.25)
START = jnp.ones(1)


def bowl(w):
    return jnp.sum(w**2)


def compare(optimizers, **options):
    return bp.compare(bowl, START, None, optimizers, **options)


@pytest.fixture
def clock(monkeypatch):
    """A clock for `compare` alone, on which every look takes a second."""
    fake = types.SimpleNamespace(ticks=itertools.count(), skipped=0)
    fake.perf_counter = lambda: float(next(fake.ticks) + fake.skipped)
    monkeypatch.setattr(comparison, "time", fake)
    return fake


def test_each_run_starts_afresh_and_follows_its_own_rule():
    metrics = {"size": lambda w: abs(w)}
    race = compare({"slow": SLOW, "fast": FAST}, max_steps=5, metrics=metrics)
    assert list(race) == ["slow", "fast"]
    for name, factor in [("slow", 0.98), ("fast", 0.5)]:
        np.testing.assert_allclose(race[name].history.loss, factor ** (2 * np.arange(6)))
        timing = race.timings[name]
        assert (timing.steps[0], timing.steps[-1], timing.seconds[0]) == (0, 5, 0)
        assert (np.diff(timing.seconds) > 0).all() and not timing.out_of_time
        np.testing.assert_allclose(timing.metrics["size"], factor**timing.steps)
        assert race.metrics[name]["size"] == pytest.approx(factor**5)
    header, slow, _ = (line.split() for line in repr(race).splitlines())
    assert header == ["optimizer", "loss", "size", "steps", "seconds", "compiling", "ending"]
    assert slow[:4] == ["slow", "0.8171", "0.9039", "5"] and slow[-1] == "steps"


def test_the_budget_counts_only_the_steps(clock):
    def slow_metric(w):
        clock.skipped += 1000
        return w[0]

    race = compare({"slow": SLOW}, max_seconds=2.001, callback_every=4, metrics={"w": slow_metric})
    timing = race.timings["slow"]
    assert timing.steps.tolist() == [0, 4, 8, 12]
    # The first second is less the real time that tracing the loss took.
    np.testing.assert_allclose(np.diff(timing.seconds[1:]), 1)
    np.testing.assert_allclose(timing.seconds_at([4, 9]) - timing.seconds[1], [0, 1.25])
    assert timing.out_of_time and "out of time" in repr(race)


def test_compilation_is_timed_apart(clock):
    def slow_to_trace(w):
        for start, end in [(200, 300), (0, 1000)]:  # JAX reports nested spans.
            span = clock.skipped + start, clock.skipped + end
            jax.monitoring.record_event_time_span("/jax/core/compile/test", *span)
        clock.skipped += 1000
        return bowl(w)

    options = {"max_steps": 4, "callback_every": 2}
    timing = bp.compare(slow_to_trace, START, None, {"x": FAST}, **options).timings["x"]
    assert timing.seconds[-1] <= 2 and timing.compile_seconds >= 2000


def test_failures_are_shown_and_spare_the_rest():
    wild = bp.steepest_descent(1e200)
    race = compare({"LM": bp.levenberg_marquardt(), "wild": wild, "<b>&": FAST}, max_steps=5)
    assert list(race) == ["wild", "<b>&"] and "LM" not in race
    assert isinstance(race.failures["LM"], TypeError)
    assert "failed with TypeError" in repr(race) and "failed: not finite" in repr(race)
    assert "&lt;b&gt;&amp;" in race._repr_html_() and "<b>" not in race._repr_html_()
    with pytest.raises(KeyError, match="failed"):
        race["LM"]


def test_a_callback_ends_one_run_and_ctrl_c_ends_all():
    def press(snapshot):
        raise KeyboardInterrupt

    both = {"slow": SLOW, "fast": FAST}
    race = compare(both, callback=lambda at: at.step == 4, callback_every=2)
    assert [int(result.num_steps) for result in race.values()] == [4, 4]
    race = compare(both, callback=press, callback_every=2)
    assert list(race) == ["slow"] and "interrupted" in repr(race)


def test_keywords_of_fit_pass_through():
    loss = bp.squared_error(lambda p, y, shift: p["free"] + p["held"] + shift - y)
    params, frozen = {"free": 0.0, "held": 1.0}, {"free": True, "held": False}
    options = {"args": 2.0, "trainable": frozen, "validation": [9.0], "max_steps": 1}
    metrics = {"sum": lambda p: p["free"] + p["held"]}
    race = bp.compare(
        loss, params, [4.0, 6.0], {"sgd": optax.sgd(0.25)}, metrics=metrics, **options
    )
    assert race["sgd"].params == {"free": 2.0, "held": 1.0}
    assert race.timings["sgd"].metrics["sum"].tolist() == [1, 3]
    assert repr(race).splitlines()[1].split()[:4] == ["sgd", "2", "16", "3"]


def test_an_entry_may_have_keywords_of_its_own():
    race = compare({"short": {"optimizer": FAST, "max_steps": 2}, "long": FAST}, max_steps=4)
    assert [float(result.loss) for result in race.values()] == [0.25**2, 0.25**4]


@pytest.mark.parametrize(
    ("optimizers", "options", "message"),
    [
        ([FAST], {}, "must be a dict"),
        ({}, {}, "at least one"),
        ({"x": FAST}, {"max_seconds": 0}, "max_seconds"),
        ({"x": FAST}, {"metrics": [abs]}, "dict of functions"),
        ({"x": FAST}, {"metrics": {"pair": lambda w: jnp.ones(2)}}, "'pair' must return one"),
        ({"x": FAST}, {"state": object()}, "one optimizer"),
        ({"x": FAST, "y": SLOW}, {"max_step": 3}, "max_step"),
    ],
)
def test_bad_arguments_are_named(optimizers, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(optimizers, **options)


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="reads a clock"):
        jax.eval_shape(lambda w: bp.compare(bowl, w, None, {"x": FAST}, max_steps=1), START)
