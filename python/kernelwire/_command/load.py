"""A closed-loop sweep: each answer is followed at once by a new job."""

import functools
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from kernelwire._command import files
from kernelwire._command.invocation import Invocation
from kernelwire._command.progress import progress_bar
from kernelwire._connection import Connection
from kernelwire._errors import InvalidArgument
from kernelwire._futures import Future
from kernelwire._lines import without_line

_PERCENTILES = 50, 90, 99


@dataclass(frozen=True)
class Level:
    """What one concurrency gave. The latencies are of the jobs that succeeded, if any did."""

    HEADING: ClassVar = "in flight     jobs/s    p50 ms    p90 ms    p99 ms    errors"

    concurrency: int
    jobs_per_second: float
    p50_ms: float | None
    p90_ms: float | None
    p99_ms: float | None
    jobs: int
    errors: int
    first_error: str | None

    def __str__(self) -> str:
        latencies = (f"{x or np.nan:10.3f}" for x in (self.p50_ms, self.p90_ms, self.p99_ms))
        return (
            f"{self.concurrency:9}{self.jobs_per_second:11,.0f}{''.join(latencies)}{self.errors:10}"
        )


def submitter(
    gpu: Connection, invocation: Invocation | None, resident: bool, timeout: float | None
) -> Callable[[], Future]:
    """Return what starts one job, having run one so that no level pays for a compile."""
    if invocation is None:
        rng = np.random.default_rng(0)
        invocation = Invocation("gather_reduce", ["None", "None"])
        table = gpu.put(rng.random((1024, 16), np.float32))
        invocation.arguments = [table, rng.integers(1024, size=(16, 16), dtype=np.int32)]

    submit = functools.partial(invocation.call, gpu.futures, keep=resident, timeout=timeout)
    with progress_bar() as progress, invocation.naming_files():
        if resident:
            invocation.replace_arrays(functools.partial(gpu.put, progress=progress))
        submit(progress=progress).result()
    return submit


def measure(submit: Callable[[], Future], concurrency: int, seconds: float) -> Level:
    """Keep that many jobs in flight for that long, and wait for the last."""
    answers: queue.SimpleQueue[tuple[float, BaseException | None]] = queue.SimpleQueue()

    def start() -> None:
        sent = time.perf_counter()
        submit().add_done_callback(
            lambda x: answers.put((time.perf_counter() - sent, x.exception()))
        )

    latencies, errors, first_error = [], 0, None
    began, in_flight = time.perf_counter(), concurrency
    for _ in range(concurrency):
        start()
    while in_flight:
        latency, error = answers.get()
        if error is None:
            latencies.append(1e3 * latency)
        else:
            errors, first_error = errors + 1, first_error or without_line(error)
        if time.perf_counter() - began < seconds:
            start()
        else:
            in_flight -= 1
    rate = len(latencies) / (time.perf_counter() - began)
    p50, p90, p99 = np.percentile(latencies, _PERCENTILES).tolist() if latencies else [None] * 3
    return Level(concurrency, rate, p50, p90, p99, len(latencies), errors, first_error)


def plotter(path: Path) -> Callable[[Sequence[Level]], None]:
    """Return what draws latency against rate, having checked that it will be able to."""
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError:
        raise InvalidArgument("--plot needs matplotlib: pip install 'kernelwire[plot]'") from None
    figure = Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InvalidArgument(f"{path} must end as a picture does, such as in .png or .svg")
    files.check_writable(path)

    def plot(levels: Sequence[Level]) -> None:
        axes = figure.subplots()
        levels = [each for each in levels if each.jobs]
        rates = [each.jobs_per_second for each in levels]
        for percentile in _PERCENTILES:
            latencies = [getattr(each, f"p{percentile}_ms") for each in levels]
            axes.plot(rates, latencies, "o-", label=f"p{percentile}")
        for each in levels:
            place = each.jobs_per_second, each.p99_ms
            axes.annotate(str(each.concurrency), place, (0, 6), textcoords="offset points")
        axes.set(xlabel="Jobs a second", ylabel="Round trip, ms", yscale="log", xlim=(0, None))
        axes.legend(title="Points are labelled\nwith the jobs in flight")
        figure.savefig(path)

    return plot
