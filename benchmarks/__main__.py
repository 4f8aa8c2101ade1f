"""Measures jaxopt_bp beside its peers on this machine, on its GPU if JAX finds one.

Runs the cost of one iteration and the races, and writes tables, JSON and plots.
"""

import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness, iteration, race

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


def plan(seeds: int, seconds: float, data: Path | None, out: Path) -> list[Job]:
    jobs = [
        Job(["iteration", "--tasks", case], len(iteration.SOLVERS) * (SET_UP_SECONDS + 3))
        for case in iteration.CPU_CASES
    ]
    folder = ["--data", str(data)] if data else []
    jobs += [
        _race(task, seeds, seconds, *folder, solvers=race.DEFAULT_SOLVERS)
        for task in race.default_tasks(data)
        if task != "burgers"
    ]
    if harness.on_accelerator():
        # These budgets are long, so only the strongest peer of each kind runs.
        solvers = [harness.OURS, "nlls-gram", "lbfgs-30", "adam"]
        single = ["--dtype", "float32", "--marks", "1e-2", "1e-3", "1e-4", "1e-5", "1e-6", "4e-7"]
        finest = ["--width", "40", "--marks", "1e-8", "1e-9", "1e-10", "1e-11", "1e-12"]
        jobs += [
            _race("burgers", seeds, 30, solvers=solvers),
            _race("burgers", seeds, 10, *single, solvers=solvers),
            _race("burgers", 1, 70, *finest, "--out", str(out / "finest"), solvers=solvers[:2]),
        ]
    return jobs


def main() -> int:
    parser = harness.command_line(__doc__)
    parser.add_argument("--seeds", type=harness.positive(int), default=3, help="how many")
    parser.add_argument("--seconds", type=harness.positive(float), default=3.0, help="for one run")
    parser.add_argument("--data", type=Path, help="a folder with airfoil.csv, to race on it too")
    parser.add_argument("--plan", action="store_true", help="only say what would run")
    options = parser.parse_args()
    if options.data:
        harness.require_files(parser, options.data, ["airfoil.csv"])
    jobs = plan(options.seeds, options.seconds, options.data, options.out)
    minutes = math.ceil(sum(job.longest_seconds for job in jobs) / 60)
    device = harness.environment()["device"]
    print(f"{len(jobs)} benchmarks on {device}: up to about {minutes} minutes.")
    failed = False
    for index, ((name, *arguments), _) in enumerate(jobs):
        command = ["-m", f"benchmarks.{name}", "--out", str(options.out), *arguments]
        print(f"[{index + 1}/{len(jobs)}] python {' '.join(command)}", flush=True)
        if not options.plan:
            # A process each: a GPU's memory comes back only when its process ends.
            failed |= subprocess.run([sys.executable, *command], check=False).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
