"""Says where a value that is not finite comes from, and what an error in a step means."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from jaxopt_bp._compile import jit_arrays
from jaxopt_bp._derivatives import find_modes, jacobian
from jaxopt_bp._packing import unpacked
from jaxopt_bp._trees import PyTree, is_inexact_array, is_known, ravel_real
from jaxopt_bp.fit.job import Job
from jaxopt_bp.fit.result import name_coordinates
from jaxopt_bp.objectives.term import FRUGAL_BYTES, Term

_ROWS_AT_ONCE = 64


def locate_non_finite(job: Job, params: PyTree, noun: str) -> str | None:
    """The first cause that it finds at `params`: among them, in the loss, or in a derivative."""
    if not all(map(is_known, jax.tree.leaves((params, job.data, job.args)))):
        return None
    if found := _first_entry("params", unpacked(params)):
        return found
    losses: Any = jax.device_get(_row_losses(job, params))
    for (residual, name, data, by_row), values in zip(_groups(job, noun), losses, strict=True):
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            cause = _first_entry(name, data, row if by_row else None)
            cause = cause or _first_entry("args", job.args)
            cause = cause or _first_entry("params", job.loss.complete(params))
            place = f" at row {row} of {name}" if by_row else ""
            count = np.sum(~np.isfinite(values))
            others = f" (and at {count - 1:,} more)" if count > 1 else ""
            guess = "look for a log, root or division out of its domain, or for an overflow"
            return f"the loss{residual} is {_word(values[row])}{place}{others}: {cause or guess}"
    if not jnp.isfinite(job.full_loss(params)):
        return f"the loss overflows {losses[0].dtype} as its terms are added; scale them down"
    slopes: Any = jax.device_get(_slopes(job, params))
    for (residual, name, data, by_row), places in zip(_groups(job, noun), slopes, strict=True):
        for row in np.flatnonzero(places >= 0)[:1]:
            (parameter,) = name_coordinates(unpacked(params), places[row : row + 1])
            cause = _first_entry(name, data, row if by_row else None)
            return (
                f"the loss is finite, but the derivative{residual} by {parameter} is not"
                + (f", at row {row} of {name}" if by_row else "")
                + (f": {cause}" if cause else "")
            )
    return None


def check_domain(job: Job, params: PyTree) -> None:
    """Refuses a start at which a `loss_fn` makes no finite number of finite outputs and data."""
    if job.objective is None or not job.objective.criterion.is_general:
        return
    if not all(map(is_known, jax.tree.leaves((params, job.data, job.args)))):
        return
    losses: Any = jax.device_get(_row_losses(job, params))
    entries = zip(job.objective.groups, _groups(job, "data"), losses, strict=True)
    for place, (group, (_, name, data, by_row), values) in enumerate(entries):
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            example = jax.tree.map(lambda leaf, row=row: leaf[row], data) if by_row else None
            outputs = _terms(job, params)[place].function(jax.tree.leaves(params), example)
            if _first_entry(name, (outputs, example if by_row else data, job.args)):
                continue
            text = lambda array: np.array2string(np.asarray(array), precision=4, threshold=8)
            shown = ", ".join(map(text, jax.tree.leaves(example)))
            raise ValueError(
                f"{group.label('loss_fn')} is {_word(values[row])} at the start"
                + (f" in {np.sum(~np.isfinite(values)):,} of the rows of {name}, first" * by_row)
                + (f" in row {row}, which is ({shown})," * by_row)
                + f" for the outputs {text(outputs)}. A target or an output is outside its domain: "
                "look for a log, root or division of one, or for an overflow."
            )


def describe_error(error: Exception) -> str:
    """JAX wraps what a callback raised in a traceback, whose last error is the cause."""
    text = f"{type(error).__name__}: {error}"
    cause = re.findall(r"^\w*(?:Error|Exception): .*", text, re.MULTILINE) or text.splitlines()
    advice = ""
    if "Equinox" in text:
        advice = (
            " A trial step may go where a solver fails. Pass throw=False to Diffrax, Optimistix or "
            "Lineax, and return jnp.nan unless it succeeded, so that the step is rejected."
        )
    return f"{cause[-1].lstrip('_').rstrip('.')}.{advice}"


def _groups(job: Job, noun: str) -> list[tuple[str, str, PyTree, bool]]:
    """For each: its name within a sentence, that of its data, the data, and whether it has rows."""
    if job.objective is None:
        return [("", noun, job.data, False)]
    return [
        (
            "" if group.name is None else f" of group {group.name!r}",
            group.label(noun),
            part,
            group.per_example and part is not None,
        )
        for group, part in zip(job.objective.groups, job.objective.split(job.data), strict=True)
    ]


def _terms(job: Job, params: PyTree) -> list[Term]:
    objective: Any = job.objective
    leaves, structure = jax.tree.flatten(params)
    rebuild = lambda leaves: job.loss.complete(structure.unflatten(leaves))
    return objective.bind(rebuild, leaves, objective.split(job.data), job.args)


@jit_arrays
def _row_losses(job: Job, params: PyTree) -> list[jax.Array]:
    if job.objective is None:
        return [job.full_loss(params)[None]]
    return [term.losses(jax.tree.leaves(params), FRUGAL_BYTES) for term in _terms(job, params)]


@jit_arrays
def _slopes(job: Job, params: PyTree) -> list[jax.Array]:
    """For each row of each group, the first coordinate whose derivative is not finite, or -1."""
    point, unravel = ravel_real(params)

    def first(function: Any) -> jax.Array:
        vector = lambda point: jnp.ravel(function(unravel(point)))
        size, modes = jax.eval_shape(vector, point).size, find_modes(vector, point)
        matrix, _ = jacobian(lambda x: (vector(x), None), point, size, modes, job.repairs)
        is_bad = ~jnp.all(jnp.isfinite(matrix), 0)
        return jnp.where(jnp.any(is_bad), jnp.argmax(is_bad), -1)

    def of_term(term: Term) -> jax.Array:
        def one(example: PyTree) -> jax.Array:
            outputs = lambda params: term.function(jax.tree.leaves(params), example)
            loss = lambda params: term.criterion.value(outputs(params), example)
            return first(outputs if job.repairs else loss)

        if term.rows is None:
            return one(None)[None]
        return jax.lax.map(one, term.rows, batch_size=_ROWS_AT_ONCE if term.is_mappable else None)

    if job.objective is None:
        return [first(job.full_loss)[None]]
    return [of_term(term) for term in _terms(job, params)]


def _first_entry(name: str, tree: PyTree, row: Any = None) -> str | None:
    """The first entry of `tree`, or of this row of it, that is not finite."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not is_inexact_array(leaf):
            continue
        array, first = np.asarray(leaf), () if row is None else (int(row),)
        for index in np.argwhere(~np.isfinite(array[first]))[:1]:
            place = (*first, *map(int, index))
            where = f" at {list(place)}" if place else ""
            if name not in ("params", "args") and 1 <= len(place) <= 2:
                where = " in " + ", ".join(
                    map("{} {}".format, ("row", "column"), place, strict=False)
                )
            return f"{name}{keystr(path)} is {_word(array[place])}{where}"
    return None


def _word(value: Any) -> str:
    return "NaN" if np.isnan(value) else "infinite"
