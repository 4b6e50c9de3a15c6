import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from shapward import OptionError, brain_groups, simulate_cohort
from shapward.datasets.simulated_cohort import AGE_DEPENDENT_GROUPS, AGE_INDEPENDENT_GROUPS


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(12_000, seed=1)


def compute_held_out_r2(cohort, columns, outcome):
    train, test = cohort[:8000], cohort[8000:]
    return LinearRegression().fit(train[columns], train[outcome]).score(test[columns], test[outcome])


def test_cohort_has_paper_dimensions_and_simulated_ids(cohort):
    groups = brain_groups(cohort.columns)
    assert (len(groups), sum(map(len, groups.values())), cohort.shape[1]) == (16, 179, 184)
    assert len(brain_groups(cohort.columns, "brain-12")) == 12
    assert cohort.participant_id.is_unique
    assert cohort.participant_id.str.startswith("SIMULATED").all()
    assert (cohort.select_dtypes("number") >= 0).all(axis=None)


def test_feature_names_match_paper(cohort, shared_directory):
    paper_features = pd.read_csv(shared_directory / "reference" / "paper_179_features.csv")
    expected_names = paper_features.freesurfer6_column + np.where(
        paper_features.measure == "intensity", "_intensity", ""
    )
    assert set(cohort.columns[5:]) == set(expected_names)


def test_r2_is_high_for_age_and_low_for_intelligence(cohort):
    assert 0.52 < compute_held_out_r2(cohort, cohort.columns[5:], "age") < 0.62
    assert 0.02 < compute_held_out_r2(cohort, cohort.columns[5:], "intelligence") < 0.08


def test_ageing_groups_predict_age_and_ageless_groups_do_not(cohort):
    r2_by_group = pd.Series(
        {
            name: compute_held_out_r2(cohort, columns, "age")
            for name, columns in brain_groups(cohort.columns).items()
        }
    )
    assert set(r2_by_group.nlargest(3).index) == set(AGE_DEPENDENT_GROUPS)
    assert r2_by_group[list(AGE_INDEPENDENT_GROUPS)].max() < 0.002


def test_features_are_correlated_and_skewed(cohort):
    assert cohort["Left-Hippocampus"].corr(cohort["Right-Hippocampus"]) > 0.7
    assert cohort.icv.corr(cohort.lh_superiorfrontal_area) > 0.5
    assert cohort["Left-Lateral-Ventricle"].skew() > 1


def test_seed_determines_cohort_and_zero_rows_are_rejected():
    assert simulate_cohort(5, seed=3).equals(simulate_cohort(5, seed=3))
    assert not simulate_cohort(5, seed=3).equals(simulate_cohort(5, seed=4))
    with pytest.raises(OptionError, match="at least 1"):
        simulate_cohort(0)
