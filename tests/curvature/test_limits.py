"""Memory, precision and long data."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from jaxopt_bp.curvature import plan
from tests.curvature.dense import (
    assert_same_step,
    flat,
    forward,
    linearise,
    misfit,
    network,
    our_step,
    record_shares,
    rows,
)

LOSS = bp.squared_error(misfit)


def one_update(optimizer, loss=LOSS):
    return jax.jit(
        lambda p, data: optimizer.update(None, optimizer.init(p), p, value_fn=loss, data=data)
    )


def working_memory(optimizer, params, shape, loss=LOSS):
    lowered = one_update(optimizer, loss).lower(params, jax.ShapeDtypeStruct(shape, jnp.float32))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_memory_follows_the_chunk_and_not_the_rows(x32):
    params, optimizer = network((4, 24, 1), dtype="float32"), bp.levenberg_marquardt()
    short, long = (working_memory(optimizer, params, (n, 4)) for n in (20_003, 200_003))
    assert long < 2 * short and long < 20 * 2**20


@pytest.mark.parametrize(
    ("sizes", "count"), [((4, 16, 16, 1), 50_000), ((4, 99, 99, 1), 5000), ((4, 99, 99, 1), 300)]
)
def test_memory_limit_bounds_working_memory(sizes, count, x32):
    optimizer = bp.levenberg_marquardt(memory_limit=8 * 2**20)
    assert working_memory(optimizer, network(sizes, dtype="float32"), (count, 4)) < 8 * 2**20


def test_many_parameters_solve_the_small_system():
    matrix = np.random.default_rng(0).normal(size=(40, 50_000))
    loss, start = bp.squared_error(lambda w, row: row @ w - 1), jnp.zeros(50_000)
    step = one_update(bp.levenberg_marquardt(corrections=0), loss)
    assert "50000x50000" not in step.lower(start, matrix).as_text()
    damping = 1e-3 * np.max(np.sum(matrix**2, 0))
    expected = matrix.T @ np.linalg.solve(matrix @ matrix.T + damping * np.eye(40), np.ones(40))
    assert_same_step(flat(step(start, matrix)[0]), expected)


@pytest.mark.parametrize("solver", ["cholesky", "qr"])
def test_a_forced_solver_that_cannot_fit_is_refused_with_the_size(solver):
    optimizer = bp.levenberg_marquardt(solver=solver, memory_limit=2**20)
    with pytest.raises(ValueError, match=r"needs \d+\.\d GiB .* memory_limit is 1.0 MiB"):
        one_update(optimizer).trace(
            network((4, 99, 99, 1)), jax.ShapeDtypeStruct((10**5, 4), float)
        )


def test_a_float32_step_matches_float64_at_full_matmul_precision(x32):
    rng = np.random.default_rng(0)
    matrix, targets = rng.normal(size=(4096, 128)).astype("f4"), rng.normal(size=4096).astype("f4")
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    step = one_update(bp.levenberg_marquardt(initial_damping=1.0), loss)
    wide = matrix.astype(float)
    expected = np.linalg.solve(wide.T @ wide + np.eye(128), wide.T @ targets)
    assert_same_step(flat(step(jnp.zeros(128), (matrix, targets))[0]), expected, 1e-5)
    products = re.findall(r"dot_general.*", step.lower(jnp.zeros(128), (matrix, targets)).as_text())
    assert products and all("HIGHEST" in product for product in products)


def ill_conditioned(count, size):
    """A consistent system whose condition number, 3e4, is fatal when squared in float32."""
    rng, rank = np.random.default_rng(0), min(count, size)
    left, right = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in (count, size))
    matrix = left * np.logspace(0, -4.5, rank) @ right.T
    truth = right @ rng.normal(size=rank)
    return (matrix.astype("f4"), (matrix @ truth).astype("f4")), truth


@pytest.mark.parametrize("hardware", ["cpu", "gpu-slow-float64"])
@pytest.mark.parametrize(
    ("count", "size", "limit"), [(60, 20, None), (90, 40, None), (20, 60, None), (3001, 20, 5e4)]
)
def test_float32_gets_past_the_floor_of_the_normal_equations_also_under_vmap(
    count, size, limit, hardware, x32
):
    data, truth = ill_conditioned(count, size)
    loss, optimizer = (
        bp.squared_error(lambda w, row: row[0] @ w - row[1]),
        bp.levenberg_marquardt(memory_limit=limit, hardware=hardware),
    )
    fit = jax.vmap(lambda start: bp.fit(loss, start, data, optimizer, max_steps=25).params)
    assert np.abs(fit(jnp.zeros((2, size))) - truth).max() < 0.02


@pytest.mark.parametrize("solver", ["cholesky", "dense"])
def test_float64_gets_past_it_too(solver):
    matrix = np.vander(np.linspace(0, 1, 60), 14)  # Its condition number is 4e9.
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    truth = np.cos(np.arange(14))
    result = bp.fit(
        loss, jnp.zeros(14), (matrix, matrix @ truth), bp.levenberg_marquardt(solver=solver)
    )
    np.testing.assert_allclose(result.params, truth, atol=1e-5)


@pytest.mark.parametrize(("count", "options"), [(3000, {}), (40, {}), (300, {"solver": "cg"})])
def test_every_form_lowers_for_tpu_without_float64(count, options, x32):
    inputs = network((4, 24, 24, 2), dtype="float32"), rows(count, 4, dtype="float32")
    fit = jax.jit(lambda p, x: bp.fit(LOSS, p, x, bp.levenberg_marquardt(**options)).params)
    text = jax.export.export(fit, platforms=["tpu"])(*inputs).mlir_module()
    assert "f64" not in text and "callback" not in text
    assert "callback" not in jax.export.export(fit, platforms=["cuda"])(*inputs).mlir_module()


def test_sampled_curvature_reaches_the_optimum_of_all_rows(monkeypatch):
    """The rows are sorted, and a few rare ones alone determine the last parameter."""
    x = np.linspace(-1, 1, 20_001)
    table = np.stack([x, x > 0.9995, np.exp(0.7 * x) + 0.1 * np.cos(999 * x)], 1)
    loss = bp.squared_error(lambda p, r: p[0] * jnp.exp(p[1] * r[0]) + p[2] * r[1] - r[2])
    whole = bp.fit(loss, jnp.ones(3), table)
    shares = []

    record_shares(monkeypatch, shares)
    optimizer = bp.levenberg_marquardt(solver="cholesky", memory_limit=1e5)
    sampled = bp.fit(loss, jnp.ones(3), table, optimizer)
    # The first step and the convergence test take every row.
    assert shares[0] == shares[-1] == 1 and 0 < min(shares) < 0.1
    assert sampled.status == bp.Status.CONVERGED
    np.testing.assert_allclose(sampled.params, whole.params, atol=1e-6)


def test_a_large_problem_starts_inexactly_and_ends_exactly(monkeypatch):
    monkeypatch.setattr(plan, "_CHEAP_PRODUCT", 0)
    monkeypatch.setattr(plan, "INEXACT_PRODUCTS", 1)
    params, data, optimizer = network((2, 8, 8, 1)), rows(400, 2), bp.levenberg_marquardt()
    loss, state, inexact = bp.squared_error(lambda p, x: misfit(p, x)), optimizer.init(params), []
    for _ in range(150):
        updates, state = optimizer.update(None, state, params, value_fn=loss, data=data)
        params = optax.apply_updates(params, updates)
        inexact.append(bool(state.solver.inexact))
    assert inexact[0] and not inexact[-1] and inexact == sorted(inexact, reverse=True)
    assert loss(params, data) < 1e-9


def test_half_precision_parameters_are_solved_for_in_float32(x32):
    params, data = network((3, 4), dtype="bfloat16"), rows(50, 3, dtype="float32")
    residual = lambda p, x: forward(p, x) - x[0]
    wide = jax.tree.map(lambda leaf: leaf.astype("float32"), params)
    residuals, jacobian = linearise(lambda p: jax.vmap(residual, (None, 0))(p, data), wide)
    expected = -np.linalg.solve(jacobian.T @ jacobian + np.eye(16), jacobian.T @ residuals)
    assert_same_step(our_step(bp.squared_error(residual), params, data, 1.0), expected, 1e-2)
