"""Residuals that would run but mean the wrong thing are refused, and their neighbours are not."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_bp as bp

X = np.linspace(0, 1, 20)[:, None]
Y, W = np.sin(X[:, 0]), np.full((1, 1), 2.0)
ERRORS = 2 * X[:, 0] - Y


@pytest.mark.parametrize(
    "residual",
    [
        lambda w, d: d[0] @ w - d[1],
        lambda w, d: (d[1] - d[0] @ w).ravel() / 0.1,
        lambda w, d: jnp.where(d[1] > 0, d[0] @ w - d[1], 0).T,
        jax.jit(lambda w, d: (w[0], d[0] @ w - d[1])),
        lambda w, d: d[0] - w[0, 0] * d[1] - w[0, 0],
        lambda w, d: d[0] - w[0, 0] - w[0, 0] * d[1],
        lambda w, d: d[1][:, None] - w[0, 0] * d[1] - w[0, 0],
        lambda w, d: (d[0] @ w - d[0]) / d[1],
        lambda w, d: jnp.sqrt(jnp.mean((d[0] @ w - d[1]) ** 2)),
        lambda w, d: jnp.linalg.norm(d[0] @ w - d[1]),
        lambda w, d: jnp.linalg.norm(d[0] @ w - d[1], axis=1),
        lambda w, d: jnp.log1p(jnp.abs(d[0] @ w - d[1])),
    ],
)
def test_a_column_minus_a_vector_is_refused(residual):
    with pytest.raises(ValueError, match="each prediction meets every target"):
        bp.squared_error(residual, per_example=False)(W, (X, Y))


def test_a_column_minus_a_vector_is_refused_within_an_example_and_by_fit():
    loss = bp.squared_error(lambda w, row: w * row[0][:, None] - row[1])
    with pytest.raises(ValueError, match="each prediction meets every target"):
        bp.fit(loss, W, (np.ones((5, 3)), np.ones((5, 3))))


def test_captured_data_is_refused_where_rows_are_given_too():
    with pytest.raises(ValueError, match="never uses its example"):
        bp.squared_error(lambda w, row: (X @ w)[:, 0] - Y)(W, (X, Y))
    with pytest.raises(ValueError, match="all 20 targets"):
        bp.squared_error(lambda w, x: x @ w - Y)(W, X)


@pytest.mark.parametrize(
    "residual",
    [
        lambda w, row, xs: jnp.exp(w[0] * xs) - row[1],
        lambda w, row, sigmas: (row[0] @ w - row[1]) / sigmas,
    ],
)
def test_a_column_of_the_data_in_args_is_refused(residual):
    with pytest.raises(ValueError, match="an array of all 20"):
        bp.squared_error(residual)(W, (X, Y), 1 + Y)


def test_a_batch_residual_that_fails_is_told_the_fix():
    with pytest.raises(IndexError, match="per_example=False"):
        bp.squared_error(lambda w, data: w[0] * data[0][:, 0] - data[1])(W, (X, Y))


GRID = np.arange(3.0)
LEGITIMATE = {
    "one output, scalar target": (lambda w, r: r[0] @ w - r[1], ERRORS),
    "pairs inside the model": (
        lambda w, r: jnp.sum(w[0] * GRID[:, None] - GRID) * r[0] - r[1],
        9 * X[:, 0] - Y,
    ),
    "pairs of parameters": (
        lambda w, r: r[1] * (w[0] * GRID[:, None] - w[0] * GRID),
        2 * Y[:, None, None] * (GRID[:, None] - GRID),
    ),
    "pairs declared": (
        lambda w, r: jnp.broadcast_to(w * GRID[:, None], (3, 3)) - r[1] * GRID,
        2 * GRID[:, None] - Y[:, None, None] * GRID,
    ),
    "kernel": (
        lambda w, r: jnp.sum(w[0] * (r[0] * GRID[:, None] - GRID) ** 2, 1) - r[1],
        np.sum(2 * (X[..., None] * GRID[:, None] - GRID) ** 2, 2) - Y[:, None],
    ),
    "grid": (
        lambda w, r: w[0] * GRID[:, None] + r[0] * GRID - np.eye(3),
        2 * GRID[:, None] + X[..., None] * GRID - np.eye(3),
    ),
    "a centre for each row": (
        lambda w, r: jnp.sum(w[0] * (w[0] * r[0] - Y) ** 2) - r[1],
        np.sum(2 * (2 * X - Y) ** 2, 1) - Y,
    ),
    "as many times as rows": (
        lambda w, r: w[0] * r[0] * Y - (r[1] + Y),
        (2 * X - 1) * Y - Y[:, None],
    ),
    "replicates": (lambda w, r: r[0] @ w - r[1] * np.ones(20), np.repeat(ERRORS, 20)),
    "shared target": (lambda w, r: w[0] * r[0] * GRID - GRID, 2 * X * GRID - GRID),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_residuals_pass(name):
    residual, errors = LEGITIMATE[name]
    assert bp.squared_error(residual)(W, (X, Y)) == pytest.approx(np.sum(errors**2))


def test_fit_refuses_a_column_minus_a_vector_in_a_plain_sum_of_squares():
    with pytest.raises(ValueError, match="each prediction meets every target"):
        bp.fit(lambda w, d: jnp.mean((d[0] @ w - d[1]) ** 2) / 2 + jnp.sum(w**2), W, (X, Y))
    transport = lambda w, d: jnp.sum(np.eye(20) * (d[0] @ w - d[1]) ** 2)
    assert bp.fit(transport, W, (X, Y), max_steps=0).loss == pytest.approx(np.sum(ERRORS**2))


@pytest.mark.parametrize("measure", [jnp.linalg.norm, lambda r: jnp.mean(jnp.abs(r))])
def test_fit_refuses_that_slip_in_any_plain_measure(measure):
    with pytest.raises(ValueError, match="each prediction meets every target"):
        bp.fit(lambda w, d: measure(d[0] @ w - d[1]), W, (X, Y))


@pytest.mark.parametrize("model", [np.exp, math.exp, lambda p: p if p > 0 else -p])
@pytest.mark.parametrize("wrap", [bp.squared_error, lambda function: function])
def test_numpy_and_python_in_a_model_are_told_to_use_jax(model, wrap):
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        bp.fit(wrap(lambda p: model(p)), 1.0)
