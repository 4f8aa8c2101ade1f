"""Data as users hold it gives the result of clean arrays, or a clear message."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxopt_bp as bp

X, Y = np.array([[1, 2], [3, 4], [5, 7]]), np.array([1, 0, 2])
W = np.array([0.5, -0.25])
LOSS = bp.squared_error(lambda w, row: row[0] @ w - row[1])
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1]}, index=[7, 3, 5])
LINE = bp.squared_error(lambda p, x: p * x - 1)

FORMS = {
    "integers": (X, Y),
    "lists": (X.tolist(), Y.tolist()),
    "list of tuples": (list(map(tuple, X.tolist())), tuple(Y.tolist())),
    "list of arrays": [X, Y],
    "lists of scalars": (X, [jnp.asarray(y) for y in Y]),
    "bytes": (X.astype(np.uint8), Y.astype(np.uint8)),
    "big-endian": (X.astype(">f8"), Y.astype(np.longdouble)),
    "unmasked": (np.ma.array(X), Y.astype(object)),
    "pandas": (FRAME, pd.Series(Y)),
    "nullable": (FRAME.astype({"a": "Int64", "b": "Float32"}), pd.array(Y, "Int8")),
    "categorical": (FRAME, pd.Series(Y).astype("category")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_loss(form):
    assert LOSS(W, FORMS[form]) == pytest.approx(np.sum((X @ W - Y) ** 2))


def test_fit_takes_pandas_and_float64_in_32_bit_mode(x32):
    result = bp.fit(LOSS, pd.Series([0, 0]), FORMS["nullable"])
    assert result.params.dtype == np.float32
    np.testing.assert_allclose(result.params, np.linalg.lstsq(X, Y)[0], rtol=2e-3)


def test_integers_neither_overflow_nor_wrap():
    loss = bp.squared_error(lambda p, row: p * row[0] ** 2 + (row[1] - row[0]))
    assert loss(1.0, (np.uint8([200]), np.uint8([100]))) == (200**2 - 100) ** 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "pick",
    [
        lambda p, i: p[i],
        lambda p, i: jnp.take(p, i),
        lambda p, i: jax.nn.one_hot(i, 3) @ p,
        lambda p, i: jax.lax.switch(i, [lambda j=j: p[j] for j in range(3)]),
        lambda p, i: jax.nn.logsumexp(p) - optax.softmax_cross_entropy_with_integer_labels(p, i),
    ],
)
def test_integers_still_serve_as_indices(pick):
    loss = bp.squared_error(lambda p, row: pick(p, row[0]) - row[1])
    assert loss(jnp.array([1.0, 2.0, 4.0]), ([2, 0], [1, 3])) == pytest.approx(9 + 4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y[:2]), r"data\[1\] has shape \(2,\)"),
        ((X, 1.0), "args="),
        ((X[:0], Y[:0]), "empty"),
        (([], []), "empty"),
        (([[1, 2], [3]], [1, 2]), "rectangular"),
        ((FRAME.assign(b=["u", "v", "w"]), Y), "Encode text"),
        ((X, pd.to_datetime(Y)), "dates"),
        ((X, np.ma.masked_equal(Y, 0)), "masked"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        LOSS(W, data)


@pytest.mark.parametrize("missing", [[1, None, 2], pd.array([1, None, 2], "Int64")])
def test_a_missing_entry_never_becomes_a_number(missing):
    assert np.isnan(LOSS(W, (X, missing)))


@pytest.mark.parametrize(
    "column",
    [1.7e9 + np.arange(9.0), 1_700_000_000 + np.arange(9), [1, 2**40], [1, 1e40], [1e-50, 2e-50]],
)
def test_data_that_32_bits_would_ruin_is_refused(column, x32):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        LINE(1.0, column)


@pytest.mark.parametrize(
    "column", [1990 + np.arange(3.0), np.full(3, 1e9 + 1), [0.1 + 0.2, 0.3, 0.3], [0, 1e-50, 1.0]]
)
def test_data_that_32_bits_can_hold_is_taken(column, x32):
    assert LINE(1.0, column) == pytest.approx(np.sum((np.array(column) - 1) ** 2), rel=1e-5)
