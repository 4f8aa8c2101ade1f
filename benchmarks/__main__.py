"""Measures jaxopt_bp beside its peers on this machine, on its GPU if JAX finds one.

Runs the cost of one iteration and the races, and writes tables, JSON and plots.
"""

import argparse
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, iteration, race
from benchmarks.harness import OURS

# A rough allowance for compiling one solver and taking the last step of its runs.
SET_UP_SECONDS = 6


class Job(NamedTuple):
    arguments: list[str]
    longest_seconds: float


def _race(task: str, seeds: int, seconds: float, *extra: str, solvers: list[str]) -> Job:
    arguments = ["race", "--tasks", task, "--seeds", str(seeds), "--seconds", str(seconds)]
    return Job(
        [*arguments, *extra, "--solvers", *solvers],
        len(solvers) * (seeds * seconds + SET_UP_SECONDS),
    )


def _iterations(solvers: list[str]) -> list[Job]:
    seconds = len(solvers) * (SET_UP_SECONDS + 3)
    return [
        Job(["iteration", "--tasks", case, "--solvers", *solvers], seconds)
        for case in iteration.CPU_CASES
    ]


def _burgers(seeds: int, seconds: float, out: Path, solvers: list[str]) -> list[Job]:
    single = ["--dtype", "float32", "--marks", "1e-2", "1e-3", "1e-4", "1e-5", "1e-6", "4e-7"]
    finest = ["--width", "40", "--marks", "1e-8", "1e-9", "1e-10", "1e-11", "1e-12"]
    return [
        _race("burgers", seeds, 3 * seconds, solvers=solvers),
        _race("burgers", seeds, seconds, *single, solvers=solvers),
        _race("burgers", 1, 70, *finest, "--out", str(out / "finest"), solvers=solvers[:2]),
    ]


def plan(options: argparse.Namespace, on_accelerator: bool) -> list[Job]:
    seeds, seconds = options.seeds, options.seconds
    folder = ["--data", str(options.data)] if options.data else []
    if options.quick:
        jobs = _iterations([f"{OURS}-jax", "torch-lm", "nlls-gram"])
        if options.data:
            solvers = [OURS, "nlls-gram", "nlls-gram-damped"]
            jobs.append(_race("airfoil", seeds, seconds, *folder, solvers=solvers))
        return jobs + (_burgers(1, 5, options.out, [OURS]) if on_accelerator else [])
    jobs = _iterations(list(iteration.SOLVERS)) + [
        _race(task, seeds, seconds, *folder, solvers=race.DEFAULT_SOLVERS)
        for task in race.default_tasks(options.data, on_accelerator=False)
    ]
    # These budgets are long, so only the strongest peer of each kind runs.
    solvers = [OURS, "nlls-gram", "ss-broyden", "lbfgs-30", "adam"]
    return jobs + (_burgers(seeds, 10, options.out, solvers) if on_accelerator else [])


def find_device() -> tuple[str, str]:
    """The platform and its device. A child asks, since JAX takes most of a GPU that it opens."""
    code = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    answer = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE)
    platform, device = answer.stdout.decode().split(maxsplit=1)
    return platform, device.strip()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = harness.command_line(__doc__)
    parser.add_argument("--seeds", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=3.0, help="for one run")
    parser.add_argument("--data", type=Path, help="a folder with airfoil.csv, to race on it too")
    parser.add_argument("--quick", action="store_true", help="the headline cases and peers alone")
    parser.add_argument("--plan", action="store_true", help="only say what would run")
    options = parser.parse_args(arguments)
    if options.data:
        harness.require_files(parser, options.data, ["airfoil.csv"])
    platform, device = find_device()
    jobs = plan(options, platform != "cpu")
    minutes = math.ceil(sum(job.longest_seconds for job in jobs) / 60)
    print(f"{len(jobs)} benchmarks on {device}: up to about {minutes} minutes.")
    failed = False
    for index, ((name, *settings), _) in enumerate(jobs):
        command = ["-m", f"benchmarks.{name}", "--out", str(options.out), *settings]
        print(f"[{index + 1}/{len(jobs)}] python {' '.join(command)}", flush=True)
        if not options.plan:
            # A process each: a GPU's memory comes back only when its process ends.
            failed |= subprocess.run([sys.executable, *command], check=False).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
