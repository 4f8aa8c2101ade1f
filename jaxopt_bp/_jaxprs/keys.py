"""Keys that are equal only for traces that compute the same."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
lazy from jax.extend import core

from jaxopt_bp._jaxprs.equations import evaluate_equation, nested_equations
from jaxopt_bp._trees import Identity, static_key

# A custom rule is Python that JAX traces only when it is needed, so its key is that trace. Rules
# call their own functions, so this stops after second derivatives.
RULE_DEPTH = 2
_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_jit_keys: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def jaxpr_key(jaxpr: Any, depth: int) -> Hashable:
    literal, inputs = core.Literal, [*jaxpr.constvars, *jaxpr.invars]
    names = {variable: place for place, variable in enumerate(inputs)}
    read = lambda atoms: tuple(literal_key(a) if type(a) is literal else names[a] for a in atoms)
    keys: list[Hashable] = [tuple(v.aval for v in inputs), _setting_key(jaxpr.consts, depth)]
    for equation in jaxpr.eqns:
        keys.append((equation_key(equation, depth), read(equation.invars)))
        names.update({v: (len(keys), place) for place, v in enumerate(equation.outvars)})
    return *keys, read(jaxpr.outvars)


def equation_key(equation: Any, depth: int) -> Hashable:
    return equation.primitive, equation.ctx, _settings_key(equation, depth)


def _settings_key(equation: Any, depth: int) -> Hashable:
    name, settings = equation.primitive.name, equation.params
    if name in _RULES:
        bodies = tuple(jaxpr_key(body, depth) for body in core.jaxprs_in_params(settings))
        return bodies, depth and _rule_key(equation, depth - 1)
    if name == "jit":
        settings = settings | {"jaxpr": Identity(settings["jaxpr"])}
        if (key := _jit_key(equation.params["jaxpr"])) is not None:
            settings["jaxpr"] = key
    return tuple((label, _setting_key(value, depth)) for label, value in settings.items())


def _jit_key(jaxpr: Any) -> Hashable:
    """None where tracing its rules might take seconds. JAX's own cache then decides what is new."""
    if jaxpr not in _jit_keys:
        has_rules = any(
            equation.primitive.name in _RULES for equation in nested_equations(jaxpr.eqns)
        )
        _jit_keys[jaxpr] = None if has_rules else frozenset([jaxpr_key(jaxpr, 0)])
    return _jit_keys[jaxpr]


def _rule_key(equation: Any, depth: int) -> Hashable:
    name, avals = equation.primitive.name, [atom.aval for atom in equation.invars]
    first = equation.params.get("num_consts", 0)
    varied = [i for i in range(first, len(avals)) if jnp.issubdtype(avals[i].dtype, jnp.inexact)]

    def use_rule(*inputs: Any) -> Any:
        if name == "custom_vmap_call":
            return jax.vmap(functools.partial(evaluate_equation, equation))(
                *(x[None] for x in inputs)
            )

        def of(moved: dict[int, Any]) -> list[Any]:
            results = evaluate_equation(equation, *(moved.get(i, x) for i, x in enumerate(inputs)))
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        point = {i: inputs[i] for i in varied}
        if name == "custom_jvp_call":
            return jax.jvp(of, (point,), (point,))
        results, pullback = jax.vjp(of, point)
        return results, pullback(results)

    try:
        traced = jax.make_jaxpr(use_rule)(*avals)
    except Exception:  # Such a rule is never taken to be the same as before.
        return Identity(equation)
    return jaxpr_key(traced, depth)


def _setting_key(value: Any, depth: int) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple([_setting_key(item, depth) for item in value])
    if isinstance(value, core.Jaxpr):
        return jaxpr_key(value, depth)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, types.FunctionType):
        return _callback_key(value)
    if callable(value) and dataclasses.is_dataclass(value):  # JAX wraps a callback in one.
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        is_function = lambda field: isinstance(field, types.FunctionType)
        return type(value), *(
            _callback_key(f) if is_function(f) else by_equality(f) for f in fields
        )
    return by_equality(value)


def _callback_key(function: types.FunctionType, depth: int = 3) -> Hashable:
    """A callback runs with the program, so one made anew from the same code and objects will do."""

    def key(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and depth:
            return _callback_key(value, depth - 1)
        if type(value) is dict and not value:  # JAX's own, of a callback's static arguments.
            return None
        return value if isinstance(value, jax.tree_util.PyTreeDef) else static_key(value)

    held = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, Identity(function.__globals__), *map(key, held)


def by_equality(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value), value


def literal_key(literal: Any) -> Hashable:
    return literal.aval, np.asarray(literal.val).tobytes()
