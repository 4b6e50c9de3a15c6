"""skops files saved under other versions of scikit-learn predict as they did there."""

import numpy as np
import pytest

from shapward import load_model, shapley
from tests.models.cohorts import assert_close, make_cohort, predict_response
from tests.models.generate_version_fixtures import FIXTURE_DIRECTORY, ROW_COUNT

FIXTURE_NAMES = [
    *(f"{name}-{version}" for name in ("forest", "calibration") for version in ("1.6.1", "1.9.1", "1.10.0")),
    "liblinear-1.6.1",
    "multinomial-1.6.1",
]


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_file_predicts_as_under_the_version_that_saved_it(name):
    table = make_cohort(with_missing=False)[0][:ROW_COUNT]
    model, expected = (
        load_model(FIXTURE_DIRECTORY / f"{name}.skops"),
        np.loadtxt(FIXTURE_DIRECTORY / f"{name}.txt"),
    )
    assert_close(predict_response(model, table), expected[:, 1] if expected.shape[1] == 2 else expected, 1e-9)
    assert not shapley(model, table[:3], background=table, threads=1).notes
