"""Runs the examples in the README, the manual and the docstrings, and fails if one does.

A page's Python blocks run in order in one namespace. Each page has a process of its own, so that it
starts with JAX's default settings.
"""

import argparse
import contextlib
import doctest
import importlib
import io
import os
import pkgutil
import re
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "jaxopt_bp"
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_page(page: Path) -> None:
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks name the page's lines.
        exec(compile(padding + block[1], page, "exec"), namespace)


def run_docstrings() -> None:
    found = pkgutil.walk_packages(importlib.import_module(PACKAGE).__path__, f"{PACKAGE}.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in found]
    failed, attempted = map(sum, zip(*results, strict=True))
    if failed or not attempted:
        raise AssertionError(f"{failed} of {attempted} docstring examples failed.")


def check(source: str) -> tuple[bool, float, str]:
    """Whether the examples of `source` ran, how long they took, and what they printed."""
    began, passed = time.perf_counter(), True
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            run_docstrings() if source == "docstrings" else run_page(Path(source))
        except Exception:
            passed = False
            traceback.print_exc(file=output)
    return passed, time.perf_counter() - began, output.getvalue()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help="pages, or 'docstrings'; by default all")
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    parser.add_argument("--verbose", action="store_true", help="show what the examples print")
    options = parser.parse_args()
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    with_examples = [str(page) for page in pages if BLOCK.search(page.read_text(encoding="utf-8"))]
    sources = options.sources or ["docstrings", *with_examples]
    os.environ.update(MPLBACKEND="agg", JAX_ENABLE_X64="0")

    failed = False
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        outcomes = zip(sources, pool.map(check, sources), strict=True)
        for source, (passed, seconds, output) in outcomes:
            failed |= not passed
            print(f"{Path(source).name}: {'ran' if passed else 'FAILED'} in {seconds:.0f} s")
            print(output if options.verbose or not passed else "", end="", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
