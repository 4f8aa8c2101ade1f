import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxopt_bp.models import AND, NOT, OR, circuit

PAIRS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def xor(a, b):
    return AND(OR(a, b), NOT(AND(a, b)))


def de_morgan(a, b):
    return NOT(OR(NOT(a), NOT(b)))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_truth_tables(count):
    bits = np.array(list(itertools.product([False, True], repeat=count))).T
    assert_allclose(OR(*bits), bits.any(axis=0), atol=0.0067)
    assert_allclose(AND(*bits), bits.all(axis=0), atol=0.0067)


def test_worked_values():
    values = [NOT(0), NOT(1), OR(0.1, 0.1), AND(0.9, 0.9)]
    assert_allclose(values, [0.993307, 0.006693, 0.047426, 0.952574], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (xor, [0.006693, 0.992321, 0.992321, 0.007186]),
        (de_morgan, [0.006693, 0.007153, 0.007153, 0.992779]),
    ],
)
def test_worked_circuits(function, expected):
    assert_allclose(function(*PAIRS.T), expected, atol=1e-6)
    graph, params = circuit(function)
    assert graph.inputs == ("a", "b")
    assert_allclose(graph(params, PAIRS)[:, 0], expected, atol=1e-6)


def test_shared_gates_constants_and_several_outputs():
    def function(a, b):
        shared = AND(a, a, 1)
        return OR(shared, b), NOT(shared), b

    graph, params = circuit(function, ["p", "q"])
    assert len(graph.units) == 3
    assert_allclose(graph(params, PAIRS).T, function(*PAIRS.T))


def test_parity_of_many_bits():
    graph, params = circuit(lambda *bits: functools.reduce(xor, bits), 400)
    bits = np.random.default_rng(0).integers(2, size=(16, 400))
    assert_allclose(graph(params, bits)[:, 0], bits.sum(axis=1) % 2, atol=0.01)


def test_a_circuit_can_be_retrained():
    graph, params = circuit(lambda a, b: AND(a, b))
    loss = lambda params: ((graph(params, PAIRS)[:, 0] - PAIRS.max(axis=1)) ** 2).sum()
    step = lambda _, params: optax.tree.add_scale(params, -5, jax.grad(loss)(params))
    params = jax.lax.fori_loop(0, 500, step, params)
    assert_allclose(graph(params, PAIRS)[:, 0], [0, 1, 1, 1], atol=0.1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a and b, "use OR, AND and NOT"),
        (lambda a: 1, "must return the result"),
        (lambda a: OR(), "at least one input"),
        (lambda *bits: OR(*bits), "pass their number"),
        (lambda a: circuit(lambda b: OR(a, b)), "two different circuits"),
    ],
)
def test_errors(function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        circuit(function)
