"""The contract of `curvature`, kept by every form against NumPy's dense answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_bp as bp
from jaxopt_bp import curvature
from jaxopt_bp.curvature import hardware, hessian
from tests.curvature.dense import by_row, flat, linearise, misfit, network, rows

pytestmark = pytest.mark.usefixtures("small_is_structured")

PARAMS = {"net": network((3, 7, 6, 1)), "extra": jnp.array([0.3, -0.2, 0.5])}
FORMS = {
    "dense": ("dense", 90),
    "primal": ("cholesky", 120),
    "dual": ("cholesky", 30),
    "cg": ("cg", 90),
}


def residual(params, x):
    return misfit(params["net"], x) + jnp.sin(params["extra"] @ x)


LOSS = bp.squared_error(residual)


def factor_of(solver, data, precise, shift, free):
    """The linear model, its system and a factor, for a shift and a mask shaped like `PARAMS`."""
    problem = curvature.bind(LOSS, PARAMS, data)
    model = curvature.linearize(
        problem, curvature.make_plan(problem, hardware.find_hardware("cpu"), solver)
    )
    state = curvature.initial_solver_state(float)._replace(precise=jnp.array(precise))
    system = curvature.form_system(model, state)
    return model, system, system.factor(model.from_step(shift), model.from_step(free) > 0, precise)


def by_input(rng, draw):
    """Numbers that every form supports: one for the weights that leave each input of a layer."""
    layers = [
        (np.tile(draw(len(w))[:, None], len(b)), np.full(len(b), draw(1))) for w, b in PARAMS["net"]
    ]
    return {"net": layers, "extra": draw(3)}


@pytest.mark.parametrize("precise", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_shift_for_each_coordinate_and_a_mask(form, precise):
    (solver, count), rng = FORMS[form], np.random.default_rng(0)
    data, shift = rows(count, 3), by_input(rng, lambda size: 10 ** rng.uniform(-2, 1, size))
    free = by_input(rng, lambda size: 1.0 * (rng.uniform(size=size) < 0.7))
    if form != "dual":
        shift, free = jax.tree.map(
            lambda x: rng.permutation(x.ravel()).reshape(x.shape), (shift, free)
        )
    linear = jax.tree.map(lambda x: rng.normal(size=x.shape), PARAMS)

    @jax.jit
    def answers():
        model, system, factor = factor_of(solver, data, precise, shift, free)
        assert model.plan.form == form
        step = factor.solve(model.residuals, model.from_step(linear))
        vectors = step, system.diagonal, factor.inverse_diagonal()
        return [model.to_step(each) for each in vectors], factor.log_determinant()

    (step, diagonal, inverse), log_determinant = answers()
    residuals, jacobian = linearise(by_row(residual, data), PARAMS)
    kept, shifts = flat(free) > 0, flat(shift)
    matrix = (jacobian.T @ jacobian + np.diag(shifts))[np.ix_(kept, kept)]
    expected = -np.linalg.solve(matrix, (jacobian.T @ residuals + flat(linear))[kept])
    np.testing.assert_allclose(flat(step)[kept], expected, atol=1e-8)
    assert not flat(step)[~kept].any() and not flat(inverse)[~kept].any()
    np.testing.assert_allclose(flat(diagonal), np.sum(jacobian**2, 0), rtol=1e-9)
    variances = np.diag(np.linalg.inv(matrix))
    if form == "cg":
        assert np.isnan(log_determinant)
        assert flat(inverse) @ shifts == pytest.approx(variances @ shifts[kept], rel=0.1)
        return
    assert log_determinant == pytest.approx(
        np.linalg.slogdet(matrix)[1] - np.log(shifts[kept]).sum()
    )
    assert flat(inverse).sum() == pytest.approx(variances.sum())
    # The dual form averages over a layer's outputs.
    exact = slice(kept[:3].sum() if form == "dual" else None)
    np.testing.assert_allclose(flat(inverse)[kept][exact], variances[exact])


@pytest.mark.parametrize("varied", ["shift", "mask"])
def test_the_dual_form_fails_on_what_it_does_not_support(varied):
    ones = jax.tree.map(np.ones_like, PARAMS)
    uneven = jax.tree.map(np.ones_like, PARAMS)
    uneven["net"][1][0][2, 3] = 0.5 if varied == "shift" else 0

    @jax.jit
    def failures():
        inputs = (uneven, ones) if varied == "shift" else (ones, uneven)
        _, system, factor = factor_of("cholesky", rows(30, 3), False, *inputs)
        return factor.pivots.failed, system.factor(system.supported(factor.shift)).pivots.failed

    assert failures() == (True, False)


def test_a_plan_is_a_value_made_from_shapes_and_hardware():
    def plan(count, profile, seed=0):
        return curvature.make_plan(curvature.bind(LOSS, PARAMS, rows(count, 3, seed)), profile)

    plans = [
        plan(10**5, hardware.find_hardware("cpu")),
        plan(10**5, hardware.find_hardware("cpu"), 1),
        plan(10**5, hardware.find_hardware("gpu")),
    ]
    assert len(set(plans)) == 2 and plans[0] == plans[1]
    assert [each.terms[0].keep_rows for each in plans] == [False, False, True]


@pytest.mark.parametrize("solver", ["dense", "cholesky", "qr", "cg"])
def test_columns_whose_squares_leave_float32(solver, x32):
    units, matrix = np.array([1e-25, 1, 1e25]), np.random.default_rng(0).normal(size=(20, 3))
    loss = bp.squared_error(lambda w, row: row[0] @ w - row[1])
    data = np.float32(matrix * units), np.float32(matrix @ [1, 2, 3])
    optimizer, start = bp.gauss_newton(solver=solver), jnp.zeros(3)
    step, _ = optimizer.update(None, optimizer.init(start), start, value_fn=loss, data=data)
    np.testing.assert_allclose(step * units, [1, 2, 3], rtol=1e-5)


def test_the_hessian_of_a_quadratic_in_calendar_years_keeps_its_digits_in_float32(x32):
    design = np.vander(np.arange(1990.0, 2025), 3)
    targets = np.random.default_rng(0).normal(size=35)

    @jax.jit
    def solve(design, point):
        gradient, product = hessian.derivatives(
            lambda w: jnp.sum((design @ w - targets) ** 2), point
        )
        return hessian.dense_hessian(product, point, 1).descend(gradient)

    expected = np.linalg.lstsq(design, targets)[0]
    np.testing.assert_allclose(solve(design, jnp.zeros(3)), expected, rtol=0.05)
