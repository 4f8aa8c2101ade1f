"""Trains one network on measured terrain with each optimizer, and then solves an equation.

The data is `topobathy.npz` from Matplotlib's sample data: heights and sea depths around southern
Vancouver Island. A fifth of the points is held out. Prints the errors and saves two pictures.
"""

from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from matplotlib import cbook
from matplotlib.colors import ListedColormap, TwoSlopeNorm
from matplotlib.figure import Figure
from PIL import Image

import jaxopt_bp as bp
from benchmarks import demo_equation, harness

NETWORK = bp.models.LayeredNetwork([2, 16, 16, 16, 1])
TRAINING, HELD_OUT = "training (m)", "held out (m)"


def optimizers() -> dict[str, Any]:
    """Rates are the best of a coarse sweep. Adam does better on minibatches; others take all rows.

    Coordinate and eigenvector descent are left out, since one sweep over hundreds of weights
    takes the whole budget, and so is Gauss-Newton, whose matrix is singular for a network.
    """
    return {
        "Levenberg-Marquardt": bp.levenberg_marquardt(),
        "L-BFGS (Optax)": optax.lbfgs(memory_size=30),
        "Adam (Optax)": {"optimizer": optax.adam(0.01), "batch_size": 256},
        "Bayesian regularisation": bp.bayesian_regularization(),
        "conjugate gradient": bp.conjugate_gradient(),
        "scaled conjugate gradient": bp.scaled_conjugate_gradient(),
        "Newton-CG": bp.newton(),
        "Quickprop": bp.quickprop(0.01),
        "variable learning rate": bp.variable_learning_rate(0.1, 0.99),
        "momentum": bp.momentum(3.0, 0.99),
        "steepest descent": bp.steepest_descent(0.1),
    }


class Terrain:
    """The grid of heights, and its points as scaled rows to train on."""

    def __init__(self, seed: int) -> None:
        sample: Any = cbook.get_sample_data("topobathy.npz")
        self.longitude, self.latitude = sample["longitude"] - 360, sample["latitude"]
        self.metres = sample["topo"]
        places = np.dstack(np.meshgrid(self.longitude, self.latitude)).reshape(-1, 2)
        heights = self.metres.reshape(-1, 1)
        order = np.random.default_rng(seed).permutation(len(places))
        self.held_out, self.training = np.split(order, [len(order) // 5])
        self._scaling = bp.models.standard_scaling(heights[self.training])
        self._inputs = bp.models.min_max_scaling(places).apply(places)
        self.data = self._inputs[self.training], self._scaling.apply(heights[self.training])
        self._predict = jax.jit(lambda params: self._scaling.invert(NETWORK(params, self._inputs)))

    def fitted(self, params: Any) -> np.ndarray:
        return np.asarray(self._predict(params)).reshape(self.metres.shape)

    def error(self, params: Any, rows: np.ndarray) -> float:
        """The root mean square, in metres."""
        return float(np.sqrt(np.mean((self.fitted(params) - self.metres).ravel()[rows] ** 2)))


def residual(params: Any, example: tuple[jax.Array, jax.Array]) -> jax.Array:
    place, height = example
    return NETWORK(params, place) - height


def draw(race: bp.Comparison, terrain: Terrain, seconds: float) -> Figure:
    figure = plt.figure(figsize=(10, 6.6), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(2, 1))

    ax = bp.plot.metric(race, TRAINING, against="seconds", ax=above.subplots())
    for line in ax.lines:  # As in the table, each method counts with its best weights so far.
        line.set_ydata(np.fmin.accumulate(line.get_ydata()))
    ax.lines[0].set(linewidth=3, zorder=3)
    errors = [scores[TRAINING] for scores in race.metrics.values()]
    ax.set(xscale="linear", yscale="linear", xlim=(0, seconds))
    ax.set_ylim(0.93 * min(errors), 1.6 * np.median(errors))
    ax.set(xlabel="seconds, after compilation", ylabel="best training error so far (m, RMS)")
    ax.set_title(f"One {'-'.join(map(str, NETWORK.sizes))} network, {len(race)} optimizers")

    maps = {"Measured\n(Matplotlib's topobathy)": terrain.metres}
    for name in list(race)[:3]:
        title = f"{name}\nheld-out error {race.metrics[name][HELD_OUT]:.0f} m"
        maps[title] = terrain.fitted(race[name].params)
    # Blue against brown tells sea from land with any common colour blindness.
    sea, land = plt.get_cmap("Blues")(np.linspace(1, 0.25, 32)), plt.get_cmap("YlOrBr", 32)
    colours = ListedColormap(np.vstack([sea, land(np.arange(32))]))
    shading = {"cmap": colours, "norm": TwoSlopeNorm(0, terrain.metres.min(), terrain.metres.max())}
    panels = below.subplots(1, len(maps), sharey=True)
    for panel, (title, metres) in zip(panels, maps.items(), strict=True):
        mesh = panel.pcolormesh(terrain.longitude, terrain.latitude, metres, **shading)
        panel.set_title(title, fontsize="medium")
        panel.set(xlabel="longitude (°)", aspect=1 / np.cos(np.radians(terrain.latitude.mean())))
    panels[0].set_ylabel("latitude (°)")
    below.colorbar(mesh, ax=panels, label="height (m)", shrink=0.9, ticks=[-1000, 0, 1000, 2000])
    return figure


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    # A palette makes the file small enough for a README.
    Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path)
    print(f"\nSaved {path}")


def main() -> None:
    parser = harness.command_line(__doc__)
    parser.add_argument("--seconds", type=harness.positive(float), default=2.0, help="for each")
    parser.add_argument("--seed", type=int, default=0, help="of the start and the held-out points")
    options = parser.parse_args()
    plt.switch_backend("agg")

    terrain, rivals = Terrain(options.seed), optimizers()
    params = NETWORK.init(jax.random.key(options.seed))
    print(
        f"Fitting {sum(leaf.size for leaf in jax.tree.leaves(params))} weights to "
        f"{len(terrain.training):,} measured heights (Matplotlib's topobathy sample), with "
        f"{len(terrain.held_out):,} held out.\n{len(rivals)} optimizers get {options.seconds:g} "
        f"seconds each on the {jax.default_backend().upper()}, after compiling. Errors are root "
        "mean squares.\n",
        flush=True,
    )
    race = bp.compare(
        bp.squared_error(residual, reduction="mean"),
        params,
        terrain.data,
        rivals,
        max_seconds=options.seconds,
        metrics={
            TRAINING: lambda params: terrain.error(params, terrain.training),
            HELD_OUT: lambda params: terrain.error(params, terrain.held_out),
        },
    )
    print(race)
    save(draw(race, terrain, options.seconds), options.out / "demo.png")
    race = demo_equation.solve(2.5 * options.seconds, options.seed)
    print(race)
    save(demo_equation.draw(race), options.out / "equation.png")


if __name__ == "__main__":
    main()
