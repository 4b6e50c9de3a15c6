"""The error, coverage and CPU time of `approach="auto"` on the populations in ../shared/reference.

python -m benchmarks.accuracy.reference_populations
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd

import shapward
from benchmarks.accuracy.dependence_error import print_row
from benchmarks.harness import compute_relative_error

POPULATIONS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "reference" / "populations"


def compute_values(directory, approach):
    """Return the result and its CPU seconds, which include reading the model and fitting the dependence."""
    data, background = (pd.read_csv(directory / f"{name}.csv") for name in ("data", "background"))
    start = time.process_time()
    result = shapward.shapley(
        directory / "model.json",
        data,
        background=background,
        method="conditional",
        approach=approach,
        threads=1,
    )
    return result, time.process_time() - start


def main():
    compute_values(POPULATIONS_DIRECTORY / "mixed", "auto")  # Loads the compiled kernels.
    print_row(["Population", "gaussian", "auto", "Chosen", "Coverage %", "CPU s"])
    for expected_path in sorted(POPULATIONS_DIRECTORY.glob("*/expected.csv")):
        expected = pd.read_csv(expected_path).to_numpy()
        gaussian_result, _ = compute_values(expected_path.parent, "gaussian")
        auto_result, cpu_seconds = compute_values(expected_path.parent, "auto")
        errors = [
            100 * float(compute_relative_error(result.values, expected))
            for result in (gaussian_result, auto_result)
        ]
        is_covered = (
            np.abs(auto_result.values.to_numpy() - expected) <= 1.96 * auto_result.total_errors.to_numpy()
        )
        approach = auto_result.dependence_fit.query("chosen")["approach"].item()
        print_row([expected_path.parent.name, *errors, approach, 100 * float(is_covered.mean()), cpu_seconds])


if __name__ == "__main__":
    main()
