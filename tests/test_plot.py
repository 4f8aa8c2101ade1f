import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from PIL import Image

import jaxopt_bp as bp
from jaxopt_bp import plot

AWKWARD = ["_hidden", r"$5 \or{ $6", "<b>&"]


def quadratic(x):
    return x[0] ** 2 + 2 * x[0] * x[1] + 2 * x[1] ** 2 + x[0]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def surface():
    return plot.ErrorSurface(quadratic, [0, 0.0], xlim=(-2, 1), ylim=(-1, 1), resolution=13)


@pytest.fixture(scope="module")
def race():
    optimizers = {"descent": bp.steepest_descent(0.1), "variable": bp.variable_learning_rate(0.1)}
    options = {"max_steps": 2, "record_params": True, "metrics": {"x": lambda x: x[0]}}
    return bp.compare(quadratic, jnp.array([0.5, 0.5]), None, optimizers, **options)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_grid_is_the_loss_with_x_across(surface):
    grid = surface.grid
    assert (grid.x[0, [0, -1]] == (-2, 1)).all() and (grid.y[[0, -1], 0] == (-1, 1)).all()
    np.testing.assert_allclose(grid.loss, quadratic([grid.x, grid.y]), atol=1e-12)


def test_the_surface_of_the_1_2_1_network_has_its_known_heights():
    net, inputs = (
        bp.models.LayeredNetwork([1, 2, 1], ["sigmoid", "sigmoid"]),
        np.linspace(-2, 2, 41)[:, None],
    )
    params = [
        {"w": np.array([[10.0, 10.0]]), "b": np.array([-5.0, 5.0])},
        {"w": np.ones((2, 1)), "b": np.array([-1.0])},
    ]
    loss = bp.squared_error(lambda p, row: net(p, row[0]) - row[1])
    axes = {"x": lambda p: p[0]["w"][0, 0], "y": lambda p: p[1]["w"][0, 0]}
    surface = plot.ErrorSurface(loss, params, (inputs.tolist(), net(params, inputs)), **axes)
    np.testing.assert_allclose(surface.heights([[10, 1], [-3, -3]]), [0, 1.091068], atol=1e-6)
    assert surface.labels == ("params[0]['w'][0, 0]", "params[1]['w'][0, 0]")
    assert (surface.xlim, surface.ylim) == ((0, 20), (0, 2))


@given(st.lists(st.integers(0, 8), min_size=2, max_size=2, unique=True))
def test_indices_count_as_ravel_pytree_does(indices):
    params = {"a": np.ones((2, 3)), "b": (np.ones(()), None, np.ones(0)), "c": np.ones(2)}
    surface = plot.ErrorSurface(jnp.sum, params, x=indices[0], y=indices[1])
    expected = np.ones(9)
    expected[indices] = 5, 7
    np.testing.assert_array_equal(ravel_pytree(surface.params_at([5, 7]))[0], expected)


def test_a_model_object_with_a_frozen_leaf_pandas_data_and_args():
    model = eqx.nn.MLP(1, 1, 1, 0, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[0].bias, model, jnp.zeros(1))
    loss = lambda m, ys, scale: scale * jnp.mean((m(jnp.ones(1)) - ys) ** 2)
    axes = {"x": lambda m: m.layers[0].weight[0, 0], "y": lambda m: m.layers[0].bias}
    surface = plot.ErrorSurface(loss, model, pd.Series([2, 4]), args=0.5, resolution=3, **axes)
    assert surface.heights([[1, 2]]) == [0.5]
    only_weight = jax.tree.map(
        lambda leaf: jnp.ndim(leaf) == 2 if eqx.is_array(leaf) else False, model
    )
    options = {"args": 0.5, "trainable": only_weight, "max_steps": 1, "record_params": True}
    result = bp.fit(loss, model, [2.0, 4.0], bp.steepest_descent(1.0), **options)
    path = plot.trajectories(surface, result).lines[0].get_xydata()
    np.testing.assert_allclose(path, [[model.layers[0].weight[0, 0], 0], [3, 0]])


def test_an_nnx_model():
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    axes = {"x": lambda m: m.kernel[1, 0], "y": lambda m: m.bias[0]}
    surface = plot.ErrorSurface(lambda m: m(jnp.array([0.0, 2.0]))[0], model, **axes)
    assert surface.heights([[3, 1]]) == [7]


def test_paths_lie_where_the_steps_went(surface, race):
    expected = np.array([[0.5, 0.5], [0.2, 0.2], [0.02, 0.08]])
    _, ax = plt.subplots()
    assert plot.trajectories(surface, {**race, "far": [[0, 0], [99, 99]]}, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)
    assert legend_of(ax) == ["descent", "variable", "far"] and ax.get_xlim() == (-2, 1)
    solid = plot.trajectories(surface, race, ax=plot.surface_3d(surface))
    np.testing.assert_allclose(solid.lines[0].get_data_3d()[2], quadratic(expected.T))


def test_contours_cover_a_flat_or_partly_undefined_surface():
    for loss in (lambda w: 0 * w[0], lambda w: jnp.log(w[0]) + w[1]):
        surface = plot.ErrorSurface(loss, np.zeros(2), resolution=5)
        levels = plot.contours(surface, colorbar=False).collections[0].levels
        assert (
            levels[0] <= np.nanmin(surface.grid.loss) <= np.nanmax(surface.grid.loss) <= levels[-1]
        )


def test_the_animation_speeds_up_and_plays_in_a_notebook(surface, tmp_path):
    long = np.linspace([0, 0], [-1, 1], 1001)
    _, ax = plt.subplots(figsize=(2, 2), dpi=30)
    film = plot.animate(surface, {"long": long, "short": long[:3]}, frames=4, ax=ax)
    assert list(film.new_frame_seq()) == [0, 10, 101, 1000]
    film.save(tmp_path / "paths.gif", writer="pillow")
    with Image.open(tmp_path / "paths.gif") as gif:
        assert gif.n_frames == 4
    assert film._repr_html_().count("data:image/png") == 4
    np.testing.assert_array_equal(film.ax.lines[0].get_xydata(), long)


def test_curves_show_the_history_against_steps_or_seconds(race):
    ax = plot.loss(race)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 1.75], [1, 0.4], [2, 0.0364]])
    assert ax.get_yscale() == "log"
    seconds = plot.loss(race, against="seconds").lines[1].get_xdata()
    assert (seconds[0], seconds[-1]) == (0, race.timings["variable"].seconds[-1])
    rates = plot.learning_rate(race).lines[-1]
    np.testing.assert_allclose(rates.get_ydata(), [0.1, 0.105, 0.11025])
    assert rates.get_color() == ax.lines[1].get_color() != ax.lines[0].get_color()
    np.testing.assert_allclose(plot.metric(race, "x").lines[0].get_ydata()[[0, -1]], [0.5, 0.02])


def test_damping_validation_and_a_negative_loss():
    optimizer = bp.scaled_conjugate_gradient(initial_damping=1e-3)
    result = bp.fit(quadratic, jnp.ones(2), None, optimizer, validation=jnp.sum, max_steps=50)
    assert plot.damping(result).lines[0].get_ydata()[0] == 1e-3
    ax = plot.loss(result)
    assert legend_of(ax) == ["training", "validation"] and ax.get_yscale() == "linear"
    assert len(ax.lines[0].get_ydata()) == result.num_steps + 1 < 50


def test_the_line_search_shows_the_textbook_trials():
    line = lambda a: (
        (0.8 - 1.35 * a) ** 2 - (0.8 - 1.35 * a) * (0.25 + 0.3 * a) + (0.25 + 0.3 * a) ** 2
    )
    ax = plot.line_search(line, initial_step=0.075)
    _, locating, golden, best = (each.get_xdata() for each in ax.lines)
    np.testing.assert_allclose(locating, [0, 0.075, 0.15, 0.3, 0.6])
    np.testing.assert_allclose(golden[:4], [0.3219, 0.4281, 0.4938, 0.3876], atol=1e-4)
    np.testing.assert_allclose(best, [0.412621], atol=1e-6)
    assert legend_of(ax)[0] == "interval [0.15, 0.6]"


def test_names_stay_text_also_over_several_calls(race):
    surface = plot.ErrorSurface(quadratic, np.zeros(2), labels=AWKWARD[:2], resolution=3)
    _, (left, right) = plt.subplots(1, 2, dpi=30)
    for name in AWKWARD:
        plot.loss({name: race["descent"]}, ax=left)
        plot.trajectories(surface, {name: race["descent"]}, ax=right)
    left.figure.canvas.draw()  # As mathtext, the second name would not parse.
    assert legend_of(left) == legend_of(right) == AWKWARD
    assert len({line.get_color() for line in left.lines}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": 1}, "both params"),
        ({"y": 3}, "index below 3"),
        ({"x": "w"}, "function that picks"),
        ({"x": lambda p: p}, "pick one"),
        ({"x": lambda p: 2 * p[0]}, "unchanged"),
        ({"xlim": (1, 0)}, "lower first"),
        ({"labels": "xy"}, "two names"),
    ],
)
def test_a_bad_surface_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        plot.ErrorSurface(quadratic, np.zeros(3), **options)


def test_what_cannot_be_drawn_says_what_to_do(surface, race):
    result = race["descent"]
    unrecorded = bp.fit(quadratic, jnp.ones(2), None, bp.steepest_descent(0.1), max_steps=0)
    for draw, message in [
        (lambda: plot.trajectories(surface, unrecorded), "record_params=True"),
        (lambda: plot.trajectories(surface, [1, 2, 3]), r"a row \(x, y\)"),
        (lambda: plot.contours(quadratic), "ErrorSurface"),
        (lambda: plot.loss(result, against="seconds"), "bp.compare"),
        (lambda: plot.loss(result, against="epochs"), "unknown"),
        (lambda: plot.loss([result]), "dict of them"),
        (lambda: plot.loss(jax.tree.map(lambda x: np.asarray(x)[None], result)), "batch of fits"),
        (lambda: plot.damping(result), "No run has a damping"),
        (lambda: plot.metric(race, "y"), r"only \['x'\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            draw()
    assert not plt.get_fignums()
