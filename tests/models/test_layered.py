import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxopt_bp.models import LayeredNetwork

KEY = jax.random.key(0)
NET = LayeredNetwork([1, 2, 1], ["sigmoid", "sigmoid"])
INPUTS = np.linspace(-2, 2, 41)[:, None]
# Positions in (w1_11, w1_21, b1_1, b1_2, w2_11, w2_12, b2).
TRUE = np.array([10.0, 10, -5, 5, 1, 1, -1])
WEIGHTS, WEIGHT_AND_BIAS, BIASES = np.array([[0, 4], [0, 2], [2, 3]])


def unpack(v):
    return [{"w": v[None, :2], "b": v[2:4]}, {"w": v[4:6, None], "b": v[6:]}]


@jax.jit
@jax.value_and_grad
def surface(point, free):
    params = unpack(jnp.asarray(TRUE).at[free].set(point))
    return jnp.sum((NET(unpack(TRUE), INPUTS) - NET(params, INPUTS)) ** 2)


def test_targets_of_the_1_2_1_problem():
    assert_allclose(NET(unpack(TRUE), [[-2], [0], [2]])[:, 0], [0.268941, 0.5, 0.731059], atol=1e-6)


@pytest.mark.parametrize(
    ("free", "point", "error", "gradient"),
    [
        (WEIGHTS, (10, 1), 0, (0, 0)),
        (WEIGHTS, (-3, -3), 1.091068, (-0.266956, -0.112401)),
        (WEIGHTS, (0.882828, 38.618724), 0.093422, None),
        (WEIGHT_AND_BIAS, (10, -5), 0, (0, 0)),
        (WEIGHT_AND_BIAS, (0, 0), 0.468800, None),
        (WEIGHT_AND_BIAS, (0, -25), 0.781182, (0, 0)),
        (BIASES, (-5, 5), 0, (0, 0)),
        (BIASES, (5, -5), 0, (0, 0)),
        (BIASES, (0, 0), 0.227598, (0, 0)),
    ],
)
def test_error_surfaces(free, point, error, gradient):
    value, slope = surface(np.array(point, float), free)
    assert_allclose(value, error, atol=1e-6)
    if gradient is not None:
        assert np.linalg.norm(slope - np.array(gradient)) < (1e-6 if any(gradient) else 1e-7)


def test_local_minimum_and_saddle():
    found = optimize.root(lambda point: surface(point, WEIGHTS)[1], [0.88, 38.6], tol=1e-13).x
    assert_allclose(found, [0.882828, 38.618724], atol=1e-5)

    def curvatures(point, free):
        return np.linalg.eigvalsh(optimize.approx_fprime(point, lambda p: surface(p, free)[1]))

    assert (curvatures(found, WEIGHTS) > 0).all()
    assert np.prod(curvatures(np.zeros(2), BIASES)) < 0


def test_jacobian_with_a_custom_transfer_function():
    net = LayeredNetwork([1, 1, 1], [jnp.square, "linear"])

    def errors(v):
        params = [{"w": v[None, :1], "b": v[1:2]}, {"w": v[None, 2:3], "b": v[3:]}]
        return jnp.array([1, 2]) - net(params, [[1], [2]])[:, 0]

    v = np.array([1.0, 0, 2, 1])
    assert_allclose(jax.jit(errors)(v), [-2, -7])
    assert_allclose(jax.jit(jax.jacrev(errors))(v), [[-4, -4, -1, -1], [-16, -8, -4, -1]])


def test_examples_batches_and_tables_agree_with_numpy():
    net = LayeredNetwork([2, 3, 1])
    params = first, last = jax.device_get(net.init_uniform(KEY))
    x = np.array([[1, 0], [2, 1], [-3, 1]])
    expected = np.tanh(x @ first["w"] + first["b"]) @ last["w"] + last["b"]
    for batch in (x, x.tolist(), pd.DataFrame({"a": x[:, 0], "b": x[:, 1] == 1})):
        assert_allclose(net(params, batch), expected)
    assert_allclose(jax.jit(lambda net, a, b: net(params, [a, b]))(net, 2, 1), expected[1])
    assert NET(unpack(TRUE), 0).shape == (1,)


def test_nguyen_widrow():
    net = LayeredNetwork([3, 8, 5, 1, 4, 500], ["tanh", "sigmoid", "tanh", "sigmoid", "linear"])
    layers = jax.device_get(net.init(KEY))
    # The third layer sees [0, 1]; this is the same layer on inputs in [-1, 1].
    layers[2] = {"w": layers[2]["w"] / 2, "b": layers[2]["b"] + layers[2]["w"].sum(axis=0) / 2}
    for layer, half_range in zip(layers, [2, 4, 2, 4], strict=False):
        inputs, units = layer["w"].shape
        length = half_range * 0.7 * units ** (1 / inputs)
        assert_allclose(np.linalg.norm(layer["w"], axis=0), length)
        biases = length * np.linspace(-1, 1, units) * np.sign(layer["w"][0]) * (units > 1)
        assert_allclose(layer["b"], biases, atol=1e-12)
    assert np.linalg.matrix_rank(layers[0]["w"]) == 3
    for values in layers[-1].values():
        assert stats.kstest(values.ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(("scale", "bound"), [(None, 0.1), (2, 2)])
def test_uniform_initialisation(scale, bound):
    [layer] = LayeredNetwork([100, 20]).init_uniform(KEY, scale, jnp.float32)
    assert layer["w"].dtype == layer["b"].dtype == jnp.float32
    assert stats.kstest(np.ravel(layer["w"]), stats.uniform(-bound, 2 * bound).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LayeredNetwork([3]), "inputs and each layer"),
        (lambda: LayeredNetwork([3, 0, 1]), r"sizes\[1\] must be at least 1"),
        (lambda: LayeredNetwork([3, 2, 1], "tansig"), "'tansig' is unknown.*'tanh'"),
        (lambda: LayeredNetwork([3, 2, 1], ["tanh"]), "1 entries.*2 layer"),
        (lambda: NET(unpack(TRUE), np.zeros(41)), r"1 input.*\(41,\).*reshape"),
        (lambda: NET(unpack(TRUE)[:1], 0.0), "params must have the shapes"),
        (lambda: NET(unpack(TRUE), ["a"]), "must hold numbers"),
        (lambda: NET(unpack(TRUE), [[1], [2, 3]]), "rectangular"),
        (lambda: NET.init_uniform(KEY, 0), "scale must lie"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
