"""Runs the notebooks from top to bottom, and fails if any cell raises."""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

SECONDS_FOR_A_CELL = 600


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all in this folder")
    parser.add_argument("--out", type=Path, help="a folder for copies with their outputs")
    options = parser.parse_args()
    failed = False
    for path in options.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        notebook, began = nbformat.read(path, as_version=4), time.perf_counter()
        try:
            NotebookClient(notebook, timeout=SECONDS_FOR_A_CELL).execute(cwd=path.parent)
            print(f"{path.name}: ran in {time.perf_counter() - began:.0f} s", flush=True)
        except CellExecutionError as error:
            failed = True
            print(f"{path.name}: FAILED\n{error}", flush=True)
        if options.out:
            options.out.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, options.out / path.name)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
