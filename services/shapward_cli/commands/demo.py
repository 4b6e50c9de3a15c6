"""End-to-end demo: simulate a cohort, run a study of it over HTTP, and download the report."""

from pathlib import Path
from typing import Any

import shapward
from shapward.methods.study.result import StudyResult
from shapward.reports.file_names import HTML_FILE_NAME, PDF_FILE_NAME
from shapward_cli.commands.serve import run_temporary_service
from shapward_cli.output import show_progress_bar, show_result

N_SUBJECTS = 3000
STUDY_OPTIONS: dict[str, Any] = {
    "outcome": "age",
    "label": "simulated age",
    "units": {"age": "years"},
    "groups": "brain-16",
    # Fixed hyperparameters skip the search, which offsets the JIT compilation time of the first run.
    "learning_rate": 0.1,
    "max_depth": 3,
    "n_estimators": 150,
    "colsample_bytree": 0.5,
    "background_rows": 500,
}

_SIMULATION_NOTICE = (
    "These data are SIMULATED. No real person is in them, and the results say nothing about real brains."
)


def run_demo(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "README.txt").write_text(_SIMULATION_NOTICE + "\n")
    print(_SIMULATION_NOTICE)
    cohort_path, study_directory = (
        output_directory / "simulated-cohort.csv",
        output_directory.resolve() / "study",
    )
    with run_temporary_service() as (url, key), shapward.Client(url, key) as client:
        print(f"Started a service at {url}", flush=True)
        shapward.simulate_cohort(N_SUBJECTS, seed=0).to_csv(cohort_path, index=False)
        print(f"A study of {N_SUBJECTS:,} people: train, explain, test, and refit eight times", flush=True)
        job_id = client.submit("study", data=cohort_path, **STUDY_OPTIONS)["id"]
        with show_progress_bar("study") as progress:
            client.wait_or_cancel(job_id, progress)
        print("Fetching the results and the report", flush=True)
        client.download(job_id, study_directory)
    _print_study_summary(shapward.load_result(study_directory))
    print(f"\nThe simulated cohort and the results are in {output_directory.resolve()}")
    print(
        f"The report is {study_directory / HTML_FILE_NAME}\n       and as {study_directory / PDF_FILE_NAME}"
    )


def _print_study_summary(study: StudyResult) -> None:
    assert study.performance and study.sage_groups
    print(
        f"\nXGBoost predicts age from {len(study.training.features)} brain measures with a test R² of "
        f"{study.performance['value']:.2f}"
    )
    subject_count = len(study.conditional.values)
    print(f"\nConditional Shapley values of {subject_count} unseen people: what moves their predicted age")
    show_result(study.conditional)
    print("\nSAGE on the same people: how much of the squared error each region removes")
    show_result(study.sage_groups)
