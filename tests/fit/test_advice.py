"""Errors that a new user meets must lead to a call that works."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxopt_bp as bp

FRAME = pd.DataFrame({"x": [1.0, 2.0], "y": [3.0, 6.0]})


def misfit(slope, rows):
    return slope * rows["x"] - rows["y"]


@pytest.mark.parametrize(
    "loss", [bp.squared_error(misfit), lambda slope, rows: jnp.sum(misfit(slope, rows) ** 2)]
)
def test_columns_by_name(loss):
    with pytest.raises(TypeError, match=r"dict\(frame\)"):
        bp.fit(loss, 0.0, FRAME)
    assert bp.fit(loss, 0.0, dict(FRAME)).params == pytest.approx(3)


def test_a_while_loop_in_a_plain_loss():
    residual = lambda x: jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x) - 12
    with pytest.raises(ValueError, match=r"bp\.squared_error"):
        bp.fit(lambda x: residual(x) ** 2, 2.8)
    assert bp.fit(bp.squared_error(residual), 2.8).params == pytest.approx(3)


def test_a_test_of_one_leaf_as_trainable():
    with pytest.raises(ValueError, match=r"jax\.tree\.map\(test, params\)"):
        bp.fit(sum, [np.ones(())], trainable=lambda leaf: isinstance(leaf, np.ndarray))
