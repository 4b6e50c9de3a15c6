"""Timing of one benchmark case through each interface: Python, HTTP and the CLI."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import shapward
from benchmarks.harness import (
    THREAD_COUNT_VARIABLES,
    Timing,
    import_submodules,
    measure_cpu_time,
    measure_wall_time,
)
from benchmarks.matrix import workloads
from benchmarks.matrix.cases import CASES, BenchmarkJob

MAX_GROWTH_RATIO = 12
MAX_WORKER_BYTES = 2e9


@dataclass
class CaseReport:
    """The measurements and failures of one benchmark case. Its timings contain no results."""

    name: str
    python_timing: Timing | None = None
    http_timing: Timing | None = None
    cli_timing: Timing | None = None
    fastest_baseline: tuple[str, Timing] | None = None
    growth_ratio: float | None = None
    summary_values: list[float] | None = (
        None  # floats of the result summary; all interfaces must agree on them
    )
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        return (
            self.fastest_baseline[1].seconds / self.python_timing.seconds
            if self.fastest_baseline and self.python_timing
            else None
        )

    @contextmanager
    def record_exceptions(self, interface: str) -> Iterator[None]:
        """Record an exception as a failure of `interface`, so that the other interfaces still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{interface} raised {type(error).__name__}")

    def check_summary(self, interface: str, summary: dict[str, Any]) -> None:
        summary_values = list(_iterate_floats(summary))
        if self.summary_values is None:
            self.summary_values = summary_values
        elif len(summary_values) != len(self.summary_values) or not np.allclose(
            summary_values, self.summary_values, rtol=1e-6
        ):
            self.failures.append(f"summary values differ ({interface})")


def benchmark_python(case_name: str, include_baselines: bool) -> CaseReport:
    """Benchmark `case_name` through the Python API. Call this in a separate single-threaded process."""
    import_submodules("benchmarks.matrix")
    job, workload_name, size, _ = CASES[case_name]
    workload, report = workloads.build_workload(workload_name, size), CaseReport(case_name)
    if size == "large":
        subsample_timing = measure_cpu_time(job.prepare_python_call(workload.subsample_tenth_of_rows()))
        shapward_timing = measure_cpu_time(job.prepare_python_call(workload), warm_up=lambda: None)
        report.growth_ratio = shapward_timing.seconds / subsample_timing.seconds
        if report.growth_ratio > MAX_GROWTH_RATIO:
            report.failures.append(f"growth ratio exceeds {MAX_GROWTH_RATIO}")
    else:
        shapward_timing = measure_cpu_time(job.prepare_python_call(workload))
    report.python_timing = shapward_timing._replace(result=None)
    report.check_summary("Python", shapward_timing.result.summary())
    if include_baselines:
        _compare_with_baselines(report, job, workload, shapward_timing.result)
    return report


def _compare_with_baselines(
    report: CaseReport, job: BenchmarkJob, workload: workloads.MatrixWorkload, result: Any
) -> None:
    """Check `result`, and record the fastest baseline with a correct result in `report`."""
    timings = {}
    for baseline_name, time_baseline in job.baselines.items():
        try:
            if timing := time_baseline(workload):
                timings[baseline_name] = timing
        except Exception as error:
            traceback.print_exc()
            report.notes.append(f"{baseline_name} raised {type(error).__name__}")
    for baseline_name, timing in sorted(timings.items(), key=lambda item: item[1].seconds):
        check_result = job.validator(workload, result, timing.result)
        if check_result.is_baseline_correct:
            report.fastest_baseline = baseline_name, timing._replace(result=None)
            break
        report.notes.append(f"{baseline_name} is incorrect ({check_result.note})")
    else:
        check_result = job.validator(workload, result, None)
    report.notes.insert(0, check_result.note)
    if not check_result.is_correct:
        report.failures.append("incorrect result")
    if (
        report.fastest_baseline
        and job.target_speedup
        and report.fastest_baseline[1].seconds > 1
        and report.speedup < job.target_speedup
    ):
        report.failures.append(f"speedup below {job.target_speedup:g}×")


def benchmark_http(report: CaseReport, client: shapward.Client) -> None:
    job, workload_name, size, _ = CASES[report.name]
    with tempfile.TemporaryDirectory() as directory:
        run_job = job.prepare_http_call(
            workloads.build_workload(workload_name, size), client, Path(directory)
        )
        timing = measure_wall_time(run_job, "shapward_worker")
    report.http_timing = timing._replace(result=None)
    report.check_summary("HTTP", timing.result.summary())
    if timing.peak_bytes > MAX_WORKER_BYTES:
        report.failures.append(f"worker memory exceeds {MAX_WORKER_BYTES / 1e9:g} GB")


def benchmark_cli(report: CaseReport) -> None:
    job, workload_name, size, _ = CASES[report.name]
    excluded_prefixes = ("SHAPWARD_", *THREAD_COUNT_VARIABLES)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)
    }
    with tempfile.TemporaryDirectory() as directory:
        arguments = job.build_cli_arguments(workloads.build_workload(workload_name, size), Path(directory))

        def run_command() -> None:
            command = [sys.executable, "-m", "shapward_cli", *arguments]
            process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
            if process.returncode:
                raise RuntimeError(process.stderr.strip().rpartition("\n")[2])

        report.cli_timing = measure_wall_time(run_command, "shapward_cli")
        report.check_summary("CLI", json.loads(Path(directory, "result", "result.json").read_bytes()))


def _iterate_floats(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iterate_floats(element)
