"""The one record through which an optimizer tells `fit` what it is and what it found."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxopt_bp._trees import PyTree, is_array, is_inexact_array, is_known


class StepInfo(NamedTuple):
    """What the last update of a least-squares method found.

    Attributes:
      loss: The loss after the update, on the data that it was given. Infinite before the first.
      accepted: A step lowered the loss. If not, the update was zero.
      attempts: How many steps were tried.
      stalled: Not even a nearly undamped step lowers the loss by more than its rounding error.
      at_minimum: It has stalled, and the data determine the parameters there. Where they do not,
        `fit` looks further: that may be a plateau or a saddle, or a minimum all the same.
      finite: The loss and its gradient were finite.
      regularized: The update descended more than the loss, such as a weight decay beside it.
      free: For each leaf, False if an earlier link froze it.
    """

    loss: jax.Array
    accepted: jax.Array
    attempts: jax.Array
    stalled: jax.Array
    at_minimum: jax.Array
    finite: jax.Array
    regularized: jax.Array
    free: PyTree


class Restart(NamedTuple):
    """How a method can try again after a doubtful ending.

    Attributes:
      is_allowed: Its settings leave it the choice.
      is_first: It has a second attempt left.
      is_second: It is on that attempt.
      is_overdue: This attempt has taken so long that the other deserves a turn.
      start: Where the first attempt began.
      reset: `reset(state, second)` is any optimizer's state with this method begun anew:
        for its `second` attempt, or else to finish.
    """

    is_allowed: jax.Array
    is_first: jax.Array
    is_second: jax.Array
    is_overdue: jax.Array
    start: PyTree
    reset: Callable[[PyTree, jax.Array], PyTree]


class Report(NamedTuple):
    """What a state's `report()` returns. `read_report` merges those of a whole chain.

    Attributes:
      searches: It tries its steps before it takes them.
      rejected: It found no step, and not as a routine part of its rule.
      damping: For the history, or None.
      learning_rate: Likewise.
      value_and_grad: The loss and its gradient after the update, or None.
      full_batch_only: Minibatches would mislead it.
      accumulates: Its trials may take a gradient that `optax.MultiSteps` has averaged.
      reads_hints: Its `update` takes `hints=`.
      regularized: It descends more than the loss, so the lowest loss is not its best point.
      info: The findings of a method that tests for convergence itself, or None.
      restart: Its way to a second attempt, or None.
      evidence: The effective number of parameters and the noise, if it estimates them.
    """

    searches: bool = False
    rejected: Any = False
    damping: Any = None
    learning_rate: Any = None
    value_and_grad: tuple[jax.Array, PyTree] | None = None
    full_batch_only: bool = False
    accumulates: bool = True
    reads_hints: bool = False
    regularized: Any = False
    info: StepInfo | None = None
    restart: Restart | None = None
    evidence: tuple[jax.Array, jax.Array] | None = None

    def then(self, later: Report) -> Report:
        """The report of this link followed by a `later` one, which alone knows the new point."""
        first = lambda mine, theirs: theirs if mine is None else mine
        return Report(
            searches=self.searches or later.searches,
            rejected=self.rejected | later.rejected,
            damping=first(self.damping, later.damping),
            learning_rate=first(self.learning_rate, later.learning_rate),
            value_and_grad=later.value_and_grad,
            full_batch_only=self.full_batch_only or later.full_batch_only,
            accumulates=self.accumulates and later.accumulates,
            reads_hints=self.reads_hints or later.reads_hints,
            regularized=self.regularized | later.regularized,
            info=first(later.info, self.info),
            restart=first(later.restart, self.restart),
            evidence=first(later.evidence, self.evidence),
        )


def read_report(state: PyTree) -> Report:
    """The report of any optimizer, from the links and wrappers in its state."""
    if hasattr(state, "report"):
        return state.report()
    if (links := _links(state)) is not None:
        return functools.reduce(Report.then, map(read_report, links), Report())
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return _by_convention(state.hyperparams).then(read_report(state.inner_state))
    own = _by_convention(state._asdict()) if _is_record(state) else Report()
    report = own._replace(full_batch_only=isinstance(state, optax.ScaleByLBFGSState))
    for inner in _records(tuple(state) if _is_record(state) else state):
        report = report.then(read_report(inner))
    # Any other wrapper may hide parameters from a method or skip its update.
    return report._replace(value_and_grad=own.value_and_grad, info=None, restart=None)


def read_on_host(state: PyTree) -> Report:
    """The same outside compiled code, where JAX would compile a program for each operation."""
    return read_report(scalars_on_host(state))


def scalars_on_host(tree: PyTree) -> PyTree:
    to_host = lambda x: np.asarray(x) if is_array(x) and x.ndim == 0 and is_known(x) else x
    return jax.tree.map(to_host, tree)


def reports_loss(state: PyTree) -> bool:
    """Whether this is a least-squares method with no other link, so that its findings are final."""
    if isinstance(state, optax.InjectStatefulHyperparamsState):
        return reports_loss(state.inner_state)
    if (links := _links(state)) is not None:
        return len(links) == 1 and reports_loss(links[0])
    return isinstance(getattr(state, "info", None), StepInfo)


def all_records(state: PyTree) -> Iterator[Any]:
    """Every named tuple in `state`, outermost first."""
    for record in _records(state):
        yield record
        yield from all_records(tuple(record))


def _links(state: PyTree) -> tuple | None:
    """The states in that of `optax.chain` or `optax.named_chain`."""
    if isinstance(state, OrderedDict):
        return tuple(state.values())
    return state if type(state) is tuple else None


def _by_convention(fields: dict[str, Any]) -> Report:
    """States from outside this package cannot report, but Optax's share their field names."""

    def scalar(name: str) -> jax.Array | None:
        found: Any = fields.get(name)
        return found if is_inexact_array(found) and found.ndim == 0 else None

    searches, stored = "info" in fields, (fields.get("value"), fields.get("grad"))
    return Report(
        searches=searches,
        damping=scalar("damping"),
        learning_rate=scalar("learning_rate"),
        value_and_grad=None if any(each is None for each in stored) else stored,  # pyright: ignore
        accumulates=not searches,
    )


def _records(tree: PyTree) -> list[Any]:
    return list(filter(_is_record, jax.tree.leaves(tree, is_leaf=_is_record)))


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")
