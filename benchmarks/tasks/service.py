"""Wall-clock time and maximum worker memory of jobs submitted over HTTP to two workers."""

from collections.abc import Callable
from typing import Any

import xgboost

import shapward
from benchmarks.harness import Comparison, Timing, measure_cpu_time, measure_wall_time, register_task
from benchmarks.workloads import build_paper_workload
from shapward_cli.commands.serve import run_temporary_service

WALL_TIME_NOTE = "wall-clock time from submission to result"


@register_task("http-conditional", baseline_name="library + 2 s", target_speedup=1)
def benchmark_conditional_job() -> Comparison:
    workload = build_paper_workload()
    options = {"method": "conditional", "approach": "gaussian", "groups": workload.groups}
    model = shapward.load_model(workload.model_path)
    library_timing = measure_cpu_time(
        lambda: shapward.shapley(
            model, workload.explained_rows, background=workload.background, threads=1, **options
        )
    )
    with run_temporary_service() as credentials, shapward.Client(*credentials) as client:
        uploads = client.upload_model(workload.model_path), client.upload_dataset(workload.explained_rows)
        background = client.upload_dataset(workload.background)
        shapward_timing = _measure_after_warm_up(
            lambda: client.shapley(*uploads, background=background, **options)
        )
    is_equal = shapward_timing.result.values.equals(library_timing.result.values)
    return Comparison(shapward_timing, Timing(library_timing.seconds + 2), WALL_TIME_NOTE, is_valid=is_equal)


@register_task("http-tiny", baseline_name="half a second", target_speedup=1)
def benchmark_small_job() -> Comparison:
    workload = build_paper_workload()
    rows = workload.test.iloc[:300, :10]
    model = xgboost.XGBRegressor(max_depth=3).fit(rows, workload.outcome.iloc[:300])
    with run_temporary_service() as credentials, shapward.Client(*credentials) as client:
        uploads = client.upload_model(model), client.upload_dataset(rows)
        return Comparison(
            _measure_after_warm_up(lambda: client.shapley(*uploads)), Timing(0.5), WALL_TIME_NOTE
        )


def _measure_after_warm_up(function: Callable[[], Any]) -> Timing:
    function()
    return measure_wall_time(function, "shapward_worker")
