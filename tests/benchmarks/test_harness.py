"""The benchmarks' own logic, on made-up clocks and tiny problems."""

import argparse
import ast
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import harness, networks, nist, race, solvers, tasks


def test_scoring_is_off_the_clock_and_the_budget_ends_a_run():
    now = [0.0]

    def slow_error(error):
        now[0] += 100
        return error

    trace = harness.Trace(slow_error, budget=5, clock=lambda: now[0])
    going = []
    for error in (0.5, 0.05, 0.2):
        now[0] += 2
        going.append(trace.score(error))
    assert going == [True, True, False]
    assert [trace.seconds_to(mark) for mark in (1, 0.1, 0.01)] == [2, 4, math.inf]
    assert trace.best() == 0.05


@pytest.mark.parametrize("error", [0.1, math.nan, math.inf])
def test_the_goal_or_a_lost_run_ends_it(error):
    assert not harness.Trace(float, budget=math.inf, goal=0.1).score(error)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ModuleNotFoundError("no peer"), "missing"),
        (MemoryError("too much"), "out of memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory"), "out of memory"),
        (harness.NotApplicable("no derivatives"), "not applicable"),
        (ValueError("broken"), "failed"),
    ],
)
def test_a_failure_is_recorded(error, status):
    def measure():
        raise error

    record = harness.attempt(measure)
    assert record["status"] == status
    assert str(error) in record["reason"]


def test_a_program_too_large_for_memory_is_refused_before_it_runs():
    outer = lambda vector: jnp.outer(vector, vector)
    assert harness.compile_program(outer, jnp.ones(100)).working_bytes >= 8 * 100**2
    with pytest.raises(MemoryError, match="GiB"):
        harness.compile_program(outer, jax.ShapeDtypeStruct((10**7,), float))


def test_each_mark_is_compared_with_its_own_best_peer():
    seconds = {
        harness.OURS: [1.0, 2.0, 4.0, math.inf],
        "nlls-gram": [3.0, 8.0, math.inf, math.inf],
        "scipy": [5.0, 6.0, math.inf, math.inf],
        "adam": [0.5, math.inf, math.inf, 5.0],
    }
    records = {name: {"status": "ok", "seconds_to_marks": row} for name, row in seconds.items()}
    against_lm, against_all = race.speedup_rows(
        records | {"torch-lm": {"status": "missing"}}, 10, False
    )
    assert against_lm[1:] == ["3.00x", "3.00x", ">2.50x", "-"]
    assert against_all[1:] == ["0.500x", "3.00x", ">2.50x", "<0.500x"]
    records[harness.OURS]["compile_seconds"], records["scipy"]["compile_seconds"] = 2.0, 4.0
    whole, _ = race.speedup_rows(records, 10, True)
    assert whole[1:] == ["1.00x", "2.00x", ">1.67x", "-"]


def test_a_report_is_aligned_text_and_strict_json(tmp_path):
    report = harness.Report("sample", argparse.Namespace(out=tmp_path))
    report.table("Title", ["name", "value"], [["a", 1], ["longer"]])
    report.save({"never": math.inf, "array": np.arange(2)})
    assert "name    value\n------  -----\na           1\nlonger\n" in (
        tmp_path / "sample.txt"
    ).read_text(encoding="utf-8")
    saved = json.loads((tmp_path / "sample.json").read_text())
    assert saved["results"] == {"never": None, "array": [0, 1]}
    assert saved["environment"]["versions"]["jax"] == jax.__version__


def test_blocks_start_at_one_step_and_stay_a_small_part_of_the_run():
    counter = solvers.Stepper(lambda *_: (), lambda count, state, _: (count - 1, state))
    start = jnp.array(1000)
    trace = harness.Trace(float, budget=math.inf, goal=0)
    solvers.compile_runner(counter, start, None).run(start, None, trace)
    done = 1000 - np.array(trace.errors)
    assert list(done[:3]) == [1, 2, 3]
    assert 1000 <= done[-1] <= 1032
    assert len(done) < 200


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_every_library_writes_the_same_network(library):
    task = tasks.ridges((3, 4, 4, 2), rows=5)
    other = networks.rewritten(task, library)
    residuals = [jax.jit(each.residuals)(each.params, each.data) for each in (task, other)]
    np.testing.assert_allclose(*residuals, rtol=1e-12)


def test_the_reference_solution_solves_burgers_equation():
    u = lambda dx=0.0, dt=0.0: tasks.burgers_solution(np.array([[0.3 + dx, 0.4 + dt]])).item()
    h = 1e-4
    u_t, u_x = (u(dt=h) - u(dt=-h)) / (2 * h), (u(h) - u(-h)) / (2 * h)
    u_xx = (u(h) - 2 * u() + u(-h)) / h**2
    assert u_t + u() * u_x == pytest.approx(tasks.VISCOSITY * u_xx, abs=1e-6)
    assert u(dt=-0.4) == pytest.approx(-np.sin(0.3 * np.pi))


def test_a_nist_file_is_read_with_its_own_model(tmp_path):
    header = [
        "Model:",
        " log[y] = b1 * exp[-b2*x1]",
        " + x2**2  +  e",
        " b1 = 1 2 3 0",
        " b2 = 4 5 6 0",
    ]
    path = tmp_path / "Sample.dat"
    path.write_text("\n".join([*header, *[""] * 55, "1 0.5 2", "1 0 0"]))
    problem = nist.read_problem(path)
    assert problem.starts.tolist() == [[1, 4], [2, 5]]
    found = problem.residual(problem.certified, problem.rows[0])
    assert found == pytest.approx(3 * math.exp(-3) + 4)
    assert nist.correct_digits([3.003, 6], problem.certified) == pytest.approx(3)
    assert nist.correct_digits([math.nan, 6], problem.certified) == 0


@pytest.mark.parametrize("formula", ["print(x)", "x.real", "unknown", "'text'", "x if x else x"])
def test_a_nist_model_may_hold_only_arithmetic(formula):
    with pytest.raises(ValueError, match="only arithmetic"):
        nist.evaluate(ast.parse(formula, mode="eval").body, {"x": 1.0})
