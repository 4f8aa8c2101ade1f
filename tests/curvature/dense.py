"""An independent answer for any step: the whole Jacobian, solved by NumPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxopt_bp as bp
from jaxopt_bp.curvature.solvers.primal import Primal


def network(sizes, seed=0, dtype=float):
    rng = np.random.default_rng(seed)
    draw = lambda *shape: jnp.asarray(rng.normal(size=shape) / shape[0] ** 0.5, dtype)
    return [(draw(a, b), draw(b)) for a, b in itertools.pairwise(sizes)]


def forward(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def misfit(layers, x):
    outputs = forward(layers, x)
    return outputs - jnp.sin(2 * x[0] + jnp.arange(len(outputs), dtype=x.dtype))


def rows(count, width, seed=1, dtype=float):
    return jnp.asarray(np.random.default_rng(seed).uniform(-1, 1, (count, width)), dtype)


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0], float)


def linearise(all_residuals, params):
    point, unravel = ravel_pytree(params)
    function = lambda point: ravel_pytree(all_residuals(unravel(point)))[0]
    residuals, jacobian = jax.jit(lambda x: (function(x), jax.jacrev(function)(x)))(point)
    return np.asarray(residuals, float), np.asarray(jacobian, float)


def dense_step(all_residuals, params, damping, decay=0.0):
    residuals, jacobian = linearise(all_residuals, params)
    matrix = jacobian.T @ jacobian + np.diag(damping + decay * np.ones(jacobian.shape[1]))
    return -np.linalg.solve(matrix, jacobian.T @ residuals + decay * flat(params))


def by_row(residual, data):
    return lambda params: jax.vmap(residual, (None, 0))(params, data)


def our_step(loss, params, data, damping, **options):
    optimizer = bp.levenberg_marquardt(initial_damping=damping, corrections=0, **options)
    updates, state = optimizer.update(
        None, optimizer.init(params), params, value_fn=loss, data=data
    )
    assert state.info.accepted and state.info.attempts == 1
    return flat(updates)


def assert_same_step(found, expected, tolerance=1e-9):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def record_shares(monkeypatch, shares):
    """Appends the share of the first term's chunks that each n × n matrix is formed from."""
    accumulate = Primal._accumulate

    def counted(system, *arguments):
        jacobian, count = system._terms[0]
        jax.debug.callback(shares.append, count / jacobian.num_chunks)
        return accumulate(system, *arguments)

    monkeypatch.setattr(Primal, "_accumulate", counted)
