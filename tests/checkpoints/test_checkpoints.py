"""States stored by any release must open whole. Add a file for a new format; never edit one."""

import functools
import json
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxopt_bp as bp
from tests.checkpoints.methods import DATA, LOSS, METHODS, START, describe, run

STORED = {
    version: json.loads((Path(__file__).parent / f"format_{version}.json").read_text())
    for version in (1, 2)
}
CHANGED = "levenberg_marquardt", "gauss_newton", "bayesian_regularization"


def nested(leaves):
    """The tree that Orbax makes of a checkpoint when it is given no target."""
    tree = {}
    for path, (dtype, value) in leaves.items():
        *parents, name = path.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = (
            np.array(value, dtype)
        )
    return tree


def through_orbax(state, folder, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


@pytest.mark.parametrize("name", METHODS)
def test_a_stored_state_opens_and_continues(name, tmp_path):
    template, stored = run(name, 0).state, (STORED[1] | STORED[2])[name]
    form = lambda leaves: {path: (dtype, np.shape(x)) for path, (dtype, x) in leaves.items()}
    assert form(describe(template)) == form(stored)
    leaves = [np.array(stored[path][1], stored[path][0]) for path in describe(template)]
    state = jax.tree.structure(template).unflatten(jax.device_put(leaves))
    restored = through_orbax(state, tmp_path, template)
    assert describe(restored) == stored
    result = run(name, 1, restored)
    assert result.state.step == 3 and result.loss <= 1.1 * result.history.loss[0]


@pytest.mark.parametrize("name", STORED[1])
def test_format_1_upgrades_with_every_value_and_continues(name, tmp_path):
    stored = STORED[1][name]
    state = bp.upgrade_state(through_orbax(nested(stored), tmp_path), run(name, 0).state)
    found = {
        path.replace("solver.", "").replace("inexact", "rough"): x
        for path, x in describe(state).items()
    }
    assert all(found[path] == leaf for path, leaf in stored.items() if "retry" not in path)
    result = run(name, 200 if name in CHANGED else 1, state)
    assert result.state.step == 2 + result.num_steps and result.loss <= 1.1 * result.history.loss[0]
    assert result.success == (name in CHANGED)


def test_a_plain_function_stored_with_the_earlier_default_goes_on_with_it(tmp_path):
    stored = json.loads((Path(__file__).parent / "format_1_default.json").read_text())
    fit = functools.partial(bp.fit, lambda params, data: LOSS(params, data), START, DATA)
    blank = fit(max_steps=0).state
    state = bp.upgrade_state(through_orbax(nested(stored), tmp_path), blank)
    assert describe(state) == stored and describe(blank).keys() != stored.keys()
    result = fit(state=state)
    assert result.success and result.state.optimizer[0].count == 2 + result.num_steps
    assert result.loss == pytest.approx(run("gauss_newton", 100).loss)


def test_an_upgraded_state_keeps_the_meaning_of_its_damping():
    name = "levenberg_marquardt"
    state = bp.upgrade_state(nested(STORED[1][name]), run(name, 0).state)
    given = bp.levenberg_marquardt(initial_damping=state.optimizer.damping, corrections=0)
    step = lambda optimizer, inner: optimizer.update(
        None, inner, state.params, value_fn=LOSS, data=DATA
    )[0]
    expected = step(given, given.init(state.params))
    chex.assert_trees_all_close(
        step(bp.levenberg_marquardt(corrections=0), state.optimizer), expected
    )


def test_a_chain_in_a_loop_of_ones_own_upgrades_and_so_does_todays_format(tmp_path):
    chain = optax.chain(optax.scale(1.0), bp.levenberg_marquardt())
    like = {"params": jax.device_put(START), "state": chain.init(START)}
    old = nested(STORED[1]["levenberg_marquardt"])
    upgraded = bp.upgrade_state({"params": old["params"], "state": [None, old["optimizer"]]}, like)
    assert upgraded["state"][1].count == 2 and upgraded["state"][1].version == 2
    chex.assert_trees_all_equal(bp.upgrade_state(through_orbax(upgraded, tmp_path), like), upgraded)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("newton", {}, "lacks optimizer"),
        ("gauss_newton", {"optimizer.version": ["int32", 3]}, "has format 3"),
        ("gauss_newton", {"extra": ["int32", 3]}, "has extra extra"),
        ("gauss_newton", {"params.k": ["float32", [1.0]]}, r"params.k is float32\[1\]"),
    ],
)
def test_a_state_of_another_run_is_named(name, change, message):
    with pytest.raises(ValueError, match=message):
        bp.upgrade_state(nested(STORED[1][name] | change), run("gauss_newton", 0).state)
