"""The objective: weighted groups of per-example losses, and weight decay."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._checks import check_range
from jaxopt_bp._compile import Traced, arrays_only, full_precision, jit_arrays
from jaxopt_bp._data import as_arrays, as_traced
from jaxopt_bp._derivatives import may_need_repair
from jaxopt_bp._trees import (
    PyTree,
    broadcast_prefix,
    is_inexact_array,
    split_leaves,
    to_real,
    working_dtype,
)
from jaxopt_bp.objectives.balance import balancing_factors
from jaxopt_bp.objectives.criteria import Criterion
from jaxopt_bp.objectives.group import Group, Traces, bind_group, trace_group
from jaxopt_bp.objectives.leaves import learnable_leaves, misread_starts, refuse_start
from jaxopt_bp.objectives.samplers import first_draw
from jaxopt_bp.objectives.term import WHOLE_BYTES, Term

_STATIC = {"static": True}
# Up to these sizes, a program that cannot pause is compiled ready to repair derivatives. On a
# million rows that makes a step nearly twice as slow, and a solver would be compiled once more.
_FEW_PARAMETERS, _FEW_ROWS, _FEW_OPERATIONS = 32, 200_000, 500


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A scalar loss that also tells Levenberg-Marquardt its residuals.

    Make one with `squared_error`, `robust_error`, `cross_entropy` or `convex_loss`. It is a pytree
    whose functions are static and whose numbers are traced, so it can be an argument of `jax.jit`.
    """

    criterion: Criterion
    weights: tuple[Any, ...]
    weight_decay: PyTree
    groups: tuple[Group, ...] = dataclasses.field(metadata=_STATIC)
    reduction: str = dataclasses.field(metadata=_STATIC)
    # A copy made by `traced` has these in place of its functions.
    traces: tuple[Traces, ...] = ()
    # As in `Term`, and its `losses`.
    repairs: bool = dataclasses.field(default=False, metadata=_STATIC)
    budget: int = dataclasses.field(default=WHOLE_BYTES, metadata=_STATIC)

    def __call__(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> jax.Array:
        """The loss, a real scalar."""
        return self._evaluate(params, data, args)[0]

    def terms(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> dict[str, Any]:
        """Each group's loss, weight included. With the weight decay they add up to the loss."""
        names = ["loss" if group.name is None else group.name for group in self.groups]
        return dict(zip(names, self._evaluate(params, data, args)[1], strict=True))

    def replace(
        self, *, weights: Mapping[Any, Any] | None = None, weight_decay: PyTree = None
    ) -> Objective:
        """A copy with other group weights or weight decay, for which nothing compiles again.

        Groups that `weights` leaves out keep theirs. Adding weight decay to an objective that
        had none compiles once.
        """
        changes: dict[str, Any] = {}
        if weights is not None:
            self._check_keys("weights", weights, complete=False)
            changes["weights"] = tuple(
                _coefficient(group.label("weights"), weights.get(group.name, old))
                for group, old in zip(self.groups, self.weights, strict=True)
            )
        if weight_decay is not None:
            convert = lambda number: _coefficient("weight_decay", number)
            changes["weight_decay"] = jax.tree.map(convert, weight_decay)
        return dataclasses.replace(self, **changes)

    def balanced(
        self, params: PyTree, data: PyTree = None, args: PyTree = None, groups: Any = True
    ) -> Objective:
        """A copy in which each group adds the same trace to the curvature JᵀJ at `params`.

        The first group keeps its weight. `groups` chooses as `balance` does in `fit`, which
        repeats this as it goes. A sampler in `data` is drawn once.
        """
        chosen, params, args = self.choose(groups), _as_parameters(params), as_traced(args)
        parts = self.split(first_draw(data, params, has_groups=True))
        inputs = arrays_only(params), parts, arrays_only(args)
        weights = _balanced_weights(self.traced(params, parts, args), *inputs, chosen)
        return self.replace(weights=weights)

    def choose(self, groups: Any, option: str = "balance") -> tuple[bool, ...]:
        """For each group, whether `option=groups` includes it."""
        names = [group.name for group in self.groups]
        if isinstance(groups, list | tuple | set | str):
            named = dict.fromkeys([groups] if isinstance(groups, str) else groups, True)
            groups = dict.fromkeys(names, False) | named
        groups = {} if groups is True else groups
        if self.has_groups and isinstance(groups, Mapping):
            for name, flag in groups.items():
                if name not in names:
                    raise ValueError(f"{option} names {name!r}, but the groups are {names}.")
                if not isinstance(flag, bool | np.bool):
                    raise TypeError(f"{option} takes True or False for a group, not {flag!r}.")
        self._check_keys(option, groups, complete=False)
        return tuple(bool(groups.get(name, True)) for name in names)

    def balanced_weights(
        self, complete: Callable, params: PyTree, inputs: tuple, chosen: tuple[bool, ...]
    ) -> dict[Any, jax.Array]:
        """Of a traced objective, at `complete(params)` on `inputs`: the groups' data, and args."""
        leaves, rebuild = split_leaves(params, is_inexact_array)
        terms = self.bind(lambda leaves: complete(rebuild(leaves)), leaves, *inputs)
        factors = jax.lax.stop_gradient(balancing_factors(terms, leaves, chosen))
        entries = zip(self.groups, self.weights, factors, strict=True)
        dtype = working_dtype(leaves)
        return {group.name: (weight * factor).astype(dtype) for group, weight, factor in entries}

    @property
    def has_groups(self) -> bool:
        return self.groups[0].name is not None

    @property
    def has_weights(self) -> bool:
        """Of a traced objective, whether it has weights under `stop_gradient`."""
        return any(each.has_weights for each in self.traces)

    @property
    def output_traces(self) -> tuple[Traced, ...]:
        return tuple(each.outputs for each in self.traces)

    def anchored(self, params: PyTree) -> Objective:
        """A traced objective whose weights stay as they are at `params`, or with None do not."""
        if not self.has_weights:
            return self
        traces = (each._replace(outputs=each.outputs.anchored(params)) for each in self.traces)
        return dataclasses.replace(self, traces=tuple(traces))

    def traced(
        self, params: PyTree, parts: list[PyTree], args: PyTree, precision: Any = full_precision
    ) -> Objective:
        """A copy whose functions are traced, as they are now, for inputs like these."""
        if self.traces:
            return self
        pairs = zip(self.groups, parts, strict=True)
        with precision():
            traces = tuple(trace_group(g, self.criterion, params, part, args) for g, part in pairs)
        groups = tuple(dataclasses.replace(g, function=None, loss_fn=None) for g in self.groups)
        return dataclasses.replace(self, groups=groups, traces=traces)

    def for_update(
        self, params: PyTree, is_visible: list[bool], data: PyTree = None, args: PyTree = None
    ) -> tuple[Objective, dict[str, PyTree]]:
        """This objective and its keywords, ready to update the leaves that are visible."""
        parts, args = self.split(data), as_traced(args)
        trace = lambda params: self.traced(params, parts, args)
        for place in misread_starts(params, is_visible, lambda params: trace(params).output_traces):
            refuse_start(params, place, "pass it in args")
        data = None if data is None else self.join(parts)
        return trace(params), {"data": data, "args": arrays_only(args)}

    def expects_repairs(self, params: PyTree, data: PyTree) -> bool:
        """Whether a derivative of 0·∞ is likely enough to be worth compiling for in advance."""
        size = sum(leaf.size for leaf in jax.tree.leaves(params) if is_inexact_array(leaf))
        rows = max((len(leaf) for leaf in jax.tree.leaves(data) if leaf.ndim), default=0)
        is_small = size <= _FEW_PARAMETERS and rows <= _FEW_ROWS
        programs = (traced.read()[0] for traced in self.output_traces)
        return is_small and any(
            may_need_repair(p) and p.length <= _FEW_OPERATIONS for p in programs
        )

    def split(self, data: PyTree, name: str = "data") -> list[PyTree]:
        """Each group's data, as arrays."""
        # Once it is traced, the data has been checked, and may be a batch of very few rows.
        convert = lambda group, part: as_arrays(
            part, group.label(name), by_row=group.per_example and not self.traces
        )
        if not self.has_groups:
            return [convert(self.groups[0], data)]
        if data is None:
            return [None] * len(self.groups)
        self._check_keys(name, data, complete=True)
        return [convert(group, data[group.name]) for group in self.groups]

    def join(self, parts: list[PyTree]) -> PyTree:
        """Undoes `split`."""
        if not self.has_groups:
            return parts[0]
        return {group.name: part for group, part in zip(self.groups, parts, strict=True)}

    def bind(
        self,
        rebuild: Callable[[list[jax.Array]], PyTree],
        leaves: list[jax.Array],
        parts: list[PyTree],
        args: PyTree,
    ) -> list[Term]:
        """The traced groups on their data `parts`, as functions of the parameter `leaves`."""
        terms = []
        entries = zip(self.groups, self.traces, self.weights, parts, strict=True)
        for group, traces, weight, part in entries:
            inputs, count = (part, args), traces.outputs.output_types[1].tree
            term = bind_group(group, traces, self.criterion, rebuild, leaves, inputs, self.repairs)
            weight = jnp.asarray(weight, term.weight.dtype)
            if self.reduction == "mean":
                weight /= float(term.num_rows * self.criterion.num_terms(count))
            terms.append(term._replace(weight=weight))
        return terms

    def decays(self, params: PyTree) -> list[tuple[jax.Array, Any]]:
        """Each floating leaf of `params` with its weight decay; empty if there is none."""
        if self.weight_decay is None:
            return []
        rates = broadcast_prefix("weight_decay", self.weight_decay, params)
        entries = zip(jax.tree.leaves(params), rates, learnable_leaves(params), strict=True)
        return [(leaf, rate) for leaf, rate, learns in entries if learns and rate is not None]

    def penalty(self, params: PyTree) -> Any:
        pairs = self.decays(params)
        dtype = working_dtype([leaf for leaf, _ in pairs])
        return sum(jnp.asarray(rate, dtype) * jnp.sum(to_real(x, dtype) ** 2) for x, rate in pairs)

    def _evaluate(self, params: PyTree, data: PyTree, args: PyTree) -> tuple[jax.Array, list]:
        params, parts, args = _as_parameters(params), self.split(data), as_traced(args)
        return _evaluate(
            self.traced(params, parts, args), arrays_only(params), parts, arrays_only(args)
        )

    def _check_keys(self, what: str, given: Any, *, complete: bool) -> None:
        names = {group.name for group in self.groups}
        if None in names:
            raise ValueError(f"{what} by group needs groups: pass a dict of residual functions.")
        keys = set(given) if isinstance(given, Mapping) else None
        if keys is None or not keys <= names or (complete and keys != names):
            found = f"a {type(given).__name__}" if keys is None else f"the keys {list(given)}"
            raise ValueError(
                f"{what} must be a dict keyed by the groups {[g.name for g in self.groups]}, not "
                f"{found}." + (" Use None for a group with no rows." if complete else "")
            )


@jit_arrays
def _evaluate(
    objective: Objective, params: PyTree, parts: list[PyTree], args: PyTree
) -> tuple[jax.Array, list[jax.Array]]:
    leaves, rebuild = split_leaves(params, is_inexact_array)
    terms = objective.bind(rebuild, leaves, parts, args)
    values = [term.weight * jnp.sum(term.losses(leaves, objective.budget)) for term in terms]
    loss = sum(values[1:], values[0]) + objective.penalty(params)
    return loss, values


@jit_arrays
def _balanced_weights(
    objective: Objective, params: PyTree, parts: list[PyTree], args: PyTree, chosen: tuple
) -> dict[Any, jax.Array]:
    return objective.balanced_weights(lambda params: params, params, (parts, args), chosen)


def _as_parameters(params: PyTree) -> PyTree:
    """A list of Python floats is parameters; a float beside arrays is one of a model's settings."""
    if any(map(is_inexact_array, jax.tree.leaves(params))):
        return params
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float | complex) else x, params)


def _coefficient(name: str, number: Any) -> Any:
    if isinstance(number, str) or number is None:
        raise TypeError(f"{name} takes numbers, not {number!r}.")
    if np.ndim(number):
        raise ValueError(f"{name} takes single numbers, not one of shape {np.shape(number)}.")
    if isinstance(number, jax.core.Tracer):
        return number
    check_range(name, float(number), 0, closed=True)
    # JAX remembers the dtype that it gave a captured NumPy array, even after a change of 64-bit
    # mode. A scalar is safe from that.
    return np.float64(number)
