"""The loop, the functions and the list of methods that the tests of the scalar methods share."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_bp as bp

X0 = np.array([0.5, 0.5])


def quadratic(x):
    """Its minimum is -0.5 at (-1, 0.5)."""
    return x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def one_two_one(weights):
    """The squared error of Hagan's 1-2-1 network in two of its weights; 0 at (10, 1)."""
    inputs, s = np.linspace(-2, 2, 41), jax.nn.sigmoid
    net = lambda first, second: s(second * s(first * inputs - 5) + s(10 * inputs + 5) - 1)
    return jnp.sum((net(*weights) - net(10.0, 1.0)) ** 2)


def descending(search):
    return optax.chain(optax.scale(-1), search)


# The methods that promise never to raise the loss. Each takes `max_trials`.
DESCENT_METHODS = {
    "golden_section": lambda **options: descending(bp.scale_by_golden_section(**options)),
    "exact_linesearch": lambda **options: descending(bp.scale_by_exact_linesearch(**options)),
    "conjugate_gradient": lambda **options: bp.conjugate_gradient(
        linesearch=bp.scale_by_wolfe_linesearch(**options)
    ),
    "scaled_conjugate_gradient": bp.scaled_conjugate_gradient,
    "newton": bp.newton,
    "newton_cg": functools.partial(bp.newton, solver="cg"),
    "coordinate_descent": bp.coordinate_descent,
    "eigenvector_descent": bp.eigenvector_descent,
}


def update(opt, loss, params, state, **keywords):
    """The documented call; returns the updates and the next state."""
    passed = {key: each for key, each in keywords.items() if key in ("data", "args")}
    value, grad = jax.value_and_grad(loss)(params, **passed)
    grad = optax.tree.conj(grad)
    return opt.update(grad, state, params, value=value, grad=grad, value_fn=loss, **keywords)


class Path(NamedTuple):
    """What stood after each update."""

    params: object
    losses: object
    states: object


def descend(opt, loss, start, steps, batches=None):
    """Runs `steps` updates in one scan, with one of `batches` as the data of each if given."""

    def step(carry, data):
        params, state = carry
        keywords = {} if data is None else {"data": data}
        updates, state = update(opt, loss, params, state, **keywords)
        params = optax.apply_updates(params, updates)
        return (params, state), Path(params, loss(params, **keywords), state)

    start = jax.tree.map(jnp.asarray, start)
    return jax.lax.scan(step, (start, opt.init(start)), batches, length=steps)[1]


def accepted(state):
    return np.asarray(optax.tree.get(state, "accepted"))


def assert_no_nan(tree):
    for path, leaf in jax.tree.leaves_with_path(tree):
        assert not np.isnan(np.asarray(leaf)).any(), jax.tree_util.keystr(path)
