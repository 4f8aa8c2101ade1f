"""The fit of a·exp(-k·t) + c that most tests share, and with it their compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import least_squares

import jaxopt_bp as bp

T = np.linspace(0, 4, 20)
TRUTH, START = np.array([2, 0.7, 0.5]), np.array([1.0, 1.0, 0.0])


def curve(p, t, exp=np.exp):
    return p[0] * exp(-p[1] * t) + p[2]


def residual(p, row):
    return curve(p, row[0], jnp.exp) - row[1]


LOSS = bp.squared_error(residual)
EXACT = T, curve(TRUTH, T)
NOISY = T, EXACT[1] + 0.05 * (-1.0) ** np.arange(20)
OPTIMUM = least_squares(lambda p: curve(p, T) - NOISY[1], TRUTH, "cs", xtol=1e-15, ftol=1e-15).x

# Each is built anew for every fit, as users do.
METHODS = {
    "levenberg_marquardt": bp.levenberg_marquardt,
    "gauss_newton": bp.gauss_newton,
    "chain": lambda: optax.chain(bp.levenberg_marquardt(), optax.clip_by_global_norm(0.5)),
    "lbfgs": optax.lbfgs,
    "adam": lambda: optax.adam(optax.warmup_cosine_decay_schedule(0, 0.03, 200, 4000)),
    "steepest_descent": lambda: bp.steepest_descent(0.02),
    "momentum": lambda: bp.momentum(0.03),
    "variable_learning_rate": lambda: bp.variable_learning_rate(0.01),
    "quickprop": lambda: bp.quickprop(0.01),
    "conjugate_gradient": bp.conjugate_gradient,
    "scaled_conjugate_gradient": bp.scaled_conjugate_gradient,
    "newton": bp.newton,
    "coordinate_descent": bp.coordinate_descent,
    "eigenvector_descent": bp.eigenvector_descent,
}


def spoiled(value):
    return T, np.where(np.arange(20) == 3, value, EXACT[1])


def status(result):
    return bp.Status(int(result.status)).name


def assert_same(actual, expected, rtol=0.0, atol=0.0):
    compare = lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)
    jax.tree.map(compare, actual, expected)


def own_loop(optimizer, loss, params, data, steps):
    """The parameters after 0, 1, ... `steps` updates of the documented loop."""

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params, data)
        keywords = {"value": value, "grad": grad, "value_fn": loss, "data": data}
        updates, state = optimizer.update(grad, state, params, **keywords)
        return optax.apply_updates(params, updates), state

    path, state = [jnp.asarray(params)], optimizer.init(jnp.asarray(params))
    for _ in range(steps):
        params, state = step(path[-1], state)
        path.append(params)
    return np.array(path)
