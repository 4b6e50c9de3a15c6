"""Input conversion and time extrapolation for the baseline packages."""

from collections.abc import Callable
from time import process_time
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Timing
from benchmarks.matrix.workloads import MatrixWorkload

MIN_TIME_DIFFERENCE_SECONDS = 0.3


def extrapolate_time(function: Callable[[int], Any], total_count: int, unit: str) -> Timing:
    """Estimate the time of `function(total_count)` by linear extrapolation from two smaller counts.

    The fixed setup time is thus counted once. `unit` names the counted items in the timing's note.
    """

    def time_call(item_count: int) -> Timing:
        start_time, result = process_time(), function(item_count)
        return Timing(process_time() - start_time, result=result)

    initial_timing, previous_count, item_count = time_call(1), 0, 1
    # The first call may include compilation, so repeat it unless it is very slow.
    previous_timing, timing = (
        Timing(0),
        time_call(1) if initial_timing.seconds < 10 * MIN_TIME_DIFFERENCE_SECONDS else initial_timing,
    )
    while (
        item_count < total_count
        and timing.seconds - previous_timing.seconds
        < MIN_TIME_DIFFERENCE_SECONDS * (1 if previous_count else 5)
    ):
        previous_count, item_count = item_count, min(3 * item_count, total_count)
        previous_timing, timing = timing, time_call(item_count)
    remaining_seconds = (
        (timing.seconds - previous_timing.seconds)
        * (total_count - item_count)
        / (item_count - previous_count)
    )
    return Timing(
        timing.seconds + remaining_seconds,
        None,
        timing.result,
        f"scaled from {item_count} {unit}" if remaining_seconds else "",
    )


def to_numeric_array(table: pd.DataFrame) -> np.ndarray:
    """Convert `table` to a float64 array, with categorical columns as category codes."""
    category_codes = {name: column.cat.codes for name, column in table.select_dtypes("category").items()}
    return table.assign(**category_codes).to_numpy(np.float64)


def build_predict_function(
    workload: MatrixWorkload, use_margin: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the model library's fastest predict function, for arrays from `to_numeric_array`."""
    if workload.filename == "model.onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(workload.model_bytes, options)
        return lambda rows: session.run(None, {"x": rows.astype(np.float32, copy=False)})[0][:, 0]
    if hasattr(workload.native_model, "inplace_predict"):
        predict_type = "margin" if use_margin else "value"
        return lambda rows: workload.native_model.inplace_predict(
            rows, predict_type=predict_type, validate_features=False
        )
    return lambda rows: workload.native_model.predict(
        pd.DataFrame(rows, columns=workload.test.columns, copy=False)
    )
