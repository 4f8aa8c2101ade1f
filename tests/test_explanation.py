import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_bp as bp
from tests.curvature.dense import forward, misfit, network, rows

PARAMS, LOSS = network((3, 30, 30, 1)), bp.squared_error(misfit)
NAMES = tuple(f"params[{layer}][{leaf}]" for layer in range(3) for leaf in range(2))


@pytest.mark.parametrize(
    ("count", "optimizer", "solver"),
    [
        (2000, None, "primal"),
        (50, bp.gauss_newton(), "dual"),
        (2000, optax.chain(optax.clip(1.0), bp.levenberg_marquardt(solver="cg")), "cg"),
        (2000, bp.bayesian_regularization(memory_limit=2**21), "cg"),
    ],
)
def test_it_names_the_solver_and_compiles_nothing(count, optimizer, solver, compilations):
    found = bp.explain(LOSS, PARAMS, np.ones((count, 3)), optimizer)
    assert (found.solver, found.num_parameters, found.num_residuals) == (solver, 1081, count)
    assert found.layers == NAMES and not found.others and not compilations


def test_its_memory_is_near_the_compilers_count():
    data, optimizer = rows(2000, 3), bp.levenberg_marquardt()
    update = lambda p, data: optimizer.update(None, optimizer.init(p), p, value_fn=LOSS, data=data)
    counted = jax.jit(update).lower(PARAMS, data).compile().memory_analysis().temp_size_in_bytes
    assert 1 / 3 < bp.explain(LOSS, PARAMS, data).memory / counted < 3


def test_it_says_which_group_takes_a_leaf_off_the_fast_path():
    params = {"net": PARAMS, "gain": jnp.ones(()), "<idle>": jnp.ones(2), "held": jnp.ones(2)}
    groups = {
        "fit": lambda p, x: p["gain"] * forward(p["net"], x),
        "penalty": lambda p: jnp.sin(p["net"][1][0][0]),
    }
    trainable = dict.fromkeys(params, True) | {"held": False}
    data = {"fit": rows(50, 3), "penalty": None}
    found = bp.explain(bp.squared_error(groups), params, data, trainable=trainable)
    assert len(found.layers) == 4 and len(found.others) == 4
    assert "in 'penalty', it goes through slice" in found.others["params['net'][1][0]"]
    assert "neither a matrix" in found.others["params['gain']"]
    assert "does not use" in found.others["params['<idle>']"]
    assert "<idle>" in repr(found) and "<idle>" not in found._repr_html_()


def test_other_optimizers_form_no_system():
    found = bp.explain(LOSS, PARAMS, rows(50, 3), optax.adam(0.1))
    assert found.solver is None and "forms no" in repr(found)
