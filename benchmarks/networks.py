"""One tanh network, with the same weights, as each library's users would write it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.tasks import Layers, Task, network

Model = tuple[Callable[[Any, Array], Array], Any]


def _between_tanh(layers: list[Any]) -> list[Any]:
    return [part for layer in layers for part in (layer, jnp.tanh)][:-1]


def _linen(layers: Layers) -> Model:
    from flax import linen

    model = linen.Sequential(_between_tanh([linen.Dense(len(bias)) for _, bias in layers]))
    params = {
        f"layers_{2 * index}": {"kernel": weights, "bias": bias}
        for index, (weights, bias) in enumerate(layers)
    }
    return lambda params, x: model.apply({"params": params}, x), params


def _nnx(layers: Layers) -> Model:
    from flax import nnx

    def linear(weights: Array, bias: Array) -> Any:
        layer = nnx.Linear(*weights.shape, param_dtype=weights.dtype, rngs=nnx.Rngs(0))
        layer.kernel, layer.bias = nnx.Param(weights), nnx.Param(bias)
        return layer

    graph, params = nnx.split(nnx.Sequential(*_between_tanh([linear(*pair) for pair in layers])))
    return lambda params, x: nnx.merge(graph, params)(x), params


def _equinox(layers: Layers) -> Model:
    import equinox as eqx

    (inputs, width), outputs = layers[0][0].shape, len(layers[-1][1])
    model = eqx.nn.MLP(inputs, outputs, width, len(layers) - 1, jnp.tanh, key=jax.random.key(0))
    model = eqx.tree_at(
        lambda model: [array for layer in model.layers for array in (layer.weight, layer.bias)],
        model,
        [array for weights, bias in layers for array in (weights.T, bias)],
    )
    params, static = eqx.partition(model, eqx.is_array)
    return lambda params, x: eqx.combine(params, static)(x), params


LIBRARIES: dict[str, Callable[[Layers], Model]] = {
    "jax": lambda layers: (network, layers),
    "linen": _linen,
    "nnx": _nnx,
    "equinox": _equinox,
}


def rewritten(task: Task, library: str) -> Task:
    """The same fit to data, with its network written in `library`."""
    apply, params = LIBRARIES[library](task.params)
    residual = lambda params, example: apply(params, example[0]) - example[1]
    return task._replace(groups={"fit": residual}, params=params)
