"""What a fit would run, found by tracing it."""

import contextlib
import dataclasses
import html
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxopt_bp._contract import Hints
from jaxopt_bp._report import read_report
from jaxopt_bp._trees import PyTree, is_inexact_array
from jaxopt_bp.curvature.plan import Plan, readable_size
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.fit import fit
from jaxopt_bp.fit.job import default_optimizer, with_keywords

_SOLVERS = {
    None: "none: this optimizer takes the loss and its derivatives, and forms no JᵀJ",
    "dense": "dense: holds the whole Jacobian, and factors it by QR",
    "primal": "primal: factors JᵀJ, {n:,} × {n:,}",
    "dual": "dual: factors JJᵀ, {m:,} × {m:,}",
    "cg": "cg: conjugate gradient, with no matrix",
}
_MOST_LISTED = 12


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table.

    Attributes:
      solver: "dense", "primal", "dual" or "cg". None, and nothing else, for an optimizer outside
        the Levenberg-Marquardt family.
      num_parameters: How many real numbers are trained.
      num_residuals: How many residuals a step has, at most.
      layers: The leaves on the fast path, weights and their biases, as in `params[0]['w']`.
      others: For each other trained leaf, why it takes whole columns of the Jacobian.
      memory: About how many bytes a step needs.
      work: About how many multiplications an exact step takes to form and factor its system.
      portions: A step takes from one to all of so many portions of the samplers' rows.
    """

    solver: str | None = None
    num_parameters: int = 0
    num_residuals: int = 0
    layers: tuple[str, ...] = ()
    others: dict[str, str] = dataclasses.field(default_factory=dict)
    memory: int = 0
    work: int = 0
    portions: int = 1

    def __repr__(self) -> str:
        return "\n".join(f"{name:<14}{text}" for name, text in self._rows())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _rows(self) -> list[tuple[str, str]]:
        n, m = self.num_parameters, self.num_residuals
        rows = [("solver", _SOLVERS[self.solver].format(n=n, m=m))]
        if self.solver is None:
            return rows
        first = f", of which the first steps take 1/{self.portions}" if self.portions > 1 else ""
        rows += [
            ("size", f"{n:,} parameters, {m:,} residuals{first}"),
            ("memory", f"about {readable_size(self.memory)}"),
            ("work", f"about {self.work:.1e} multiplications a step"),
            ("dense layers", _listing(self.layers) or "none"),
        ]
        for place, reason in enumerate(dict.fromkeys(self.others.values())):
            names = tuple(name for name, its in self.others.items() if its == reason)
            rows.append(("" if place else "other leaves", f"{_listing(names)}: {reason}"))
        return rows


class _Found(Exception):
    """Ends the trace once the plan is made."""


def explain(
    loss: Callable[..., jax.Array],
    params: PyTree,
    data: PyTree = None,
    optimizer: optax.GradientTransformation | None = None,
    **options: Any,
) -> Explanation:
    """Says how `fit` would solve for a step, and which leaves miss the fast path. Compiles nothing.

    A dense layer's Jacobian is kept as its inputs and sensitivities, which for a wide layer is
    many times cheaper than its columns. The arguments are those of `fit`, such as `args`.

    Examples:
      >>> import jax.numpy as jnp, jaxopt_bp as bp
      >>> params = {"v": jnp.ones((40, 40)), "w": jnp.ones((40, 40))}
      >>> loss = bp.squared_error(lambda p, x: jnp.tanh(x @ p["v"]) @ jnp.abs(p["w"]) - x)
      >>> found = bp.explain(loss, params, jnp.ones((10, 40)))
      >>> print(found.solver, *found.layers)
      dual params['v']
      >>> print(found.others["params['w']"])
      it goes through abs, which is not a matrix product
    """
    method = with_keywords(optimizer or default_optimizer(loss, params, None))
    found = [Explanation()]

    def observe(problem: Problem, plan: Plan) -> None:
        found.append(_describe(problem, plan))
        raise _Found

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        report = read_report(state)
        if report.reads_hints or report.info is not None:
            extra["hints"] = extra.get("hints", Hints())._replace(observer=observe)
        return method.update(updates, state, params, **extra)

    observed = optax.GradientTransformationExtraArgs(method.init, update)
    options["max_steps"] = 1
    with contextlib.suppress(_Found):
        jax.eval_shape(lambda: fit(loss, params, data, observed, **options).loss)
    return found[-1]


def _describe(problem: Problem, plan: Plan) -> Explanation:
    paths = (path for path, x in jax.tree.leaves_with_path(problem.params) if is_inexact_array(x))
    names = [
        ["params" + jax.tree_util.keystr(next(paths)) for _ in run] for run in problem.packing.runs
    ]
    reasons = _reasons(problem)
    lengths = (term.num_rows * term.num_outputs for term in problem.terms)
    return Explanation(
        solver=plan.form,
        num_parameters=problem.layout.size,
        num_residuals=problem.devices.size * sum(lengths),
        layers=tuple(name for i, run in enumerate(names) for name in run if i not in reasons),
        others={name: reasons[i] for i, run in enumerate(names) for name in run if i in reasons},
        memory=plan.memory,
        work=plan.work,
        portions=max(1, *(term.portions for term in plan.terms)),
    )


def _reasons(problem: Problem) -> dict[int, str]:
    """For each of the layout's leaves that some term does not have in a layer, why not."""
    layout, reasons = problem.layout, {}
    if layout.is_small:
        return dict.fromkeys(range(len(layout.leaves)), "the problem is too small to need layers")
    for term, layers in zip(problem.terms, layout.layers, strict=True):
        matrices = layout.read_matrices(term)
        for part in (part for part in layout.parts if part.leaf not in layers):
            reason = matrices.get(part.leaf, "it is neither a matrix nor a dense layer's own bias")
            if not isinstance(reason, str):
                reason = "another group gives it another bias, or other norms"
            if not part.is_layer and not term.program.readers(term.program.inputs[part.leaf]):
                continue
            is_named = term.name is not None and part.leaf in matrices
            reasons.setdefault(part.leaf, f"in {term.name!r}, {reason}" if is_named else reason)
            if part.bias is not None:
                reasons.setdefault(part.bias, reasons[part.leaf])
    unused = (part.leaf for part in layout.parts if not part.is_layer)
    return dict.fromkeys(unused, "the loss does not use it") | reasons


def _listing(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
