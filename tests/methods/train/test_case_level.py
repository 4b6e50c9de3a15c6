import numpy as np
import pandas as pd
import pyreadstat
import pytest

import shapward
from tests.methods.study.cohorts import FAST_OPTIONS


def write_spss_table(directory, case_code, control_code, value_labels):
    """Return a table in which `dose` raises the probability of `case_code`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 2)), columns=["dose", "noise"])
    table["died"] = np.where(table.dose + 0.7 * rng.normal(size=150) > 0.5, case_code, control_code) * 1.0
    pyreadstat.write_sav(table, str(directory / "table.sav"), variable_value_labels={"died": value_labels})
    return shapward.read_table(directory / "table.sav")


@pytest.mark.parametrize(
    ("case_code", "control_code", "case_label", "control_label"),
    [
        (1, 2, "Yes", "No"),
        (2, 1, "Case", "Control"),
        (0, 1, "yes", "no"),
        (1, 2, "CHD", "No CHD"),
        (1, 0, "Dead", "Alive"),
    ],
)
def test_labels_define_the_case_level(tmp_path, case_code, control_code, case_label, control_label):
    table = write_spss_table(
        tmp_path, case_code, control_code, {case_code: case_label, control_code: control_label}
    )
    result = shapward.train(table, "died", threads=1, **FAST_OPTIONS)
    expected_note = f"A case is a row whose 'died' is {case_code} ({case_label})."
    assert result.predictions.outcome.tolist() == (table.died == case_code).tolist()
    assert np.corrcoef(result.model.predict(table).ravel(), table.dose)[0, 1] > 0.5
    assert expected_note in result.notes
    assert expected_note in shapward.validity(table, table[["dose", "noise"]], "died", "held-out").notes
    assert expected_note in shapward.sage(result, table, outcome="died").notes


@pytest.mark.parametrize("value_labels", [{}, {1: "Left", 2: "Right"}])
def test_ambiguous_codes_require_positive(tmp_path, value_labels):
    table = write_spss_table(tmp_path, 1, 2, value_labels)
    with pytest.raises(shapward.TableError, match="Set positive"):
        shapward.train(table, "died")
    result = shapward.train(table, "died", positive=1, threads=1, **FAST_OPTIONS)
    assert result.predictions.outcome.tolist() == (table.died == 1).tolist()


def test_every_report_of_a_study_names_the_case_level(tmp_path):
    table = write_spss_table(tmp_path, 2, 1, {1: "No", 2: "Yes"})
    study = shapward.study(table, "died", refits=False, threads=1, **FAST_OPTIONS)
    for result in (study, study.training, study.sage, study.validity, study.patterns):
        result.report(tmp_path / "report.html")
        assert "is 2 (Yes)." in (tmp_path / "report.html").read_text(), result.kind
