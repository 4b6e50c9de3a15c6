"""Prediction time compared with XGBoost's. SAGE and the sampled methods depend on it."""

import shapward
from benchmarks.harness import Comparison, compute_relative_error, measure_cpu_time, register_task
from benchmarks.workloads import build_paper_workload


@register_task("predict-3963", baseline_name="XGBoost", target_speedup=1)
def benchmark_prediction() -> Comparison:
    workload = build_paper_workload()
    model = shapward.load_model(workload.model_path)
    rows = model.encode_features(workload.test)
    float32_rows = rows.astype("float32")
    shapward_timing = measure_cpu_time(lambda: model.predict_margin(rows)[:, 0])
    baseline_timing = measure_cpu_time(
        lambda: workload.booster.inplace_predict(float32_rows, validate_features=False)
    )
    difference = compute_relative_error(shapward_timing.result, baseline_timing.result)
    return Comparison(
        shapward_timing, baseline_timing, f"margins differ by {difference:.0e}", is_valid=difference < 1e-4
    )
