"""`python -m benchmarks matrix [prefix ...]` selects and runs benchmark cases, and prints their timings."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

import shapward
from benchmarks import matrix
from benchmarks.harness import Timing, format_timing, import_submodules, run_in_subprocess
from benchmarks.matrix import interfaces, workloads
from benchmarks.matrix.cases import CASES
from benchmarks.matrix.interfaces import CaseReport
from benchmarks.workloads import CACHE_DIRECTORY

INTERFACES = ("python", "peers", "http", "command")
COLUMN_WIDTHS = {
    "Cell": 40,
    "Python": 15,
    "Peer": 34,
    "Ratio": 8,
    "Growth": 6,
    "HTTP": 15,
    "Command": 15,
    "Notes": 0,
}
LEGEND = (
    "Seconds (peak MB). Python and Peer (the baseline): CPU time on one thread. HTTP: wall-clock time from "
    "submission to result on two workers, with the maximum worker memory. Command: wall-clock time of the "
    "process on all cores, without the report. Growth: time for all rows divided by time for 10% of them."
)


def main(arguments: list[str]) -> int:
    import_submodules("benchmarks.matrix")
    parser = argparse.ArgumentParser(prog="python -m benchmarks matrix", description=matrix.__doc__)
    parser.add_argument("cells", nargs="*", help="case name prefixes; * is a wildcard")
    parser.add_argument("--ways", default=",".join(INTERFACES), help="comma-separated subset of %(default)s")
    parser.add_argument("--full", action="store_true", help="run all registered workloads at both sizes")
    parser.add_argument("--list", action="store_true", help="print the case names and exit")
    parser.add_argument(
        "--out", type=Path, default=CACHE_DIRECTORY / "matrix.md", help="path of the Markdown table"
    )
    options = parser.parse_args(arguments)
    selected_interfaces = options.ways.split(",")
    if not set(selected_interfaces) <= set(INTERFACES):
        parser.error(f"--ways must be a subset of {','.join(INTERFACES)}, got {options.ways!r}")
    case_names = [
        case_name
        for case_name, case in CASES.items()
        if (case.is_default or options.full or case_name in options.cells)
        and any(fnmatchcase(case_name, f"{start_time}*") for start_time in options.cells or [""])
    ]
    if not case_names:
        parser.error(f"no case name matches {options.cells}. Use --list to print the names")
    if options.list:
        print("\n".join(case_names))
        return 0

    start_time, reports = time.perf_counter(), []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(LEGEND, _align_columns(list(COLUMN_WIDTHS)), sep="\n\n", flush=True)
    with _start_service() if "http" in selected_interfaces else nullcontext() as client:
        for case_name in case_names:
            case_start_time = time.perf_counter()
            reports.append(_benchmark_case(case_name, selected_interfaces, client))
            print(
                _align_columns(_format_columns(reports[-1])),
                f"[{time.perf_counter() - case_start_time:.0f} s]",
                flush=True,
            )
            _write_markdown(reports, options.out)
    _print_summary(reports)
    print(f"\nFinished in {(time.perf_counter() - start_time) / 60:.1f} minutes. Wrote {options.out}")
    return 1 if any(report.failures for report in reports) else 0


@contextmanager
def _start_service() -> Iterator[shapward.Client]:
    from shapward_cli.commands.serve import run_temporary_service

    with run_temporary_service() as service, shapward.Client(*service) as client:
        yield client


def _benchmark_case(
    case_name: str, selected_interfaces: list[str], client: shapward.Client | None
) -> CaseReport:
    report = CaseReport(case_name)
    if "python" in selected_interfaces or "peers" in selected_interfaces:
        with report.record_exceptions("Python"):
            # Train in the parent process, so that training is excluded from the case's peak memory.
            workloads.build_workload(CASES[case_name].workload_name, CASES[case_name].size)
            report = run_in_subprocess(interfaces.benchmark_python, case_name, "peers" in selected_interfaces)
    if client:
        with report.record_exceptions("HTTP"):
            interfaces.benchmark_http(report, client)
    if "command" in selected_interfaces:
        with report.record_exceptions("CLI"):
            interfaces.benchmark_cli(report)
    return report


def _write_markdown(reports: list[CaseReport], output_path: Path) -> None:
    lines = [list(COLUMN_WIDTHS), ["---"] * len(COLUMN_WIDTHS), *map(_format_columns, reports)]
    output_path.write_text(
        LEGEND + "\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines), encoding="utf-8"
    )


def _print_summary(reports: list[CaseReport]) -> None:
    compared_reports = sorted(
        (report for report in reports if report.fastest_baseline and report.fastest_baseline[1].seconds > 1),
        key=lambda report: -report.speedup,
    )
    print("\nLowest speedups over baselines that take more than 1 s, followed by the failed cases:")
    for report in [report for report in compared_reports[-8:] if not report.failures] + [
        report for report in reports if report.failures
    ]:
        print(_align_columns(_format_columns(report)))


def _format_columns(report: CaseReport) -> list[str]:
    baseline_name, baseline_timing = report.fastest_baseline or ("", None)
    failure_notes = [f"FAILED: {', '.join(report.failures)}"] if report.failures else []
    return [
        report.name,
        _format_time_and_memory(report.python_timing),
        f"{format_timing(baseline_timing)[0]}, {baseline_name}" if baseline_timing else "",
        f"{report.speedup:,.{0 if report.speedup >= 10 else 1}f}×" if report.speedup else "",
        f"{report.growth_ratio:.1f}×" if report.growth_ratio else "",
        _format_time_and_memory(report.http_timing),
        _format_time_and_memory(report.cli_timing),
        "; ".join(
            filter(
                None,
                [
                    *failure_notes,
                    *report.notes,
                    baseline_timing and baseline_timing.note and f"baseline {baseline_timing.note}",
                ],
            )
        ),
    ]


def _format_time_and_memory(timing: Timing | None) -> str:
    return "{} ({})".format(*format_timing(timing)) if timing else ""


def _align_columns(column_texts: list[str]) -> str:
    return " ".join(
        text.ljust(width) for text, width in zip(column_texts, COLUMN_WIDTHS.values(), strict=True)
    )
