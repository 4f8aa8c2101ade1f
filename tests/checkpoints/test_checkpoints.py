"""States stored by any release must open whole. Add a file for a new format; never edit one."""

import json
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.checkpoints.methods import METHODS, describe, run

STORED = json.loads((Path(__file__).parent / "format_1.json").read_text())


@pytest.mark.parametrize("name", METHODS)
def test_a_stored_state_opens_and_continues(name, tmp_path):
    template = run(name, 0).state
    form = lambda leaves: {path: (dtype, np.shape(x)) for path, (dtype, x) in leaves.items()}
    assert form(describe(template)) == form(STORED[name])
    leaves = [np.array(STORED[name][path][1], STORED[name][path][0]) for path in describe(template)]
    state = jax.tree.structure(template).unflatten(jax.device_put(leaves))

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", template)
    assert describe(restored) == STORED[name]
    result = run(name, 1, restored)
    assert result.state.step == 3 and result.loss <= 1.1 * result.history.loss[0]
