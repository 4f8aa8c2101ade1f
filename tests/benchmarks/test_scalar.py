import json

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import scalar
from benchmarks.classic_functions import CLASSICS


@pytest.mark.parametrize(
    ("name", "published"), [("rosenbrock-2", 24.2), ("beale-2", 14.203125), ("wood-4", 19192)]
)
def test_starting_values_are_the_published_ones(name, published):
    function, start = CLASSICS[name]
    assert function(jnp.asarray(start)) == pytest.approx(published)


def test_every_runner_reaches_the_goal_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(scalar.harness, "use_dtype", lambda dtype: None)
    options = ["--parts", "cg", "newton", "--problems", "beale-2", "--budget", "60"]
    scalar.main([*options, "--out", str(tmp_path)])
    results = json.loads((tmp_path / "scalar.json").read_text())["results"]
    runs = results["cg"]["runs"]["beale-2"] | results["newton"]["runs"]["beale-2"]
    assert len(runs) == 6
    assert np.max([run["loss"] for run in runs.values()]) <= 1e-12 * 14.203125
