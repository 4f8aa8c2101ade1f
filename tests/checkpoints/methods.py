"""The runs whose states are kept.

`python -m tests.checkpoints.methods FILE NAME...` saves those that a new format changes.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxopt_bp as bp

LOSS = bp.squared_error(lambda p, t: p["a"] * jax.numpy.exp(-p["k"][0] * t) - 1 / (1 + t))
START, DATA = {"a": np.array(2.0), "k": np.array([0.2])}, np.linspace(0, 2, 9)
searching = lambda search: optax.chain(optax.scale(-1.0), search)
METHODS = {
    "levenberg_marquardt": bp.levenberg_marquardt(),
    "gauss_newton": bp.gauss_newton(),
    "bayesian_regularization": bp.bayesian_regularization(),
    "steepest_descent": bp.steepest_descent(0.005),
    "steepest_descent_schedule": bp.steepest_descent(optax.constant_schedule(0.005)),
    "momentum": bp.momentum(0.005),
    "variable_learning_rate": bp.variable_learning_rate(0.005),
    "quickprop": bp.quickprop(0.002),
    "conjugate_gradient": bp.conjugate_gradient(),
    "scaled_conjugate_gradient": bp.scaled_conjugate_gradient(),
    "newton": bp.newton(),
    "bfgs": bp.bfgs(),
    "coordinate_descent": bp.coordinate_descent(),
    "eigenvector_descent": bp.eigenvector_descent(),
    "golden_section": searching(bp.scale_by_golden_section()),
    "exact_linesearch": searching(bp.scale_by_exact_linesearch()),
}


def run(name, steps, state=None):
    return bp.fit(LOSS, START, DATA, METHODS[name], max_steps=steps, state=state)


def describe(state):
    """Each leaf by its path, which is all that a checkpoint keeps of a pytree."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): [leaf.dtype.name, leaf.tolist()]
        for path, leaf in jax.tree.leaves_with_path(state)
    }


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    lines = [
        f"{json.dumps(name)}: {json.dumps(describe(run(name, 2).state))}" for name in sys.argv[2:]
    ]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
