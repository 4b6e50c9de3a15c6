import numpy as np
import pandas as pd
import pytest

import shapward
from tests.methods.study.cohorts import FAST_OPTIONS


@pytest.fixture(scope="module")
def table():
    """Return a table whose outcome depends on the site and on no feature."""
    rng, site = np.random.default_rng(0), np.arange(600) % 10
    return pd.DataFrame(
        {"site": site, "volume": site + rng.normal(size=600), "y": site + rng.normal(size=600)}
    )


def train_model(table, **options):
    return shapward.train(table, "y", threads=1, **FAST_OPTIONS | {"confounders": ["site"]} | options)


@pytest.mark.parametrize(
    "draw_feature",
    [
        lambda rng: rng.exponential(size=600) * (rng.random(600) < 0.03),
        lambda rng: rng.exponential(size=600) * (rng.random(600) < 0.6),
        lambda rng: rng.exponential(size=600) * (rng.random(600) < 0.03) + 1e-4 * rng.random(600),
        lambda rng: rng.integers(4, size=600),
    ],
    ids=["mostly zero", "often zero", "mostly near zero", "four values"],
)
def test_adjustment_does_not_encode_the_site_in_a_feature(table, draw_feature):
    table = table.assign(lesion=draw_feature(np.random.default_rng(1)))
    result = train_model(table)
    adjusted_table = pd.DataFrame(result.model.encode_features(table), columns=result.features)
    np.testing.assert_array_equal(adjusted_table.lesion, table.lesion)
    np.testing.assert_allclose(adjusted_table.volume.groupby(table.site).mean(), table.volume.mean())
    assert result.performance["value"] < 0.05
    assert any(note.startswith("'lesion'") and "not adjusted" in note for note in result.notes)


@pytest.mark.parametrize("split", ["k-fold", "holdout"])
@pytest.mark.parametrize("confounder", ["site", "scanner"])
def test_rejects_split_that_separates_confounder_categories(table, split, confounder):
    with pytest.raises(
        shapward.OptionError, match=f"confounders '{confounder}' that their training rows lack"
    ):
        train_model(
            table.assign(scanner=table.site + 20), confounders=[confounder], split_by="site", split=split
        )


def test_note_counts_rows_with_an_unseen_confounder_category(table):
    result = train_model(table.assign(site=table.site.where(table.index > 0, 10)))
    assert any(note.startswith("1 unseen rows have a level of 'site'") for note in result.notes)
