"""Wall-clock time of complete studies on two workers."""

import time
from collections.abc import Callable
from pathlib import Path

import shapward
from benchmarks.harness import Comparison, Timing, measure_wall_time, register_task
from benchmarks.matrix.interfaces import MAX_GROWTH_RATIO, MAX_WORKER_BYTES
from shapward.datasets.simulated_cohort import AGE_DEPENDENT_GROUPS, AGE_INDEPENDENT_GROUPS
from shapward.execution.computation import FinishedShards, Shard, ShardOutput
from shapward.methods.train.boosting import BoostingComputation
from shapward_cli.commands.serve import run_temporary_service

ABIDE_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data" / "abide1"

PAPER_OPTIONS = {
    "learning_rate": 0.02,
    "max_depth": 5,
    "reg_alpha": 0.1,
    "reg_lambda": 0.1,
    "subsample": 0.8,
    "colsample_bynode": 0.8,
    "n_estimators": 3000,
}


@register_task("study-abide", baseline_name="three minutes", target_speedup=1)
def benchmark_abide_study() -> Comparison:
    files = [*sorted(ABIDE_DIRECTORY.glob("*.tsv")), ABIDE_DIRECTORY / "Phenotypic_V1_0b_preprocessed1.csv"]
    with run_temporary_service() as credentials, shapward.Client(*credentials) as client:
        data = client.upload_dataset(files, id_columns=f"{files[-1].name}=FILE_ID")
        start_time = time.perf_counter()
        result = client.study(data, outcome="AGE_AT_SCAN", groups="brain-16")
        seconds = time.perf_counter() - start_time
    r2 = result.performance["value"]
    return Comparison(Timing(seconds), Timing(180), f"over HTTP, R² {r2:.2f}", is_valid=r2 >= 0.6)


@register_task("study-396250", baseline_name="12 × 39,625 rows", target_speedup=1)
def benchmark_large_study() -> Comparison:
    """Measure time and worker memory for 10× the paper's subjects. Tree count does not affect memory."""
    options = {"groups": "brain-16", "confounders": ["sex", "icv"], "n_estimators": 10, "explained_rows": 200}
    with run_temporary_service() as credentials, shapward.Client(*credentials) as client:

        def time_study(subject_count: int) -> Timing:
            data = client.upload_dataset(shapward.simulate_cohort(subject_count))
            return measure_wall_time(lambda: client.study(data, outcome="age", **options), "shapward_worker")

        paper_timing, large_timing = time_study(39_625), time_study(396_250)
    note = f"over HTTP, time ratio {large_timing.seconds / paper_timing.seconds:.1f}"
    return Comparison(
        large_timing,
        Timing(MAX_GROWTH_RATIO * paper_timing.seconds),
        note,
        large_timing.peak_bytes < MAX_WORKER_BYTES,
    )


@register_task("study-paper", baseline_name="five minutes", target_speedup=1)
def benchmark_paper_study() -> Comparison:
    """Measure the wall-clock time minus half of the boosting CPU time (ideal scaling on two threads)."""
    cohort, boosting_times, original_method = (
        shapward.simulate_cohort(39_625),
        [],
        BoostingComputation.run_shard_with_inputs,
    )

    def time_shard(
        self: BoostingComputation, shard: Shard, load_inputs: Callable[[], FinishedShards]
    ) -> ShardOutput:
        start_time = time.thread_time()
        arrays = original_method(self, shard, load_inputs)
        boosting_times.append(time.thread_time() - start_time)
        return arrays

    BoostingComputation.run_shard_with_inputs = time_shard  # type: ignore[method-assign]
    start_time = time.perf_counter()
    result = shapward.study(
        cohort, "age", groups="brain-16", confounders=["sex", "icv"], threads=2, **PAPER_OPTIONS
    )
    seconds = time.perf_counter() - start_time
    BoostingComputation.run_shard_with_inputs = original_method  # type: ignore[method-assign]
    has_expected_ranking = set(result.ranking["player"][:3]) == set(AGE_DEPENDENT_GROUPS)
    has_no_false_positives = (
        result.validity_groups.table["evidence"][list(AGE_INDEPENDENT_GROUPS)] == "model"
    ).all()
    note = f"{seconds:.0f} s with the boosting, R² {result.performance['value']:.2f}"
    return Comparison(
        Timing(seconds - sum(boosting_times) / 2),
        Timing(300),
        note,
        is_valid=has_expected_ranking and has_no_false_positives,
    )
