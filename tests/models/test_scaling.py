import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from jaxopt_bp.models import min_max_scaling, standard_scaling

DATA = np.array([[0, 10], [1, 50], [4, 30]])
both = pytest.mark.parametrize("make", [min_max_scaling, standard_scaling])


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, pd.DataFrame, jax.device_put])
def test_min_max_reuses_the_stored_range(convert):
    scaling = min_max_scaling(convert(DATA))
    assert_allclose(scaling.apply(convert(DATA)), [[-1, -1], [-0.5, 1], [1, 0]])
    assert_allclose(scaling.apply([8, 0]), [3, -1.5])
    assert_allclose(scaling.invert([3, -1.5]), [8, 0])


def test_standard_scaling():
    assert_allclose(standard_scaling(DATA).apply(DATA), (DATA - DATA.mean(0)) / DATA.std(0))


@both
def test_a_constant_column_is_only_shifted(make):
    scaling = make(np.full(7, 0.1))
    assert_array_equal(scaling.apply([0.1, 0.1]), 0)
    assert_allclose(scaling.apply(2.1), 2)


@both
@given(data=arrays(float, (5, 3), elements=st.floats(-1e6, 1e6, width=32)))
def test_invert_undoes_apply(make, data):
    scaling = make(data)
    assert_allclose(scaling.invert(scaling.apply(data)), data, atol=1e-8)


@both
def test_under_jit(make):
    assert_allclose(jax.jit(make)(DATA).scale, make(DATA).scale)
    assert_allclose(jax.jit(lambda s, x: s.apply(x))(make(DATA), DATA), make(DATA).apply(DATA))


def test_large_offsets_survive_32_bit_mode(x32):
    times = 1_700_000_000_000 + np.arange(3)
    assert_array_equal(min_max_scaling(times).apply(times), [-1, 0, 1])


@both
def test_errors(make):
    with pytest.raises(ValueError, match="NaN or infinity in row 1"):
        make([[1, 2], [3, np.nan]])
    with pytest.raises(ValueError, match="at least one row"):
        make([])
    with pytest.raises(ValueError, match=r"shape \(2,\).*\(3, 1\)"):
        make(DATA).invert(DATA[:, :1])
