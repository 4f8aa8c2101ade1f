"""The peers whose loops run in Python: SciPy and torch-levenberg-marquardt."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.harness import NotApplicable, Trace, compile_program, on_accelerator, require_memory
from benchmarks.solvers import Runner
from benchmarks.tasks import Layers, Task, misfit


class _Finished(Exception):
    """Ends a SciPy run from inside: its MINPACK method takes no callback."""


def scipy_runner(task: Task, method: str = "trf") -> Runner:
    """`least_squares` with its tolerances off, on compiled residuals and per-example Jacobians."""
    from scipy.optimize import least_squares

    rows, columns = task.size()
    if method == "lm" and rows < columns:
        raise NotApplicable("MINPACK needs at least as many residuals as parameters")
    require_memory(4 * 8 * rows * columns, on_host=True)
    start, unravel = ravel_pytree(task.params)

    residuals = compile_program(lambda v, data: task.residuals(unravel(v), data), start, task.data)
    jacobian = compile_program(task.jacobian, start, task.data)
    to_tree = compile_program(unravel, start)
    jax.block_until_ready([residuals.run(start, task.data), jacobian.run(start, task.data)])

    def run(params: Any, data: Any, trace: Trace) -> None:
        def residuals_at(vector: np.ndarray) -> np.ndarray:
            return np.array(residuals.run(vector.astype(start.dtype), data), float)

        def score_then_jacobian(vector: np.ndarray) -> np.ndarray:
            # SciPy asks for a Jacobian as soon as it accepts a point.
            vector = vector.astype(start.dtype)
            if not trace.score(to_tree.run(vector)):
                raise _Finished
            return np.asarray(jacobian.run(vector, data), float)

        first = np.asarray(ravel_pytree(params)[0], float)
        limits: Any = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10**6}
        trace.start()
        with contextlib.suppress(_Finished):
            # Scaling by the Jacobian's columns, MINPACK's default, is slower on networks.
            least_squares(
                residuals_at, first, score_then_jacobian, method=method, x_scale=1.0, **limits
            )

    return Runner(run, {"compile_seconds": residuals.compile_seconds + jacobian.compile_seconds})


def scipy_bfgs_runner(task: Task) -> Runner:
    """`minimize` with its tolerance off, on a compiled gradient."""
    from scipy.optimize import minimize

    start, unravel = ravel_pytree(task.params)
    loss = jax.value_and_grad(lambda vector, data: task.loss(unravel(vector), data))
    program, to_tree = compile_program(loss, start, task.data), compile_program(unravel, start)

    def run(params: Any, data: Any, trace: Trace) -> None:
        def value_and_grad(vector: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = program.run(vector.astype(start.dtype), data)
            return float(value), np.asarray(grad, float)

        def score(vector: np.ndarray) -> None:
            if not trace.score(to_tree.run(vector.astype(start.dtype))):
                raise StopIteration

        first, limits = np.asarray(ravel_pytree(params)[0], float), {"gtol": 0, "maxiter": 10**9}
        trace.start()
        minimize(value_and_grad, first, method="BFGS", jac=True, callback=score, options=limits)

    return Runner(run, {"compile_seconds": program.compile_seconds})


def torch_trainer(task: Task, **damping: float) -> tuple[Callable[[], bool], Callable[[], Layers]]:
    """Returns a function that takes one step and says whether to go on, and one for the weights."""
    import torch
    import torch_levenberg_marquardt as torch_lm

    if task.groups != {"fit": misfit}:
        raise NotApplicable("only the fits to data are written in PyTorch")
    if on_accelerator() and not torch.cuda.is_available():
        raise NotApplicable("this PyTorch cannot use the accelerator")
    device = "cuda" if on_accelerator() else "cpu"
    tensor = lambda array: torch.tensor(np.array(array, order="C"), device=device)
    x, y = map(tensor, task.data["fit"])
    rows, columns = task.size()
    require_memory(3 * x.element_size() * rows * columns)

    linears = [torch.nn.Linear(*weights.shape) for weights, _ in task.params]
    for linear, (weights, bias) in zip(linears, task.params, strict=True):
        linear.weight = torch.nn.Parameter(tensor(np.asarray(weights).T))
        linear.bias = torch.nn.Parameter(tensor(bias))
    modules = [module for linear in linears for module in (linear, torch.nn.Tanh())]
    trainer = torch_lm.training.LevenbergMarquardtModule(
        torch.nn.Sequential(*modules[:-1]),
        solve_method="cholesky",
        damping_strategy=torch_lm.damping.StandardDampingStrategy(**damping),
    )

    def step() -> bool:
        _, loss, stop, _ = trainer.training_step(x, y)
        # Reading the loss waits for the device.
        return bool(np.isfinite(float(loss))) and not stop

    read = lambda parameter: parameter.detach().cpu().numpy()
    return step, lambda: [(read(linear.weight).T, read(linear.bias)) for linear in linears]


def torch_runner(task: Task) -> Runner:
    """torch-levenberg-marquardt with Cholesky, and a damping that may fall as far as it helps."""
    warm_up, _ = torch_trainer(task)
    warm_up()

    def run(params: Any, data: Any, trace: Trace) -> None:
        step, weights = torch_trainer(task._replace(params=params, data=data), min_value=1e-20)
        trace.start()
        going = True
        while going:
            going = step() & trace.score(weights())

    return Runner(run, {})
