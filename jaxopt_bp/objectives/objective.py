"""The objective: weighted groups of per-example losses, and weight decay."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._checks import check_range
from jaxopt_bp._compile import Mixed, jit_arrays
from jaxopt_bp._trees import PyTree, is_inexact_array, split_leaves, to_real, working_dtype
from jaxopt_bp.objectives.criteria import Criterion, CrossEntropy
from jaxopt_bp.objectives.data import as_arrays, as_traced
from jaxopt_bp.objectives.leaves import learnable_leaves
from jaxopt_bp.objectives.term import Group, Term, bind_group, check_labels

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A scalar loss that also tells Levenberg-Marquardt its residuals.

    Make one with `squared_error`, `robust_error` or `cross_entropy`. It is a pytree whose
    functions are static and whose numbers are traced, so it can be an argument of `jax.jit`.
    """

    criterion: Criterion
    weights: tuple[Any, ...]
    weight_decay: PyTree
    groups: tuple[Group, ...] = dataclasses.field(metadata=_STATIC)
    reduction: str = dataclasses.field(metadata=_STATIC)

    def __call__(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> jax.Array:
        """The loss, a real scalar."""
        return self._evaluate(params, data, args)[0]

    def terms(self, params: PyTree, data: PyTree = None, args: PyTree = None) -> dict[str, Any]:
        """Each group's loss, weight included. With the weight decay they add up to the loss."""
        names = ["loss" if group.name is None else group.name for group in self.groups]
        return dict(zip(names, self._evaluate(params, data, args)[1], strict=True))

    def replace(
        self, *, weights: Mapping[Any, Any] | None = None, weight_decay: PyTree = None
    ) -> "Objective":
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

    @property
    def user_functions(self) -> tuple[Callable, ...]:
        return tuple(group.function for group in self.groups)

    def prepare(self, data: PyTree = None, args: PyTree = None) -> dict[str, PyTree]:
        """`data` and `args` as arrays, ready to be traced."""
        return {
            "data": None if data is None else self.join(self.split(data)),
            "args": as_traced(args),
        }

    def split(self, data: PyTree, name: str = "data") -> list[PyTree]:
        """Each group's data, as arrays."""
        if self.groups[0].name is None:
            return [as_arrays(data, name)]
        if data is None:
            return [None] * len(self.groups)
        self._check_keys(name, data, complete=True)
        return [as_arrays(data[group.name], group.label(name)) for group in self.groups]

    def join(self, parts: list[PyTree]) -> PyTree:
        """Undoes `split`."""
        if self.groups[0].name is None:
            return parts[0]
        return {group.name: part for group, part in zip(self.groups, parts, strict=True)}

    def bind(
        self,
        rebuild: Callable[[list[jax.Array]], PyTree],
        leaves: list[jax.Array],
        parts: list[PyTree],
        args: PyTree,
    ) -> list[Term]:
        """The groups on their data `parts`, as functions of the parameter `leaves`."""
        terms = []
        for group, weight, part in zip(self.groups, self.weights, parts, strict=True):
            with jax.default_matmul_precision("highest"):
                term, count = bind_group(group, self.criterion, rebuild, leaves, part, args)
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
        parts = self.split(data)
        loss, values, widths = _evaluate(self, _floats_as_arrays(params), parts, as_traced(args))
        if isinstance(self.criterion, CrossEntropy):
            for part, width in zip(parts, widths.tree, strict=True):
                check_labels(part[1], width)
        return loss, values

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
) -> tuple[jax.Array, list[jax.Array], Mixed]:
    leaves, rebuild = split_leaves(params, is_inexact_array)
    terms = objective.bind(rebuild, leaves, parts, args)
    values = [term.value(leaves) for term in terms]
    loss = sum(values[1:], values[0]) + objective.penalty(params)
    return loss, values, Mixed([term.num_outputs for term in terms])


def broadcast_prefix(name: str, prefix: PyTree, params: PyTree) -> list[Any]:
    """For each leaf of `params`, the leaf of `prefix` above it, which may be None."""
    spread: list[Any] = []
    repeat = lambda value, subtree: spread.extend([value] * len(jax.tree.leaves(subtree)))
    try:
        jax.tree.map(repeat, prefix, params, is_leaf=lambda node: node is None)
    except ValueError as error:
        raise ValueError(
            f"{name} must be one value, or a pytree prefix of the parameters: {error}"
        ) from None
    return spread


def _floats_as_arrays(params: PyTree) -> PyTree:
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
