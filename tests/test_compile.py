"""The hidden `jit` compiles once, and never uses a value that has since changed."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxopt_bp._compile import Mixed, interned, jit_arrays

GLOBAL_FACTOR = 2.0


@jit_arrays
def apply(function, x=np.float64(1.0)):  # noqa: B008
    return function(x)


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


def test_a_new_global_is_seen_through_helpers_and_transformations(monkeypatch):
    helper = lambda x: GLOBAL_FACTOR * x
    functions = [lambda x: helper(x), functools.partial(helper), jax.grad(helper)]
    assert [apply(each) for each in functions] == [2, 2, 2]
    monkeypatch.setitem(globals(), "GLOBAL_FACTOR", 3.0)
    assert [apply(each) for each in functions] == [3, 3, 3]


def test_a_reassigned_variable_is_seen():
    function = lambda x: factor * x
    for factor in (2.0, jnp.array(3.0), jnp.array(4.0), 2.0):
        assert apply(function) == factor


def test_settings_changed_in_place_are_seen():
    table, settings, array = {"k": [1.0]}, types.SimpleNamespace(k=1.0), np.ones(2)
    function = lambda x: x * table["k"][0] * settings.k * array[1]
    assert apply(function) == 1
    table["k"][0] = 2.0
    assert apply(function) == 2
    settings.k = 3.0
    assert apply(function) == 6
    array[1] = 5.0
    assert apply(function) == 30


def test_attributes_of_a_callable_object_are_seen():
    class Model:
        def __call__(self, x):
            return self.k * x

    model = Model()
    for model.k in (2.0, 3.0):
        assert apply(model) == apply(model.__call__) == model.k


@pytest.mark.parametrize("kind", ["variable", "item", "log"])
def test_a_counter_of_traces_does_not_cause_them(kind):
    count, items, log = 0, {"count": 0}, []

    def variable(x):
        nonlocal count
        count += 1

    def item(x):
        items["count"] += 1

    function = {"variable": variable, "item": item, "log": lambda x: log.append(1)}[kind]
    for _ in range(3):
        apply(function)
    assert count + items["count"] + len(log) == 1


def test_optimizers_built_alike_are_one():
    build = lambda rate, b1=0.9: interned(optax.adam(optax.linear_schedule(rate, 0, 9), b1))
    assert build(0.1) is build(0.1)
    assert build(0.1) is not build(0.2)
    assert build(0.1) is not build(0.1, 0.8)
    assert interned(optax.sgd(0.1)) is not interned(optax.scale(0.1))
