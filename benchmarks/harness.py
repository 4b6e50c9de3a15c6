"""Task registration, and measurement of time and memory.

A task is a function in any module of `benchmarks.tasks`:

    @register_task("marginal-250", baseline_name="Woodelf", target_speedup=25)
    def benchmark_marginal() -> Comparison:
        return Comparison(measure_cpu_time(run_shapward), measure_cpu_time(run_woodelf))

Import baseline packages inside the task, so that a missing package fails only the tasks that use it.
"""

import os
import pkgutil
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
from numpy.typing import ArrayLike

THREAD_COUNT_VARIABLES = (
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None = None  # peak process RSS, including the workload; None for a lower bound
    result: Any = None
    note: str = ""  # how a baseline's time was estimated, if it was not measured in full


class Comparison(NamedTuple):
    shapward_timing: Timing
    baseline_timing: Timing
    note: str = ""  # for example, the achieved error
    is_valid: bool = True  # False if the result is incorrect or too imprecise for a valid comparison


class Task(NamedTuple):
    baseline_name: str
    target_speedup: float  # minimum ratio of the baseline's time to Shapward's time
    benchmark_function: Callable[[], Comparison]


TASKS: dict[str, Task] = {}


def register_task(
    name: str, *, baseline_name: str, target_speedup: float
) -> Callable[[Callable[[], Comparison]], Any]:
    def register_function(benchmark_function: Callable[[], Comparison]) -> Callable[[], Comparison]:
        TASKS[name] = Task(baseline_name, target_speedup, benchmark_function)
        return benchmark_function

    return register_function


def import_submodules(package: str) -> None:
    """Import the public modules of `package`, which registers their tasks or benchmark cases."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        if not module.name.startswith("_"):
            import_module(f"{package}.{module.name}")


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function(*arguments)` in a new single-threaded process, isolated from other tasks' memory."""
    single_thread_environment = patch.dict(os.environ, dict.fromkeys(THREAD_COUNT_VARIABLES, "1"))
    with single_thread_environment, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_task(task_name: str) -> Comparison:
    """Run the task `task_name`. Return its timings without results, for transfer to the parent process."""
    import_submodules("benchmarks.tasks")
    comparison = TASKS[task_name].benchmark_function()
    return comparison._replace(
        shapward_timing=comparison.shapward_timing._replace(result=None),
        baseline_timing=comparison.baseline_timing._replace(result=None),
    )


def measure_cpu_time(function: Callable[[], Any], *, warm_up: Callable[[], Any] | None = None) -> Timing:
    """Return the median CPU time of `function` over up to 5 calls, repeating while the total is below 1 s.

    An untimed call of `warm_up` (default: `function`) precedes the measurement.
    """
    (warm_up or function)()
    timings = [_profile_call(function)]
    while len(timings) < 5 and sum(timing.seconds for timing in timings) < 1:
        timings[-1] = timings[-1]._replace(result=None)
        timings.append(_profile_call(function))
    return Timing(
        statistics.median(timing.seconds for timing in timings), timings[0].peak_bytes, timings[-1].result
    )


def measure_wall_time(function: Callable[[], Any], module_name: str) -> Timing:
    """Return the wall-clock time of `function`, and the peak RSS of child processes running `module_name`.

    The time is the median of up to 5 calls, repeated while the total is below 2 s. RSS is sampled during
    the calls, because workers release memory when a job ends.
    """
    durations, peak_bytes = [], 0
    with ThreadPoolExecutor(1) as pool:
        while len(durations) < 5 and sum(durations) < 2:
            future = pool.submit(_time_call, function)
            while not wait([future], timeout=0.05).done:
                for child_process in psutil.Process().children():
                    with suppress(psutil.NoSuchProcess):
                        peak_bytes = max(
                            peak_bytes,
                            child_process.memory_info().rss if module_name in child_process.cmdline() else 0,
                        )
            elapsed_seconds, result = future.result()
            durations.append(elapsed_seconds)
    return Timing(statistics.median_low(durations), peak_bytes, result)


def format_timing(timing: Timing) -> tuple[str, str]:
    """Format `timing` as the table columns (seconds, peak megabytes)."""
    seconds_text = f"{timing.seconds:,.0f}" if timing.seconds >= 100 else f"{timing.seconds:.3g}"
    return seconds_text, f"{timing.peak_bytes / 1e6:,.0f}" if timing.peak_bytes else "-"


def compute_relative_error(values: ArrayLike, reference: ArrayLike) -> float:
    """Return the RMS of `values - reference` divided by the RMS of `reference`."""
    return float(np.linalg.norm(np.asarray(values) - np.asarray(reference)) / np.linalg.norm(reference))


def _time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def _profile_call(function: Callable[[], Any]) -> Timing:
    stop_event = threading.Event()

    def monitor_memory() -> tuple[int, float]:
        process = psutil.Process()
        peak_bytes = process.memory_info().rss
        while not stop_event.wait(0.01):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        return peak_bytes, time.thread_time()

    with ThreadPoolExecutor(1) as pool:
        start_time = time.process_time()
        monitor_future = pool.submit(monitor_memory)
        try:
            result = function()
        finally:
            stop_event.set()
        peak_bytes, monitor_seconds = monitor_future.result()
        return Timing(time.process_time() - start_time - monitor_seconds, peak_bytes, result)
