"""Sharded and placed data. Virtual devices must be set before JAX starts, hence the subprocess."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import DESCENT_METHODS, update


@pytest.mark.slow
def test_every_scalar_method_follows_its_data_to_other_devices():
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_ENABLE_X64": "1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    finished = subprocess.run(
        [sys.executable, "-m", "tests.optimizers.test_devices"],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr


def loss(params, data):
    return ((jax.numpy.tanh(data @ params["hidden"]) @ params["output"] - data[:, 0]) ** 2).sum()


def check(opt):
    rng = np.random.default_rng(0)
    params = {"hidden": rng.normal(size=(4, 3)), "output": rng.normal(size=3)}
    data = rng.normal(size=(64, 4))
    step = jax.jit(lambda params, state, data: update(opt, loss, params, state, data=data))

    def run(whole, by_row):
        placed = jax.device_put(params, whole)
        return step(placed, opt.init(placed), jax.device_put(data, by_row))

    last = jax.devices()[-1]
    expected, state = run(last, last)
    assert all(leaf.devices() == {last} for leaf in jax.tree.leaves((expected, state)))
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,))
        with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
            found, _ = run(jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("rows")))
        for name, leaf in found.items():
            assert len(leaf.devices()) == 4
            np.testing.assert_allclose(leaf, expected[name], atol=1e-8)


if __name__ == "__main__":
    for make in DESCENT_METHODS.values():
        check(make())
    for make in bp.steepest_descent, bp.momentum, bp.variable_learning_rate, bp.quickprop:
        check(make(0.01))
