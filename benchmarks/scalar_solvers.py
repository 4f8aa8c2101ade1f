"""Runs each scalar method, ours or a peer's, until the loss first comes down to a goal."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Record, compile_program, median_seconds, timed
from benchmarks.solvers import Stepper


class Problem(NamedTuple):
    loss: Callable[[Any, Any], Array]
    params: Any
    data: Any
    goal: float


Solver = Callable[[Problem, float], Record]
"""Takes a problem and a budget in seconds. `seconds` is infinite if the goal was not reached."""

_TIMING_SECONDS = 0.1


def optax_solver(optimizer: optax.GradientTransformationExtraArgs) -> Solver:
    """A compiled loop that reuses the loss and gradient which a line search has stored."""

    def solve(problem: Problem, budget: float) -> Record:
        def step(carry: Any, data: Any) -> tuple[Any, Array]:
            params, state, value, grad = carry
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=problem.loss, data=data
            )
            params = optax.apply_updates(params, updates)
            value, grad = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
            if grad is None:
                value, grad = jax.value_and_grad(problem.loss)(params, data)
            return (params, state, value, grad), value

        def start(params: Any, data: Any) -> Any:
            return params, optimizer.init(params), *jax.value_and_grad(problem.loss)(params, data)

        return _compiled_run(problem, budget, start, step)

    return solve


def stepper_solver(build: Callable[[Any], Stepper]) -> Solver:
    """Counts a stepper's steps to the goal, and then times as many without looking at the loss."""

    def solve(problem: Problem, budget: float) -> Record:
        stepper = build(problem)
        start = lambda params, data: (params, stepper.init(params, data))

        def step(carry: Any, data: Any) -> tuple[Any, Array]:
            carry = stepper.step(*carry, data)
            return carry, problem.loss(carry[0], data)

        def run(params: Any, data: Any, count: Any) -> Any:
            body = lambda _, carry: stepper.step(*carry, data)
            return jax.lax.fori_loop(0, count, body, start(params, data))[0]

        found = _compiled_run(problem, budget, start, step)
        arguments = problem.params, problem.data, np.int32(found["steps"])
        if math.isfinite(found["seconds"]):
            program = compile_program(run, *arguments)
            found["seconds"], _ = median_seconds(program.run, *arguments, budget=_TIMING_SECONDS)
        return found

    return solve


def optimistix_cg(problem: Problem, budget: float, trust_region: bool = False) -> Record:
    """Stepped directly, so that it stops at the same goal and skips its own stopping test.

    Of its four formulas, each with five searches, these two settings needed the fewest
    evaluations: backtracking over all problems tried, and the trust region on a network.
    """
    import equinox as eqx
    import optimistix as optx

    if trust_region:
        beta, search = optx.fletcher_reeves, optx.LinearTrustRegion()
    else:
        beta, search = optx.polak_ribiere, optx.BacktrackingArmijo(decrease_factor=0.3, slope=0.4)
    solver = optx.NonlinearCG(0.0, 0.0, method=beta, search=search)
    function = lambda params, data: (problem.loss(params, data), None)
    value_type = jax.eval_shape(problem.loss, problem.params, problem.data)
    init = lambda params, data: solver.init(
        function, params, data, {}, value_type, None, frozenset()
    )
    static = eqx.filter(init(problem.params, problem.data), eqx.is_array, inverse=True)

    def step(carry: Any, data: Any) -> tuple[Any, Array]:
        params, state = carry
        state = eqx.combine(state, static)
        params, state, _ = solver.step(function, params, data, {}, state, frozenset())
        return (params, eqx.filter(state, eqx.is_array)), state.f_info.f

    start = lambda params, data: (params, eqx.filter(init(params, data), eqx.is_array))
    return _compiled_run(problem, budget, start, step)


def _compiled_run(problem: Problem, budget: float, start: Callable, step: Callable) -> Record:
    """Finds in segments whether the goal is within the budget, then times one whole run."""

    def run(loop: Any, data: Any, limit: Array) -> Any:
        going = lambda loop: (loop[1] > problem.goal) & (loop[2] < limit)
        return jax.lax.while_loop(going, lambda loop: (*step(loop[0], data), loop[2] + 1), loop)

    unknown = jnp.asarray(np.inf, float)
    begin = compile_program(
        lambda *args: (start(*args), unknown, jnp.int32(0)), problem.params, problem.data
    )
    loop = begin.run(problem.params, problem.data)
    program = compile_program(run, loop, problem.data, np.int32(0))
    seconds, limit = 0.0, 0
    while seconds < budget and loop[1] > problem.goal:
        limit += 1 + limit // 3
        segment, loop = timed(program.run, loop, problem.data, np.int32(limit))
        seconds += segment

    whole = lambda: program.run(begin.run(problem.params, problem.data), problem.data, loop[2])
    compile_seconds = begin.compile_seconds + program.compile_seconds
    return _record(problem, float(loop[1]), int(loop[2]), seconds, whole, compile_seconds)


def scipy_solver(method: str) -> Solver:
    """SciPy on compiled gradients and Hessian-vector products, its own stopping tests off."""

    def solve(problem: Problem, budget: float) -> Record:
        import scipy.optimize

        start, unravel = ravel_pytree(problem.params)
        loss = lambda x, data: problem.loss(unravel(x), data)
        programs = [compile_program(jax.value_and_grad(loss), start, problem.data)]

        def value_and_grad(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = programs[0].run(x, problem.data)
            return float(value), np.asarray(grad)

        settings: dict[str, Any] = {"options": {"gtol": 0.0, "maxiter": 10**9}}
        if method == "Newton-CG":
            product = lambda x, v, data: jax.jvp(lambda x: jax.grad(loss)(x, data), (x,), (v,))[1]
            programs.append(compile_program(product, start, start, problem.data))
            settings = {
                "hessp": lambda x, v: np.asarray(programs[1].run(x, v, problem.data)),
                "options": {"xtol": 0.0, "maxiter": 10**9},
            }

        def whole() -> Any:
            deadline = time.perf_counter() + budget

            def stop(intermediate_result: Any) -> None:
                if intermediate_result.fun <= problem.goal or time.perf_counter() > deadline:
                    raise StopIteration

            return scipy.optimize.minimize(
                value_and_grad,
                np.asarray(start),
                method=method,
                jac=True,
                callback=stop,
                **settings,
            )

        seconds, result = timed(whole)
        compile_seconds = sum(program.compile_seconds for program in programs)
        return _record(problem, float(result.fun), result.nit, seconds, whole, compile_seconds)

    return solve


def _record(
    problem: Problem, loss: float, steps: int, spent: float, whole: Callable, compile_seconds: float
) -> Record:
    seconds = spent if loss <= problem.goal else math.inf
    if seconds < _TIMING_SECONDS:
        seconds, _ = median_seconds(whole, budget=_TIMING_SECONDS)
    return {"seconds": seconds, "steps": steps, "loss": loss, "compile_seconds": compile_seconds}
