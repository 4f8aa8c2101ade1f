"""Fully connected networks with a transfer function per layer."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxopt_bp._checks import check_choice, check_count, check_range
from jaxopt_bp.models._inputs import as_floats, as_network_input, check_shapes, map_arrays, shaped

type Transfer = Callable[[jax.Array], jax.Array]
type Layer = dict[str, jax.Array]

_TRANSFERS: dict[str, Transfer] = {
    "linear": jax.nn.identity,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "softplus": jax.nn.softplus,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sin": jnp.sin,
    "softmax": jax.nn.softmax,
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False)
class LayeredNetwork:
    """A multilayer network: each layer maps x to `transfer(x @ w + b)`.

    Its parameters are a list with one `{"w": (inputs, units), "b": (units,)}` per layer.
    `net(params, x)` takes one example, or a batch along any leading axes.

    Args:
        sizes: The number of inputs, then the number of units in each layer.
        transfer: One function or name for the hidden layers, with a linear output layer; or a
            sequence with one for every layer. The names are `"linear"`, `"tanh"`, `"sigmoid"`,
            `"relu"`, `"softplus"`, `"gelu"`, `"silu"`, `"sin"` and `"softmax"`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxopt_bp.models import LayeredNetwork
        >>> net = LayeredNetwork([3, 8, 2], ["tanh", "sigmoid"])
        >>> params = net.init(jax.random.key(0))
        >>> net(params, jnp.ones((5, 3))).shape
        (5, 2)

    References:
        Hagan, Demuth and Beale, Neural Network Design, chapter 11.
    """

    sizes: tuple[int, ...]
    transfers: tuple[Transfer, ...]

    def __init__(
        self, sizes: Sequence[int], transfer: str | Transfer | Sequence[str | Transfer] = "tanh"
    ) -> None:
        if not hasattr(sizes, "__len__") or len(sizes) < 2:
            raise ValueError(
                f"sizes must list the inputs and each layer, such as [3, 8, 1], not {sizes!r}."
            )
        for index, size in enumerate(sizes):
            check_count(f"sizes[{index}]", size, least=1)
        object.__setattr__(self, "sizes", tuple(map(int, sizes)))
        object.__setattr__(self, "transfers", _transfer_per_layer(transfer, len(sizes) - 1))

    def __call__(self, params: Sequence[Layer], x: Any) -> jax.Array:
        """The outputs, with shape `(..., sizes[-1])`, for `x` of shape `(..., sizes[0])`."""
        layers = [map_arrays(as_floats, "params", layer) for layer in params]
        expected = [{"w": shaped(m, n), "b": shaped(n)} for m, n in itertools.pairwise(self.sizes)]
        check_shapes("params", layers, expected)
        x = as_network_input(x, self.sizes[0])
        for layer, transfer in zip(layers, self.transfers, strict=True):
            # A GPU's default float32 product keeps three digits, fewer than a fit reaches.
            x = transfer(jnp.matmul(x, layer["w"], precision="highest") + layer["b"])
        return x

    def init(self, key: jax.Array, dtype: DTypeLike = float) -> list[Layer]:
        """Nguyen-Widrow parameters, which spread the units' active regions over inputs in [-1, 1].

        In a layer of S units with R inputs, each unit's weights point in a random direction and
        have length m = 0.7·h·S^(1/R), and the biases are evenly spaced in ±m. The active
        half-range h is 2 for tanh, 4 for the sigmoid and 1 for other functions. A layer fed by
        sigmoids is adjusted for inputs in [0, 1]. Linear and softmax layers are uniform in ±1.

        Args:
            key: A JAX random key.
            dtype: The parameters' type; JAX's default float unless given.

        References:
            Nguyen and Widrow, Improving the learning speed of 2-layer neural networks by
            choosing initial values of the adaptive weights, 1990.
        """
        return _nguyen_widrow(self, key, jnp.result_type(dtype))

    def init_uniform(
        self, key: jax.Array, scale: float | None = None, dtype: DTypeLike = float
    ) -> list[Layer]:
        """Parameters drawn uniformly from ±`scale`; by default, ±1/√(the layer's inputs)."""
        check_range("scale", scale, 0.0)
        return _uniform(self, key, scale, jnp.result_type(dtype))


def _transfer_per_layer(transfer: Any, num_layers: int) -> tuple[Transfer, ...]:
    if isinstance(transfer, str) or not isinstance(transfer, Sequence):
        return (_resolve(transfer),) * (num_layers - 1) + (jax.nn.identity,)
    if len(transfer) != num_layers:
        raise ValueError(
            f"transfer has {len(transfer)} entries but the network has {num_layers} layer(s); "
            "give one for each layer, the output layer included."
        )
    return tuple(map(_resolve, transfer))


def _resolve(transfer: Any) -> Transfer:
    if not isinstance(transfer, Callable):
        check_choice("transfer", transfer, _TRANSFERS)
        return _TRANSFERS[transfer]
    return transfer


def _noise(draw: Callable, key: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """An (inputs + 1, units) block per layer, from one draw: each draw is slow to compile."""
    shapes = [(inputs + 1, units) for inputs, units in itertools.pairwise(sizes)]
    ends = list(itertools.accumulate(rows * units for rows, units in shapes))
    blocks = jnp.split(draw(key, (ends[-1],)), ends[:-1])
    return [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]


@jax.jit(static_argnames="dtype")
def _uniform(
    net: LayeredNetwork, key: jax.Array, scale: float | None, dtype: DTypeLike
) -> list[Layer]:
    draw = lambda key, shape: jax.random.uniform(key, shape, dtype, -1, 1)
    layers = []
    for block in _noise(draw, key, net.sizes):
        block = (block * ((len(block) - 1) ** -0.5 if scale is None else scale)).astype(dtype)
        layers.append({"w": block[:-1], "b": block[-1]})
    return layers


@jax.jit(static_argnames="dtype")
def _nguyen_widrow(net: LayeredNetwork, key: jax.Array, dtype: DTypeLike) -> list[Layer]:
    normal = _noise(lambda key, shape: jax.random.normal(key, shape, dtype), key, net.sizes)
    layers = []
    for block, transfer, before in zip(normal, net.transfers, (None, *net.transfers), strict=False):
        if transfer in (jax.nn.identity, jax.nn.softmax):
            block = jax.lax.erf(block * 0.5**0.5)  # Turns normal draws into uniform ones in ±1.
            layers.append({"w": block[:-1], "b": block[-1]})
            continue
        half_range = 2 if transfer is jnp.tanh else 4 if transfer is jax.nn.sigmoid else 1
        w, b = _spread_units(block[:-1], half_range)
        if before is jax.nn.sigmoid:
            w, b = 2 * w, b - w.sum(axis=0)
        layers.append({"w": w, "b": b})
    return layers


def _spread_units(directions: jax.Array, half_range: float) -> tuple[jax.Array, jax.Array]:
    inputs, units = directions.shape
    length = 0.7 * half_range * units ** (1 / inputs)
    w = length * directions / jnp.linalg.norm(directions, axis=0)
    spacing = jnp.linspace(-1, 1, units, dtype=w.dtype) if units > 1 else 0
    return w, length * spacing * jnp.sign(w[0])
