"""Optax's calling contract, stated once for every method and line search."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_bp._compile import jit_arrays
from jaxopt_bp._trees import PyTree, is_array

_FULL_CALL = (
    "opt.update(grad, state, params, value=value, grad=grad, value_fn=loss, data=data), "
    "with value, grad = jax.value_and_grad(loss)(params, data)"
)


class Hints(NamedTuple):
    """What `fit` tells a method about its loop, as the keyword `hints`.

    Attributes:
      minibatch: Each update sees another sample of the data.
    """

    minibatch: bool = False


class Call(NamedTuple):
    """What `update` was given besides updates, state and parameters.

    Attributes:
      value: The loss at the parameters, or None.
      grad: Its gradient, cut down to the parameters that this method sees, or None.
      value_fn: The user's loss, or None. Rules call `loss`, which fills in the rest.
      keywords: The keywords that `value_fn` takes, such as `data` and `args`.
      full_params: All parameters, where `optax.masked` hides some from this method.
      hints: What `fit` knows about its loop.
    """

    value: Any
    grad: PyTree
    value_fn: Any
    keywords: dict[str, Any]
    full_params: PyTree
    hints: Hints = Hints()

    def complete(self, params: PyTree) -> PyTree:
        """`params` with the leaves that a mask hides put back."""
        if self.full_params is None:
            return params
        fill = lambda seen, full: full if _is_masked(seen) else seen
        return jax.tree.map(fill, params, self.full_params, is_leaf=_is_masked)

    def loss(self, params: PyTree) -> jax.Array:
        """The loss as a function of the visible parameters alone, at full matmul precision."""
        with jax.default_matmul_precision("highest"):
            return self.value_fn(self.complete(params), **self.keywords)


def transformation(
    name: str,
    init: Callable[..., PyTree],
    rule: Callable[..., tuple[PyTree, PyTree]],
    *,
    needs: tuple[str, ...],
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Makes an Optax transformation from two module-level functions.

    Equal arguments give the same object, so building an optimizer anew compiles nothing anew.

    Args:
      name: The public name, for error messages.
      init: `init(params, **options)` returns the state.
      rule: `rule(updates, state, params, call, **options)` returns updates and the next state.
      needs: Which of "params", "value", "grad" and "value_fn" the rule cannot do without.
      **options: Hyperparameters. Arrays are traced and everything else is static.
    """
    leaves, structure = jax.tree.flatten(options)
    build = _build.__wrapped__ if any(map(is_array, leaves)) else _build
    return build(name, init, rule, needs, structure, *leaves)


@functools.lru_cache(maxsize=256, typed=True)
def _build(
    name: str, init: Callable, rule: Callable, needs: tuple[str, ...], structure: Any, *leaves: Any
) -> optax.GradientTransformationExtraArgs:
    options = structure.unflatten(leaves)

    def init_fn(params: PyTree) -> PyTree:
        return init(params, **options)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        # A Python float would be static, and so look like a setting instead of a parameter.
        params = _traced(params)
        call = _read_call(name, needs, params, extra_args)
        return _apply(rule, options, updates, state, params, call)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@jit_arrays
def _apply(
    rule: Callable, options: dict, updates: PyTree, state: PyTree, params: PyTree, call: Call
) -> tuple[PyTree, PyTree]:
    with jax.default_matmul_precision("highest"):
        return rule(updates, state, params, call, **options)


def _read_call(name: str, needs: tuple[str, ...], params: PyTree, extra: dict[str, Any]) -> Call:
    given = {**extra, "params": params}
    if missing := [key for key in needs if given.get(key) is None]:
        raise TypeError(f"{name} needs {', '.join(missing)} in its update. Call {_FULL_CALL}.")
    grad, full_params = extra.get("grad"), extra.get("full_params")
    if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
        if "value_fn" in needs and full_params is None:
            raise TypeError(
                f"Under optax.masked or optax.partition, {name} sees only some parameters but the "
                "loss needs all. Add full_params=params to the update call."
            )
        if grad is not None:
            hide = lambda seen, full: seen if _is_masked(seen) else full
            grad = jax.tree.map(hide, params, grad, is_leaf=_is_masked)
    else:
        full_params = None
    if "value_fn" not in needs:
        return Call(_traced(extra.get("value")), grad, None, {}, None)
    value_fn = extra["value_fn"]
    keywords = {key: extra[key] for key in accepted_keywords(value_fn, extra)}
    keywords = value_fn.prepare(**keywords) if hasattr(value_fn, "prepare") else _traced(keywords)
    hints = extra.get("hints")
    hints = hints if isinstance(hints, Hints) else Hints()
    return Call(_traced(extra.get("value")), grad, value_fn, keywords, full_params, hints)


def accepted_keywords(value_fn: Callable, given: dict[str, Any]) -> list[str]:
    """The keys of `given` that `value_fn` names after its first parameter, as Optax picks them."""
    parameters = list(inspect.signature(value_fn).parameters.values())
    names = [parameter.name for parameter in parameters[1:]]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names += ["data", "args"]
    return [key for key in given if key in names]


def _traced(tree: PyTree) -> PyTree:
    """Turns floats and array-likes into arrays, so that new values do not compile again."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, float | complex):
            return jnp.asarray(leaf)
        return np.asarray(leaf) if not is_array(leaf) and hasattr(leaf, "__array__") else leaf

    return jax.tree.map(convert, tree)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)
