"""`optax.freeze` before a scalar method, and `optax.MultiSteps` around one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import DESCENT_METHODS, descend, quadratic

MATRIX = np.array([[4.0, 1, 2], [1, 3, 1], [2, 1, 5]])
METHODS = DESCENT_METHODS | {
    "pure_newton": functools.partial(bp.newton, safeguard=False),
    "pure_newton_cg": functools.partial(bp.newton, safeguard=False, solver="cg"),
}


def coupled(params):
    x = jnp.append(params["free"], params["held"])
    return x @ MATRIX @ x / 2 - x.sum()


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_leaf_stays_and_the_rest_reaches_its_minimum(method):
    opt = optax.chain(optax.freeze({"free": False, "held": True}), METHODS[method]())
    path = descend(opt, coupled, {"free": np.ones(2), "held": 2.0}, 30).params
    assert (path["held"] == 2).all()
    expected = np.linalg.solve(MATRIX[:2, :2], 1 - 2 * MATRIX[:2, 2])
    is_direct = method in ("newton", "pure_newton", "pure_newton_cg", "eigenvector_descent")
    assert_allclose(path["free"][0 if is_direct else -1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "make", [*METHODS.values(), optax.lbfgs, lambda: bp.variable_learning_rate(0.1)]
)
def test_fit_refuses_to_accumulate_for_a_method_that_tries_its_steps(make):
    with pytest.raises(ValueError, match="MultiSteps cannot wrap"):
        bp.fit(quadratic, np.ones(2), optimizer=optax.MultiSteps(make(), 2))


def test_a_step_that_moves_nothing_does_not_shrink_the_variable_rate():
    opt, x = bp.variable_learning_rate(0.1), jnp.ones(2)
    # The caller's own evaluation may round lower than the trial's, at the same point.
    loss = jax.tree_util.Partial(lambda x: 1e-30 * x.sum())
    _, state = opt.update(jax.grad(loss)(x), opt.init(x), x, value=1e-30, value_fn=loss)
    assert state.learning_rate == 0.1 and not state.info.accepted
