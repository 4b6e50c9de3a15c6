"""Tests of `train` and `study` on unmodified public data sets and on the simulated cohort."""

import numpy as np
import pytest

import shapward
from shapward.datasets.simulated_cohort import AGE_DEPENDENT_GROUPS, AGE_INDEPENDENT_GROUPS
from tests.methods.study.cohorts import get_exclusion_reasons, get_warning_kinds

SINGLE_CANDIDATE_OPTIONS = {"max_depth": 3, "learning_rate": 0.2, "early_stopping_rounds": 20}


@pytest.fixture(scope="module")
def piop_table(shared_directory):
    return shapward.read_table(sorted((shared_directory / "data" / "aomic_piop2").glob("*.tsv")))


def test_abide_age_model_uses_only_brain_columns(shared_directory):
    directory = shared_directory / "data" / "abide1"
    paths = [*sorted(directory.glob("*.tsv")), directory / "Phenotypic_V1_0b_preprocessed1.csv"]
    with pytest.warns(UserWarning, match="left out"):
        table = shapward.read_table(paths, id_columns=f"{paths[-1].name}=FILE_ID")
    groups = shapward.brain_groups(table.columns)
    result = shapward.train(table, "AGE_AT_SCAN", groups=groups, **SINGLE_CANDIDATE_OPTIONS)
    assert set(result.features) == {name for members in groups.values() for name in members}
    assert result.performance["value"] > 0.6
    assert get_warning_kinds(result) == ["sites"]
    assert {get_exclusion_reasons(result)[name] for name in ("SUB_ID", "X", "subject")} == {"an id"}


def test_heart_failure_follow_up_time_triggers_leakage_warning(shared_directory):
    result = shapward.train(
        shared_directory / "data" / "clinical" / "heart_failure.csv",
        "DEATH_EVENT",
        **SINGLE_CANDIDATE_OPTIONS,
    )
    assert get_warning_kinds(result) == ["near-outcome"]
    assert result.cautions[0].text.startswith("'time'")


def test_raven_score_model_is_at_chance(piop_table):
    result = shapward.study(
        piop_table, "raven_score", groups="brain-16", refits=False, folds=3, **SINGLE_CANDIDATE_OPTIONS
    )
    assert result.at_chance
    assert {*result.validity.evidence, *result.validity_groups.evidence, *result.findings.evidence} == {
        "model"
    }


def test_detects_synthetic_outcome_in_piop_table(piop_table):
    causal_feature = piop_table["lh_superiorfrontal_thickness"]
    y = causal_feature / causal_feature.std() + np.random.default_rng(0).normal(size=len(piop_table))
    result = shapward.study(
        piop_table, y.rename("planted"), groups="brain-16", refits=False, folds=3, **SINGLE_CANDIDATE_OPTIONS
    )
    assert not result.at_chance
    assert result.validity.evidence[causal_feature.name] != "model"
    assert result.ranking.iloc[0][["player", "evidence"]].tolist() == ["Frontal Lobe", "associated"]


def test_simulated_effect_groups_rank_first_and_null_groups_are_not_significant():
    options = {
        "confounders": ["sex", "icv"],
        "refits": False,
        "background_rows": 300,
        **SINGLE_CANDIDATE_OPTIONS,
    }
    result = shapward.study(shapward.simulate_cohort(4000), "age", groups="brain-16", **options)
    assert set(result.ranking.player[:3]) == set(AGE_DEPENDENT_GROUPS)
    assert set(result.validity_groups.evidence[list(AGE_DEPENDENT_GROUPS)]) == {"associated"}
    assert set(result.validity_groups.evidence[list(AGE_INDEPENDENT_GROUPS)]) == {"model"}
