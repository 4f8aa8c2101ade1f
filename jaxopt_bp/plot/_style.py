"""What all plots share: figures, colours, and labels that stay plain text."""

import weakref
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct with any common colour blindness, less its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#E69F00", "#CC79A7", "#56B4E9")
_MARKERS = "os^Dv<>PXph"
_LINES = ("-", "-.", ":")
_MOST_ENTRIES_INSIDE = 4

_named: weakref.WeakSet[Artist] = weakref.WeakSet()


def axes_or_new(ax: Axes | None, projection: str | None = None) -> Any:
    if ax is not None:
        return ax
    return plt.figure(figsize=(7, 5), layout="constrained").add_subplot(projection=projection)


def run_style(index: int) -> dict[str, Any]:
    """A colour and a marker of its own for each run, so that colour is never the only clue."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINES[index // len(COLOURS) % len(_LINES)],
        "linewidth": 1.6,
        "markersize": 4.5,
    }


def named(artist: Artist, name: object) -> None:
    """Enters `artist` in the next `legend`, under a name that is shown letter for letter."""
    artist.set_label(str(name))
    _named.add(artist)


def count_named(ax: Axes) -> int:
    return sum(line in _named for line in ax.lines)


def legend(ax: Axes, *, below: bool = False) -> None:
    """Lists all that is labelled on `ax`. A long list goes outside, where it hides nothing."""
    theirs = ax.get_legend_handles_labels()[0]
    handles = list(dict.fromkeys([*(x for x in ax.get_children() if x in _named), *theirs]))
    if not handles:
        return
    place: dict[str, Any] = {"loc": "best"}
    if below:
        drop = -0.04 if ax.name == "3d" else -0.14
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, drop), "ncols": 3, "frameon": False}
    elif len(handles) > _MOST_ENTRIES_INSIDE:
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    # Names are filled in afterwards, since Matplotlib drops one that begins with an underscore.
    box = ax.legend(handles, ["name"] * len(handles), fontsize="small", **place)
    for text, handle in zip(box.get_texts(), handles, strict=True):
        text.set_text(str(handle.get_label()))
        if handle in _named:
            text.set_parse_math(False)


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(str(x), parse_math=False)
    ax.set_ylabel(str(y), parse_math=False)
