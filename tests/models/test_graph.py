import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from jaxopt_bp.models import SigmoidGraph


def unit_by_unit(graph, params, x):
    """For a graph whose units are numbers, each greater than its parents."""
    values = dict(zip(graph.inputs, x.T, strict=True))
    sums = {unit: np.full(len(x), b) for unit, b in zip(graph.units, params["b"], strict=True)}
    edges = sorted(zip(graph.edges, params["w"], strict=True), key=lambda each: each[0][1])
    value = lambda name: values[name] if name in values else expit(sums[name])
    for (parent, unit), w in edges:
        sums[unit] += w * value(parent)
    return np.stack([value(name) for name in graph.outputs], axis=-1)


def random_params(graph, rng):
    return {"w": rng.normal(size=len(graph.edges)), "b": rng.normal(size=len(graph.units))}


def check_against_numpy(graph, rng):
    params, direction = random_params(graph, rng), random_params(graph, rng)
    x = rng.normal(size=(3, len(graph.inputs)))
    total = lambda params: (graph(params, x).sum(), graph(params, x))
    gradient, outputs = jax.jit(jax.grad(total, has_aux=True))(params)
    assert_allclose(outputs, unit_by_unit(graph, params, x))
    ahead, behind = (
        unit_by_unit(graph, {k: params[k] + h * direction[k] for k in params}, x).sum()
        for h in (1e-6, -1e-6)
    )
    slope = sum(np.dot(gradient[k], direction[k]) for k in params)
    assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-7)


def test_gradient_with_a_skip_edge():
    graph = SigmoidGraph(["x"], {"h": ["x"], "o": ["h", "x"]})
    loss = lambda params, graph: (1 - graph(params, 2)[0]) ** 2
    params = {"w": np.array([1.0, 3, 1]), "b": np.array([-2, -3.5])}
    value, gradient = jax.jit(jax.value_and_grad(loss))(params, graph)
    assert_allclose(value, 0.25)
    assert_allclose(gradient["w"], [-0.375, -0.125, -0.5])
    assert_allclose(gradient["b"], [-0.1875, -0.25])


@settings(max_examples=5)
@given(seed=st.integers(0, 100), size=st.sampled_from([200, 30, 4]), fan_in=st.integers(2, 6))
def test_random_graphs(seed, size, fan_in):
    rng = np.random.default_rng(seed)
    units = rng.permutation(range(3, 3 + size)).tolist()
    parents = {unit: rng.permutation(unit)[: rng.integers(fan_in + 1)].tolist() for unit in units}
    check_against_numpy(SigmoidGraph(range(3), parents, [0, *units]), rng)


def test_a_chain_deeper_than_the_recursion_limit():
    graph = SigmoidGraph([0], {unit: [unit - 1] for unit in range(1500, 0, -1)})
    assert (graph.depth, graph.outputs) == (1500, (1500,))
    check_against_numpy(graph, np.random.default_rng(0))


def ladder(width, depth):
    parents = {
        (level + 1, i): [(level, i), (level, (i + 1) % width)]
        for level in range(depth)
        for i in range(width)
    }
    graph = SigmoidGraph([(0, i) for i in range(width)], parents)
    return jax.jit(graph).lower(random_params(graph, np.random.default_rng(0)), np.ones(width))


def test_program_size_and_memory():
    small, wide, deep = ladder(50, 4), ladder(2000, 4), ladder(50, 100)
    lines = [each.as_text().count("\n") for each in (small, wide, deep)]
    assert max(lines) < 1.1 * min(lines)
    # One level as a matrix would take 32 MB.
    assert wide.compile().memory_analysis().temp_size_in_bytes < 100 * 16_000


def test_init_and_batches_in_32_bits(x32):
    graph = SigmoidGraph([0, 1], {2: [0, 1], 3: [], 4: [0, 1, 2, 3]})
    params = jax.device_get(jax.jit(graph.init)(jax.random.key(0)))
    assert len(set(params["w"])) == 6 and np.abs(params["w"][2:]).max() <= 1
    x = np.arange(12).reshape(6, 2)
    outputs = jax.vmap(graph, (None, 0))(params, x.reshape(2, 3, 2))
    assert (outputs.shape, outputs.dtype) == ((2, 3, 1), np.float32)
    assert_allclose(outputs.reshape(6, 1), unit_by_unit(graph, params, x), rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["x"], {"a": ["x", "c"], "b": ["a"], "c": ["b"]}), "cycle: 'a' -> 'b' -> 'c' -> 'a'"),
        ((["x"], {"a": ["a"]}), "cycle: 'a' -> 'a'"),
        (([], {i: [(i - 1) % 2000] for i in range(2000)}), r"cycle: .{,200}\. Remove"),
        ((["x"], {"a": ["z"]}), "'a' has the unknown parent 'z'"),
        ((["x"], {"a": ["x"]}, ["b"]), "output 'b' is unknown"),
        ((["x"], {"x": []}), "both an input and a unit"),
        ((["x"], {"a": ["x", "x"]}), "'x' more than once"),
        ((["x1"], {"a": "x1"}), "list of names"),
        ((["x"], {}), "one or more units"),
    ],
)
def test_bad_graphs(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SigmoidGraph(*arguments)


def test_bad_calls():
    graph = SigmoidGraph(["x", "y"], {"a": ["x", "y"]})
    with pytest.raises(ValueError, match=r"2 input.*\(3,\)"):
        graph({"w": [1, 1], "b": [0]}, [1, 2, 3])
    with pytest.raises(ValueError, match="params must have the shapes"):
        graph({"w": [1], "b": [0]}, [1, 2])
