"""Dense quasi-Newton methods: BFGS, and the self-scaled forms of it and of Broyden's family."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxopt_bp._checks import check_choice
from jaxopt_bp._contract import Call, transformation
from jaxopt_bp._report import Report
from jaxopt_bp._trees import PyTree, contract, ravel_real, reduce_together, working_dtype
from jaxopt_bp.linesearch import wolfe
from jaxopt_bp.linesearch.vectors import size, widen
from jaxopt_bp.optimizers.dense_hessian import check_memory

VARIANTS = ("bfgs", "self_scaled_bfgs", "self_scaled_broyden")


class BfgsState(NamedTuple):
    """What `bfgs` keeps beside the state of its search. Vectors go leaf after leaf.

    Attributes:
      factor: The S for which H = SSᵀ.
      point: The parameters at the last update.
      gradient: The gradient g there.
      whitened: Sᵀg, from which the next update has Sᵀy without another pass over S.
      image: H·g, likewise.
      restarts: How often H has been made diagonal, the start included.
    """

    factor: jax.Array
    point: jax.Array
    gradient: jax.Array
    whitened: jax.Array
    image: jax.Array
    restarts: jax.Array

    def report(self) -> Report:
        return Report(full_batch_only=True)


def bfgs(
    variant: str = "self_scaled_broyden", *, memory_limit: int | None = None
) -> optax.GradientTransformationExtraArgs:
    """Dense quasi-Newton: it learns the whole inverse Hessian H from the gradients that it sees.

    For up to a few thousand parameters it reaches a small loss many times sooner than L-BFGS. It
    is called as `optax.lbfgs()` is, and works with `optax.value_and_grad_from_state`. `update`
    needs `params`, `value` and `value_fn`, and takes `bounds` as `fit` does.

    An update corrects H by the last step, and searches along -H·g for the strong Wolfe conditions.
    H is kept as SSᵀ, so rounding cannot make it indefinite. An update reads S twice and rewrites it
    once, in place if the state is donated. If the search finds nothing, S is made diagonal again.

    Args:
      variant: "self_scaled_broyden" and "self_scaled_bfgs" also rescale H in each update, which
        on a network saves most of the steps of plain "bfgs".
      memory_limit: The most bytes for S and one copy of it, by default 2 GiB. Under
        `optax.inject_hyperparams` it belongs in `static_args`.

    Examples:
      >>> import jax.numpy as jnp, optax, jaxopt_bp as bp
      >>> loss = lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
      >>> opt, x = bp.bfgs(), jnp.array([-1.2, 1.0])
      >>> state, value_and_grad = opt.init(x), optax.value_and_grad_from_state(loss)
      >>> for _ in range(50):
      ...     value, grad = value_and_grad(x, state=state)
      ...     step, state = opt.update(grad, state, x, value=value, grad=grad, value_fn=loss)
      ...     x = optax.apply_updates(x, step)
      >>> print(f"{x[0]:.3f} {x[1]:.3f}")
      1.000 1.000

    References:
      Al-Baali, Numerical experience with a class of self-scaling quasi-Newton algorithms, 1998.
    """
    check_choice("variant", variant, VARIANTS)
    options = {"variant": variant, "memory_limit": memory_limit}
    return transformation("bfgs", _init, _rule, needs=("params", "value", "value_fn"), **options)


def _init(params: PyTree, *, memory_limit: int | None, **_: Any) -> tuple:
    search = wolfe.initial_state(params)
    check_memory("bfgs", params, memory_limit, "Use L-BFGS, as in optax.lbfgs()", copies=2)
    count, dtype = size(params), working_dtype(params)
    arrays = (jnp.zeros(shape, dtype) for shape in ((count, count), count, count, count, count))
    return BfgsState(*arrays, jnp.int32(0)), search  # pyright: ignore[reportCallIssue]


def _rule(
    updates: PyTree, state: tuple, params: PyTree, call: Call, *, variant: str, **_: Any
) -> tuple[PyTree, tuple]:
    (last, search), (point, unravel) = state, ravel_real(widen(params))
    gradient = ravel_real(updates)[0].astype(point.dtype)
    is_finite = jnp.isfinite(jnp.sum(gradient + point))
    point, gradient = optax.tree.where(is_finite, (point, gradient), (last.point, last.gradient))
    restarts = (last.restarts == 0) | (is_finite & ~search.info.accepted)
    # With weights that move, only the search's last gradient is of the same function as before.
    change = ravel_real(search.grad)[0] - last.gradient if call.has_weights else None
    if call.box is None:
        own = _next_state(last, point, gradient, change, None, restarts, variant)
        direction = -own.image
    else:
        # Bertsekas's two-metric projection: what is about to meet a bound follows its own slope.
        descent = jnp.where(restarts, 0, -jnp.sum(last.factor**2, 1) * gradient)
        ahead = call.box.moved(params, unravel(descent))
        free = ravel_real(call.box.inward(ahead, unravel(gradient), -1))[0] == gradient
        own = _next_state(last, point, gradient, change, free, restarts, variant)
        direction = jnp.where(free, -own.image, descent)
    call = call._replace(grad=updates) if call.grad is None else call
    updates, search = wolfe.search(unravel(direction), search, params, call, **wolfe.QUASI_NEWTON)
    return updates, (own, search)


def _next_state(
    last: BfgsState,
    point: jax.Array,
    gradient: jax.Array,
    change: jax.Array | None,
    free: jax.Array | None,
    restarts: jax.Array,
    variant: str,
) -> BfgsState:
    """S after the step s to `point`. The `change` y in the gradient is by default the plain one."""
    factor, step, slope = last.factor, point - last.point, gradient
    is_plain = change is None and free is None
    change = gradient - last.gradient if change is None else change
    if free is not None:
        # The slopes of what stood on a bound would make the others' curvature look too large.
        slope, change = jnp.where(free, gradient, 0), jnp.where(step != 0, change, 0)
    whitened = contract(factor, slope, 0)
    image = contract(factor, whitened, 1)
    y = whitened - last.whitened if is_plain else contract(factor, change, 0)
    image_of_y = image - last.image if is_plain else contract(factor, y, 1)
    moved = image_of_y if free is None else jnp.where(step != 0, image_of_y, 0)

    # From here on s and y are in the coordinates in which H is the identity.
    before = last.whitened
    products = step * last.gradient, before * before, step * change, y * y, before * y
    _, sums = reduce_together(sums=[*products, step * slope, moved * slope])
    fall, squares, curvature, length, cross, step_slope, moved_slope = sums
    distance = fall / squares
    b, h, overlap = distance * fall / curvature, length / curvature, distance * cross / length
    tau, phi = _parameters(variant, b, h, len(point))
    scale = jax.lax.rsqrt(jnp.asarray(tau, point.dtype))
    along = jax.lax.rsqrt(curvature) * jax.lax.rsqrt(length)
    across = scale * phi * h / curvature / (1 + jnp.sqrt(1 + phi * jnp.maximum(b * h - 1, 0)))
    learns = (curvature > 0) & jnp.isfinite(along + across / h + scale / length + overlap)
    scale, keep = jnp.where(learns, scale, 1), lambda x: jnp.where(learns, x, 0)

    def columns(step: jax.Array, moved: jax.Array) -> tuple[jax.Array, jax.Array]:
        return keep(along * step - scale / length * moved), keep(across * (step - moved / h))

    def rows(y: jax.Array, before: jax.Array) -> tuple[jax.Array, jax.Array]:
        return keep(y), keep(distance * before - overlap * y)

    # S becomes scale·S + Σ column·rowᵀ, and what is known of the old one gives the new products.
    dot = lambda left, right: left[0] * right[0] + left[1] * right[1]
    left, right, shares = columns(step, moved), rows(y, before), columns(step_slope, moved_slope)
    whitened = scale * whitened + dot(shares, right)
    _, overlaps = reduce_together(sums=[row * whitened for row in right])
    image = scale * image + dot(shares, rows(image_of_y, last.image))
    image = scale * image + dot(overlaps, left)
    factor = scale * factor + jnp.outer(left[0], right[0]) + jnp.outer(left[1], right[1])
    state = BfgsState(factor, point, gradient, whitened, image, last.restarts)
    # Unlike `cond`, a loop that does not run leaves the matrix where it is.
    is_due = lambda state: restarts & (state.restarts == last.restarts)
    return jax.lax.while_loop(is_due, lambda state: _restarted(state, slope), state)


def _parameters(variant: str, b: jax.Array, h: jax.Array, count: int) -> tuple[Any, Any]:
    """The τ that H is divided by, and the φ that is 1 for BFGS and 0 for DFP."""
    tau = jnp.minimum(1, 1 / b)
    if variant != "self_scaled_broyden":
        return 1 if variant == "bfgs" else tau, 1
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps)
    # This is 1 - √(a / (1 + a)), in a form that does not cancel.
    rho = jnp.minimum(1, h / (1 + a) / (1 + jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, rho)
    q = sigma ** (1 / (1 - count)) if count > 1 else 1
    tau = jnp.where(theta <= 0, jnp.minimum(tau * q, sigma), tau * jnp.minimum(q, 1 / theta))
    return tau, (1 - theta) / sigma


def _restarted(state: BfgsState, slope: jax.Array) -> BfgsState:
    """For a trial of length 1. Every other time that is relative, to end a stall due to units."""
    sizes = jnp.where((state.restarts % 2 == 1) & (state.point != 0), jnp.abs(state.point), 1)
    largest = jnp.max(jnp.abs(sizes * slope), initial=0)
    roots = sizes * jax.lax.rsqrt(largest * jnp.linalg.norm(sizes * slope / largest))
    roots = jnp.where((roots > 0) & jnp.isfinite(roots), roots, 1)
    products = {"whitened": roots * slope, "image": roots * (roots * slope)}
    # XLA would lift the mask of `jnp.diag` out of the loop, and so compute it in every update.
    factor = jnp.fill_diagonal(jnp.zeros_like(state.factor), roots, inplace=False)
    return state._replace(factor=factor, restarts=state.restarts + 1, **products)
