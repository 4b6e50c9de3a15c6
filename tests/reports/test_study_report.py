import numpy as np
import pandas as pd
import pytest

import shapward
from shapward.reports.file_names import is_report_file
from tests.reports.cohort import FEATURE_NAMES, OUTCOME_COLUMN, RARE_CATEGORY, generate_cohort
from tests.reports.parsers import ReportParser, extract_pdf_pages, extract_svg_texts

FAST_TRAINING_OPTIONS = {"learning_rate": 0.3, "max_depth": 2, "n_estimators": 25, "folds": 3}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Run a study on the join of two files, one of which has an additional subject."""
    data_directory, table = tmp_path_factory.mktemp("study"), generate_cohort(240)
    table[["patient_id", OUTCOME_COLUMN]].to_csv(data_directory / "outcomes.csv", index=False)
    table.drop(columns=OUTCOME_COLUMN)[:-1].to_csv(data_directory / "features.csv", index=False)
    with pytest.warns(UserWarning, match="left out"):
        joined_table = shapward.read_table([data_directory / "features.csv", data_directory / "outcomes.csv"])
    groups = {"=first <two>": FEATURE_NAMES[:2]}
    return shapward.study(
        joined_table,
        OUTCOME_COLUMN,
        groups=groups,
        background_rows=30,
        tolerance=0.3,
        **FAST_TRAINING_OPTIONS,
    )


def test_first_page_has_performance_findings_and_warnings(study):
    pages = extract_pdf_pages(study.report().pdf())
    lower_bound, upper_bound = (f"{study.performance[bound_name]:.2f}" for bound_name in ("lower", "upper"))
    assert f"95% interval {lower_bound} to {upper_bound}" in pages[0]
    assert "is associated with" in pages[0]
    assert "Nothing here shows cause and effect" in pages[0]
    assert "PAT-" not in " ".join(pages)
    assert RARE_CATEGORY not in " ".join(pages)
    assert "=first <two>" in " ".join(pages)


def test_report_of_joined_tables_omits_subject_ids(study):
    page = ReportParser(html := study.report().html())
    assert page.images
    assert "PAT-" not in html
    assert not any(b"PAT-" in image for image in page.images)


def test_study_report_includes_all_figures(study):
    figure_names = {figure.name for figure in study.report().document.figures}
    assert figure_names >= {
        *("calibration", "beeswarm", "beeswarm-conditional", "sage", "sage-groups", "selection", "validity"),
        *(
            "feature-01",
            "graph",
            "arrow-1",
            "agreement-robustness",
            "agreement-sensitivity",
            "ranks-marginal",
        ),
    }
    assert all(map(is_report_file, study.report().files))


def test_waterfall_ends_at_row_prediction(study):
    figures_by_name = {figure.name: figure for figure in study.report(row="PAT-0010").document.figures}
    prediction = f"{study.training.predictions.loc['PAT-0010', 'prediction']:#.3g}".replace("-", "−")
    assert any(
        text.endswith(f"End: {prediction}") for text in extract_svg_texts(figures_by_name["waterfall"].svg)
    )


def test_train_report_starts_with_chance_level_alert():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 3)), columns=list("abc")).assign(ill=rng.integers(2, size=150))
    page = ReportParser(shapward.train(table, "ill", **FAST_TRAINING_OPTIONS).report().html())
    assert page.text.index("no better than chance") < page.text.index("How good is the model?")
    assert "Calibration" in extract_svg_texts(page.images[0])


def test_chance_level_study_omits_description_of_skipped_tests():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(60, 3)), columns=list("aby"))
    study = shapward.study(table, "y", model=lambda x: x["a"] * 1e-9, rows="held-out", tolerance=0.3)
    text = ReportParser(study.report().html()).text
    assert "no association with the outcome was tested" in text
    assert "tested one-sidedly" not in text


def test_pretrained_model_on_training_rows_is_not_assessed():
    from sklearn.linear_model import LinearRegression

    table = generate_cohort(60)[[*FEATURE_NAMES[:3], OUTCOME_COLUMN]]
    model = LinearRegression().fit(table[FEATURE_NAMES[:3]], table[OUTCOME_COLUMN])
    study = shapward.study(table, OUTCOME_COLUMN, model=model, rows="training", tolerance=0.3)
    pdf_text = " ".join(extract_pdf_pages(study.report(row=3).pdf()))
    assert "Not assessed" in pdf_text
    assert "No feature was tested" in pdf_text
    assert "is associated with" not in pdf_text
