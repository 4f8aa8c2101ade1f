"""Default fits of ordinary curves, in the units that their data come in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_bp as bp
from benchmarks import curves
from tests.curvature.dense import forward, network, rows
from tests.fit.curve import assert_same, status

BOTH = pytest.mark.parametrize("make", [bp.levenberg_marquardt, bp.gauss_newton])
GROWTH = bp.squared_error(lambda p, row: p[0] * jnp.exp(p[1] * row[0]) - row[1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", ["line", "two decays", "gaussian", "logistic", "arrhenius", "pedestal"]
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**31))
def test_random_curves_in_random_units_are_solved_and_no_success_is_false(name, dtype, seed):
    curve = curves.draw(name, seed)
    found, result = curves.fit(curve, dtype)
    assert not (result.success and curve.can_be_improved(found))
    if curve.is_solved_by(curves.curve_fit(curve)):
        assert result.success and curve.is_solved_by(found)


@BOTH
@given(powers=st.tuples(*[st.integers(-40, 40)] * 2))
def test_the_path_is_the_same_in_any_units(make, powers):
    curve = curves.draw("gaussian", 0, decades=0)
    natural, result = curves.fit(curve, "float64", make())
    other = curve._replace(x_unit=2.0 ** powers[0], y_unit=2.0 ** powers[1])
    found, scaled = curves.fit(other, "float64", make())
    assert_same(found, natural, rtol=1e-12)
    assert_same(scaled.history.loss / other.y_unit**2, result.history.loss, rtol=1e-9)


@BOTH
def test_a_line_over_millions(make, x32):
    x, loss = np.linspace(1e6, 5e6, 30), curves.LOSSES["line"]
    result = bp.fit(loss, jnp.zeros(2), (x, 50 + 1e-5 * x), make())
    assert status(result) == "CONVERGED"
    assert_same(result.params, np.array([50, 1e-5]), rtol=1e-5)


@BOTH
def test_a_population_of_billions(make, x32):
    t = np.arange(35.0)
    result = bp.fit(GROWTH, jnp.array([1e9, 0.01]), (t, 5e9 * np.exp(0.013 * t)), make())
    assert status(result) == "CONVERGED"
    assert_same(result.params, np.array([5e9, 0.013]), rtol=1e-5)


@BOTH
@pytest.mark.parametrize(("dtype", "decades"), [("float32", 16), ("float64", 26)])
def test_a_decay_of_any_size(make, dtype, decades):
    t = np.linspace(0, 4, 20)
    with jax.enable_x64(dtype == "float64"):
        for unit in 10.0 ** np.arange(-decades, decades + 1, 2):
            result = bp.fit(GROWTH, jnp.array([unit, -1]), (t, 2 * unit * np.exp(-0.7 * t)), make())
            assert status(result) == "CONVERGED"
            assert_same(result.params, np.array([2 * unit, -0.7]), rtol=1e-5)


def test_an_impedance_in_ohms_and_farads(x32):
    def impedance(p, omega):
        return p[0] + p[1] / (1 + 1j * omega * p[1] * p[3]) + p[2] / (1 + 1j * omega * p[2] * p[4])

    rng, truth = np.random.default_rng(0), np.array([1000, 3000, 2000, 9.4e-6, 9.4e-8])
    omega = 2 * np.pi * np.logspace(-1, 5, 50)
    data = omega, impedance(truth, omega) + 10 * (rng.normal(size=(50, 2)) @ [1, 1j])
    loss = bp.squared_error(lambda p, row: impedance(p, row[0]) - row[1])
    for start in truth * 2 ** rng.uniform(-1, 1, (20, 5)):
        result = bp.fit(loss, start, data)
        assert result.success
        assert_same(result.params, truth, rtol=0.02)


@BOTH
def test_a_quadratic_in_calendar_years(make, x32):
    x = np.arange(1990.0, 2025)
    y = 0.05 * (x - 2000) ** 2 + 100 + 0.5 * np.sin(x)
    loss = bp.squared_error(lambda p, row: p[0] + p[1] * row[0] + p[2] * row[0] ** 2 - row[1])
    result = bp.fit(loss, jnp.zeros(3), (x, y), make())
    assert result.success and result.loss < 1.05 * np.polyfit(x, y, 2, full=True)[1][0]


def test_a_coefficient_in_odd_units_beside_a_network():
    def path(unit):
        residual = lambda p, x: forward(p["net"], x) * (p["k"] / unit) - jnp.sin(2 * x[0])
        start = {"net": network((2, 6, 1)), "k": jnp.array(unit)}
        return bp.fit(bp.squared_error(residual), start, rows(60, 2), max_steps=10).history.loss

    assert_same(path(2.0**-40), path(1.0), rtol=1e-6)


def test_a_network_takes_on_the_units_of_its_targets(x32):
    x = rows(200, 1)
    loss = bp.squared_error(lambda p, row: forward(p, row[0]) - row[1], reduction="mean")
    for unit in (1e-12, 1e-6, 1, 1e6, 1e12):
        start, data = network((1, 12, 1), dtype="float32"), (x, unit * (2 + np.sin(4 * x)))
        assert bp.fit(loss, start, data, max_steps=60).loss < (1e-4 * unit) ** 2
