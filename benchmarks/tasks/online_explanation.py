"""Wall-clock latency of a synchronous explanation request for one row of the paper's model."""

import time

import numpy as np
import psutil

import shapward
from benchmarks.harness import Comparison, Timing, register_task
from benchmarks.workloads import build_paper_workload
from shapward_cli.commands.serve import run_temporary_service


@register_task("bedside", baseline_name="30 ms", target_speedup=1)
def benchmark_single_row() -> Comparison:
    """Measure the median latency over requests that each explain a different row."""
    workload = build_paper_workload()
    rows, latencies, values = workload.explained_rows.to_dict("records"), [], []
    with run_temporary_service() as credentials, shapward.Client(*credentials) as client:
        model, background = (
            client.upload_model(workload.model_path),
            client.upload_dataset(workload.background),
        )
        for row in [rows[-1], *rows]:
            start_time = time.perf_counter()
            response = client.explain(model, row, background=background)
            latencies.append(time.perf_counter() - start_time)
            values.append(list(response["explanations"][0]["values"].values()))
        child_processes = psutil.Process().children(recursive=True)
        resident_bytes = max(
            process.memory_info().rss
            for process in child_processes
            if "shapward_gateway.sandbox.explanation_process" in process.cmdline()
        )
    library_result = shapward.shapley(
        workload.model_path, workload.explained_rows, background=workload.background
    )
    median_seconds, p99_seconds = np.quantile(latencies[1:], [0.5, 0.99])
    note = (
        f"median {1e3 * median_seconds:.1f} ms, 99th percentile {1e3 * p99_seconds:.1f} ms, first request "
        f"{latencies[0]:.1f} s"
    )
    is_equal = np.array_equal(values[1:], library_result.values)
    return Comparison(Timing(float(median_seconds), resident_bytes), Timing(0.03), note, is_valid=is_equal)
