"""Fits whose rows are drawn anew in each step."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_bp as bp
from benchmarks import equations
from jaxopt_bp._contract import Hints
from jaxopt_bp.curvature.structure import portions
from tests.checkpoints.test_checkpoints import through_orbax
from tests.curvature.dense import assert_same_step, dense_step, flat, forward, network, rows

START, GRID = network((1, 8, 1)), jnp.linspace(0, 1, 50)[:, None]
# u' = -2u from u(0) = 1.
GROUPS = {
    "inside": lambda p, t: jax.grad(lambda t: forward(p, t)[0])(t) + 2 * forward(p, t),
    "start": lambda p, t: forward(p, t) - 1,
}
LOSS = bp.squared_error(GROUPS, reduction="mean")


def uniform(key):
    return jax.random.uniform(key, (1600, 1))


def where_it_hurts(key, params):
    candidates = uniform(key)
    sizes = jnp.abs(jax.vmap(GROUPS["inside"], (None, 0))(params, candidates)[:, 0])
    return jax.random.choice(key, candidates, (100,), p=sizes / jnp.sum(sizes))


def data(sampler=uniform):
    return {"inside": sampler, "start": np.zeros((1, 1))}


def error(params):
    return np.max(np.abs(forward(params, GRID) - np.exp(-2 * GRID)))


@pytest.mark.slow
def test_it_starts_on_few_rows_takes_more_and_ends_by_itself():
    result = bp.fit(LOSS, START, data(), max_steps=5000)
    shares = np.asarray(result.history.share[: result.num_steps + 1])
    assert shares[0] == 0.25 and shares[-1] == 1 and np.all(np.diff(shares) >= 0)
    assert result.status == bp.Status.VALIDATION and "held-out" in result.message
    assert result.loss == np.nanmin(result.history.loss) and error(result.params) < 1e-6


@pytest.mark.slow
def test_a_target_is_met_on_held_out_rows_or_the_fit_is_no_success():
    met = bp.fit(LOSS, START, data(), target_loss=1e-8)
    assert met.status == bp.Status.CONVERGED and error(met.params) < 1e-4
    short = bp.fit(LOSS, START, data(), target_loss=-1.0, max_steps=5000)
    assert short.status == bp.Status.STALLED and not short.success


@pytest.mark.parametrize("balance", [False, True])
def test_a_plateau_near_the_zero_function_is_no_success(balance):
    """Fast logistic growth from 0.1: most starts settle on u ≈ 0, which breaks only that value."""
    u = lambda p, t: forward(p, 2 * t - 1)[0]
    groups = {
        "inside": lambda p, t: jax.grad(u, 1)(p, t) - 12 * u(p, t) * (1 - u(p, t)),
        "start": lambda p, t: u(p, t) - 0.1,
    }
    loss, few = bp.squared_error(groups, reduction="mean"), data(lambda key: uniform(key)[:99])
    results = [bp.fit(loss, network((1, 8, 1), seed), few, balance=balance) for seed in range(4)]
    is_wrong = [abs(u(result.params, jnp.ones(1)) - 1) > 1e-2 for result in results]
    assert any(is_wrong)
    for result, wrong in zip(results, is_wrong, strict=True):
        assert not wrong or (not result.success and "short of a solution" in result.message)


@pytest.mark.slow
def test_noisy_rows_end_as_a_success_only_with_patience():
    loss = bp.squared_error(lambda p, y: p - y)
    noisy = lambda key: 1 + jax.random.normal(key, (300,))
    assert bp.fit(loss, 0.0, noisy).status == bp.Status.STALLED
    assert bp.fit(loss, 0.0, noisy, patience=5).status == bp.Status.VALIDATION


def test_a_fit_that_goes_on_after_its_end_soon_ends_again():
    first = bp.fit(LOSS, START, data(), max_steps=5000)
    second = bp.fit(LOSS, START, data(), state=first.state)
    assert second.success and second.num_steps <= 100


def test_float32(x32):
    params, grid = bp.fit(LOSS, network((1, 8, 1)), data(), max_steps=60).params, np.array(GRID)
    np.testing.assert_allclose(forward(params, grid), np.exp(-2 * grid), atol=1e-4)


@pytest.mark.slow
def test_an_inverse_problem_stays_at_the_exact_models_rate():
    task = equations.growth(0)
    result = bp.fit(bp.squared_error(task.groups), task.params, task.data)
    assert result.success and result.num_steps < 500
    assert task.error(result.params) < 1e-3 and task.error(result.state.params) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [uniform, where_it_hurts])
def test_a_checkpoint_resumes_exactly(sampler, tmp_path):
    run = lambda steps, **more: bp.fit(LOSS, START, data(sampler), max_steps=steps, **more)
    whole, first = run(43, key=3, balance=True), run(17, key=3, balance=True)
    stored = through_orbax(first.state, tmp_path, run(1, balance=True).state)
    second = run(26, state=stored, balance=True)
    chex.assert_trees_all_equal(second.state.params, whole.state.params)
    chex.assert_trees_all_close(second.state, whole.state, rtol=1e-9)
    assert error(whole.params) < 1e-4


def test_samplers_may_come_and_go_between_calls():
    fixed = data(np.linspace(0, 1, 30)[:, None])
    first = bp.fit(LOSS, START, fixed, max_steps=5)
    second = bp.fit(LOSS, START, data(), state=first.state, max_steps=5)
    third = bp.fit(LOSS, START, fixed, state=second.state, max_steps=5)
    assert type(third.state) is bp.FitState and third.state.step == 15 and third.loss < first.loss


def test_under_jit_and_vmap_each_key_gives_its_own_eager_fit():
    run = lambda key: bp.fit(LOSS, START, data(), key=key, max_steps=7).params
    keys = jax.random.split(jax.random.key(0))
    both = jax.jit(jax.vmap(run))(keys)
    first, second = (flat(jax.tree.map(lambda x, i=i: x[i], both)) for i in range(2))
    np.testing.assert_allclose(second, flat(run(keys[1])), atol=1e-7)
    assert np.max(np.abs(first - second)) > 1e-5


def line(key):
    x = jax.random.normal(key, (64,))
    return x, 3 * x - 1


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optax.adam(0.1), {}),
        (bp.momentum(0.1), {"batch_size": 16}),
        (bp.gauss_newton(), {}),
        (bp.conjugate_gradient(), None),
        (optax.lbfgs(), None),
        (optax.chain(optax.add_decayed_weights(1e-9), bp.levenberg_marquardt()), {}),
    ],
)
def test_other_optimizers(optimizer, options):
    loss = bp.squared_error(lambda p, row: p[0] * row[0] + p[1] - row[1], reduction="mean")
    if options is None:
        with pytest.raises(ValueError, match="needs the full batch"):
            bp.fit(loss, jnp.zeros(2), line, optimizer)
        return
    result = bp.fit(loss, jnp.zeros(2), line, optimizer, max_steps=500, **options)
    np.testing.assert_allclose(result.params, [3, -1], atol=1e-4)


def test_a_plain_function_sees_new_rows_in_every_step():
    loss = lambda p, rows: jnp.mean((p - rows) ** 2)
    draw = lambda key: 5 + jax.random.normal(key, (1,))
    averaging = optax.sgd(lambda count: 0.5 / (count + 1))
    result = bp.fit(loss, 0.0, draw, averaging, max_steps=900)
    assert abs(result.state.params - 5) < 0.15 and np.nanstd(result.history.batch_loss) > 1


def test_a_rare_bad_row_is_named_and_the_best_point_kept():
    def rarely_bad(key):
        points = uniform(key)
        return jnp.where(points < 5e-5, jnp.nan, points)

    result = bp.fit(LOSS, START, data(rarely_bad))
    assert result.status == bp.Status.NON_FINITE and result.loss < result.history.loss[0]
    assert "data['inside'] is NaN in row" in result.message


def test_one_sampler_may_return_all_groups():
    together = lambda key: {"inside": uniform(key), "start": jnp.zeros((1, 1))}
    assert bp.explain(LOSS, START, together).portions == 4
    assert error(bp.fit(LOSS, START, together, max_steps=30).params) < 1e-4


def test_new_arrays_in_a_sampler_compile_nothing(compilations):
    up_to = lambda end: data(lambda key: end * uniform(key))
    ends = jnp.array(1.0), jnp.array(0.5)
    first = bp.fit(LOSS, START, up_to(ends[0]), max_steps=2)
    compilations.clear()
    second = bp.fit(LOSS, START, up_to(ends[1]), max_steps=2)
    assert not compilations and first.loss != second.loss


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (lambda key: GRID, "does not use its key"),
        (lambda key: uniform(jax.random.key(0)), "does not use its key"),
        (lambda key: np.random.uniform(size=(9, 1)), "same key|does not use"),
        (lambda key: uniform(key) * np.random.uniform(size=(1600, 1)), "other rows for the same"),
        (lambda key: uniform(key) * np.random.uniform(), "other rows for the same key"),
        (lambda key: (x := uniform(key))[x[:, 0] > 0.5], "shapes that vary"),
        (lambda key: uniform(key)[: jax.random.randint(key, (), 5, 9)], "same shapes"),
        (lambda key, n=iter(range(5, 99)): uniform(key)[: next(n)], "shapes that vary"),  # noqa: B008
        (lambda key: np.ones((9, 1))[jax.random.randint(key, (4,), 0, 9)], "jnp.asarray"),
        (lambda key, count: jax.random.uniform(key, (count, 1)), "parameters as its second"),
        (lambda key: None, "returned no arrays"),
        (lambda: GRID, r"\(key\) or \(key, params\)"),
    ],
)
def test_a_faulty_sampler_is_named(sampler, words):
    with pytest.raises(
        (ValueError, TypeError, IndexError), match=rf"(?s)data\['inside'\].*({words})"
    ):
        bp.fit(LOSS, START, data(sampler))


@pytest.mark.parametrize("stored", [True, False])
def test_all_portions_give_the_step_of_a_dense_solve(stored, monkeypatch):
    monkeypatch.setattr(bp.curvature.plan, "_MOST_STORED", 2**24 * stored)
    fixed = {"inside": rows(1200, 1), "start": rows(60, 1) / 9}
    loss, optimizer = (
        bp.squared_error(GROUPS),
        bp.levenberg_marquardt(initial_damping=30.0, corrections=0, hardware="cpu"),
    )
    step = lambda fraction, seed: optimizer.update(
        None, optimizer.init(START), START, value_fn=loss, data=fixed,
        hints=Hints(drawn=(0, 1), share=(jnp.array(fraction), jnp.array(seed))),
    )[0]  # fmt: skip
    residuals = lambda p: [jax.vmap(f, (None, 0))(p, fixed[name]) for name, f in GROUPS.items()]
    expected = dense_step(residuals, START, 30.0)
    assert_same_step(flat(step(1.0, 0)), expected)
    # A third of the rows keeps the groups' weights, so its steps scatter around that one.
    thirds = [flat(step(1 / 3, seed)) for seed in range(30)]
    assert_same_step(np.mean(thirds, 0), expected, 0.03)
    assert np.linalg.norm(thirds[0] - thirds[1]) > 1e-3 * np.linalg.norm(expected)


@given(st.integers(0, 99), st.integers(10, 40))
def test_rows_by_priority_give_any_sum_without_bias(seed, count):
    rng = np.random.default_rng(seed)
    losses, values = rng.exponential(size=40) ** 6, rng.uniform(size=40)
    order, weights = jax.vmap(portions._by_priority, (None, None, 0))(
        losses, count, np.arange(4000)
    )
    assert np.all(np.sum(weights > 0, 1) == count)
    np.testing.assert_allclose(np.mean(np.sum(values[order] * weights, 1)), values.sum(), 0.03)
