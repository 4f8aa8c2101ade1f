"""Log-linear classifiers over any feature map."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxopt_bp._checks import check_count
from jaxopt_bp._compile import retraced
from jaxopt_bp._trees import PyTree
from jaxopt_bp.models._inputs import (
    Array,
    as_array,
    as_floats,
    check_finite,
    check_shapes,
    map_arrays,
)

# Examples are scored in chunks whose features number about this many, to bound the memory.
_FEATURES_PER_CHUNK = 2**22


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LogLinear:
    """The model P(y | x) ∝ exp(w·Φ(x, y)) over the labels y = 0, ..., `num_labels` - 1.

    `model(weights, x)` gives the scores w·Φ(x, y) of one example, so the model is also a
    `logits_fn` for `cross_entropy`. The other methods take a batch `xs`: an array, or a dict or
    tuple of arrays, with the examples along the first axis.

    Args:
        num_labels: The number of labels.
        features: Φ(x, y), a JAX function of one example and one integer label. It returns an
            array or a pytree of arrays, and the weights take the same shape. By default each label
            has its own copy of x: the score of y is `weights[y]` · x, with no bias.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxopt_bp.models import LogLinear
        >>> model = LogLinear(4, lambda x, y: -jnp.abs(x - y))
        >>> model.predict(2.0, [0.2, 2.6]).tolist()
        [0, 3]
    """

    num_labels: int
    features: Callable[[Any, jax.Array], PyTree] | None = None

    def __post_init__(self) -> None:
        check_count("num_labels", self.num_labels, least=2)
        if self.features is not None and not callable(self.features):
            raise TypeError(f"features must be a function of (x, y), not {self.features!r}.")

    def __call__(self, weights: PyTree, x: PyTree) -> jax.Array:
        """The score of each label for one example."""
        weights, x = as_weights(weights), jax.tree.map(jnp.asarray, map_arrays(as_array, "x", x))
        check_shapes("weights", weights, self._feature_shapes(x))
        features = self.features
        if features is None:
            return jnp.tensordot(weights, x, x.ndim, precision="highest")

        def score(y: jax.Array) -> jax.Array:
            terms = jax.tree.map(lambda w, f: jnp.sum(w * f), weights, as_weights(features(x, y)))
            return jax.tree.reduce(jnp.add, terms)

        return jax.vmap(score)(jnp.arange(self.num_labels))

    def init(self, xs: PyTree) -> PyTree:
        """Zero weights for examples like those in the batch `xs`."""
        shapes = self._feature_shapes(jax.tree.map(lambda leaf: leaf[0], as_examples(xs)))
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def probabilities(self, weights: PyTree, xs: PyTree) -> jax.Array:
        """P(y | x), with a row per example and a column per label."""
        return jax.nn.softmax(_batch_scores(self, as_weights(weights), as_examples(xs)))

    def predict(self, weights: PyTree, xs: PyTree) -> jax.Array:
        """The best label for each example; a tie goes to the lowest."""
        return jnp.argmax(_batch_scores(self, as_weights(weights), as_examples(xs)), axis=-1)

    def log_likelihood(self, weights: PyTree, xs: PyTree, ys: Any) -> jax.Array:
        """Σ ln P(y | x) over the examples."""
        xs = as_examples(xs)
        scores = _batch_scores(self, as_weights(weights), xs)
        return _total_log_probability(scores, as_labels(ys, xs, self.num_labels))

    def _feature_shapes(self, x: PyTree) -> PyTree:
        features = self.features
        if features is not None:
            return jax.eval_shape(lambda x, y: as_weights(features(x, y)), x, np.int64(0))
        if isinstance(x, dict | tuple):
            raise TypeError("Examples that are a dict or tuple need a features= function.")
        return jax.ShapeDtypeStruct((self.num_labels, *x.shape), jnp.result_type(x, float))


@retraced
def _batch_scores(model: LogLinear, weights: PyTree, xs: PyTree) -> jax.Array:
    scores = lambda x: model(weights, x)
    per_example = model.num_labels * sum(leaf.size for leaf in jax.tree.leaves(weights))
    chunk = max(1, _FEATURES_PER_CHUNK // max(1, per_example))
    if model.features is None or chunk >= len(jax.tree.leaves(xs)[0]):
        return jax.vmap(scores)(xs)
    # Without the checkpoint, a gradient would keep every chunk's features.
    return jax.lax.map(jax.checkpoint(scores, prevent_cse=False), xs, batch_size=chunk)


@jax.jit
def _total_log_probability(scores: jax.Array, ys: jax.Array) -> jax.Array:
    return jnp.sum(at_label(jax.nn.log_softmax(scores), ys))


def at_label(values: jax.Array, y: jax.Array) -> jax.Array:
    """`values[..., y]`. A traced label cannot be refused, so one out of range gives NaN."""
    labels, y = jnp.arange(values.shape[-1]), y[..., None]
    unknown = jnp.clip(y.astype(int), 0, len(labels) - 1) != y
    return jnp.sum(values * jnp.where(unknown, jnp.nan, 1), axis=-1, where=unknown | (y == labels))


def as_weights(weights: PyTree) -> PyTree:
    return map_arrays(as_floats, "weights", weights)


def as_examples(xs: PyTree) -> PyTree:
    xs = map_arrays(as_array, "xs", xs)
    leaves = jax.tree.leaves(xs)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(
            "xs must hold one or more examples along the first axis, equally many in each array, "
            f"but has the shapes {jax.tree.map(np.shape, xs)}."
        )
    for leaf in leaves:
        check_finite("xs", leaf)
    return xs


def as_labels(ys: Any, xs: PyTree, num_labels: int) -> Array:
    labels, count = as_array("ys", ys), len(jax.tree.leaves(xs)[0])
    if labels.shape != (count,):
        raise ValueError(
            f"xs has {count} examples, so ys must have shape ({count},), not {labels.shape}."
        )
    if isinstance(labels, Tracer):
        return labels
    labels = np.asarray(labels)
    valid = (labels >= 0) & (labels < num_labels) & (labels % 1 == 0)
    if not valid.all():
        row = valid.argmin()
        raise ValueError(
            f"Labels must be whole numbers from 0 to {num_labels - 1}, but ys[{row}] is "
            f"{labels[row]}. np.unique(ys, return_inverse=True) renumbers them."
        )
    return labels.astype(np.int32)
