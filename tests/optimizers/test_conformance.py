"""One row for each optimizer, run through everything that Optax's users do to optimizers."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxopt_bp as bp
from tests.optimizers.scalar_cases import assert_no_nan, descend, descending, update


class Row(NamedTuple):
    """`make` builds the optimizer from the keyword `options`; `needs` is one keyword it needs."""

    make: Callable
    options: dict = {}  # noqa: RUF012
    needs: str | None = "value_fn"
    static_args: tuple = ()
    descends_on_networks: bool = True

    def build(self):
        return self.make(**self.options)


def chained(search):
    return functools.wraps(search)(lambda **options: descending(search(**options)))


TABLE = {
    "steepest_descent": Row(bp.steepest_descent, {"learning_rate": 0.01}, None),
    "momentum": Row(bp.momentum, {"learning_rate": 0.01}, None),
    "variable_learning_rate": Row(bp.variable_learning_rate, {"learning_rate": 0.01}),
    "quickprop": Row(bp.quickprop, {"learning_rate": 0.002}, "params"),
    "golden_section": Row(chained(bp.scale_by_golden_section)),
    "exact_linesearch": Row(chained(bp.scale_by_exact_linesearch)),
    "conjugate_gradient": Row(bp.conjugate_gradient),
    "scaled_conjugate_gradient": Row(bp.scaled_conjugate_gradient),
    "bfgs": Row(bp.bfgs),
    "newton": Row(bp.newton),
    "newton_cg": Row(bp.newton, {"solver": "cg"}),
    "pure_newton": Row(bp.newton, {"safeguard": False}, descends_on_networks=False),
    "coordinate_descent": Row(bp.coordinate_descent),
    "eigenvector_descent": Row(bp.eigenvector_descent),
    "levenberg_marquardt": Row(bp.levenberg_marquardt),
    "bayesian_regularization": Row(bp.bayesian_regularization),
    "gauss_newton": Row(bp.gauss_newton),
}


@pytest.fixture(params=TABLE)
def row(request):
    return TABLE[request.param]


TIMES = np.linspace(0, 4, 20)
DATA = TIMES, 2 * np.exp(-0.7 * TIMES) + 0.5
START = np.array([1.8, 0.8, 0.4])
STEPS = 3
TRACES = []


def decay_residual(params, example):
    """Takes a, k and c in a vector or in `nested` form."""
    TRACES.append(None)
    a, k, c = flat(params)
    return a * jnp.exp(-k * example[0]) + c - example[1]


def nested(vector, dtype=float):
    a, k, c = jnp.asarray(vector, dtype)
    return {"a": a, "b": k.reshape(1, 1), "c": (c.reshape(1),), "unused": None}


def flat(params):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])


LOSS = bp.squared_error(decay_residual)


def repeat(data, steps=STEPS):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * steps), data)


@functools.cache
def reference(name):
    """The path with parameters in one float64 vector, which the other ways must reproduce."""
    return descend(TABLE[name].build(), LOSS, START, STEPS, repeat(DATA))


@pytest.fixture
def expected(request, row):
    return reference(request.node.callspec.params["row"])


def types(tree):
    return jax.tree.map(jax.typeof, tree)


def test_jitted_donated_update_on_a_nested_tree_traces_once(row, expected):
    params, opt = nested(START), row.build()
    state = opt.init(params)
    first_types, counts = types(state), []
    jitted = jax.jit(opt.update, donate_argnums=1)
    for _ in range(STEPS):
        value, grad = value_and_grad(params, DATA)
        updates, state = jitted(
            grad, state, params, value=value, grad=grad, value_fn=LOSS, data=DATA, unknown=1.0
        )
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
        assert types(state) == first_types
        params = optax.apply_updates(params, updates)
        counts.append(len(TRACES))
    assert len(set(counts)) == 1
    assert_allclose(flat(params), expected.params[-1], rtol=1e-6)
    assert expected.losses[-1] < LOSS(START, DATA)


value_and_grad = jax.jit(jax.value_and_grad(lambda params, data: LOSS(params, data)))


def test_eager_updates_in_a_chain_with_injected_options_compile_once(row, expected, compilations):
    injected = optax.inject_hyperparams(row.make, row.static_args)(**row.options)
    opt = optax.chain(injected, optax.clip_by_global_norm(1e6))
    params, counts = jnp.asarray(START), []
    state = opt.init(params)
    for _ in range(STEPS):
        value, grad = value_and_grad(params, DATA)
        updates, state = opt.update(
            grad, state, params, value=value, grad=grad, value_fn=LOSS, data=DATA
        )
        params += updates
        counts.append(len(compilations))
    assert len(set(counts)) == 1
    assert_allclose(params, expected.params[-1], rtol=1e-6)


def test_vmap_under_apply_if_finite_spares_the_good_fit(row, expected):
    opt = optax.apply_if_finite(row.build(), 100)
    run = lambda targets: descend(opt, LOSS, START, STEPS, repeat((TIMES, targets)))
    path = jax.jit(jax.vmap(run))(np.stack([DATA[1], np.nan * DATA[1]]))
    assert_allclose(path.params[0], expected.params, rtol=1e-6)
    assert (path.params[1] == START).all()
    assert_no_nan(path.states)


def test_float32_in_32_bit_mode_runs_and_lowers_for_tpu(row, expected, x32):
    loss = bp.squared_error(decay_residual)
    run = jax.jit(lambda start, data: descend(row.build(), loss, start, STEPS, repeat(data)))
    arguments = jax.tree.map(jnp.asarray, (START, DATA))
    assert_allclose(run(*arguments).params, expected.params, atol=0.01)
    module = jax.export.export(jax.jit(lambda *a: run(*a).params), platforms=["tpu"])(*arguments)
    assert "f64" not in module.mlir_module() and "callback" not in module.mlir_module()


@pytest.mark.parametrize("dtypes", ["float32 " * 3, "bfloat16 float16 float64"])
def test_types_stay_fixed_under_a_float64_loss(row, dtypes):
    params = [jnp.asarray(x, dtype) for x, dtype in zip(START, dtypes.split(), strict=True)]
    state = row.build().init(params)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))
    step = lambda params, state: update(row.build(), LOSS, params, state, data=DATA)
    assert types(jax.eval_shape(step, params, state)) == types((params, state))


def test_half_precision_lowers_the_loss(row):
    path = descend(row.build(), LOSS, START.astype(jnp.bfloat16), STEPS, repeat(DATA))
    assert path.params.dtype == jnp.bfloat16 and path.losses[-1] < LOSS(START, DATA)


def test_init_takes_an_empty_tree_and_leaves_value_and_grad_unambiguous(row):
    assert_no_nan(row.build().init({}))
    state = row.build().init(jnp.asarray(1.0))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))
    assert (optax.tree.get(state, "value") is None) == (optax.tree.get(state, "grad") is None)
    assert optax.tree.get(state, "accepted", True)


def test_gradients_alone_get_an_error_that_shows_the_call(row):
    opt = row.build()
    if row.needs is None:
        assert (opt.update(START, opt.init(START))[0] < 0).all()
        return
    with pytest.raises(TypeError, match=rf"needs .*{row.needs}.*opt\.update\(grad, state, params"):
        opt.update(START, opt.init(START))


def test_partition_freezes_a_leaf(row):
    labels = {"a": "fit", "b": "frozen", "c": ("fit",), "unused": None}
    opt = optax.partition({"fit": row.build(), "frozen": optax.set_to_zero()}, labels)
    params = nested(START)
    step = lambda p: update(opt, LOSS, p, opt.init(p), data=DATA, full_params=p)[0]
    a, k, c = flat(jax.jit(step)(params))

    held = bp.squared_error(lambda p, example: decay_residual([p[0], START[1], p[1]], example))
    alone = descend(row.build(), held, START[::2], 1, repeat(DATA, 1)).params[0]
    assert k == 0
    assert_allclose([a, c], alone - START[::2], rtol=1e-6)


def test_masked_asks_for_the_full_parameters(row):
    opt = optax.masked(row.build(), {"a": True, "b": False, "c": (True,), "unused": None})
    step = lambda p, **full: update(opt, LOSS, p, opt.init(p), data=DATA, **full)[0]
    params = nested(START)
    updates = jax.eval_shape(step, params, full_params=params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)
    if row.needs == "value_fn":
        with pytest.raises(TypeError, match="full_params=params"):
            jax.eval_shape(step, params)


def test_complex_parameters(row):
    x = np.arange(1.0, 6)
    loss = bp.squared_error(lambda z, x: (z - (2 - 3j)) * x)
    found = descend(row.build(), loss, 1 + 1j, 300, repeat(x, 300)).params
    assert_allclose(found[-1], 2 - 3j, atol=1e-6)
    assert loss(found[0], x) < loss(1 + 1j, x)


@jax.custom_vjp
def reverse_only_exp(x):
    return jnp.exp(x)


reverse_only_exp.defvjp(lambda x: (reverse_only_exp(x),) * 2, lambda y, cotangent: (y * cotangent,))


def test_a_loss_with_only_reverse_mode(row):
    def path_with(exp):
        loss = bp.squared_error(lambda p, e: p[0] * exp(-p[1] * e[0]) + p[2] - e[1])
        return descend(row.build(), loss, START, STEPS, repeat(DATA))

    # The barrier keeps LM from its quick steps, which need forward mode.
    expected = path_with(lambda x: jnp.exp(jax.lax.optimization_barrier(x)))
    path = path_with(reverse_only_exp)
    assert_allclose(path.params, expected.params, rtol=1e-6)


class Decay(eqx.Module):
    weights: jax.Array
    function: Callable

    def __call__(self, time):
        return self.weights[0] * self.function(-self.weights[1] * time) + self.weights[2]


def test_an_equinox_model(row, expected):
    params, rest = eqx.partition(Decay(jnp.asarray(START), jnp.exp), eqx.is_array)
    loss = bp.squared_error(lambda params, e: eqx.combine(params, rest)(e[0]) - e[1])
    path = descend(row.build(), loss, params, STEPS, repeat(DATA))
    assert_allclose(path.params.weights, expected.params, rtol=1e-6)


def test_an_nnx_optimizer(row):
    rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(16, 2))
    model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), jnp.tanh, nnx.Linear(4, 1, rngs=rngs))
    optimizer = nnx.Optimizer(model, row.build(), wrt=nnx.Param)
    graph, _ = nnx.split(model)
    loss = bp.squared_error(lambda params, x: nnx.merge(graph, params)(x) - x[0] * x[1])

    @nnx.jit
    def step(model, optimizer, x):
        value, grad = jax.value_and_grad(loss)(nnx.state(model), x)
        optimizer.update(model, grad, value=value, grad=grad, value_fn=loss, data=x)
        return value

    losses = [step(model, optimizer, x) for _ in range(4)]
    assert losses[-1] < losses[0] if row.descends_on_networks else losses[-1] != losses[0]
