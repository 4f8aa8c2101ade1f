"""Optax's calling contract, stated once for every method and line search."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._bounds import read_bounds
from jaxopt_bp._box import Box
from jaxopt_bp._compile import Traced, arrays_only, full_precision, jit_arrays, retraced
from jaxopt_bp._data import as_traced
from jaxopt_bp._integers import trace_on_numbers
from jaxopt_bp._packing import check_leaf_count
from jaxopt_bp._placement import on_device_of
from jaxopt_bp._report import reports_loss
from jaxopt_bp._trees import PyTree, is_array

_FULL_CALL = (
    "opt.update(grad, state, params, value=value, grad=grad, value_fn=loss, data=data), "
    "with value, grad = jax.value_and_grad(loss)(params, data)"
)


class Hints(NamedTuple):
    """What `fit` tells a method about its loop, as the keyword `hints`.

    Attributes:
      minibatch: Each update sees another sample of the data.
      drawn: The places of the groups whose rows come anew from a sampler.
      share: The fraction of those rows that this update may keep to, and a seed to pick them.
      wanted: False for a fit under `vmap` that has ended, so that it holds no other up.
      is_handed_on: The fit is past Levenberg-Marquardt's quick steps, which need not be compiled.
      observer: While a step is traced, it is called with the problem and the plan; or None.
    """

    minibatch: bool = False
    drawn: tuple[int, ...] = ()
    share: tuple[Any, Any] = (1.0, 0)
    wanted: Any = True
    is_handed_on: bool = False
    observer: Callable[[Any, Any], None] | None = None


class Sealed(optax.GradientTransformationExtraArgs):
    """A transformation that holds no array and no user's function, so it always does the same."""


class Call(NamedTuple):
    """What `update` was given besides updates, state and parameters.

    Attributes:
      value: The loss at the parameters, or None.
      grad: Its gradient, cut down to the parameters that this method sees, or None.
      value_fn: The user's loss, traced, or None. Rules call `loss`, which fills in the rest.
      keywords: The keywords that `value_fn` takes, such as `data` and `args`.
      full_params: All parameters, where `optax.masked` hides some from this method.
      hints: What `fit` knows about its loop.
      box: The bounds on the parameters that this method sees, or None.
    """

    value: Any
    grad: PyTree
    value_fn: Any
    keywords: dict[str, Any]
    full_params: PyTree
    hints: Hints = Hints()
    box: Box | None = None

    def complete(self, params: PyTree) -> PyTree:
        """`params` with the leaves that a mask hides put back."""
        if self.full_params is None:
            return params
        fill = lambda seen, full: full if _is_masked(seen) else seen
        return jax.tree.map(fill, params, self.full_params, is_leaf=_is_masked)

    @property
    def has_weights(self) -> bool:
        return self.value_fn is not None and self.value_fn.has_weights

    def anchored(self, params: PyTree) -> Call:
        """With the weights under `stop_gradient` as they are at `params`, or with None free."""
        if not self.has_weights:
            return self
        full = None if params is None else self.complete(params)
        return self._replace(value_fn=self.value_fn.anchored(full))

    def loss(self, params: PyTree) -> jax.Array:
        """The loss as a function of the visible parameters alone, never outside their bounds."""
        params = params if self.box is None else self.box.project(params)
        return self.value_fn(self.complete(params), **self.keywords)


def transformation(
    name: str,
    init: Callable[..., PyTree],
    rule: Callable[..., tuple[PyTree, PyTree]],
    *,
    needs: tuple[str, ...],
    resolve: Callable[[dict[str, Any], PyTree, PyTree], dict[str, Any]] | None = None,
    unbounded: str | None = None,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Makes an Optax transformation from two module-level functions.

    Equal arguments give the same object, so building an optimizer anew compiles nothing anew.

    Args:
      name: The public name, for error messages.
      init: `init(params, **options)` returns the state.
      rule: `rule(updates, state, params, call, **options)` returns updates and the next state.
      needs: Which of "params", "value", "grad" and "value_fn" the rule cannot do without.
      resolve: `resolve(options, state, params)` calls the user's functions among the options ahead
        of each update. Otherwise those would have the whole rule traced again.
      unbounded: Why it takes no `bounds`. Otherwise its update is cut short at them.
      **options: Hyperparameters. Arrays are traced and everything else is static.
    """
    leaves, structure = jax.tree.flatten(options, is_leaf=_is_sealed)
    arguments = name, init, rule, needs, resolve, unbounded, structure, *leaves
    if any(map(is_array, leaves)) or _holds_functions(options):
        return optax.GradientTransformationExtraArgs(*_build.__wrapped__(*arguments))
    return _build(*arguments)


@functools.lru_cache(maxsize=256, typed=True)
def _build(
    name: str,
    init: Callable,
    rule: Callable,
    needs: tuple[str, ...],
    resolve: Callable | None,
    unbounded: str | None,
    structure: Any,
    *leaves: Any,
) -> Sealed:
    options = structure.unflatten(leaves)

    def init_fn(params: PyTree) -> PyTree:
        check_leaf_count(params)
        return init(params, **options)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        params = _floats_as_arrays(params)
        call = _read_call(name, needs, params, extra_args)
        if (bounds := extra_args.get("bounds")) is not None:
            call = call._replace(box=_read_box(name, unbounded, bounds, params, extra_args))
        resolved = options if resolve is None else resolve(options, state, params)
        apply = _apply_afresh if _holds_functions(resolved) else _apply_cached
        with on_device_of((params, call.keywords)):
            return apply(rule, resolved, updates, state, params, call)

    return Sealed(init_fn, update_fn)


def _apply(
    rule: Callable, options: dict, updates: PyTree, state: PyTree, params: PyTree, call: Call
) -> tuple[PyTree, PyTree]:
    updates, state = rule(updates, state, params, call.anchored(params), **options)
    updates = updates if call.box is None else call.box.shortened(params, updates)
    return updates, _without_stored_loss(state) if call.has_weights else state


def _without_stored_loss(state: PyTree) -> PyTree:
    """What a search stored is for the old weights. Optax reads infinity as nothing stored."""
    stores = lambda node: hasattr(node, "value") and hasattr(node, "grad")
    blank = lambda node: node._replace(value=jnp.full_like(node.value, jnp.inf))
    return jax.tree.map(lambda node: blank(node) if stores(node) else node, state, is_leaf=stores)


_apply_cached = jit_arrays(_apply, lambda rule, options, updates, state, *_: reports_loss(state))
_apply_afresh = retraced(_apply)


def _holds_functions(options: dict[str, Any]) -> bool:
    """Such as a schedule, which may read a variable that has changed since the last call."""
    return any(map(callable, jax.tree.leaves(options, is_leaf=_is_sealed)))


def _is_sealed(node: object) -> bool:
    return isinstance(node, Sealed)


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
    hints = extra.get("hints")
    hints = hints if isinstance(hints, Hints) else Hints()
    call = Call(_floats_as_arrays(extra.get("value")), grad, None, {}, full_params, hints)
    if "value_fn" not in needs:
        return call._replace(full_params=None)
    value_fn, keywords = _traced_loss(extra["value_fn"], params, call, extra)
    return call._replace(value_fn=value_fn, keywords=keywords, full_params=arrays_only(full_params))


def _read_box(
    name: str, unbounded: str | None, bounds: Any, params: PyTree, extra: dict[str, Any]
) -> Box | None:
    if params is None:
        raise TypeError(f"With bounds, {name} needs params in its update.")
    full = _floats_as_arrays(extra.get("full_params"))
    full = params if full is None else full
    box = bounds if isinstance(bounds, Box) else read_bounds(bounds, full)
    if box is not None and unbounded is not None and not box.only_holds:
        refuse_bounds(name, unbounded)
    return box and box.among(_visible_leaves(params, full))


def refuse_bounds(name: str, reason: str) -> NoReturn:
    raise ValueError(
        f"{name} takes no bounds, since {reason}. Use fit's default optimizer, "
        "levenberg_marquardt, gauss_newton, or a first-order method such as optax.adam."
    )


def _traced_loss(value_fn: Callable, seen: PyTree, call: Call, extra: dict) -> tuple[Any, dict]:
    """`value_fn` as it is now, and the keywords to call that with."""
    keywords = {key: extra[key] for key in accepted_keywords(value_fn, extra)}
    params, (inner, bound) = call.complete(seen), unbound(value_fn)
    if hasattr(inner, "for_update"):
        given = {key: value for key, value in keywords.items() if value is not None}
        return inner.for_update(params, _visible_leaves(seen, params), **(bound | given))
    is_setting = lambda leaf: isinstance(leaf, int)
    convert = lambda path, x: x if is_setting(x) else as_traced(x, str(path[0].key))
    keywords = jax.tree.map_with_path(convert, keywords)
    plain = lambda params, keywords, _: value_fn(params, **keywords)
    with full_precision():
        traced = trace_on_numbers(plain, params, keywords, None, name="keywords")
    return _PlainLoss(traced), {"keywords": arrays_only(keywords)}


def _visible_leaves(seen: PyTree, full: PyTree) -> list[bool]:
    flags = lambda seen, full: jax.tree.map(lambda _: not _is_masked(seen), full)
    return jax.tree.leaves(jax.tree.map(flags, seen, full, is_leaf=_is_masked))


class _PlainLoss(NamedTuple):
    """The trace of a function that is no objective, called as one is."""

    traced: Traced

    def __call__(self, params: PyTree, keywords: dict[str, Any]) -> jax.Array:
        return self.traced(params, keywords)

    @property
    def has_weights(self) -> bool:
        return self.traced.has_weights

    def anchored(self, params: PyTree) -> _PlainLoss:
        return _PlainLoss(self.traced.anchored(params))


def unbound(function: Callable) -> tuple[Any, dict[str, Any]]:
    """The function inside any `functools.partial` of keywords, and those keywords."""
    keywords: dict[str, Any] = {}
    while isinstance(function, functools.partial) and not function.args:
        keywords, function = function.keywords | keywords, function.func
    return function, keywords


def accepted_keywords(value_fn: Callable, given: dict[str, Any]) -> list[str]:
    """The keys of `given` that `value_fn` names after its first parameter, as Optax picks them."""
    parameters = list(inspect.signature(value_fn).parameters.values())
    names = [parameter.name for parameter in parameters[1:]]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names += ["data", "args"]
    return [key for key in given if key in names]


def _floats_as_arrays(tree: PyTree) -> PyTree:
    """A Python float would be static, and so look like a setting instead of a parameter."""
    convert = lambda x: x if is_array(x) or isinstance(x, int) else as_traced(x, is_column=False)
    return jax.tree.map(convert, tree)


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)
