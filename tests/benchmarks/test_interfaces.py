import json

import chex
import jax
import pytest

from benchmarks import interfaces, tasks


@pytest.mark.parametrize("part", ["objectives", "models"])
def test_each_loss_takes_the_same_step_as_its_peer(part):
    for name, entry in interfaces.PARTS[part](tasks.ridges((2, 3, 2), 8)).items():
        ours = interfaces.solvers.optax_stepper(entry.loss, entry.optimizer)
        state = entry.optimizer.init(entry.params)
        start = entry.params, state, entry.data
        steps = [jax.jit(each.step)(*start)[0] for each in (ours, entry.peer())]
        chex.assert_trees_all_close(*steps, rtol=1e-9, custom_message=name)


def test_every_way_is_measured_and_saved(tmp_path, monkeypatch):
    one = lambda task: {"momentum": interfaces.first_order(task)["momentum"]}
    monkeypatch.setattr(interfaces.harness, "use_dtype", lambda dtype: None)
    monkeypatch.setattr(interfaces, "SECONDS", 0)
    monkeypatch.setitem(interfaces.PARTS, "first-order", one)
    interfaces.main(["--parts", "first-order", "--sizes", "small", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "interfaces.json").read_text())["results"]
    for who in ("ours", "peer"):
        record = results["first-order, small"]["momentum"][who]
        assert all(record[way]["step_seconds"] > 0 for way in ("fit", "jit", "eager"))
