import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_bp as bp
from jaxopt_bp.optimizers.anderson import mix, start_mixing
from tests.curvature.dense import misfit, network, rows


@given(seed=st.integers(0, 99), unit=st.sampled_from([1e-9, 1, 1e9]))
def test_a_linear_iteration_that_diverges_is_solved_in_one_round_for_each_unknown(seed, unit):
    rng = np.random.default_rng(seed)
    matrix, offset = 2 * rng.normal(size=(4, 4)), unit * rng.normal(size=4)
    # What is left from an earlier iteration must not count.
    x, mixing = np.zeros(4), start_mixing(4, 4, 4, float)._replace(differences=jnp.ones((4, 8)))
    for rounds in range(5):
        image = matrix @ x + offset
        x, mixing = mix(mixing, jnp.int32(rounds), image - x, image)
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(4) - matrix, offset), rtol=1e-6)


def test_a_fixed_point_stays():
    x, mixing = jnp.ones(2), start_mixing(2, 2, 3, float)
    for rounds in range(3):
        x, mixing = mix(mixing, jnp.int32(rounds), jnp.zeros(2), x)
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("count", [600, 250])
def test_mixed_corrections_spare_a_network_factorizations(count):
    inputs = bp.squared_error(misfit), network((2, 16, 16, 1)), rows(count, 2)
    steps = lambda **options: bp.fit(*inputs, bp.levenberg_marquardt(**options), target_loss=1e-11)
    assert 2 * steps().num_steps < steps(corrections=1).num_steps
