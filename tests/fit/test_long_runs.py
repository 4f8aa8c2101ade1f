"""Progress, callbacks, Ctrl-C, checkpoints and summaries."""

import os
import pickle
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxopt_bp as bp
from tests.fit.curve import EXACT, LOSS, NOISY, START, assert_same, spoiled, status


def descend(**options):
    return bp.fit(LOSS, START, NOISY, optax.sgd(0.02), **options)


def test_the_callback_sees_the_latest_point_and_may_end_the_fit():
    seen = []
    result = descend(max_steps=25, callback=lambda s: seen.append(s) or 1, callback_every=10)
    assert ([each.step for each in seen], status(result)) == ([10, 20], "MAX_STEPS")
    assert seen[1].loss == result.history.loss[20] == pytest.approx(LOSS(seen[1].params, NOISY))
    stopped = descend(callback=lambda s: s.params[0] > 0, callback_every=6)
    assert (status(stopped), stopped.num_steps, stopped.success) == ("INTERRUPTED", 6, False)
    assert_same(descend(max_steps=19, state=stopped.state).state, result.state, rtol=1e-12)


def test_ctrl_c_keeps_the_best_so_far():
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    arm = lambda snapshot: timer.start() if snapshot.step == 1 else None
    # A shell starts background jobs with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        result = bp.fit(lambda p: -p, 0.0, None, optax.sgd(1.0), max_steps=10**8, callback=arm)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert status(result) == "INTERRUPTED"
    assert result.params == result.num_steps == -result.loss > 0
    assert_same(result.history.loss[: result.num_steps + 1], -np.arange(result.num_steps + 1))


def test_the_bar_shows_only_when_wanted(capsys):
    result = descend(max_steps=40, progress=True)
    assert f"loss {result.loss:.4g}" in (shown := capsys.readouterr().err)
    assert "40/40" in shown
    descend(max_steps=40)
    seen = []
    jax.eval_shape(lambda: descend(max_steps=40, progress=True, callback=seen.append))
    assert (capsys.readouterr().err, seen) == ("", [])


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_a_checkpoint_continues_exactly(optimizer, tmp_path):
    run = lambda steps, **k: bp.fit(LOSS, START, NOISY, optimizer, max_steps=steps, **k)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", run(2).state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", run(0).state)
    assert_same(run(2, state=state).state, run(4).state, rtol=1e-9, atol=1e-12)


def test_continuing_with_new_data_args_and_weights_compiles_nothing(compilations):
    loss = bp.squared_error({"rows": lambda p, y, shift: p - y - shift})
    run = lambda loss, y, **k: bp.fit(loss, 0.0, {"rows": y}, optax.sgd(0.1), **k)
    first = run(loss, np.ones(2), args=0.0)
    reweighted = loss.replace(weights={"rows": 2})
    compilations.clear()
    second = run(reweighted, np.full(2, 5.0), args=1.0, state=first.state, max_steps=999)
    assert not compilations
    assert second.history.loss[0] == pytest.approx(2 * 2 * 5**2)
    assert (status(second), second.params) == ("CONVERGED", pytest.approx(6))


def test_a_state_of_another_fit_is_named():
    state = descend(max_steps=1).state
    with pytest.raises(ValueError, match=r"another optimizer.*LevenbergMarquardtState"):
        bp.fit(LOSS, START, NOISY, state=state)
    with pytest.raises(ValueError, match="other parameters"):
        bp.fit(LOSS, jnp.ones(4), NOISY, optax.sgd(0.02), state=state)


def test_the_summary_reads_well_as_text_and_html():
    result = descend(max_steps=3)
    first, last = result.history.loss[0], result.history.loss[3]
    assert repr(result).splitlines() == [
        "status      MAX_STEPS: out of steps; continue with state=result.state",
        "steps       3",
        f"loss        {last:.6g}, from {first:.6g}",
        "params      [{:.6g}, {:.6g}, {:.6g}]".format(*result.params),
    ]
    assert result._repr_html_().count("<tr>") == 4
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert "at a minimum" in repr(bp.fit(LOSS, START, EXACT))
    assert "at the start, the loss is NaN" in repr(bp.fit(LOSS, START, spoiled(np.nan)))
    assert "&lt;b&gt;" in jax.tree.map(lambda _: "<b>", result)._repr_html_()


def test_a_short_fit_on_a_terminal_shows_no_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert descend(max_steps=3).num_steps == 3
    assert not capsys.readouterr().err


def test_lookahead_takes_the_steps_of_its_own_loop():
    optimizer = optax.lookahead(optax.sgd(0.02), sync_period=3, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(jnp.asarray(START))
    state = optimizer.init(params)
    for _ in range(7):
        updates, state = optimizer.update(jax.grad(LOSS)(params.fast, NOISY), state, params)
        params = optax.apply_updates(params, updates)
    assert_same(bp.fit(LOSS, START, NOISY, optimizer, max_steps=7).state.params, params.fast, 1e-9)
    with pytest.raises(TypeError, match=r"params\.fast"):
        bp.fit(LOSS, params, NOISY, optimizer)
