"""An eager call sees the user's function as it is now, and compiles only what is new."""

import dataclasses
import functools
import gc
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import linen, nnx

import jaxopt_bp as bp
from jaxopt_bp._compile import Mixed, Traced, jit_arrays

K = 1.0
X = np.arange(1.0, 5.0)
DATA = X, 6 * X


def test_arrays_are_traced_and_the_rest_is_static():
    seen = []

    @jit_arrays
    def record(x, setting):
        seen.append(setting)
        return x

    for value, setting in enumerate([1, 1, 1.0, True, "a", "a", jnp.tanh, jnp.tanh]):
        assert record(np.asarray(value), setting) == value
    assert [type(each) for each in seen] == [int, float, bool, str, type(jnp.tanh)]


def test_mixed_keeps_its_structure_around_placeholders():
    mixed = Mixed({"w": jnp.ones(2), "act": jnp.tanh, "n": 3})
    shapes = jax.eval_shape(lambda each: each, mixed)
    assert jax.tree.structure(shapes) == jax.tree.structure(mixed)
    assert (shapes.tree["w"].shape, shapes.tree["n"]) == ((2,), 3)


# Each form gives a function that multiplies by k, and a way to set k.
def by_global(times):
    return times, lambda k: globals().update(K=k)


def by_item(holder, key, read=None):
    read = read or (lambda: holder[key])
    return lambda x: read() * x, lambda k: holder.__setitem__(key, k)


def by_attribute(holder, times):
    return times, lambda k: setattr(holder, "k", k)


def logging_dict():
    settings, log = {"k": 1.0}, []
    return by_item(settings, "k", lambda: log.append(1) or settings["k"])


def second_method():
    class Model:
        k = 1.0

        def factor(self):
            return self.k

        def __call__(self, x):
            return self.factor() * x

    model = Model()
    return by_attribute(model, model)


def partial():
    settings = types.SimpleNamespace(k=1.0)
    return by_attribute(settings, functools.partial(lambda s, x: s.k * x, settings))


def data_frame():
    frame = pd.DataFrame({"k": [1.0]})
    return by_item(frame, "k", lambda: frame["k"].to_numpy()[0])


def array(shape, dtype=float):
    table = np.ones(shape, dtype)
    return lambda x: jnp.max(x * table), table.fill


def nnx_module():
    layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    return lambda x: layer(x[None])[0], lambda k: layer.kernel.__setitem__(..., k)


def custom_rule(with_rule):
    table = np.ones(2)
    return with_rule(lambda x: jnp.mean(x * table)), table.fill


def with_jvp(linear):
    function = jax.custom_jvp(lambda x: linear(x))
    function.defjvp(lambda x, t: (function(*x), linear(*t)))
    return function


def with_vjp(linear):
    function = jax.custom_vjp(lambda x: linear(x))
    function.defvjp(lambda x: (linear(x), None), lambda _, g: (linear(g),))
    return function


class Linen(linen.Module):
    def __call__(self, x):
        return K * x


class Equinox(eqx.Module):
    def __call__(self, x):
        return K * x


FORMS = {
    "global": lambda: by_global(lambda x: K * x),
    "linen": lambda: by_global(functools.partial(Linen().apply, {})),
    "equinox": lambda: by_global(Equinox()),
    "new jit": lambda: by_global(lambda x: jax.jit(lambda y: K * y)(x)),
    "scan": lambda: by_global(lambda x: jax.lax.scan(lambda c, _: (K * c, 0), x, length=1)[0]),
    "gradient": lambda: by_global(jax.grad(lambda x: K * x**2 / 2)),
    "long list": lambda: by_item([1.0] * 500, 499),
    "dict beside a log": logging_dict,
    "second method": second_method,
    "partial": partial,
    "data frame": data_frame,
    "array over a megabyte": lambda: array(2**18),
    "narrowed array": lambda: array(3, np.longlong),
    "scalar array": lambda: array(()),
    "nnx": nnx_module,
    "custom_jvp": lambda: custom_rule(with_jvp),
    "custom_vjp": lambda: custom_rule(with_vjp),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_setting_is_seen(form):
    times, set_k = FORMS[form]()
    loss = bp.squared_error(lambda p, row: times(p * row[0]) - row[1])
    for k in (1.0, 2.0):
        set_k(k)
        assert bp.fit(loss, 1.0, DATA).params == pytest.approx(6 / k)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_float64_array_changed_in_place_is_seen_in_32_bit_mode(shape, x32):
    times, set_k = array(shape)
    loss = bp.squared_error(lambda p, row: times(p * row[0]) - row[1])
    for k in (1.0, 2.0, 3.0):
        set_k(k)
        assert loss(0.5, DATA) == pytest.approx((k / 2 - 6) ** 2 * 30)


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_so_are_data_and_args_changed_in_place(optimizer, transform, x32):
    scale, shift, targets = np.ones(2), np.zeros(2), 6 * X
    loss = bp.squared_error(lambda p, row, shift: scale * p * row[0] + shift * row[0] - row[1])
    run = transform(lambda p: bp.fit(loss, p, (X, targets), optimizer, args=shift).params)
    assert run(jnp.ones(1)) == pytest.approx(6)
    scale[:], shift[:], targets[:] = 2, 1, 9 * X
    assert run(jnp.ones(1)) == pytest.approx(4)


@dataclasses.dataclass
class Settings:
    k: float


def one_update(optimizer, loss, settings):
    start = jnp.array(1.0)
    value, grad = jax.value_and_grad(loss)(start, DATA, settings)
    keywords = {"value": value, "grad": grad, "value_fn": loss, "data": DATA, "args": settings}
    return start + optimizer.update(grad, optimizer.init(start), start, **keywords)[0]


LINE = bp.squared_error(lambda p, row, settings: settings.k * p * row[0] - row[1])
PLAIN = lambda p, data, args: jnp.sum((args.k * p * data[0] - data[1]) ** 2)
CALLS = {
    "objective": lambda s: 6 / (6 - jnp.sqrt(LINE(1.0, DATA, s) / 30)),
    "plain fit": lambda s: bp.fit(PLAIN, 1.0, DATA, args=s).params,
    "batches": lambda s: bp.fit(PLAIN, 1.0, DATA, optax.sgd(0.005), args=s, batch_size=2).params,
    "vmap": lambda s: jax.vmap(lambda p: bp.fit(LINE, p, DATA, args=s).params)(jnp.ones(1))[0],
    "update": lambda s: one_update(bp.gauss_newton(), LINE, s),
    "plain update": lambda s: one_update(bp.newton(), PLAIN, s),
    "compare": lambda s: bp.compare(LINE, 1.0, DATA, {"LM": None}, args=s)["LM"].params,
}


@pytest.mark.parametrize("call", CALLS)
def test_every_eager_call_sees_a_changed_object_in_args(call):
    settings = Settings(1.0)
    for settings.k in (1.0, 2.0):
        assert CALLS[call](settings) == pytest.approx(6 / settings.k, rel=1e-5)


def test_schedules_and_validation_functions_are_seen():
    settings = Settings(0.1)
    schedule, measure = lambda _: settings.k, lambda p: settings.k + 0 * p
    theirs, ours, one = optax.sgd(schedule), bp.steepest_descent(schedule), jnp.ones(())
    for settings.k in (0.1, 0.2):
        result = bp.fit(lambda p: p, 0.0, None, theirs, validation=measure, max_steps=1)
        assert (result.state.params, result.state.best_score) == (-settings.k, settings.k)
        assert ours.update(one, ours.init(one))[0] == -settings.k


@pytest.mark.parametrize("with_rule", ["jvp", "vjp"])
def test_a_setting_that_only_a_custom_rule_reads_is_seen(with_rule):
    settings = Settings(1.0)
    rounded = getattr(jax, f"custom_{with_rule}")(lambda x: jnp.round(x))
    if with_rule == "jvp":
        rounded.defjvp(lambda x, t: (rounded(*x), settings.k * t[0]))
    else:
        rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (settings.k * g,))
    loss = bp.squared_error(lambda p: rounded(p))
    for settings.k in (1.0, 2.0):
        assert jax.grad(loss)(3.2) == 6 * settings.k


def cell(scale, optimizer, calls):
    """What a notebook does each time that it runs a cell."""
    table = scale * np.ones(3)

    def residual(p, row, activation):
        calls.append(1)
        jax.debug.callback(lambda: None)
        return activation(p * jnp.mean(table * row[0])) - row[1]

    options = {"args": lambda x: jax.nn.relu(x), "max_steps": 300}
    return bp.fit(bp.squared_error(residual), 1.0, DATA, optimizer(), **options).params


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: None,
        lambda: optax.adam(optax.linear_schedule(0.5, 0, 300)),
        lambda: optax.lbfgs(),
        lambda: optax.chain(bp.levenberg_marquardt(), optax.clip(10.0)),
        lambda: bp.conjugate_gradient(linesearch=optax.scale_by_zoom_linesearch(20)),
    ],
)
def test_new_lambdas_and_arrays_are_traced_once_and_compile_nothing(optimizer, compilations):
    calls = []
    assert cell(1.0, optimizer, calls) == pytest.approx(6, rel=1e-4)
    compilations.clear()
    assert cell(2.0, optimizer, calls) == pytest.approx(3, rel=1e-4)
    assert (len(calls), compilations) == (2, [])


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize(("solver", "program"), [("auto", "quick_run"), ("dense", "run_segment")])
def test_a_fit_is_one_program_however_it_is_continued(solver, program, is_committed, compilations):
    x = np.linspace(0, 1, 37 + is_committed)
    data = jax.device_put((x, 2 * np.exp(-x)), jax.devices()[0] if is_committed else None)
    loss = bp.squared_error(lambda p, row: p[0] * jnp.exp(-p[1] * row[0]) - row[1])
    compilations.clear()
    problem = loss, np.array([1.0, 2]), data, bp.levenberg_marquardt(solver=solver)
    result = bp.fit(*problem, state=bp.fit(*problem, max_steps=2).state)
    assert "CONVERGED" in repr(result) and compilations == [f"jit({program})"]
    np.testing.assert_allclose(result.params, [2, 1])


def test_a_method_built_anew_is_the_same_object_and_so_is_not_traced_again():
    for make in bp.bfgs, bp.conjugate_gradient, bp.scale_by_conjugate_gradient, bp.newton:
        assert make() is make()


def test_a_trace_keeps_no_argument_alive():
    data = np.ones(3)
    traced, reference = Traced(jnp.sum, data), weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None
    assert traced(np.arange(3.0)) == 3


def test_data_that_a_compiled_function_has_captured_is_still_read_afresh(x32):
    targets = 6 * X
    held = jax.jit(lambda p: p * targets)
    held(1.0)
    targets[:] = 3 * X
    loss = bp.squared_error(lambda p, row: p * row[0] - row[1])
    assert bp.fit(loss, 1.0, (X, targets)).params == pytest.approx(3)
