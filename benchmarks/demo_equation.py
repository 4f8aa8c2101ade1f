"""The demo's second half: a physics-informed network on Helmholtz's equation."""

import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxopt_bp as bp
from benchmarks.equations import helmholtz, with_fixed_points
from benchmarks.tasks import network

ERROR = "relative error"


def solve(seconds: float, seed: int) -> bp.Comparison:
    """L-BFGS needs fixed points, and Adam gains from few. Both gain from balancing as they go.

    LM keeps the first weights, which spares it some compilation.
    """
    task = helmholtz(seed)
    optimizers = {
        "Levenberg-Marquardt": bp.levenberg_marquardt(),
        "L-BFGS (Optax)": {
            "optimizer": optax.lbfgs(memory_size=30),
            "data": with_fixed_points(helmholtz(seed, rows=1024), seed).data,
            "balance": True,
        },
        "Adam (Optax)": {
            "optimizer": optax.adam(optax.exponential_decay(1e-2, 5000, 0.3)),
            "data": helmholtz(seed, rows=256).data,
            "balance": True,
        },
    }
    print(
        "\nSolving Helmholtz's equation for sin(πx) sin(4πy) with a physics-informed network. "
        f"Each optimizer gets {seconds:g} seconds.\n",
        flush=True,
    )
    loss = bp.squared_error(task.groups, reduction="mean").balanced(task.params, task.data)
    options = {"max_seconds": seconds, "metrics": {ERROR: task.error}}
    return bp.compare(loss, task.params, task.data, optimizers, **options)


def draw(race: bp.Comparison) -> Figure:
    figure, (curves, *panels) = plt.subplots(
        1, 4, figsize=(12, 3), layout="constrained", width_ratios=(1.9, 1, 1, 1)
    )
    bp.plot.metric(race, ERROR, against="seconds", ax=curves)
    curves.set(xscale="linear", xlabel="seconds, after compilation", title="Helmholtz's equation")
    curves.set_ylim(bottom=1e-6)  # Room for the legend.
    curves.get_legend().set_loc("lower left")
    grid = np.dstack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2))
    for panel, (name, result) in zip(panels, race.items(), strict=True):
        values = network(result.params, grid)[..., 0]
        image = panel.imshow(
            values, origin="lower", extent=(-1, 1, -1, 1), cmap="RdBu", clim=(-1, 1)
        )
        panel.set_title(f"{name}\nerror {race.metrics[name][ERROR]:.0e}", fontsize="medium")
        panel.set(xticks=[-1, 1], yticks=[-1, 1])
    figure.colorbar(image, ax=panels, label="u(x, y)", shrink=0.8, ticks=[-1, 0, 1])
    return figure
