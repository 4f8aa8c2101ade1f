"""Training rules for log-linear models: batch and online gradient ascent, and the perceptron."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._checks import check_count, check_range
from jaxopt_bp._compile import retraced
from jaxopt_bp._trees import PyTree
from jaxopt_bp.models.log_linear import LogLinear, as_examples, as_labels, as_weights, at_label

# From one example's scores and label: the quantity to climb, and a number to total over the pass.
type Rule = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class Ascent(NamedTuple):
    """The result of gradient ascent.

    Attributes:
        weights: The weights after the last update.
        log_likelihoods: For each pass, Σ ln P(y | x), each example taken just before its update.
    """

    weights: PyTree
    log_likelihoods: jax.Array


class Perceptron(NamedTuple):
    """The result of the perceptron rule.

    Attributes:
        weights: The weights after the last update.
        mistakes: The number of wrong guesses in each pass. It ends in 0 once the data is separated.
    """

    weights: PyTree
    mistakes: jax.Array


def batch_ascent(
    model: LogLinear,
    xs: PyTree,
    ys: Any,
    learning_rate: optax.ScalarOrSchedule,
    *,
    passes: int = 100,
    weights: PyTree = None,
) -> Ascent:
    """Maximises the log-likelihood with one update per pass: w ← w + α_t·Σ_i ∇ ln P(y_i | x_i).

    Args:
        model: The log-linear model.
        xs: The examples, along the first axis.
        ys: Their integer labels.
        learning_rate: α, or a function of the number of updates made so far in this call. It
            applies to the sum over the examples, so more data needs a smaller rate.
        passes: The number of passes through the data.
        weights: Where to start; zero by default.

    Examples:
        >>> from jaxopt_bp.models import LogLinear, batch_ascent
        >>> model, xs = LogLinear(3), [[1, 0], [0, 1], [1, 1]]
        >>> model.predict(batch_ascent(model, xs, [0, 1, 2], 0.3).weights, xs).tolist()
        [0, 1, 2]
    """
    return Ascent(*_batch_passes(*_checked(model, xs, ys, learning_rate, passes, weights)))


def online_ascent(
    model: LogLinear,
    xs: PyTree,
    ys: Any,
    learning_rate: optax.ScalarOrSchedule,
    *,
    passes: int = 100,
    weights: PyTree = None,
) -> Ascent:
    """Maximises the log-likelihood one example at a time: w ← w + α_t·∇ ln P(y_t | x_t).

    The examples are taken in the order given, so shuffle data that is sorted by label. The
    arguments are those of `batch_ascent`; here every example counts as an update.

    Examples:
        >>> from jaxopt_bp.models import LogLinear, online_ascent
        >>> model, xs = LogLinear(3), [[1, 0], [0, 1], [1, 1]]
        >>> result = online_ascent(model, xs, [0, 1, 2], lambda t: 1 / (1 + t / 30))
        >>> model.predict(result.weights, xs).tolist()
        [0, 1, 2]
    """
    arguments = _checked(model, xs, ys, learning_rate, passes, weights)
    return Ascent(*_online_passes(_log_probability, *arguments))


def perceptron(
    model: LogLinear,
    xs: PyTree,
    ys: Any,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    passes: int = 100,
    weights: PyTree = None,
) -> Perceptron:
    """Corrects each wrong guess y*: w ← w + α_t·(Φ(x_t, y_t) - Φ(x_t, y*)).

    The guess is the label with the best score, the lowest in a tie. Once a pass makes no mistake
    the remaining ones are skipped; on data that cannot be separated the weights never settle.
    The arguments are those of `online_ascent`.

    Examples:
        >>> from jaxopt_bp.models import LogLinear, perceptron
        >>> result = perceptron(LogLinear(3), [[1, 0], [0, 1], [1, 1]], [0, 1, 2], passes=4)
        >>> result.mistakes.tolist()
        [2, 3, 1, 0]

    References:
        Collins, Discriminative training methods for hidden Markov models, 2002.
    """
    arguments = _checked(model, xs, ys, learning_rate, passes, weights)
    return Perceptron(*_online_passes(_lead_over_guess, *arguments))


def _checked(model: LogLinear, xs: PyTree, ys: Any, rate: Any, passes: int, weights: Any) -> tuple:
    if not isinstance(model, LogLinear):
        raise TypeError(f"model must be a LogLinear(num_labels, features), not {model!r}.")
    check_count("passes", passes, least=1)
    check_range("learning_rate", rate, 0.0)
    if not callable(rate) and np.shape(rate) != ():
        raise ValueError("learning_rate must be one number, or a function of the update count.")
    # As an array the rate is traced, so trying another does not compile again.
    rate = rate if callable(rate) else as_weights(rate)
    xs = as_examples(xs)
    return model, xs, as_labels(ys, xs, model.num_labels), rate, int(passes), as_weights(weights)


def _climb(weights: PyTree, gradient: PyTree, rate: Any, count: jax.Array) -> PyTree:
    step_size = rate(count) if callable(rate) else rate
    return jax.tree.map(lambda w, g: w + jnp.asarray(step_size, w.dtype) * g, weights, gradient)


@retraced
def _batch_passes(
    model: LogLinear, xs: PyTree, ys: jax.Array, rate: Any, passes: int, weights: PyTree
) -> tuple[PyTree, jax.Array]:
    def one_pass(weights: PyTree, count: jax.Array) -> tuple[PyTree, jax.Array]:
        value, gradient = jax.value_and_grad(model.log_likelihood)(weights, xs, ys)
        return _climb(weights, gradient, rate, count), value

    start = model.init(xs) if weights is None else weights
    return jax.lax.scan(one_pass, start, jnp.arange(passes))


def _log_probability(scores: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    value = at_label(jax.nn.log_softmax(scores), y)
    return value, value


def _lead_over_guess(scores: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    guess = jnp.argmax(scores)
    return at_label(scores, y) - at_label(scores, guess), (guess != y).astype(jnp.int32)


@retraced
def _online_passes(
    rule: Rule, model: LogLinear, xs: PyTree, ys: jax.Array, rate: Any, passes: int, weights: PyTree
) -> tuple[PyTree, jax.Array]:
    objective = lambda weights, x, y: rule(model(weights, x), y)
    start = model.init(xs) if weights is None else weights
    _, tally = jax.eval_shape(objective, start, *jax.tree.map(lambda leaf: leaf[0], (xs, ys)))
    zero = jnp.zeros((), tally.dtype)

    def one_example(carry: tuple, example: tuple) -> tuple[tuple, None]:
        weights, total, count = carry
        gradient, tally = jax.grad(objective, has_aux=True)(weights, *example)
        return (_climb(weights, gradient, rate, count), total + tally, count + 1), None

    def one_pass(state: tuple) -> tuple:
        index, weights, totals = state
        (weights, total, _), _ = jax.lax.scan(
            one_example, (weights, zero, index * len(ys)), (xs, ys)
        )
        return index + 1, weights, totals.at[index].set(total)

    def unfinished(state: tuple) -> jax.Array:
        # After a pass with no mistake, or with every probability 1, no later pass changes anything.
        index, _, totals = state
        return (index < passes) & ((index == 0) | (totals[index - 1] != 0))

    _, weights, totals = jax.lax.while_loop(
        unfinished, one_pass, (0, start, jnp.tile(zero, passes))
    )
    return weights, totals
