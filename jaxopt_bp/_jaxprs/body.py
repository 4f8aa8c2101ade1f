"""A traced function as a value: without what it captured, and ready to run again."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
lazy from jax.extend import core, linear_util

from jaxopt_bp._jaxprs.equations import nested_equations
from jaxopt_bp._jaxprs.keys import RULE_DEPTH, jaxpr_key


class Body:
    """A traced function that captures nothing. It is called as `body(constants, *arrays)`."""

    def __init__(self, jaxpr: Any, structure: Any) -> None:
        self._jaxpr, self._structure = jaxpr, structure

    def __call__(self, constants: Sequence[Any], *arrays: Any) -> Any:
        inputs = jax.tree.leaves(arrays)
        return self._structure.unflatten(jax.core.eval_jaxpr(self._jaxpr, [], *constants, *inputs))

    @property
    def input_types(self) -> list[Any]:
        """Those of the constants come first."""
        return self._jaxpr.in_avals

    @property
    def output_types(self) -> Any:
        return self._structure.unflatten(self._jaxpr.out_avals)

    @property
    def stops_gradients(self) -> bool:
        equations = nested_equations(self._jaxpr.eqns)
        return any(each.primitive.name == "stop_gradient" for each in equations)

    def key(self) -> Hashable:
        """Equal only for bodies that compute the same, in their custom rules too."""
        return self._structure, jaxpr_key(self._jaxpr, RULE_DEPTH)

    def detached(self) -> Body:
        """A copy that may be kept.

        While what JAX made of a NumPy array lives, JAX reuses it, and misses changes to the array.
        """
        literal = core.Literal
        is_array = lambda atom: isinstance(atom, literal) and isinstance(atom.val, np.ndarray)
        own = lambda atoms: [literal(a.val.copy(), a.aval) if is_array(a) else a for a in atoms]
        equations = [each.replace(invars=own(each.invars)) for each in self._jaxpr.eqns]
        jaxpr = self._jaxpr.replace(eqns=equations, outvars=own(self._jaxpr.outvars))
        return Body(jaxpr, self._structure)

    def with_rules_in(self, context: Callable[[], Any]) -> Body:
        """A copy whose custom derivative rules run in `context()`, whenever JAX calls them."""
        return Body(_with_rules_in(context, self._jaxpr), self._structure)


def _with_rules_in(context: Callable[[], Any], value: Any) -> Any:
    """`value` itself unless it holds a rule, so that JAX's caches still know it."""
    inner = functools.partial(_with_rules_in, context)
    is_same = lambda new, old: all(map(operator.is_, new, old, strict=True))
    if isinstance(value, linear_util.WrappedFun):

        def rule(*arguments: Any) -> Any:
            with context():  # What it returns may be a trace that calls the rule's own function.
                return inner(value.call_wrapped(*arguments))

        return linear_util.wrap_init(rule, debug_info=value.debug_info)
    if isinstance(value, tuple | list):
        items = [*map(inner, value)]
        return value if is_same(items, value) else getattr(value, "_make", type(value))(items)
    if isinstance(value, core.Jaxpr):
        equations = [*map(inner, value.eqns)]
        return value if is_same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, core.JaxprEqn):
        settings = {name: inner(each) for name, each in value.params.items()}
        if not is_same(settings.values(), value.params.values()):
            return value.replace(params=settings)
    return value


def is_tracing() -> bool:
    """Whether a transformation is under way. Arguments cannot tell: a tracer may be captured."""
    current = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != core.get_opaque_trace_state()


def hoist_constants(function: Callable[..., Any], *arrays: Any) -> tuple[Body, list]:
    """Traces `function` afresh. Returns it without the arrays that it captures, and those."""
    traced, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arrays)
    # The constants may be tracers, which must not outlive their trace.
    return Body(traced.with_consts([]), jax.tree.structure(shapes)), list(traced.consts)
