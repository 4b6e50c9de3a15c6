"""Calibration of the standard errors: a reduced version of `python -m benchmarks.accuracy.sage_coverage`."""

import numpy as np
import pytest

from tests.methods.sage.cases import CASE_BUILDERS, NONLINEARITIES, compute_z_scores


@pytest.fixture(scope="module")
def z_scores_by_case():
    z_scores = {}
    for case_name in CASE_BUILDERS:
        for nonlinearity_name in NONLINEARITIES:
            z_scores[case_name, nonlinearity_name, "permutation"] = compute_z_scores(
                case_name, nonlinearity_name, range(4), tolerance=0.08
            )
            z_scores[case_name, nonlinearity_name, "regression"] = compute_z_scores(
                case_name, nonlinearity_name, range(2), tolerance=0.15, estimator="regression"
            )
    return z_scores


@pytest.mark.parametrize("case_name", CASE_BUILDERS)
def test_rms_z_score_is_near_one_for_each_case(z_scores_by_case, case_name):
    pooled_z_scores = np.concatenate(
        [z_scores.ravel() for case_key, z_scores in z_scores_by_case.items() if case_key[0] == case_name]
    )
    assert 0.5 < np.sqrt((pooled_z_scores**2).mean()) < 1.35


@pytest.mark.parametrize("subset_name", [*NONLINEARITIES, "permutation", "regression"])
def test_intervals_cover_reference_values(z_scores_by_case, subset_name):
    pooled_z_scores = np.concatenate(
        [z_scores.ravel() for case_key, z_scores in z_scores_by_case.items() if subset_name in case_key]
    )
    assert 0.90 <= (np.abs(pooled_z_scores) < 1.96).mean() <= 0.99
