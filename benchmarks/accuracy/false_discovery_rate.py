"""False discovery rate and power: `python -m benchmarks.accuracy.false_discovery_rate`.

tests/statistics/fdr_simulation.py defines the simulation.
"""

import argparse

import pandas as pd

from tests.statistics.fdr_simulation import DESIGNS, simulate_design


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.accuracy.false_discovery_rate", description=__doc__
    )
    parser.add_argument("--runs", type=int, default=64, help="number of noise and of signal runs per design")
    run_count = parser.parse_args().runs
    rates_by_design = {}
    for design in DESIGNS:
        rates_by_design[", ".join(design)] = simulate_design(design, run_count)
        print(f"Done: {', '.join(design)}", flush=True)
    all_rates = pd.concat(rates_by_design)
    summary_table = all_rates.groupby(level=0, sort=False).mean()
    summary_table.loc["all"], summary_table.loc["standard error of all"] = all_rates.mean(), all_rates.sem()
    print(f"\nPercentages, from {run_count} noise runs and {run_count} signal runs of each design\n")
    print((100 * summary_table).to_string(float_format="{:.1f}".format, na_rep="-"))


if __name__ == "__main__":
    main()
