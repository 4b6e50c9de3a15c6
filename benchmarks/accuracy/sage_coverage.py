"""Measure the fraction of SAGE values within 1.96 standard errors of a brute-force or closed-form value.

    python -m benchmarks.accuracy.sage_coverage [seed_count [code_path ...]]

The cases are defined in tests/methods/sage/cases.py. The tests run a subset of this benchmark.
"""

import sys

import numpy as np


def main(seed_count: int = 100, *code_paths: str) -> None:
    from tests.methods.sage.cases import CASE_BUILDERS, NONLINEARITIES, compute_z_scores

    print("| Route | Estimator | Nearly linear | Strongly non-linear |\n|---|---|---|---|")
    for code_path in code_paths or CASE_BUILDERS:
        for estimator in ("permutation", "regression"):
            z_score_arrays = (
                compute_z_scores(
                    code_path, model_type, range(seed_count), estimator=estimator, tolerance=0.05
                )
                for model_type in NONLINEARITIES
            )
            coverage_text = " | ".join(
                f"{(np.abs(z_scores) < 1.96).mean():.1%}" for z_scores in z_score_arrays
            )
            print(f"| {code_path} | {estimator} | {coverage_text} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:])
