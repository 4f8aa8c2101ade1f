"""`curve_fit` beside SciPy's, with JAX in its default 32-bit mode."""

import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxopt_bp as bp

pytestmark = pytest.mark.usefixtures("x32")


def decay(t, size, rate, floor, *, xp=jnp):
    return size * xp.exp(-rate * t) + floor


T = np.linspace(0, 4, 30)
Y = decay(T, 2, 0.7, -0.3, xp=np) + np.random.default_rng(0).normal(0, 0.02, 30)
GAPS = np.where(np.isin(np.arange(30), [3, 17]), np.nan, Y)
BANDED = 4e-4 * 0.6 ** np.abs(np.subtract.outer(np.arange(30), np.arange(30)))


def by_scipy(x, y, **options):
    tight = {"ftol": 1e-14, "xtol": 1e-14}
    return optimize.curve_fit(functools.partial(decay, xp=np), x, y, np.ones(3), **tight, **options)


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {}),
        (Y, {"sigma": 0.01 * (1 + T)}),
        (Y, {"sigma": np.where(T < 1, np.inf, 0.1)}),
        (Y, {"sigma": 0.02, "absolute_sigma": True}),
        (Y, {"sigma": BANDED, "absolute_sigma": True}),
        (Y, {"bounds": ([0, 0, -1], 5), "method": "trf"}),
        (GAPS, {"nan_policy": "omit", "sigma": BANDED}),
    ],
)
def test_it_agrees_with_scipy(y, options):
    (popt, pcov), expected = bp.curve_fit(decay, T, y, **options), by_scipy(T, y, **options)
    assert type(popt) is type(pcov) is np.ndarray and popt.dtype == pcov.dtype == np.float64
    assert_allclose(popt, expected[0], rtol=1e-7)
    assert_allclose(pcov, expected[1], rtol=1e-5)
    assert not jax.config.jax_enable_x64


def test_the_report():
    found, (popt, pcov) = bp.curve_fit(decay, T, Y), by_scipy(T, Y)
    left = np.sum((decay(T, *popt, xp=np) - Y) ** 2)
    assert_allclose(found.reduced_chi_squared, left / 27)
    assert_allclose(found.r_squared, 1 - left / np.sum((Y - Y.mean()) ** 2))
    lines = [line.split() for line in str(found).splitlines()]
    assert ["rate", f"{popt[1]:.6g}", f"{pcov[1, 1] ** 0.5:.3g}"] in lines
    assert [
        "correlation",
        f"{pcov[1, 2] / np.sqrt(pcov[1, 1] * pcov[2, 2]):+.4f}",
        "rate,",
        "floor",
    ] in lines
    value, error = found.predict(0)
    assert_allclose([value, error**2], [popt[0] + popt[2], pcov[::2, ::2].sum()], rtol=1e-5)


def test_a_bound_holds_a_parameter():
    found = bp.curve_fit(decay, T, Y, bounds=optimize.Bounds(0, np.inf))
    popt, pcov = optimize.curve_fit(lambda t, a, k: decay(t, a, k, 0, xp=np), T, Y, ftol=1e-14)
    assert_allclose(found.popt, [*popt, 0], rtol=1e-6)
    assert_allclose(found.pcov, np.pad(pcov, (0, 1)), rtol=1e-5)


def test_columns_as_users_hold_them():
    frame = pd.DataFrame({"year": np.arange(2000, 2020), "rain": np.arange(20) % 3})
    y = 2 * frame["year"] - frame["rain"] + np.sin(np.arange(20))
    expected = np.linalg.lstsq(np.column_stack([frame, np.ones(20)]), y)[0]
    by_name = lambda x, a, b, c: a * x["year"] + b * x["rain"] + c
    by_place = lambda x, *p: p[0] * x[0] + p[1] * x[1] + p[2]
    assert_allclose(bp.curve_fit(by_name, frame, y).popt, expected, rtol=1e-6)
    columns = list(frame["year"]), list(frame["rain"])
    assert_allclose(bp.curve_fit(by_place, columns, list(y), [0, 0, 0]).popt, expected, rtol=1e-6)


@pytest.mark.slow
def test_infinite_variances_come_with_their_cause():
    with pytest.warns(RuntimeWarning, match="do not determine a, b"):
        found = bp.curve_fit(lambda t, a, b, c: (a + b) * t + c, T, Y)
    assert np.isinf(found.standard_errors).tolist() == [True, True, False]
    with pytest.warns(RuntimeWarning, match="no points are left"):
        popt, pcov = bp.curve_fit(lambda t, a, b: a * t + b, [0, 1], [1, 3])
    assert np.isinf(pcov).all() and np.allclose(popt, [2, 1])


@pytest.mark.slow
def test_a_column_of_rounding_determines_nothing():
    cancelling = lambda t, a, k, c, g: (g * decay(t, a, k, 0) + g * c) / g
    with pytest.warns(RuntimeWarning, match=r"do not determine g\."):
        found = bp.curve_fit(cancelling, T, Y)
    assert_allclose(found.pcov[:3, :3], by_scipy(T, Y)[1], rtol=1e-5)
    with pytest.warns(RuntimeWarning, match=r"do not determine rate\."):
        bp.curve_fit(decay, T, np.full(30, 5.0))
    assert np.isfinite(bp.curve_fit(decay, T, decay(T, 2, 0.7, 0, xp=np)).pcov).all()


@pytest.mark.slow
def test_a_fit_short_of_a_minimum_raises():
    with pytest.raises(RuntimeError, match="Optimal parameters not found"):
        bp.curve_fit(decay, T, Y, maxfev=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ydata": GAPS}, r"ydata\[3\] is nan.*nan_policy='omit'"),
        ({"ydata": Y[:, None]}, r"returned shape \(30,\), but ydata has shape \(30, 1\)"),
        ({"p0": [1j, 1, 1]}, "list of real numbers"),
        ({"bounds": ([0, 0], 9)}, "one for each of"),
        ({"sigma": T}, "sigma must be positive"),
        ({"sigma": -BANDED}, "positive definite"),
        ({"sigma": T[1:]}, "sigma has shape"),
        ({"xdata": T[:2], "ydata": Y[:2]}, "2 points cannot determine 3"),
        ({"p0": [1, -1, 1], "bounds": (0, 9)}, "rate starts at -1"),
        ({"f": lambda t, *p: p[0] * t}, "Pass p0"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        bp.curve_fit(**{"f": decay, "xdata": T, "ydata": Y} | changes)


def test_both_results_are_drawn_alike():
    plt.switch_backend("agg")
    found, model = bp.curve_fit(decay, T, Y), lambda p, t: decay(t, *p)
    errors = bp.uncertainty(
        bp.squared_error(lambda p, row: model(p, row[0]) - row[1]), found.popt, (T, Y)
    )
    value, error = found.predict(0)
    for arguments in [found], [errors, model, T, Y]:
        ax = bp.plot.fitted_curve(*arguments, labels=("$t", "y"))
        band = ax.collections[0].get_paths()[0].vertices
        assert_allclose(
            np.unique(band[band[:, 0] == 0, 1]), [value - 2 * error, value + 2 * error], rtol=1e-5
        )
        residuals = ax.child_axes[0].lines[0].get_ydata().astype(float)
        assert_allclose(residuals, Y - decay(T, *found.popt, xp=np), atol=1e-6)
        plt.close(ax.figure)
