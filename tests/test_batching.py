"""Control flow under `vmap` gives what a loop over the elements gives."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxopt_bp._batching import in_blocks, rarely


@given(outer=st.integers(1, 5), inner=st.integers(1, 11), most=st.integers(1, 30))
def test_blocks_of_any_size(outer, inner, most):
    x, y = np.arange(outer * 1.0), np.arange(inner * 2.0).reshape(inner, 2)
    one = lambda x, y: in_blocks(lambda: (x * y, jnp.ones(())), most)
    products, ones = jax.vmap(jax.vmap(one, (None, 0)), (0, None))(x, y)
    np.testing.assert_array_equal(products, x[:, None, None] * y)
    np.testing.assert_array_equal(ones, np.ones((outer, inner)))


@given(seed=st.integers(0, 99), size=st.sampled_from([1, 5, 70]), share=st.floats(0, 1))
def test_any_share_of_rare_elements(seed, size, share):
    x = np.random.default_rng(seed).uniform(size=(2, size))
    one = lambda x: rarely(x < share, lambda: -x, lambda: jnp.ones_like(x))
    np.testing.assert_array_equal(jax.vmap(jax.vmap(one))(x), np.where(x < share, -x, 1))
