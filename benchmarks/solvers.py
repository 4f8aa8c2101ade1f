"""Our optimizer and its JAX peers behind one interface, and the loops that time them."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import jaxopt_bp as bp
from benchmarks.harness import Program, Record, Trace, compile_program, forget_compilations, timed
from benchmarks.tasks import Task

# A block of steps is at most this fraction of the run so far. Every solver thus overshoots a mark
# by the same 3% at most (or one step), and one with cheap steps is seldom interrupted.
STEPS_PER_BLOCK_STEP = 32


class Stepper(NamedTuple):
    """`init(params, data)` gives a state; `step(params, state, data)` the next of both."""

    init: Callable[[Any, Any], Any]
    step: Callable[[Any, Any, Any], tuple[Any, Any]]


class Runner(NamedTuple):
    """`run(params, data, trace)` trains until the trace says stop; `costs` is what set-up took."""

    run: Callable[[Any, Any, Trace], None]
    costs: Record


def optax_stepper(loss: Any, optimizer: Any, **keywords: Any) -> Stepper:
    """The standard Optax loop."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        value, grad = jax.value_and_grad(loss)(params, data)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, data=data, **keywords
        )
        return optax.apply_updates(params, updates), state

    return Stepper(lambda params, _: optimizer.init(params), step)


def ours(task: Task, **options: Any) -> Stepper:
    return optax_stepper(bp.squared_error(task.groups), bp.levenberg_marquardt(**options))


def nlls_gram_solver(task: Task, **options: Any) -> Any:
    """nlls-gram on `vmap_rows`, which makes its Jacobians several times cheaper."""
    import nlls_gram

    def residuals(params: Any, data: Any) -> jax.Array:
        by_rows = lambda f: nlls_gram.vmap_rows(f, in_axes=(None, 0))
        parts = [by_rows(f)(params, data[name]).ravel() for name, f in task.groups.items()]
        return jnp.concatenate(parts)

    return nlls_gram.LevenbergMarquardt(residuals, **options)


def nlls_gram(task: Task, *, qr: bool = False, **options: Any) -> Stepper:
    from nlls_gram import QR, Cholesky

    solver = nlls_gram_solver(task, linear_solver=QR() if qr else Cholesky(), **options)
    return Stepper(solver.init, lambda params, state, data: solver.update(params, state, data)[:2])


def optimistix(task: Task) -> Stepper:
    """Optimistix on the normal equations, which is faster than its default QR."""
    import lineax as lx
    import optimistix as optx

    solver = optx.LevenbergMarquardt(0.0, 0.0, linear_solver=lx.Normal(lx.Cholesky()))
    return _optimistix_stepper(solver, task.residuals)


def ssbroyden(task: Task) -> Stepper:
    """The self-scaled Broyden method of ssbroyden-optimistix. A step is one trial of its search."""
    os.environ["SSBROYDEN_ENABLE_X64"] = "0"  # Its import would switch a float32 race to float64.
    from ssbroyden_optimistix import SSBroyden

    return on_one_vector(task, lambda loss: _optimistix_stepper(SSBroyden(0.0, 0.0), loss))


def _optimistix_stepper(solver: Any, value_fn: Callable[[Any, Any], jax.Array]) -> Stepper:
    import equinox as eqx

    function = lambda params, data: (value_fn(params, data), None)

    def split_start(params: Any, data: Any) -> tuple[Any, Any]:
        shapes = jax.eval_shape(function, params, data)
        state = solver.init(function, params, data, {}, *shapes, frozenset())
        return eqx.partition(state, eqx.is_array)

    def step(params: Any, leaves: Any, data: Any) -> tuple[Any, Any]:
        # The state holds a jaxpr, which cannot cross `jit`: only its arrays are carried.
        arrays, static = split_start(params, data)
        state = eqx.combine(jax.tree.unflatten(jax.tree.structure(arrays), leaves), static)
        params, state, _ = solver.step(function, params, data, {}, state, frozenset())
        return params, jax.tree.leaves(eqx.filter(state, eqx.is_array))

    return Stepper(lambda params, data: jax.tree.leaves(split_start(params, data)[0]), step)


def on_one_vector(task: Task, build: Callable[[Any], Stepper]) -> Stepper:
    """Runs a peer on flat parameters, which spares it a kernel for every leaf."""
    _, unravel = ravel_pytree(task.params)
    inner = build(lambda vector, data: task.loss(unravel(vector), data))

    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        vector, state = inner.step(ravel_pytree(params)[0], state, data)
        return unravel(vector), state

    return Stepper(lambda params, data: inner.init(ravel_pytree(params)[0], data), step)


def lbfgs(task: Task, memory_size: int = 30) -> Stepper:
    return _searching(task, optax.lbfgs(memory_size=memory_size))


def bfgs(task: Task, **options: Any) -> Stepper:
    return _searching(task, bp.bfgs(**options))


def _searching(task: Task, optimizer: Any) -> Stepper:
    """Reuses the value and gradient that the optimizer's line search ends on."""

    def build(loss: Any) -> Stepper:
        def step(vector: Any, state: Any, data: Any) -> tuple[Any, Any]:
            value_fn = lambda vector: loss(vector, data)
            value, grad = optax.value_and_grad_from_state(value_fn)(vector, state=state)
            update, state = optimizer.update(
                grad, state, vector, value=value, grad=grad, value_fn=value_fn
            )
            return vector + update, state

        return Stepper(lambda vector, _: optimizer.init(vector), step)

    return on_one_vector(task, build)


def adam(task: Task, learning_rate: float = 1e-2) -> Stepper:
    """Full-batch Adam, whose learning rate halves every 5,000 steps."""
    optimizer = optax.adam(optax.exponential_decay(learning_rate, 5000, 0.5))
    return on_one_vector(task, lambda loss: optax_stepper(loss, optimizer))


def compile_step(stepper: Stepper, task: Task) -> tuple[Program, tuple[Any, Any]]:
    """Returns one compiled step, and the parameters and state to start it from.

    The state is an argument, so that the compiler cannot drop the work of later iterations.
    """
    shapes = jax.eval_shape(stepper.init, task.params, task.data)
    forget_compilations()
    program = compile_program(stepper.step, task.params, shapes, task.data)
    return program, (task.params, jax.jit(stepper.init)(task.params, task.data))


def compile_runner(stepper: Stepper, params: Any, data: Any) -> Runner:
    """Compiles a loop of `stepper` for problems shaped like this one, and warms it up."""

    def start(params: Any, data: Any) -> tuple[Any, Any]:
        return params, stepper.init(params, data)

    def block(carry: Any, data: Any, steps: Any) -> Any:
        return jax.lax.fori_loop(0, steps, lambda _, carry: stepper.step(*carry, data), carry)

    shapes = jax.eval_shape(start, params, data)
    forget_compilations()
    # Donation spares the peers that keep a Jacobian in their state a copy of it on every call.
    advance = compile_program(block, shapes, data, 1, donate_argnums=0)
    begin = compile_program(start, params, data)
    jax.block_until_ready(advance.run(begin.run(params, data), data, 1))

    def run(params: Any, data: Any, trace: Trace) -> None:
        done, going = 0, True
        trace.start()
        carry = begin.run(params, data)
        while going:
            steps = max(1, done // STEPS_PER_BLOCK_STEP)
            carry = advance.run(carry, data, steps)
            done += steps
            going = trace.score(jax.block_until_ready(carry)[0])

    compile_seconds = begin.compile_seconds + advance.compile_seconds
    return Runner(run, {"compile_seconds": compile_seconds, "working_bytes": advance.working_bytes})


def fit_runner(task: Task, loss: Any = None, **settings: Any) -> Runner:
    """`bp.fit` on its defaults. Its compilation is what a first call takes beyond a second."""
    loss = loss or bp.squared_error(task.groups)
    one_step = lambda: bp.fit(loss, task.params, task.data, max_steps=1, **settings)
    forget_compilations()
    first, second = timed(one_step)[0], timed(one_step)[0]

    def run(params: Any, data: Any, trace: Trace) -> None:
        has_ended = lambda snapshot: not trace.score(snapshot.params)
        options: Any = {"callback": has_ended, "callback_every": 1, "progress": False}
        trace.start()
        bp.fit(loss, params, data, max_steps=10**5, **options, **settings)

    return Runner(run, {"compile_seconds": first - second})
