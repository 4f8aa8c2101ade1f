"""Terms that treat their examples alike become one term, which is compiled once.

They may differ in what does not depend on the example: which parameters they read, and constants.
Each row then looks those up by the number of its term.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_bp._jaxprs import Operation, Program
from jaxopt_bp._trees import PyTree
from jaxopt_bp.objectives.criteria import Squares
from jaxopt_bp.objectives.term import Term

_LEAST_TERMS = 4
# Each row gets a copy of what it looks up, so larger values must be common to all the terms.
_MOST_LOOKED_UP = 16


class _Outline(NamedTuple):
    """A term's program, cut where the example comes in.

    Attributes:
      before: The operations that do not depend on the example.
      after: The others.
      handed: The values that those read from `before`, the constants or the parameters.
      origins: For each of them, a number that is the same in any term that computes it alike.
      key: Equal for terms that can be stacked.
    """

    before: list[Operation]
    after: list[Operation]
    handed: list[int]
    origins: list[int]
    key: Hashable


def stack_like_terms(terms: list[Term], leaves: list[jax.Array]) -> list[Term]:
    """The same loss in fewer terms, if many are alike."""
    if len(terms) < _LEAST_TERMS or not isinstance(terms[0].criterion, Squares):
        return terms
    known: dict[Hashable, int] = {}
    sets: dict[Hashable, list[tuple[Term, _Outline]]] = {}
    for index, term in enumerate(terms):
        outline = _outline(term, len(leaves), known)
        can_stack = term.rows is not None and term.is_mappable
        sets.setdefault(outline.key if can_stack else index, []).append((term, outline))
    stacked = lambda each: (
        [_stack(each, leaves)] if len(each) >= _LEAST_TERMS else [t for t, _ in each]
    )
    return [term for members in sets.values() for term in stacked(members)]


def _outline(term: Term, num_leaves: int, known: dict[Hashable, int]) -> _Outline:
    program, number = term.program, lambda key: known.setdefault(key, len(known))
    origins = {value: number(i) for i, value in enumerate(program.inputs[:num_leaves])}
    origins |= {value: number(program.constant_key(value)) for value in program.constants}
    names = {value: (place,) for place, value in enumerate(program.inputs[num_leaves:])}
    before, after, handed, steps = [], [], {}, []

    def name(value: int) -> Hashable:
        return names[value] if value in names else handed.setdefault(value, len(handed))

    for operation in program.operations:
        if names.keys().isdisjoint(operation.inputs):
            before.append(operation)
            key = operation.key, *(origins[value] for value in operation.inputs)
            origins |= {value: number((key, i)) for i, value in enumerate(operation.outputs)}
        else:
            after.append(operation)
            steps.append((operation.key, *map(name, operation.inputs)))
            names |= {value: (len(steps), i) for i, value in enumerate(operation.outputs)}
    steps.append(name(program.outputs[0]))
    is_small = lambda v: program.size(v) <= _MOST_LOOKED_UP and program.holds(v, jnp.number)
    kinds = [(program.types[value], -1 if is_small(value) else origins[value]) for value in handed]
    example = [program.types[value] for value in program.inputs[num_leaves:]]
    key = jax.tree.structure(term.rows), term.is_drawn, *example, *steps, *kinds
    return _Outline(before, after, list(handed), [origins[value] for value in handed], key)


def _stack(members: list[tuple[Term, _Outline]], leaves: list[jax.Array]) -> Term:
    terms, outlines = [term for term, _ in members], [outline for _, outline in members]
    first, outline = members[0]

    def handed_by(term: Term, outline: _Outline, leaves: list[jax.Array]) -> list[Any]:
        values = term.program.constants | dict(zip(term.program.inputs, leaves, strict=False))
        values = Program.evaluate(outline.before, values)
        return [values[value] for value in outline.handed]

    def function(leaves: list[jax.Array], example: PyTree) -> jax.Array:
        row, owner, _ = example
        values = dict(zip(first.program.inputs[len(leaves) :], jax.tree.leaves(row), strict=True))
        choices = zip(*(handed_by(*member, leaves) for member in members), strict=True)
        for place, (value, options) in enumerate(zip(outline.handed, choices, strict=True)):
            is_common = len({each.origins[place] for each in outlines}) == 1
            values[value] = options[0] if is_common else jnp.stack(options)[owner]
        return Program.evaluate(outline.after, values)[first.program.outputs[0]]

    owners = np.repeat(np.arange(len(terms), dtype=np.uint32), [term.num_rows for term in terms])
    columns = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(term.rows for term in terms))
    weight = jnp.stack([term.weight for term in terms])[owners]
    rows = columns, jnp.asarray(owners), weight
    example = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    program = Program(function, leaves, example)
    return first._replace(
        function=function, program=program, rows=rows, num_rows=len(owners), weight=weight
    )
