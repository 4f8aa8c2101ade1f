"""What every benchmark shares: the command line, clocks, memory, failures and reports."""

import argparse
import contextlib
import importlib.metadata
import json
import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

OURS = "jaxopt_bp"
PACKAGES = (
    *("jaxopt-bp", "jax", "jaxlib", "optax", "numpy", "scipy", "scikit-learn", "flax", "equinox"),
    *("nlls-gram", "optimistix", "ssbroyden-optimistix", "torch", "torch-levenberg-marquardt"),
)

Record = dict[str, Any]


def command_line(description: str | None, dtype: str | None = None) -> argparse.ArgumentParser:
    """Returns a parser with `--out`, and with `--dtype` if a default for it is given."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    if dtype:
        parser.add_argument("--dtype", choices=("float32", "float64"), default=dtype)
    return parser


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argument type that refuses zero and below."""

    def positive_number(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def require_files(
    parser: argparse.ArgumentParser, folder: Path | None, names: Sequence[str]
) -> None:
    """Ends with a usage error unless the `--data` folder holds these files."""
    missing = [name for name in names if folder is None or not (folder / name).is_file()]
    if missing:
        parser.error(f"--data must name a folder that holds {', '.join(missing)}")


def use_dtype(dtype: str) -> None:
    jax.config.update("jax_enable_x64", dtype == "float64")


def precision_of(solver: str) -> contextlib.AbstractContextManager:
    """Gives a peer true float32 products, where a GPU would use TF32. Ours must see to that."""
    if solver.startswith(OURS):
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def require_memory(needed: float, *, on_host: bool = False) -> None:
    """Raises `MemoryError` rather than let `needed` bytes swap or get the process killed."""
    device = None if on_host else jax.devices()[0].memory_stats()
    if device:
        free = device["bytes_limit"] - device["bytes_in_use"]
    else:
        # CPU kernels take scratch space that the compiler does not report.
        free = psutil.virtual_memory().available / 2
    if needed > free:
        raise MemoryError(f"needs {size_text(needed)}, may use {size_text(free)}")


class Program(NamedTuple):
    """A compiled function. Its working memory is its temporaries and outputs, not its inputs."""

    run: Callable[..., Any]
    compile_seconds: float
    working_bytes: int

    def costs(self) -> Record:
        return {"compile_seconds": self.compile_seconds, "working_bytes": self.working_bytes}


def forget_compilations() -> None:
    """Levels compile times: the first solver loads no libraries, and later ones reuse no traces."""
    jax.jit(jax.numpy.linalg.cholesky).lower(jax.ShapeDtypeStruct((2, 2), "float32")).compile()
    jax.clear_caches()


def compile_program(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Program:
    """Traces and compiles `function` for `args`, and refuses it if it would not fit in memory."""
    start = time.perf_counter()
    compiled = jax.jit(function, **jit_options).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    working_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    require_memory(working_bytes)
    return Program(compiled, seconds, working_bytes)


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Returns the seconds that one call takes to finish on the device, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


def median_seconds(
    function: Callable[..., Any], *args: Any, budget: float = 1.0
) -> tuple[float, Any]:
    """Like `timed`, but the median of the calls that fit in `budget` seconds, after a warm-up."""
    _, result = timed(function, *args)
    samples = [timed(function, *args)[0]]
    deadline = time.perf_counter() + budget - samples[0]
    while time.perf_counter() < deadline:
        samples.append(timed(function, *args)[0])
    return statistics.median(samples), result


class Trace:
    """One run's error against its seconds, on a clock that stands still during scoring."""

    def __init__(
        self,
        error: Callable[[Any], Any],
        budget: float,
        goal: float = -math.inf,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.seconds: list[float] = []
        self.errors: list[float] = []
        self._error, self._budget, self._goal, self._clock = error, budget, goal, clock
        self.start()

    def start(self) -> None:
        """Discards the time since the last score: call it once set-up is over."""
        self._resumed = self._clock()

    def score(self, params: Any) -> bool:
        """Records the error of `params`, and says whether the run should go on."""
        jax.block_until_ready(params)
        elapsed = self._clock() - self._resumed
        self.seconds.append(elapsed + (self.seconds[-1] if self.seconds else 0.0))
        self.errors.append(float(self._error(params)))
        self.start()
        return self.seconds[-1] < self._budget and self._goal < self.errors[-1] < math.inf

    def seconds_to(self, mark: float) -> float:
        """When the error first came down to `mark`; infinity if it never did."""
        reached = (s for s, error in zip(self.seconds, self.errors, strict=True) if error <= mark)
        return next(reached, math.inf)

    def best(self) -> float:
        return min(filter(math.isfinite, self.errors), default=math.inf)

    def record(self) -> Record:
        return {"seconds": self.seconds, "errors": self.errors}


def attempt(measure: Callable[..., Record], *args: Any, **kwargs: Any) -> Record:
    """Returns `measure`'s record with a `status`: "ok", or why there is no measurement."""
    try:
        return {"status": "ok", **measure(*args, **kwargs)}
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        if isinstance(error, ImportError):
            status = "missing"
        elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            status = "out of memory"
        elif isinstance(error, NotApplicable):
            status = "not applicable"
        else:
            status = "failed"
        return {"status": status, "reason": reason}


class NotApplicable(Exception):
    """The solver cannot be given this kind of problem."""


def succeeded(records: dict[str, Record]) -> dict[str, Record]:
    return {name: record for name, record in records.items() if record["status"] == "ok"}


def number_text(value: float | None, unit: str = "") -> str:
    """Three significant digits; a dash for what was not measured or not reached."""
    if value is None or not math.isfinite(value):
        return "-"
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}") + unit


def size_text(size: float | None) -> str:
    if size is not None and size >= 2**30:
        return number_text(size / 2**30, " GiB")
    return number_text(size and size / 2**20, " MiB")


def speedup_text(peer_seconds: float, our_seconds: float, budget: float = math.inf) -> str:
    """How many times sooner we are: a bound if one side had not arrived within `budget`."""
    if math.isfinite(peer_seconds) and math.isfinite(our_seconds):
        return number_text(peer_seconds / our_seconds, "x")
    if math.isinf(budget) or peer_seconds == our_seconds:
        return "-"
    if math.isinf(peer_seconds):
        return ">" + number_text(budget / our_seconds, "x")
    return "<" + number_text(peer_seconds / budget, "x")


def table_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligns the first column left and the others right. Short rows are padded."""
    lines = [[*map(str, row), *[""] * (len(header) - len(row))] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=False)]
        ).rstrip()
        for name, *cells in lines
    )


def environment() -> Record:
    """The hardware, and the versions of the packages that are installed."""
    installed = {
        found.name.replace("_", "-"): found for found in importlib.metadata.distributions()
    }
    return {
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.system(),
        "python": platform.python_version(),
        "versions": {name: installed[name].version for name in PACKAGES if name in installed},
    }


def _processor() -> str:
    linux = Path("/proc/cpuinfo")
    lines = linux.read_text().splitlines() if linux.exists() else []
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


class Report:
    """Prints tables as they come, and saves them as NAME.txt beside the figures in NAME.json."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        options.out.mkdir(parents=True, exist_ok=True)
        self.path: Path = options.out / name
        self._options, self._environment, self._text = vars(options), environment(), []
        self.note(
            "{device}; {processor}, {cores} cores; JAX ".format(**self._environment)
            + jax.__version__
        )

    def note(self, text: str) -> None:
        print(text, flush=True)
        self._text.append(text)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self.note(f"\n{title}\n{table_text(header, rows)}")

    def failures(self, records: dict[str, Record]) -> None:
        """Says why each solver that has no measurement has none."""
        for name, record in records.items():
            if record["status"] != "ok":
                self.note(f"{name}: {record['status']} ({record['reason']})")

    def save(self, results: Any) -> None:
        document = {"environment": self._environment, "options": self._options, "results": results}
        # JSON has no infinity or NaN: a second pass turns them into null.
        strict = json.loads(json.dumps(document, default=_plain), parse_constant=lambda _: None)
        self.path.with_suffix(".json").write_text(json.dumps(strict, indent=1) + "\n")
        self.path.with_suffix(".txt").write_text("\n".join(self._text) + "\n", encoding="utf-8")
        print(f"Saved {self.path}.json and .txt\n", flush=True)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
