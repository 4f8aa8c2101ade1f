"""Each device's plan, run on whatever device there is."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_bp as bp
from jaxopt_bp.curvature import hardware
from jaxopt_bp.curvature.solvers import triangular
from tests.curvature.dense import (
    assert_same_step,
    by_row,
    dense_step,
    misfit,
    network,
    our_step,
    record_shares,
    rows,
)

LOSS = bp.squared_error(misfit)
ACCELERATORS = ["gpu", "gpu-slow-float64", "tpu"]
METHODS = [bp.levenberg_marquardt, bp.gauss_newton, bp.bayesian_regularization]


@pytest.fixture
def profile(monkeypatch):
    """Changes a profile, which is no part of the key of a compiled program."""

    def change(name, **fields):
        monkeypatch.setitem(hardware.PROFILES, name, hardware.PROFILES[name]._replace(**fields))

    jax.clear_caches()
    yield change
    jax.clear_caches()


@pytest.mark.parametrize(
    ("platform", "kind", "name"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "gpu"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "gpu"),
        ("gpu", "AMD Instinct MI300X", "gpu"),
        ("gpu", "NVIDIA RTX A1000", "gpu-slow-float64"),
        ("gpu", "NVIDIA RTX A3000 Laptop GPU", "gpu-slow-float64"),
        ("gpu", "Tesla T4", "gpu-slow-float64"),
        ("tpu", "TPU v5 lite", "tpu"),
    ],
)
def test_the_profile_follows_the_device_and_its_free_memory(platform, kind, name, monkeypatch):
    memory = lambda: {"bytes_limit": 1000, "bytes_in_use": 400}
    device = types.SimpleNamespace(platform=platform, device_kind=kind, memory_stats=memory)
    monkeypatch.setattr(hardware, "default_device", lambda: device)
    assert hardware.find_hardware() == hardware.PROFILES[name]._replace(memory_limit=300)
    assert hardware.find_hardware("cpu") == hardware.PROFILES["cpu"]._replace(memory_limit=300)


@pytest.mark.parametrize("method", [*METHODS, bp.scale_by_gauss_newton])
def test_an_unknown_profile_is_refused(method):
    with pytest.raises(ValueError, match=r"hardware='cuda'.*gpu-slow-float64"):
        method(hardware="cuda")


@pytest.mark.parametrize("count", [900, 300])
@pytest.mark.parametrize(("name", "dtype"), [("gpu", "f8"), ("gpu", "f4"), ("tpu", "f4")])
def test_every_plan_gives_the_dense_step(name, dtype, count):
    params, data = network((4, 20, 20, 1), dtype=dtype), rows(count, 4, dtype=dtype)
    expected = dense_step(by_row(misfit, data), params, 1e3)
    found = our_step(LOSS, params, data, 1e3, hardware=name)
    assert_same_step(found, expected, 1e-9 if dtype == "f8" else 1e-5)


@pytest.mark.parametrize("count", [900, 40])
@pytest.mark.parametrize("name", ACCELERATORS[1:])
@pytest.mark.parametrize("method", METHODS)
def test_a_device_with_slow_float64_gets_none_and_no_qr(method, name, count, x32):
    inputs = network((4, 12, 12, 2), dtype="f4"), rows(count, 4, dtype="f4")
    fit = jax.jit(lambda p, x: bp.fit(LOSS, p, x, method(hardware=name)).params)
    text = jax.export.export(fit, platforms=["tpu" if name == "tpu" else "cuda"])(*inputs)
    assert not any(word in text.mlir_module() for word in ("f64", "Qr", "geqrf", "callback"))


def test_float32_products_alone_fit_a_network_as_closely(x32):
    params, data = network((2, 10, 10, 1), dtype="f4"), rows(400, 2, dtype="f4")
    fit = lambda name: bp.fit(LOSS, params, data, bp.levenberg_marquardt(hardware=name))
    wide, narrow = fit("cpu").loss, fit("gpu-slow-float64").loss
    assert narrow < 4 * wide < 1e-7


@given(seed=st.integers(0, 99), decades=st.floats(0, 5.5), unit=st.sampled_from([1e-8, 1, 1e8]))
def test_a_second_cholesky_pass_is_as_precise_as_qr(seed, decades, unit):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(n, 30)))[0] for n in (200, 30))
    matrix = np.float32(left * np.logspace(0, -decades, 30) @ right * unit ** rng.uniform(size=30))
    shift = np.float32(1e-12 * np.sum(matrix**2, 0))
    gram_of = lambda root: (lambda rows: rows @ rows.T)(root @ matrix.T).ravel()
    upper = triangular.cholesky_twice(jnp.ravel(matrix.T @ matrix), jnp.array(shift), gram_of)
    stacked = np.vstack([matrix, np.diag(np.sqrt(shift))]).astype(float)
    orthogonal = stacked @ np.linalg.inv(np.asarray(upper, float).reshape(30, 30))
    np.testing.assert_allclose(np.linalg.svd(orthogonal)[1], 1, atol=0.1)


@pytest.mark.parametrize(("name", "dtype"), [("gpu", "f8"), ("gpu", "f4"), (ACCELERATORS[1], "f4")])
def test_a_step_on_a_gpu_seldom_stops_for_the_host(name, dtype, profile, monkeypatch):
    params, data = network((2, 14, 14, 1), dtype=dtype), rows(700, 2, dtype=dtype)
    fit = lambda name: bp.fit(
        LOSS, params, data, bp.levenberg_marquardt(hardware=name), target_loss=1e-6
    )
    on_a_cpu, stops, loop, cond = fit("cpu"), [], jax.lax.while_loop, jax.lax.cond
    stop = lambda: jax.debug.callback(lambda: stops.append(None))
    counted = lambda function: lambda *inputs: (stop(), function(*inputs))[1]
    open_ended = lambda goes_on, body, carry: counted(loop)(goes_on, counted(body), carry)
    monkeypatch.setattr(jax.lax, "while_loop", open_ended)
    monkeypatch.setattr(jax.lax, "cond", counted(cond))
    result = fit(name)
    jax.effects_barrier()
    assert result.success and result.num_steps <= 1.25 * on_a_cpu.num_steps
    # A few belong to the start and to each segment.
    assert 3 * result.num_steps < len(stops) <= 8 * result.num_steps + 10


@pytest.mark.slow
def test_kept_rows_are_sampled_on_a_gpu(profile, monkeypatch):
    profile("gpu", chunk_work=0, least_rows=512)
    x = np.linspace(-1, 1, 300_001)
    table = np.stack([x, x > 0.9999, np.exp(0.7 * x) + 0.1 * np.cos(999 * x)], 1)
    loss = bp.squared_error(lambda p, r: p[0] * jnp.exp(p[1] * r[0]) + p[2] * r[1] - r[2])
    shares = []

    whole = bp.fit(loss, jnp.ones(3), table, bp.levenberg_marquardt(solver="dense"))
    record_shares(monkeypatch, shares)
    optimizer = bp.levenberg_marquardt(solver="cholesky", hardware="gpu")
    sampled = bp.fit(loss, jnp.ones(3), table, optimizer)
    assert min(shares[0], shares[-1]) > 0.9999 and min(shares) < 0.1 and sampled.success
    np.testing.assert_allclose(sampled.params, whole.params, atol=1e-6)


@pytest.mark.slow
def test_under_vmap_only_a_fit_that_needs_the_second_pass_pays_for_it(profile, monkeypatch):
    calls, twice = collections.Counter(), triangular.cholesky_twice

    def counted(matrix, shift, gram_of):
        jax.debug.callback(lambda first: calls.update([round(float(first))]), matrix[0])
        return twice(matrix, shift, gram_of)

    monkeypatch.setattr(triangular, "cholesky_twice", counted)
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    optimizer = bp.levenberg_marquardt(solver="cholesky", hardware="gpu")
    solve = lambda matrix: bp.fit(loss, jnp.zeros(3), (matrix, matrix.sum(1)), optimizer).params
    fit, easy = jax.jit(jax.vmap(solve)), jnp.stack([rows(9, 3, seed) for seed in range(8)])
    np.testing.assert_allclose(fit(easy), 1)
    assert not calls
    nearly_singular = easy.at[5, :, 2].set(1e-9 * easy[5, :, 2] - easy[5, :, 1])
    np.testing.assert_allclose(fit(nearly_singular), 1, atol=1e-5)
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.parametrize(("name", "count"), [("gpu", 2000), ("tpu", 2000), ("gpu", 150)])
def test_the_default_limit_holds_for_all_fits_together(name, count, profile, x32):
    limit = 48 * 2**20
    profile(name, memory_limit=limit)
    params = network((4, 16, 16, 1), dtype="f4")

    def working_memory(**options):
        optimizer = bp.levenberg_marquardt(hardware=name, **options)
        step = lambda x: optimizer.update(
            None, optimizer.init(params), params, value_fn=LOSS, data=x
        )
        lowered = jax.jit(jax.vmap(jax.vmap(step))).lower(
            jax.ShapeDtypeStruct((9, 23, count, 4), "f4")
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_memory() < limit < working_memory(memory_limit=limit)
