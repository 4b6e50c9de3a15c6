"""End-to-end test on the unmodified ABIDE files, from upload to Shapley and SAGE values."""

import numpy as np
import pytest
import xgboost

import shapward
from tests.service.conftest import assert_results_equal

OUTCOME = "AGE_AT_SCAN"


@pytest.fixture(scope="module")
def abide_inputs(shared_directory):
    directory = shared_directory / "data" / "abide1"
    files = [*sorted(directory.glob("*.tsv")), directory / "Phenotypic_V1_0b_preprocessed1.csv"]
    read_options = {"id_columns": f"{files[-1].name}=FILE_ID", "missing_codes": "-9999"}
    with pytest.warns(UserWarning, match="left out"):
        table = shapward.read_table(files, **read_options)
    features = list(shapward.read_table(files[:-1]).select_dtypes("number"))
    assert (table[features] == 0).all().any()
    model = xgboost.XGBRegressor(n_estimators=40, max_depth=3, max_bin=32, n_jobs=1)
    return files, read_options, table, model.fit(table[features], table[OUTCOME])


def test_grouped_conditional_shapley_and_sage_match_library_on_age_model(service, abide_inputs):
    files, read_options, table, model = abide_inputs
    full_dataset = service.client.upload_dataset(files, **read_options)
    assert full_dataset["rows"] == 1035

    groups = shapward.brain_groups(model.feature_names_in_)
    groups["other"] = [
        name
        for name in model.feature_names_in_
        if not any(name in group_features for group_features in groups.values())
    ]
    options = {"method": "conditional", "approach": "gaussian", "groups": groups}
    result = service.client.shapley(model, table[:10], background=full_dataset["id"], **options)
    assert_results_equal(result, shapward.shapley(model, table[:10], background=table, **options))
    margins = model.predict(table[:10][model.feature_names_in_])
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, margins, rtol=1e-4)

    sage_result = service.client.sage(model, full_dataset["id"], outcome=OUTCOME, groups="brain-16")
    assert_results_equal(sage_result, shapward.sage(model, table, outcome=OUTCOME, groups="brain-16"))
    assert sage_result.values.sum() > table[OUTCOME].var() / 2
