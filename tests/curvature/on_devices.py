"""Programs that need a process of their own, since JAX fixes its devices when it starts."""

import math
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_bp as bp
from tests.curvature.dense import flat, misfit, network, rows

GROUPS = {"fit": misfit, "few": misfit, "prior": lambda layers: layers[0][1]}
LOSS = bp.squared_error(GROUPS, reduction="mean", weight_decay=1e-4)
NUM_PARAMETERS = 145


def problem(count):
    return network((4, 24, 1)), {"fit": rows(count, 4), "few": rows(3, 4, 2), "prior": None}


def fit(params, data, optimizer=None):
    return bp.fit(LOSS, params, data, optimizer, max_steps=3)


def four_devices():
    auto, explicit = (
        jax.make_mesh((4,), ("rows",), (kind,)) for kind in (AxisType.Auto, AxisType.Explicit)
    )
    for mesh, count, optimizer in [
        (auto, 4004, bp.levenberg_marquardt()),
        (explicit, 404, bp.levenberg_marquardt(solver="cg", corrections=0)),
        (explicit, 64, bp.levenberg_marquardt()),
        (auto, 400, bp.levenberg_marquardt(solver="qr", corrections=0)),
        (explicit, 400, bp.bayesian_regularization()),
    ]:
        params, data = problem(count)
        spread = data | {
            "fit": jax.device_put(data["fit"], NamedSharding(mesh, PartitionSpec("rows")))
        }
        result = fit(params, spread, optimizer)
        np.testing.assert_allclose(
            flat(result.params), flat(fit(params, data, optimizer).params), atol=1e-8
        )
        assert len(result.params[0][0].devices()) == 4
        # Sums that race with each other crash or differ only now and then.
        assert all(
            fit(params, spread, optimizer).loss == result.loss for _ in range(20 * (count == 400))
        )
        if count in (404, 4004):
            check_collectives(optimizer, params, spread)

    params, data = problem(64)
    sharding = NamedSharding(explicit, PartitionSpec(None, "rows"))
    params[0] = jax.device_put(params[0][0], sharding), params[0][1]
    result = fit(params, data)
    assert (
        result.params[0][0].sharding == result.state.optimizer.last_step[0][0].sharding == sharding
    )

    params, data = problem(64)
    batch = jax.device_put(
        rows(4, 256).reshape(4, 64, 4), NamedSharding(auto, PartitionSpec("rows"))
    )
    loss_on = lambda x: fit(params, data | {"fit": x}).loss
    np.testing.assert_allclose(jax.jit(jax.vmap(loss_on))(batch)[3], loss_on(np.asarray(batch)[3]))

    check_sampler(auto, explicit)
    check_other_losses(auto, explicit)
    last = jax.devices()[-1]
    result = fit(*jax.device_put(problem(64), last))
    assert all(leaf.devices() == {last} for leaf in jax.tree.leaves(result))


def check_other_losses(*meshes):
    params, x = network((4, 6, 2)), rows(64, 4)
    coupled = lambda z: jnp.sqrt(1 + z @ z) / jax.lax.stop_gradient(1 + z[0] ** 2)
    convex = bp.convex_loss(misfit, coupled)
    for loss in convex, lambda params, x: convex(params, x):
        expected = flat(bp.fit(loss, params, x, max_steps=3).params)
        for mesh in meshes:
            spread = jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))
            with jax.set_mesh(mesh):
                result = bp.fit(loss, params, spread, max_steps=3)
            np.testing.assert_allclose(flat(result.params), expected, atol=1e-4)


def check_sampler(*meshes):
    params, data = problem(4)
    draw = lambda key, **place: jax.random.uniform(key, (8000, 4), minval=-1, **place)
    run = lambda params, draw: bp.fit(LOSS, params, data | {"fit": draw}, balance=True, max_steps=9)
    expected, spec = run(params, draw), PartitionSpec("rows")
    constrained = lambda key: jax.lax.with_sharding_constraint(draw(key), spec)
    for mesh, sharded in zip(
        meshes, (constrained, lambda key: draw(key, out_sharding=spec)), strict=True
    ):
        with jax.set_mesh(mesh):
            result = run(jax.device_put(params, PartitionSpec()), sharded)
        # Each device picks among its own rows, so only the held-out draw is the same.
        np.testing.assert_allclose(result.history.loss[0], expected.history.loss[0])
        assert len(result.params[0][0].devices()) == 4 and result.loss < 3 * expected.loss


def check_collectives(optimizer, params, data):
    update = lambda p, data: optimizer.update(None, optimizer.init(p), p, value_fn=LOSS, data=data)
    text = jax.jit(update).lower(params, data).compile().as_text()
    found = re.findall(r"= (.*) (all-reduce|all-gather|all-to-all|collective-permute)\S*\(", text)
    assert any(kind == "all-reduce" for _, kind in found)
    for types, kind in found:
        for shape in re.findall(r"\[([\d,]*)\]", types):
            size = math.prod(int(n) for n in shape.split(",") if n)
            # The QR that float64 may turn to gathers one triangle from each device.
            assert (
                size == 4 * NUM_PARAMETERS**2 if kind == "all-gather" else size <= NUM_PARAMETERS**2
            )
            assert not {"101", "404", "1001", "4004"} & set(shape.split(","))


def one_of_two_hosts(port, index):
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        int(index),
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )
    params, data = problem(400)
    expected = jax.jit(lambda: fit(params, data).params)()
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
    mine = np.split(np.asarray(data["fit"]), 2)[int(index)]
    params, data = jax.tree.map(np.asarray, (params, data))
    result = fit(params, data | {"fit": jax.make_array_from_process_local_data(sharding, mine)})
    np.testing.assert_allclose(
        flat(jax.tree.map(np.asarray, result.params)), flat(expected), atol=1e-8
    )
    assert result.num_steps == 3 and jnp.isfinite(result.loss)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    if sys.argv[1:]:
        one_of_two_hosts(*sys.argv[1:])
    else:
        jax.config.update("jax_num_cpu_devices", 4)
        four_devices()
