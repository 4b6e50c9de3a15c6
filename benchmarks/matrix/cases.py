"""Definition and registration of benchmark cases. Any module of this package can register cases:

    register_cases(
        BenchmarkJob("marginal", "shapley", baselines={"shap": time_shap}, validator=check_values),
        small_workloads=["forest", "missing"],
        large_workloads=["leafwise"],
    )

This registers `marginal-forest-small` and two more default cases. Import baseline packages inside the
functions that use them.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Timing, measure_cpu_time
from benchmarks.matrix.workloads import OUTCOME_COLUMN, SHAPES, MatrixWorkload, WorkloadSize

TimedFunction = Callable[[], Any]


class CheckResult(NamedTuple):
    is_correct: bool  # whether Shapward's result is correct
    note: str = ""
    is_baseline_correct: bool = True  # a baseline with an incorrect result is excluded from the comparison


def get_explanation_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return {"model": workload.model_bytes, "data": workload.explained_rows, "background": workload.background}


def get_tree_path_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return {"model": workload.model_bytes, "data": workload.explained_rows}


def get_labelled_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return get_explanation_inputs(workload) | {"data": workload.labelled_table, "outcome": OUTCOME_COLUMN}


@dataclass(frozen=True)
class BenchmarkJob:
    """A Shapward method with its options, validator and baselines. Input preparation is not timed."""

    label: str
    method_name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    input_builder: Callable[[MatrixWorkload], dict[str, Any]] = get_explanation_inputs
    """Returns the inputs by name (the model as `workload.model_bytes`) and workload-dependent options."""
    _: KW_ONLY
    validator: Callable[[MatrixWorkload, Any, Any], CheckResult]
    """Called with the workload, Shapward's result and a baseline's result (None if there is none)."""
    baselines: Mapping[str, Callable[[MatrixWorkload], Timing | None]] = field(default_factory=dict)
    """Timing functions by baseline name. A function returns None for an unsupported model."""
    target_speedup: float | None = 2
    """Minimum speedup over a baseline that takes over 1 s. None if one library dominates both times."""

    def prepare_python_call(self, workload: MatrixWorkload) -> TimedFunction:
        keywords = self._build_keywords(workload)
        if "model" in keywords:
            keywords["model"] = shapward.load_model(keywords["model"])
        return lambda: getattr(shapward, self.method_name)(**keywords, threads=1)

    def prepare_http_call(
        self, workload: MatrixWorkload, client: shapward.Client, directory: Path
    ) -> TimedFunction:
        keywords = self._write_inputs(workload, directory)
        for name, path in keywords.items():
            if isinstance(path, Path):
                keywords[name] = (client.upload_model if name == "model" else client.upload_dataset)(path)
        return lambda: getattr(client, self.method_name)(**keywords)

    def build_cli_arguments(self, workload: MatrixWorkload, directory: Path) -> list[str]:
        arguments = [self.method_name.replace("_", "-"), "--no-report", "--overwrite", "--out", "result"]
        for name, value in self._write_inputs(workload, directory).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                arguments += [f"--{flag}", str(value) if isinstance(value, str | Path) else json.dumps(value)]
        return arguments

    def _build_keywords(self, workload: MatrixWorkload) -> dict[str, Any]:
        return {**self.input_builder(workload), **self.options}

    def _write_inputs(self, workload: MatrixWorkload, directory: Path) -> dict[str, Any]:
        return {
            name: write_input_file(value, name, workload, directory)
            for name, value in self._build_keywords(workload).items()
        }


def write_input_file(value: Any, name: str, workload: MatrixWorkload, directory: Path) -> Any:
    """Write a table (CSV), array (.npy) or model to `directory` and return its path; else return `value`."""
    if isinstance(value, pd.DataFrame):
        import pyarrow.csv

        pyarrow.csv.write_csv(pyarrow.table(dict(value.items())), path := directory / f"{name}.csv")
    elif isinstance(value, np.ndarray):
        np.save(path := directory / f"{name}.npy", value)
    elif isinstance(value, bytes):
        (path := directory / workload.filename).write_bytes(value)
    else:
        return value
    return path


class BenchmarkCase(NamedTuple):
    job: BenchmarkJob
    workload_name: str
    size: WorkloadSize
    is_default: bool  # if False, the case runs only with --full or when selected by its full name


CASES: dict[str, BenchmarkCase] = {}


def register_cases(
    job: BenchmarkJob,
    *,
    small_workloads: Sequence[str] = (),
    large_workloads: Sequence[str] = (),
    extra_workloads: Sequence[str] = (),
) -> None:
    """Register `job` for every listed workload at both sizes.

    The default run includes only `small_workloads` at size "small" and `large_workloads` at size "large".
    """
    for workload_name in dict.fromkeys([*small_workloads, *large_workloads, *extra_workloads]):
        for size, default_workloads in zip(SHAPES, (small_workloads, large_workloads), strict=True):
            CASES[f"{job.label}-{workload_name}-{size}"] = BenchmarkCase(
                job, workload_name, size, workload_name in default_workloads
            )


def measure_scaled_time(
    function: Callable[[pd.DataFrame], Any], table: pd.DataFrame, row_count: int
) -> Timing:
    """Time `function` on the first `row_count` rows of `table`, and scale the time linearly to all rows.

    `function` must process rows independently. The result covers only the timed rows.
    """
    timing = measure_cpu_time(lambda: function(table[:row_count]), warm_up=lambda: function(table[:1]))
    if row_count >= len(table):
        return timing
    return timing._replace(
        seconds=timing.seconds * len(table) / row_count, note=f"scaled from {row_count} rows"
    )
