"""The progress bar of an eager fit."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np
lazy from tqdm import tqdm


@contextlib.contextmanager
def progress_bar(progress: bool | None, total: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that takes the losses of the latest steps."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched and jax.process_index() == 0 if progress is None else progress):
        yield lambda losses: None
        return

    bar = None

    def show(losses: np.ndarray) -> None:
        nonlocal bar
        if not len(losses):
            return
        text = f"loss {losses[-1]:.4g}"
        # The first step compiles, which says nothing about the others, so the bar begins after it.
        if bar is None:
            options = {"delay": 0 if progress else 3, "leave": bool(progress), "unit": "step"}
            bar = tqdm(total=total, initial=len(losses), postfix=text, **options)
        else:
            bar.set_postfix_str(text, refresh=False)
            bar.update(len(losses))

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
