"""The cost of verifying a model against its library. The target permits 10% more time."""

from dataclasses import replace
from unittest.mock import patch

import shapward
from benchmarks.harness import Comparison, measure_cpu_time, register_task
from benchmarks.workloads import build_paper_workload


@register_task("verification-3963", baseline_name="Shapward unverified", target_speedup=1 / 1.1)
def benchmark_verification() -> Comparison:
    workload = build_paper_workload()

    def explain_file(*, is_verified: bool) -> object:
        # The file is loaded each time, because a loaded model caches its library's booster.
        model = shapward.load_model(workload.model_path)
        assert (model.native_predictor is not None) == is_verified
        model = model if is_verified else replace(model, booster_settings=None)
        return shapward.shapley(model, workload.test, background=workload.background, threads=1)

    verified_timing = measure_cpu_time(lambda: explain_file(is_verified=True))
    # The reader prepares the library's copy of the file, which is part of the cost of verification.
    with patch("shapward.models.formats.xgboost.create_file_predictor", lambda *_: None):
        unverified_timing = measure_cpu_time(lambda: explain_file(is_verified=False))
    overhead = verified_timing.seconds / unverified_timing.seconds - 1
    return Comparison(verified_timing, unverified_timing, f"verification adds {overhead:.1%}")
