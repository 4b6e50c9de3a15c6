"""True error of conditional Shapley values on populations with known conditional distributions.

    python -m benchmarks.accuracy.dependence_error [name prefixes] [--approaches ...]

Errors are the RMS error over the RMS true value, in percent. Cases are named KIND-FEATURESxROWS and are
cached in benchmarks/.cache/populations; delete that directory after a change to the generator.
"""

import argparse
import json
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import shapward
from tests.methods.shapley import populations

CACHE_DIRECTORY = Path(__file__).parents[1] / ".cache" / "populations"
APPROACHES = ("auto", "mixture", "gaussian", "copula", "empirical", "combined")
MAX_REGRESSION_POINTS = 2.0
KINDS_BY_SHAPE = {
    (8, 2000): tuple(populations.KINDS),
    (8, 300): ("gaussian", "subpopulations", "curved", "mixed", "missing", "rare-levels"),
    (30, 300): ("gaussian", "subpopulations", "heavy-tailed", "mixed", "binary-heavy", "derived"),
    (30, 2000): ("subpopulations", "curved", "mixed", "missing", "zero-inflated", "rare-levels"),
    (179, 1000): ("gaussian", "subpopulations", "curved", "binary-heavy", "missing", "derived"),
    (30, 10000): ("curved", "rare-levels"),
    (179, 10000): ("gaussian", "subpopulations"),
}
CASES = {
    f"{kind}-{feature_count}x{row_count}": (kind, feature_count, row_count)
    for (feature_count, row_count), kinds in KINDS_BY_SHAPE.items()
    for kind in kinds
}

create_case = cache(populations.create_case)


def prepare_case(name):
    """Return the case's directory, and generate its files unless they are cached."""
    directory = CACHE_DIRECTORY / name
    if not (directory / "expected.csv").exists():
        kind, feature_count, row_count = CASES[name]
        case = create_case(kind, feature_count)
        directory.mkdir(parents=True, exist_ok=True)
        case.draw_background(row_count).to_parquet(directory / "background.parquet")
        case.data.to_parquet(directory / "data.parquet")
        case.model.save_model(directory / "model.json")
        (directory / "groups.json").write_text(json.dumps(case.population.groups))
        (directory / "noise.json").write_text(json.dumps({"relative_noise": case.relative_noise}))
        # Written last, because it marks the directory as complete.
        case.expected.to_csv(directory / "expected.csv", index=False)
    return directory


def measure_approach(directory, approach, tolerance):
    """Return the true error and CPU time, and the chosen approach and coverage if the result has them."""
    model = shapward.load_model(directory / "model.json")
    data, background = (pd.read_parquet(directory / f"{name}.parquet") for name in ("data", "background"))
    groups = json.loads((directory / "groups.json").read_text())
    expected = pd.read_csv(directory / "expected.csv").to_numpy()
    start = time.process_time()
    result = shapward.shapley(
        model,
        data,
        background=background,
        method="conditional",
        approach=approach,
        groups=groups if len(groups) < data.shape[1] else None,
        tolerance=tolerance,
        threads=1,
    )
    cpu_seconds = time.process_time() - start
    residuals = result.values[list(groups)].to_numpy() - expected
    error = 100 * float(np.linalg.norm(residuals) / np.linalg.norm(expected))
    measurement = {"error": error, "cpu_seconds": cpu_seconds}
    if (fit := getattr(result, "dependence_fit", None)) is not None:
        measurement["chosen"] = ", ".join(fit.loc[fit["chosen"], "approach"])
    if (total_errors := getattr(result, "total_errors", None)) is not None:
        covered = np.abs(residuals) <= 1.96 * total_errors[list(groups)].to_numpy()
        measurement["coverage"] = 100 * float(covered.mean())
    return measurement


def find_best_approach(measurements):
    """Return the lowest error and its approach."""
    return min((measurement["error"], approach) for approach, measurement in measurements.items())


def print_row(values):
    texts = (f"{value:.1f}" if isinstance(value, float) else value for value in values)
    print(f"| {' | '.join(texts)} |", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefixes", nargs="*", default=[""], help="case name prefixes (default: all cases)")
    parser.add_argument("--approaches", nargs="+", default=APPROACHES)
    parser.add_argument("--tolerance", type=float, default=0.03)
    parser.add_argument("--output", type=Path, help="JSON file for the measurements")
    parser.add_argument("--baseline", type=Path, help="an earlier --output file to compare auto with")
    arguments = parser.parse_args()
    arguments.names = [name for name in CASES if name.startswith(tuple(arguments.prefixes))]
    if not arguments.names:
        parser.error(f"no case name starts with any of {arguments.prefixes}")
    if arguments.baseline and "auto" not in arguments.approaches:
        parser.error("--baseline requires auto in --approaches")
    return arguments


def main():
    arguments = parse_arguments()
    baseline = json.loads(arguments.baseline.read_text())["cases"] if arguments.baseline else {}
    if arguments.baseline and (absent_names := set(arguments.names) - set(baseline)):
        sys.exit(f"--baseline {arguments.baseline} lacks the cases {sorted(absent_names)}")
    header = ["Case", *arguments.approaches, "auto: CPU s", "auto: chosen", "auto: coverage %"]
    header += ["Baseline's best"] if baseline else []
    print_row(header)
    print_row(["---"] * len(header))
    results, regressions = {}, []
    for name in arguments.names:
        directory = prepare_case(name)
        results[name] = {
            approach: measure_approach(directory, approach, arguments.tolerance)
            for approach in arguments.approaches
        }
        auto = results[name].get("auto", {})
        row = [name, *(measurement["error"] for measurement in results[name].values())]
        row += [auto.get(key, "") for key in ("cpu_seconds", "chosen", "coverage")]
        if baseline:
            best_error, best_approach = find_best_approach(baseline[name])
            row.append(f"{best_error:.1f} ({best_approach})")
            if auto["error"] > best_error + MAX_REGRESSION_POINTS:
                regressions.append(name)
        print_row(row)
        if arguments.output:
            document = {"tolerance": arguments.tolerance, "cases": results}
            arguments.output.write_text(json.dumps(document, indent=1))
    if regressions:
        sys.exit(
            f"auto exceeds the baseline's best error by over {MAX_REGRESSION_POINTS} points: {regressions}"
        )


if __name__ == "__main__":
    main()
