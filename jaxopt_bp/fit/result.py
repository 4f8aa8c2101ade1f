"""What `fit` returns."""

import dataclasses
import enum
import html
from collections import namedtuple
from typing import Any, NamedTuple, cast

import jax
import jax.core
import numpy as np

from jaxopt_bp._compile import Mixed
from jaxopt_bp._report import read_on_host
from jaxopt_bp._trees import PyTree, entry_name, is_array, is_inexact_array, is_known

_MOST_SHOWN = 16


class Status(enum.IntEnum):
    """Why a fit ended.

    Attributes:
      CONVERGED: It is at a minimum, or met `target_loss` or `tolerance`.
      STALLED: No step lowers the loss, yet a target is unmet or this is not a minimum.
      MAX_STEPS: It used up `max_steps`. Continue with `state=`.
      VALIDATION: The validation loss stopped improving, or that on a sampler's held-out rows.
      NON_FINITE: The loss or its gradient is NaN or infinite.
      INTERRUPTED: Ctrl-C or the callback ended it.
      ERROR: A step raised an exception, which is `result.error`.
    """

    CONVERGED = 0
    STALLED = 1
    MAX_STEPS = 2
    VALIDATION = 3
    NON_FINITE = 4
    INTERRUPTED = 5
    ERROR = 6


class History(NamedTuple):
    """Entry i belongs to the point after i steps of this call. Entries past the end are NaN.

    A field is None where the fit has no such quantity.

    Attributes:
      loss: The loss on all the data, or on the samplers' held-out rows. With those or with
        minibatches it repeats between evaluations.
      validation: The validation loss, likewise.
      batch_loss: The loss on the minibatch that led to this point, before the step. For a
        least-squares method on samplers, that after the step.
      damping: The optimizer's damping.
      learning_rate: The optimizer's learning rate or step length.
      params: With `record_params`, the trainable parameters, stacked along a first axis.
      weights: With `balance`, a dict of the groups' weights, by which `loss` is measured.
      share: With samplers, the share of their rows that the next step may keep to.
    """

    loss: Any
    validation: Any = None
    batch_loss: Any = None
    damping: Any = None
    learning_rate: Any = None
    params: PyTree = None
    weights: Any = None
    share: Any = None


class FitState(NamedTuple):
    """All that a fit needs to continue. It is a pytree of arrays, ready for a checkpoint.

    Attributes:
      params: The last trainable parameters, with None for leaves that are set aside.
      optimizer: The optimizer's state.
      step: Steps taken in all calls.
      key: The raw data of the key that orders minibatches and feeds samplers.
      best_params: The best trainable parameters so far.
      best_score: Their validation loss, or else their loss.
      since_best: Evaluations since then, which `patience` limits.
    """

    params: PyTree
    optimizer: PyTree
    step: jax.Array
    key: jax.Array
    best_params: PyTree
    best_score: jax.Array
    since_best: jax.Array

    @property
    def sampling(self) -> Any:
        return None

    @property
    def weights(self) -> Any:
        return None


class AdaptiveFitState(namedtuple("AdaptiveFitState", [*FitState._fields, "sampling", "weights"])):
    """The `FitState` of a fit with samplers or `balance`. Orbax refuses even an empty new field.

    Attributes:
      sampling: With samplers, a `Sampling`; otherwise None.
      weights: With `balance`, a dict of the groups' weights; otherwise None.
    """

    __slots__ = ()


def extended(state: FitState, sampling: Any, weights: Any) -> FitState:
    """`state` with these two, in the shorter form if both are None."""
    common = state[: len(FitState._fields)]
    if sampling is None and weights is None:
        return FitState(*common)
    return cast(FitState, AdaptiveFitState(*common, sampling, weights))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """The outcome of `fit`, a pytree. Under `vmap` every array gains a leading axis.

    Attributes:
      loss: The loss of `params`.
      num_steps: Steps taken in this call.
      status: A `Status`, as an integer array.
      at_minimum: The run ended where the dtype can resolve no further descent.
      history: The `History` of this call.
      state: Pass it as `state=` to continue.
    """

    _params: Mixed
    loss: jax.Array
    num_steps: jax.Array
    status: jax.Array
    at_minimum: jax.Array
    history: History
    state: FitState
    _without_effect: jax.Array

    # What only Python knows is no part of the pytree, so that results still stack.
    _cause = _error = _advice = None

    @property
    def params(self) -> PyTree:
        """The best parameters, by validation loss if there is one, in the form they were given."""
        return self._params.tree

    @property
    def success(self) -> jax.Array:
        """Whether it converged, stopped on validation, or stalled at a true minimum."""
        ended_well = (self.status == Status.CONVERGED) | (self.status == Status.VALIDATION)
        return ended_well | ((self.status == Status.STALLED) & self.at_minimum)

    @property
    def error(self) -> Exception | None:
        """What a step raised, if the status is `ERROR`."""
        return self._error

    @property
    def message(self) -> str:
        """Why the fit ended, in words, and where a value that is not finite came from."""
        return self._summary()[0][1]

    def __repr__(self) -> str:
        return "\n".join(f"{name:<12}{text}" for name, text in self._summary())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (cell("th", name) + cell("td", html.escape(text)) for name, text in self._summary())
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

    def _summary(self) -> list[tuple[str, str]]:
        if isinstance(self.status, jax.core.Tracer) or not is_array(self.status):
            return [("status", repr(self.status)), ("loss", repr(self.loss))]
        status, loss, steps = map(np.asarray, (self.status, self.loss, self.num_steps))
        if status.ndim:
            counts = {each.name: int(np.sum(status == each)) for each in Status}
            finite = loss[np.isfinite(loss)] if np.isfinite(loss).any() else loss
            return [
                ("fits", ", ".join(f"{count} {name}" for name, count in counts.items() if count)),
                ("steps", f"{steps.min()} to {steps.max()}"),
                (
                    "loss",
                    f"{finite.min():.6g} to {finite.max():.6g}, median {np.median(finite):.6g}",
                ),
            ]
        rows = [
            ("status", f"{Status(int(status)).name}: {self._reason()}"),
            ("steps", str(steps)),
            ("loss", f"{loss:.6g}, from {np.asarray(self.history.loss)[0]:.6g}"),
        ]
        if values := _few_values(self.params):
            rows.append(("params", values))
        if self.history.validation is not None:
            best = np.fmin(self.state.best_score, np.asarray(self.history.validation)[steps])
            rows.append(("validation", f"{best:.6g} at params, its lowest"))
        if self.state.weights is not None:
            weights = (f"{name} {float(w):.3g}" for name, w in self.state.weights.items())
            rows.append(("weights", ", ".join(weights)))
        if names := name_coordinates(self.state.params, self._without_effect):
            rows.append(("no effect", ", ".join(names)))
        if evidence := read_on_host(self.state.optimizer).evidence:
            rows.append(("evidence", "{:.1f} effective parameters, noise {:.3g}".format(*evidence)))
        if self._advice:
            rows.append(("precision", self._advice))
        return rows

    def _reason(self) -> str:
        floor = f"at a minimum, as closely as {self.loss.dtype} can tell"
        unlocated = "the loss or its gradient is not finite; outside jit and vmap, fit says where"
        match Status(int(self.status)):
            case Status.CONVERGED if (
                self.at_minimum and read_on_host(self.state.optimizer).evidence
            ):
                return "the evidence has stopped rising"
            case Status.CONVERGED:
                return floor if self.at_minimum else "the target loss or tolerance was met"
            case Status.STALLED if self.at_minimum:
                return f"a success: {floor}, though short of the target loss or tolerance"
            case Status.STALLED if names := name_coordinates(
                self.state.params, self._without_effect
            ):
                return f"{names[0]} has lost its effect, so this is a plateau; try another start"
            case Status.STALLED if self.state.sampling is not None:
                return (
                    "the loss on held-out rows has levelled off short of a solution or the target; "
                    "try another start, balance=True or a larger network, or pass patience= if the "
                    "rows are noisy"
                )
            case Status.STALLED:
                return (
                    "the loss stopped falling, but this may be a plateau, a saddle or a kink; "
                    "try another start or optimizer, or parameters and data near 1"
                )
            case Status.MAX_STEPS:
                return "out of steps; continue with state=result.state"
            case Status.VALIDATION if self.history.validation is None:
                return "the loss on held-out rows has levelled off; params are its best"
            case Status.VALIDATION:
                return "the validation loss stopped improving; params are its best"
            case Status.NON_FINITE if self.num_steps == 0:
                return f"at the start, {self._cause or unlocated}"
            case Status.NON_FINITE:
                return (
                    f"params are the best before; after the last step, {self._cause or unlocated}"
                )
            case Status.ERROR:
                return f"params are the best so far; a step raised {self._cause or 'an exception'}"
            case Status.INTERRUPTED:
                return "params are the best so far; continue with state=result.state"


def _few_values(params: PyTree) -> str:
    """The floating numbers in `params` as text, unless they are many."""
    entries = [each for each in jax.tree.leaves_with_path(params) if _is_number(each[1])]
    if sum(np.size(leaf) for _, leaf in entries) > _MOST_SHOWN:
        return ""

    def text(value: Any) -> str:
        return f"[{', '.join(map(text, value))}]" if np.ndim(value) else f"{value.item():.6g}"

    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in entries)
    is_list = isinstance(params, list | tuple) and not hasattr(params, "_fields")
    pairs = zip(names, (text(np.asarray(leaf)) for _, leaf in entries), strict=True)
    return ", ".join(
        f"{name} = {value}" if name and not is_list else value for name, value in pairs
    )


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_inexact_array(leaf) and is_known(leaf))


def with_notes(result: FitResult, **notes: Any) -> FitResult:
    """Sets its `cause`, `error` or `advice`."""
    vars(result).update({f"_{name}": note for name, note in notes.items()})
    return result


def name_coordinates(params: PyTree, places: Any) -> list[str]:
    """Those of `ravel_real(params)`, as the user would index them. Negative ones are left out."""
    places, names = np.asarray(places), []
    for path, leaf in jax.tree.leaves_with_path(params):
        size = leaf.size * (1 + np.iscomplexobj(leaf))
        for place in places[(places >= 0) & (places < size)]:
            names.append(entry_name(path, np.unravel_index(place % leaf.size, leaf.shape)))
        places = places - size
    return list(dict.fromkeys(names))
