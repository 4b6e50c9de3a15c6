"""`python -m benchmarks [prefix ...]` runs the tasks whose names have a listed prefix (default: all).

`python -m benchmarks matrix` runs the benchmark matrix instead.
"""

import argparse
import platform
import sys
from importlib.metadata import distributions

import xgboost

import benchmarks
from benchmarks.harness import TASKS, format_timing, import_submodules, run_in_subprocess, run_task
from benchmarks.matrix import run as matrix
from benchmarks.workloads import build_paper_workload

BASELINE_PACKAGES = ("lime", "sage-importance", "shap", "woodelf-explainer")
ROW_FORMAT = "{:<24} {:>8} {:>6}  {:<17} {:>8} {:>6} {:>8} {:>7}  {}"


def main() -> int:
    if sys.argv[1:2] == ["matrix"]:
        return matrix.main(sys.argv[2:])
    import_submodules("benchmarks.tasks")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("tasks", nargs="*", help=f"task names or name prefixes: {', '.join(TASKS)}")
    task_prefixes = parser.parse_args().tasks
    if unknown_prefixes := [
        prefix for prefix in task_prefixes if not any(name.startswith(prefix) for name in TASKS)
    ]:
        parser.error(
            f"no task name has the prefix {unknown_prefixes[0]!r}. Available tasks: {', '.join(TASKS)}"
        )

    print(f"Python {platform.python_version()}, XGBoost {xgboost.__version__}, {platform.machine()}.")
    print(
        "Baselines:",
        ", ".join(
            f"{package} {distribution.version}"
            for package in BASELINE_PACKAGES
            for distribution in distributions(name=package)
        ),
    )
    if tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 3):
        print("TreeSHAP in XGBoost < 3.3 is slow, which inflates the ratios. Use Python 3.12 or newer.")
    build_paper_workload()  # Train on all cores, before the tasks are limited to one thread.
    build_paper_workload.cache_clear()
    print("CPU seconds on one thread, kernels compiled. MB: peak process memory, including the workload.\n")
    print(ROW_FORMAT.format("task", "seconds", "MB", "baseline", "seconds", "MB", "ratio", "target", ""))
    targets_met = [
        run_and_print_task(name)
        for name in TASKS
        if not task_prefixes or name.startswith(tuple(task_prefixes))
    ]
    return 0 if all(targets_met) else 1


def run_and_print_task(task_name: str) -> bool:
    """Run the task `task_name` and print its table row. Return whether it met its target speedup."""
    baseline_name, target_speedup, _ = TASKS[task_name]
    try:
        comparison = run_in_subprocess(run_task, task_name)
    except Exception as error:
        print(f"{task_name:<24} FAILED: {error!r}", flush=True)
        return False
    speedup = comparison.baseline_timing.seconds / comparison.shapward_timing.seconds
    status = "INVALID" if not comparison.is_valid else "met" if speedup >= target_speedup else "MISSED"
    status_text = f"{status}; {comparison.note}" if comparison.note else status
    columns = (
        *format_timing(comparison.shapward_timing),
        baseline_name,
        *format_timing(comparison.baseline_timing),
        f"{speedup:,.1f}×",
        f"{target_speedup:,g}×",
    )
    print(ROW_FORMAT.format(task_name, *columns, status_text), flush=True)
    return status == "met"


if __name__ == "__main__":
    sys.exit(main())
