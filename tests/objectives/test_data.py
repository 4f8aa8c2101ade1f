"""Data as users hold it gives the result of clean arrays, or a clear message."""

import types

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
        (FRAME.to_records(), "named fields"),
        (types.SimpleNamespace(x=X, y=Y), "is a SimpleNamespace"),
        (FRAME.to_dict("records"), "records"),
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
    [
        1.7e9 + np.arange(9.0),
        1_700_000_000 + np.arange(9),
        np.uint64([1, 2**40]),
        np.append(1.7e9 + np.arange(9.0), np.nan),
        np.int32(1_700_000_000 + np.arange(9)),
        [1, 1e40],
        [1e-50, 2e-50],
    ],
)
def test_data_that_32_bits_would_ruin_is_refused(column, x32):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        LINE(1.0, column)
    with pytest.raises(ValueError, match=r"args.*jax_enable_x64"):
        LINE(1.0, args=np.asarray(column))


@pytest.mark.parametrize(
    "column",
    [
        1990 + np.arange(3.0),
        np.full(3, 1e9 + 1),
        [1, 2**40],
        [0.1 + 0.2, 0.3, 0.3],
        [0, 1e-50, 1.0],
    ],
)
def test_data_that_32_bits_can_hold_is_taken(column, x32):
    assert LINE(1.0, column) == pytest.approx(np.sum((np.array(column, float) - 1) ** 2), rel=1e-5)


XS, YS = [1, 2, 3, 4], [10, 20, 30, 40]
ROWS = list(zip(XS, YS, strict=True))
BY_INDEX = bp.squared_error(lambda p, row: p * row[0] - row[1])


@pytest.mark.parametrize(
    "data",
    [
        [XS, YS],
        [XS[:2], YS[:2]],
        np.array([XS, YS]),
        list(np.array(ROWS)),
        tuple(np.array(ROWS)),
        tuple(ROWS),
        tuple(ROWS[:2]),
        tuple(map(list, ROWS)),
    ],
)
def test_rows_and_columns_that_could_be_mistaken_are_refused(data):
    with pytest.raises(ValueError, match="Which axis holds the rows"):
        bp.fit(BY_INDEX, 1.0, data)


@pytest.mark.parametrize(
    "data", [ROWS, np.array(ROWS), (XS, YS), (XS, YS, YS), [np.array(XS), YS], (XS[:1], YS[:1])]
)
def test_rows_and_columns_that_are_plain_are_taken(data):
    xs = np.array(XS[: len(data[0])] if type(data) is tuple else XS)
    assert BY_INDEX(9.0, data) == np.sum(xs**2)


def test_a_plain_loss_indexes_lists_as_python_does_until_they_are_cut_into_batches():
    plain = lambda p, data: jnp.sum((p * data[0] - data[1]) ** 2)
    assert bp.fit(plain, 1.0, [XS, YS]).params == pytest.approx(10)
    with pytest.raises(ValueError, match="Which axis"):
        bp.fit(plain, 1.0, [XS, YS], optax.sgd(0.01), batch_size=1)


@pytest.mark.parametrize("loss", [BY_INDEX, lambda p, data: BY_INDEX(p, data)])
def test_indexes_that_disagree_are_refused(loss):
    xs, ys = pd.Series(XS), pd.Series(YS)
    for other in (ys[::-1], ys.set_axis([1, 2, 3, 4])):
        with pytest.raises(ValueError, match=r"data\[0\] and data\[1\] have pandas indexes"):
            bp.fit(loss, 1.0, (xs, other))
    assert bp.fit(loss, 1.0, (xs[::-1], ys[::-1])).params == pytest.approx(10)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64, np.int8])
def test_no_integer_dtype_wraps_under_jit_or_in_a_plain_loss(dtype, x32):
    column, expected = np.array([1, 100], dtype), 9**6 + 90**6
    residual = lambda p, x: p * (x - 10) ** 3
    assert jax.jit(bp.squared_error(residual))(1.0, column) == pytest.approx(expected)
    plain = lambda p, xs: jnp.sum(residual(p, xs) ** 2)
    assert bp.fit(plain, 1.0, column, max_steps=0).loss == pytest.approx(expected)


@pytest.mark.parametrize("number", [2000, np.int32(2000), jnp.int16(2000), 123456789, 10**12])
def test_an_integer_in_args_does_not_overflow(number, x32):
    loss = bp.squared_error(lambda p, n: p * n**3 / float(number) ** 3 - 1)
    assert loss(3.0, args=number) == pytest.approx(4, rel=1e-5)


def test_an_origin_of_time_in_args_keeps_its_digits(x32):
    loss = bp.squared_error(lambda p, origin: p * (origin - 1_700_000_000))
    assert loss(1.0, args=1_700_000_003) == 9


def test_columns_in_a_list_may_be_cut_into_tiny_batches():
    data = [np.array(XS), np.array(YS)]
    assert bp.fit(BY_INDEX, 1.0, data, optax.sgd(0.01), batch_size=2).params == pytest.approx(10)


def test_integers_in_args_still_index_and_count():
    def residual(p, args):
        return sum(p[args["index"]] * args["scale"] ** i for i in range(args["terms"]))

    args = {"index": 1, "scale": 2**40, "terms": 3}
    assert bp.squared_error(residual)(np.array([0, 1.0]), args=args) == pytest.approx(2.0**160)


def test_seeds_keep_all_their_bits(x32):
    draw = lambda seed: jax.random.normal(jax.random.fold_in(jax.random.key(0), seed))
    seeds = np.uint32([2**31 + 1, 2**31 + 2])
    loss = bp.squared_error(lambda p, seed: p * draw(seed))
    assert loss(1.0, seeds) == pytest.approx(float(sum(draw(seed) ** 2 for seed in seeds)))


def test_an_index_whose_arithmetic_would_wrap_is_widened_or_refused():
    codes = np.int8([14, 11]), np.uint8([0, 2])
    loss = bp.squared_error(lambda p, r: p[12 * r[0] + r[1]] * (r[1] - 10) + 0 * p[r[1]])
    assert loss(np.arange(180.0), codes) == 1680**2 + (134 * 8) ** 2
    with pytest.raises(ValueError, match=r"data must stay integer.*astype\(float\)"):
        bp.squared_error(lambda p, i: p[i] * (1000 * i) ** 3)(np.ones(3), np.int32([0, 2]))


@pytest.mark.parametrize("pick", [lambda p, i: p[i], jnp.take])
def test_an_index_that_counts_from_one_is_refused(pick):
    loss = bp.squared_error(lambda p, i: pick(p, i))
    with pytest.raises(ValueError, match="Subtract 1"):
        loss(np.ones(3), [1, 2, 3])
    assert loss(np.ones(4), [1, 2, 3]) == 3
    assert bp.squared_error(lambda p, i: pick(p, i - 1))(np.ones(3), [1, 2, 3]) == 3


def test_dates_and_durations_are_computed_exactly(x32):
    begins = 1_700_000_001 + 10**6 * np.arange(9)
    loss = bp.squared_error(lambda p, row: p * (row[1] - row[0]) + row[0] % 2)
    assert loss(1.0, (begins, begins + 5)) == 9 * 6**2


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_seed_in_args_makes_a_key(make_key):
    loss = bp.squared_error(lambda p, seed: p * jax.random.normal(make_key(seed)))
    assert loss(1.0, args=5) == pytest.approx(float(jax.random.normal(make_key(5))) ** 2)


def test_a_whole_exponent_has_derivatives_at_zero_and_a_whole_base_does_not_overflow():
    loss = bp.squared_error(lambda p, x, n: jax.grad(lambda z: p @ z**n)(x))
    assert loss(np.ones(3), [0.0, 1.0], np.arange(3)) == 1 + 9
    assert bp.squared_error(lambda p, n: p * 2**n)(1.0, [[-1, 70]] * 3) / 3 == pytest.approx(
        2.0**140
    )


def test_a_count_of_iterations_in_args_allows_a_gradient():
    loss = bp.squared_error(lambda p, n: jax.lax.fori_loop(0, n, lambda _, x: 2 * x, p))
    assert jax.grad(loss)(1.0, None, 3) == 128


def test_held_out_columns_in_another_order_are_refused():
    with pytest.raises(ValueError, match=r"validation has them as \['b', 'a'\]"):
        bp.fit(LOSS, W, (FRAME, Y), validation=(FRAME[["b", "a"]], Y))
