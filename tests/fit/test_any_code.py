"""A residual may hold whatever `jax.grad` or `jax.jacfwd` takes."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix
import pytest

import jaxopt_bp as bp
from tests.fit.curve import LOSS as CURVE
from tests.fit.curve import NOISY, START, status

TIMES = np.linspace(0.2, 2, 8)
DECAY = np.exp(-0.7 * TIMES)


def solve(field, start, args, times, **options):
    controller = diffrax.PIDController(rtol=1e-8, atol=1e-8)
    saved = diffrax.SaveAt(ts=times)
    term, solver = diffrax.ODETerm(field), diffrax.Tsit5()
    options |= {"saveat": saved, "stepsize_controller": controller}
    return diffrax.diffeqsolve(term, solver, 0, times[-1], None, start, args, **options).ys


def decay(t, y, k):
    return -k * y


@pytest.mark.slow
@pytest.mark.parametrize(
    "adjoint", ["RecursiveCheckpointAdjoint", "ForwardMode", "DirectAdjoint", "BacksolveAdjoint"]
)
def test_diffrax(adjoint):
    options = {"adjoint": getattr(diffrax, adjoint)(), "max_steps": 64}
    loss = bp.squared_error(lambda k: solve(decay, 1.0, k, TIMES, **options) - DECAY)
    assert loss(0.7) < 1e-12
    result = bp.fit(loss, 1.0)
    assert (status(result), result.params) == ("CONVERGED", pytest.approx(0.7, rel=1e-6))


def steady_state(k, t):
    term, event = (
        diffrax.ODETerm(relax),
        diffrax.Event(diffrax.steady_state_event(1e-9, 1e-9, jnp.abs)),
    )
    options = {"event": event, "adjoint": diffrax.ImplicitAdjoint()}
    target = jnp.exp(-k * t)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0, jnp.inf, 0.5, 0.0, target, **options).ys[0]


def relax(t, y, target):
    return target - y


def by_root(k, t):
    solver = optimistix.Newton(1e-12, 1e-12)
    return optimistix.root_find(lambda y, kt: jnp.exp(kt) * y - 1, solver, 0.5, k * t).value


def by_lineax(k, t):
    matrix = jnp.array([[jnp.exp(k * t), 1], [0, 1]])
    return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), jnp.array([2.0, 1])).value[0]


def by_linear_solve(k, t):
    growth = jnp.exp(k * t)
    return jax.lax.custom_linear_solve(
        lambda y: growth * y, 1.0, lambda _, b: b / growth, symmetric=True
    )


def on_host(function, *inputs, **options):
    return jax.pure_callback(
        function, jax.ShapeDtypeStruct((), inputs[0].dtype), *inputs, **options
    )


def by_callback(tangent, **options):
    exp = jax.custom_jvp(lambda x: on_host(np.exp, x, **options))
    exp.defjvp(lambda x, t: (exp(*x), tangent(exp(*x), *t)))
    return lambda k, t: exp(-k * t)


def by_loop(k, t):
    def add_term(carry):
        total, term, count = carry
        return total + term, -term * k * t / count, count + 1

    return jax.lax.while_loop(lambda c: abs(c[1]) > 1e-14, add_term, (0.0, 1.0, 1.0))[0]


def by_reverse_rule(k, t):
    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(
        lambda x: (jnp.exp(x),) * 2,
        lambda y, g: (on_host(np.multiply, y, g, vmap_method="broadcast_all"),),
    )
    return exp(-k * t)


MODELS = {
    "steady state": steady_state,
    "root": by_root,
    "lineax": by_lineax,
    "custom_linear_solve": by_linear_solve,
    "callback": by_callback(jnp.multiply, vmap_method="sequential"),
    "callback that cannot be mapped": by_callback(jnp.multiply),
    "callback in the tangent": by_callback(
        lambda *xs: on_host(np.multiply, *xs, vmap_method="sequential"), vmap_method="sequential"
    ),
    "callback in the cotangent": by_reverse_rule,
    "checkpoint": jax.checkpoint(lambda k, t: jnp.exp(-k * t)),
    "while_loop": by_loop,
}


def each_row(name):
    return bp.squared_error(lambda k, row: MODELS[name](k, row[0]) - row[1])


@pytest.mark.parametrize("name", MODELS)
def test_each_row_may_call_it(name):
    result = bp.fit(each_row(name), 1.0, (TIMES, DECAY))
    assert (status(result), result.params) == ("CONVERGED", pytest.approx(0.7, rel=1e-6))


@pytest.mark.parametrize("name", [name for name in MODELS if "callback" in name])
@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_callbacks_in_float32_with_rows_that_are_not_kept(name, solver, x32):
    optimizer = bp.levenberg_marquardt(solver=solver, memory_limit=200)
    result = bp.fit(each_row(name), 1.0, (TIMES, DECAY), optimizer)
    assert (status(result), result.params) == ("CONVERGED", pytest.approx(0.7, rel=1e-5))


@pytest.mark.slow
def test_a_solver_that_gives_up_leaves_the_best_parameters_and_advice():
    def populations(rates, **options):
        field = lambda t, y, r: y * jnp.array([r[0] - r[1] * y[1], r[2] * y[0] - r[3]])
        options |= {"adjoint": diffrax.ForwardMode(), "max_steps": 110}
        return solve(field, jnp.ones(2), rates, np.linspace(0.5, 6, 12), **options)

    truth = np.array([1.5, 1, 1, 3])
    counts = populations(truth, throw=False)
    loss = bp.squared_error(lambda rates: populations(rates) - 4 * jnp.nan_to_num(counts, posinf=1))
    with pytest.warns(RuntimeWarning, match="throw=False"):
        result = bp.fit(loss, np.ones(4))
    assert (status(result), result.success) == ("ERROR", False)
    assert "maximum number of solver steps" in result.message
    assert loss(result.params) == pytest.approx(float(result.loss))


def test_every_step_before_an_exception_is_kept():
    def guard(x):
        if x > 20.5:
            raise ArithmeticError("too far")

    def slope(x):
        jax.debug.callback(guard, x)
        return -x

    with pytest.warns(RuntimeWarning, match="ArithmeticError: too far"):
        result = bp.fit(slope, 0.0, None, optax.sgd(1.0))
    assert (result.params, result.num_steps, result.history.loss[20]) == (20, 20, -20)
    assert "too far" in str(result.error)


def test_an_exception_from_the_callback_carries_the_fit():
    with pytest.raises(ZeroDivisionError) as caught:
        bp.fit(CURVE, START, NOISY, callback=lambda now: 1 / (now.step - 3), callback_every=1)
    assert caught.value.result.num_steps == 3
