"""The DSGNAR optimizer of the optional peer `scimba`, run on a task's own residuals."""

import copy
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.harness import NotApplicable
from benchmarks.solvers import Stepper
from benchmarks.tasks import Task

CARRIED = ("radius", "rho", "lam", "weights", "key")


class _Space(NamedTuple):
    """Parameters, with the two methods that DSGNAR calls on an approximation space."""

    params: Any
    get_intermediate_values = get_intermediate_values_shapes = lambda _: ()


def dsgnar(task: Task, **options: Any) -> Stepper:
    """`options` go to `DSGNAROptimizer`. Each output of each group is one of its loss terms."""
    if not jax.config.jax_enable_x64:
        raise NotApplicable("importing scimba would switch JAX to float64")
    from scimba_jax.nonlinear_approximation.optimizers.dsgnar import DSGNAROptimizer
    from scimba_jax.nonlinear_approximation.optimizers.losses import ProjectorLosses, ScimbaMSE

    def residual(name: str, space: _Space, leaves: Any) -> Array:
        example = jax.tree.unflatten(jax.tree.structure(task.data[name]), leaves)
        return jnp.ravel(task.groups[name](space.params, example))

    def by_rows(function: Any, name: str) -> Any:
        of_example = lambda space, leaves: function(name, space, leaves)
        return lambda space, *leaves: jax.vmap(of_example, (None, 0))(space, leaves)

    def with_jacobian(name: str, space: _Space, leaves: Any) -> tuple[Array, Array]:
        twice = lambda space: (residual(name, space, leaves),) * 2
        blocks, value = jax.jacrev(twice, has_aux=True)(space)
        return value, jnp.hstack([x.reshape(len(value), -1) for x in jax.tree.leaves(blocks)])

    def sides(space: _Space, sample: dict[str, Any]) -> dict[str, Any]:
        values = {name: by_rows(residual, name)(space, *sample[name]) for name in task.groups}
        return {name: (x.T, jnp.zeros(x.shape[1])) for name, x in values.items()}

    as_sample = lambda data: {name: tuple(jax.tree.leaves(data[name])) for name in task.groups}
    start = _Space(task.params)
    shapes = jax.eval_shape(sides, start, as_sample(task.data))
    sizes, rows = ({name: shapes[name][0].shape[i] for name in task.groups} for i in range(2))

    # Its terms are means, so weights that follow the row counts give our sum. They average 1, as
    # they do after each of its rebalancings.
    unit = np.average(list(rows.values()), weights=list(sizes.values()))
    losses = ProjectorLosses({name: (ScimbaMSE(rows[name] / unit),) * sizes[name] for name in rows})
    terms = {name: SimpleNamespace(size=size) for name, size in sizes.items()}
    evaluator = SimpleNamespace(
        physical_model=SimpleNamespace(physical_residuals=terms, data_residuals={}),
        value_and_jactheta_function=lambda name, _: by_rows(with_jacobian, name),
        evaluate_rhs_physical_residual=lambda *_: 0.0,
    )
    # Its batches must divide every larger group, which the default of 1,024 may not.
    batch = max(b for b in range(1, 1025) if all(n <= b or n % b == 0 for n in rows.values()))
    options = {"batch_size": batch, "lhs_rhs_function": sides, **options}
    loss = lambda space, sample: losses(sides(space, sample))
    template = DSGNAROptimizer(start, loss, evaluator, losses, **options)
    state_of = lambda optimizer: {field: getattr(optimizer, field) for field in CARRIED}

    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any]:
        optimizer = copy.copy(template)
        for field, value in state.items():
            setattr(optimizer, field, value)
        _, space, optimizer = optimizer.update(_Space(params), as_sample(data))
        return space.params, state_of(optimizer)

    # Weakly typed scalars would not match the state that a compiled step returns.
    first = jax.tree.map(np.asarray, state_of(template))
    return Stepper(lambda *_: jax.tree.map(jnp.asarray, first), step)
