import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxopt_bp as bp


def test_plots_wait_for_their_first_use_and_name_what_they_need():
    script = """
import sys
import jaxopt_bp as bp

heavy = {"matplotlib", "tqdm", "flax", "equinox", "pandas", "jaxopt_bp.plot"} & set(sys.modules)
assert not heavy, heavy
sys.modules["matplotlib"] = None  # As if it were not installed.
from jaxopt_bp import *
try:
    bp.plot
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install matplotlib" in done.stdout


@pytest.mark.parametrize("module", ["bp", "bp.models", "bp.plot"])
def test_every_public_name_exists_and_is_documented(module):
    module = {"bp": bp, "bp.models": bp.models, "bp.plot": bp.plot}[module]
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'levenberg'"):
        _ = bp.levenberg


def test_underscores_follow_one_rule():
    """A module has one only where users would see it, and a name with one stays in its file."""
    root = Path(bp.__file__).parent
    for path in root.rglob("*.py"):
        if path.stem.startswith("_") and path.stem != "__init__":
            assert path.parent in (root, root / "models", root / "plot"), path
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module != "jaxopt_bp.plot":
                assert not [each.name for each in node.names if each.name.startswith("_")], path
