"""Chooses, from shapes alone, how a system is solved and how many rows are handled at once."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax

from jaxopt_bp._checks import check_choice, check_range
from jaxopt_bp.curvature.hardware import PROFILES, Hardware
from jaxopt_bp.curvature.problem import Problem
from jaxopt_bp.curvature.structure.gram import is_large_layer
from jaxopt_bp.curvature.structure.jacobian import TermPlan
from jaxopt_bp.curvature.structure.layers import num_vectors
from jaxopt_bp.curvature.structure.layout import Layout, Part
from jaxopt_bp.curvature.structure.portions import count_portions
from jaxopt_bp.objectives.term import Term

SOLVERS = ("auto", "cholesky", "qr", "dense", "cg")

# Up to these sizes the dense solver's slower steps cost less than compiling another solver.
_DENSE_PARAMETERS = 32
_DENSE_WORK = 2 * 10**6
# It holds J, the matrix that it factors, and Q.
_DENSE_COPIES = 4
# Below this many multiplications, many blocks take longer to compile than they save.
_STRUCTURED_WORK = 10**7
# A direct solve holds the matrix, its blocks, its factor, and the same in higher precision.
MATRIX_COPIES = 6
# With fewer residuals, a sample that serves a network is most of them.
_LEAST_SAMPLED = 2**14
# Steps, gradients, residuals and their like.
_VECTOR_COPIES = 16
# Up to this many multiplications, a float64 matrix in every step costs less than compiling both.
_SLIGHT_WORK = 3 * 10**7
# Widening an entry of J costs as much as this many.
_COPY_WORK = 50
# Exact steps are worth this many Jacobian products with conjugate gradient.
_CG_PRODUCTS = 20000
# An inexact step costs this many products' multiplications at a Gram matrix's rate.
INEXACT_PRODUCTS = 250
# And a trial of a step this many.
TRIAL_PRODUCTS = 8
# Multiplications a product may take for conjugate gradient still to be run to full accuracy.
_CHEAP_PRODUCT = 2 * 10**7
# Its preconditioner diagonalises a matrix for each side of a layer, in so many copies.
_WIDEST_FACTOR, _FACTOR_COPIES = 4096, 3
# A sampler with fewer rows in each portion is taken whole.
_LEAST_PORTION = 4
# The most numbers in stored portions, which are cleared in every step.
_MOST_STORED = 2**24


class Plan(NamedTuple):
    """How a system is solved. It is hashable, and holds no array.

    Attributes:
      form: "dense" (J itself), "primal" (n × n), "dual" (m × m) or "cg" (no matrix).
      precision: Where a factor of the primal or dual form gets its digits. In every step: from a
        "qr" of the Jacobian, or a "float64" matrix. When Cholesky has run out of them: from
        "float64 if needed", or a "second pass" over the Jacobian. With "none" it cannot.
      qr_fits: There is memory for the Jacobian that a QR or a second pass needs.
      straight: A step does some needless work, where that saves it a branch.
      fits_at_once: How many problems like this one the memory holds together; None for any number.
      cached_numbers: How many numbers the device works on fastest.
      exact_cg: Conjugate gradient runs to full accuracy.
      kernel_rows: Rows of the m × m matrix that are formed at once.
      inexact_cost: What an inexact step by conjugate gradient costs, as a share of an exact one;
        None unless that is far less.
      trial_cost: What a trial of a step costs, likewise.
      preconditioned: The parts of the layout that conjugate gradient has Kronecker factors for.
      terms: A plan for each term.
      memory: About how many bytes a step holds.
      work: About how many multiplications its system takes.
    """

    form: str
    precision: Literal["qr", "float64", "float64 if needed", "second pass", "none"]
    qr_fits: bool
    straight: bool
    fits_at_once: int | None
    cached_numbers: int
    exact_cg: bool
    kernel_rows: int
    inexact_cost: float | None
    trial_cost: float
    preconditioned: tuple[int, ...]
    terms: tuple[TermPlan, ...]
    memory: int
    work: int

    @property
    def needs_all_rows(self) -> bool:
        """Whether J is kept whole, on every device."""
        return self.form in ("dense", "dual")


class _Sizes(NamedTuple):
    """What one example costs.

    Attributes:
      kept: Numbers in its Jacobian rows.
      passing: Numbers that one pass through the residual produces.
      gram: Numbers in the operands of its share of JᵀJ.
      gram_work: Multiplications for that share.
      product: Multiplications for a product with its rows.
      expanded: Numbers in its rows as a plain matrix, if a precise factor needs that.
    """

    kept: int
    passing: int
    gram: int
    gram_work: int
    product: int
    expanded: int = 0


def solver_options(solver: str, memory_limit: Any, hardware: str | None) -> dict[str, Any]:
    """Checks the options that all least-squares methods share, and returns them by name."""
    check_choice("solver", solver, SOLVERS)
    if hardware is not None:
        check_choice("hardware", hardware, tuple(PROFILES))
    if isinstance(memory_limit, jax.Array):
        raise TypeError(
            "memory_limit must be a Python number of bytes. "
            "Under optax.inject_hyperparams, list 'memory_limit' in static_args."
        )
    check_range("memory_limit", memory_limit, 0)
    return {"solver": solver, "memory_limit": memory_limit, "hardware": hardware}


def make_plan(
    problem: Problem, hardware: Hardware, solver: str = "auto", memory_limit: float | None = None
) -> Plan:
    """The cheapest form that fits."""
    terms, layout, devices = problem.terms, problem.layout, problem.devices.size
    limit = hardware.memory_limit if memory_limit is None else memory_limit
    room = limit / layout.dtype.itemsize
    sizes = [
        _sizes(term, layout, layers) for term, layers in zip(terms, layout.layers, strict=True)
    ]
    pairs = list(zip(terms, sizes, strict=True))
    n = layout.size
    m = devices * sum(term.num_rows * term.num_outputs for term in terms)
    kernel_work, dual_rows = _dual_sizes(terms, layout)
    one_example = max(3 * size.kept + size.gram for size in sizes)
    passing = devices * sum(t.num_rows * s.passing * (1 + t.num_outputs) for t, s in pairs)
    needs = {
        "dense": _DENSE_COPIES * (m + n) * n + passing,
        "primal": MATRIX_COPIES * n**2 + one_example,
        "dual": MATRIX_COPIES * m**2 + 4 * m * dual_rows,
    }
    dual_qr = needs["dual"] + 3 * m * n
    if solver == "qr":
        needs["dual"] = dual_qr
    product = devices * sum(term.num_rows * size.product for term, size in pairs)
    # A factorization runs at about a third of the rate of a matrix product.
    is_small = n <= _DENSE_PARAMETERS and m * n**2 <= _DENSE_WORK and not layout.is_network
    costs = {
        "dense": 0 if solver == "dense" or (solver == "auto" and is_small) else math.inf,
        "primal": devices * sum(term.num_rows * size.gram_work for term, size in pairs) + n**3 / 2,
        "dual": m**2 * kernel_work + m**3 / 2 if m < n else math.inf,
        "cg": _CG_PRODUCTS * product,
    }
    direct = ["dense"] if solver == "dense" else [f for f in needs if costs[f] < math.inf]
    allowed = [form for form in direct if needs[form] <= room and solver != "cg"]
    if solver == "cg" or (solver == "auto" and (not allowed or m * n > _CHEAP_PRODUCT)):
        allowed.append("cg")
    if not allowed:
        needed = min(needs[form] for form in direct) * layout.dtype.itemsize
        raise ValueError(
            f"solver={solver!r} needs {readable_size(needed)} for {n:,} parameters and {m:,} "
            f"residuals, but memory_limit is {readable_size(limit)}. Raise it, or use "
            "solver='auto', which turns to conjugate gradient."
        )
    form = min(allowed, key=lambda form: costs[form])
    spare = (room - (MATRIX_COPIES * min(m, n) ** 2 if form != "cg" else 0)) / len(terms)
    qr_fits = form != "dual" or dual_qr <= room
    precision = _precision(
        solver, hardware, layout.dtype, costs[form] + _COPY_WORK * m * n, qr_fits
    )
    if precision in ("qr", "second pass"):  # These expand a chunk of the Jacobian, and copy it.
        pairs = [(t, s._replace(expanded=n * t.num_outputs)) for t, s in pairs]
    plans = [_plan_term(*pair, layout, hardware, form, spare, m // devices) for pair in pairs]
    if form == "primal" and any(term.is_drawn for term in terms):
        plans = _in_portions(pairs, plans, hardware, spare, n)
    exact_cg = m * n <= _CHEAP_PRODUCT
    inexact = (INEXACT_PRODUCTS * product + hardware.launch_delay) / max(costs[form], 1)
    pays = solver == "auto" and form != "cg" and not exact_cg and inexact < 0.2
    preconditioned = _preconditioned(layout, room / 2)
    needs["cg"] = _FACTOR_COPIES * sum(w**2 for i in preconditioned for w in layout.parts[i].shape)
    if form == "dual" and precision == "second pass":
        needs["dual"] = dual_qr
    held = needs[form] + sum(_held(*pair, plan) for pair, plan in zip(pairs, plans, strict=True))
    held += _VECTOR_COPIES * (m + n)
    return Plan(
        form=form,
        precision=precision,
        qr_fits=qr_fits,
        straight=hardware.stops_for_host,
        fits_at_once=max(1, int(room / held)) if memory_limit is None else None,
        cached_numbers=hardware.chunk_bytes // layout.dtype.itemsize,
        exact_cg=exact_cg,
        kernel_rows=math.ceil(m / max(1, math.ceil(m / hardware.kernel_rows))),
        inexact_cost=inexact if pays else None,
        trial_cost=TRIAL_PRODUCTS * product / max(costs[form], 1),
        preconditioned=preconditioned,
        terms=tuple(plans),
        memory=int(held * layout.dtype.itemsize),
        work=int((costs | {"dense": m * n**2, "cg": INEXACT_PRODUCTS * product})[form]),
    )


def _precision(solver: str, hardware: Hardware, dtype: Any, work: float, qr_fits: bool) -> Any:
    if solver == "qr":
        return "qr"
    if dtype.itemsize == 8 or hardware.float64 == "slow":
        return "second pass" if qr_fits else "none"
    return "float64" if hardware.float64 == "same" or work <= _SLIGHT_WORK else "float64 if needed"


def _held(term: Term, size: _Sizes, plan: TermPlan) -> int:
    """About how many numbers a step holds for one term. A chunk may be there in float64 too."""
    rows = term.num_rows if plan.keep_rows else max(plan.chunk, plan.block)
    passing = size.passing * (1 + term.num_outputs)
    return rows * (2 * size.kept + passing) + 3 * plan.chunk * max(size.gram, size.expanded)


def _preconditioned(layout: Layout, room: float) -> tuple[int, ...]:
    """The dense layers whose factors fit in `room`, the smallest first."""
    chosen = []
    for place, part in sorted(enumerate(layout.parts), key=lambda pair: max(pair[1].shape)):
        needed = _FACTOR_COPIES * sum(width**2 for width in part.shape)
        is_layer = all(part.leaf in layers for layers in layout.layers)
        if is_layer and max(part.shape) <= _WIDEST_FACTOR and needed <= room:
            chosen, room = [*chosen, place], room - needed
    return tuple(sorted(chosen))


def _plan_term(
    term: Term,
    size: _Sizes,
    layout: Layout,
    hardware: Hardware,
    form: str,
    spare: float,
    total: int,
) -> TermPlan:
    itemsize, outputs = layout.dtype.itemsize, term.num_outputs
    passing = size.passing * (1 + outputs)
    fast = hardware.chunk_bytes / itemsize

    def rows_at_once(numbers: int, least: int, enough: float = math.inf, peak: float = 0) -> int:
        # Half of the room is left for the higher precision, and half for what is kept.
        fitting = spare / 4 / max(numbers, peak)
        most = max(1, int(min(max(min(fast / numbers, enough), least), fitting)))
        even = math.ceil(term.num_rows / math.ceil(term.num_rows / most))
        return min(term.num_rows, even if even < 256 else 32 * math.ceil(even / 32))

    kept = term.num_rows * size.kept
    keep_rows = form in ("dense", "dual") or (
        kept + term.num_rows * passing <= spare / 2
        and (kept * itemsize <= hardware.kept_bytes or term.num_rows == 1)
        and (form != "cg" or term.num_rows > 1)
    )
    is_primal = form == "primal"
    per_row = (size.gram if is_primal else 0) + (0 if keep_rows else size.kept + passing)
    least = max(1, hardware.least_rows // math.isqrt(outputs))
    limits = (hardware.chunk_work / max(size.gram_work, 1), size.expanded) if is_primal else ()
    chunk = rows_at_once(max(per_row, 1), least, *limits)
    at_once = term.num_rows if keep_rows else chunk
    passes = max(1, int(min(spare / 4, 64 * fast) / (at_once * size.passing)))
    modes = term.modes(layout.leaves)._replace(passes=passes)
    structured = (
        term.num_rows * outputs >= total / 4 and term.num_rows * size.gram_work > _STRUCTURED_WORK
    )
    from_rows = term.repairs or not modes.products
    block = rows_at_once(2 * size.passing + from_rows * size.kept, 2 * hardware.least_rows)
    rows_fit = keep_rows or (term.num_rows > 1 and size.kept <= spare / 2)
    is_long = not keep_rows or term.num_rows * outputs >= _LEAST_SAMPLED
    sampled = is_primal and chunk < term.num_rows and is_long
    return TermPlan(keep_rows, rows_fit, chunk, block, structured, sampled, modes)


def _in_portions(
    pairs: list[tuple[Term, _Sizes]],
    plans: list[TermPlan],
    hardware: Hardware,
    spare: float,
    n: int,
) -> list[TermPlan]:
    """Cuts all the samplers' rows into one number of portions."""
    drawn = [(t, plan) for (t, _), plan in zip(pairs, plans, strict=True) if t.is_drawn]
    residuals = sum(term.num_rows * term.num_outputs for term, _ in drawn)
    count = count_portions(residuals, n)
    if count < 2 or hardware.stops_for_host:
        return plans

    def cut(term: Term, size: _Sizes, plan: TermPlan) -> TermPlan:
        rows = term.num_rows // count
        if not term.is_drawn or rows < _LEAST_PORTION:
            return plan
        keeps = term.num_rows * size.kept <= min(spare / 2, _MOST_STORED)
        return plan._replace(keep_rows=keeps, chunk=rows, block=rows, sampled=False, portions=count)

    return [cut(*pair, plan) for pair, plan in zip(pairs, plans, strict=True)]


def _sizes(term: Term, layout: Layout, layers: dict) -> _Sizes:
    outputs = term.num_outputs
    kept, large = 0, []
    for part in layout.parts:
        if part.leaf not in layers:
            kept += part.size * outputs
            continue
        uses = num_vectors(term.program, layers[part.leaf])
        kept += uses * part.shape[0] + (uses + part.has_norms) * part.shape[1] * outputs
        if not part.has_norms and is_large_layer(part.shape[0], part.shape[1], uses, outputs):
            large.append(part)
    structured = sum(part.size for part in large)
    plain = layout.size - structured
    work = structured**2 / 2 - sum(part.size**2 for part in large) / 4
    work += outputs * plain * (structured + 0.7 * plain)
    gram = layout.size * (outputs if plain else 1) + structured
    passing = max(1, term.program.intermediate_size // 2)
    return _Sizes(kept, passing, gram, int(work), layout.size + kept + passing)


def _dual_sizes(terms: Sequence[Term], layout: Layout) -> tuple[int, int]:
    """Multiplications per entry of JJᵀ, and numbers kept per residual."""
    work = kept = 0
    for part in layout.parts:
        layers = [layers.get(part.leaf) for layers in layout.layers]
        pairs = zip(terms, layers, strict=True)
        uses = max(num_vectors(t.program, layer) if layer else part.size for t, layer in pairs)
        factored = is_thin_in_dual(part, uses)
        work += uses**2 * sum(part.shape) if factored else part.size
        kept += uses * sum(part.shape) if factored else part.size
    return work, kept


def is_thin_in_dual(part: Part, uses: int) -> bool:
    """Whether a layer can add to JJᵀ more cheaply from its factors, pair of uses by pair."""
    return part.is_layer and not part.is_bounded and uses**2 * sum(part.shape) < part.size


def readable_size(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), 4)
    return f"{size / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
