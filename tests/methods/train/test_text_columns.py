"""Dates, numbers with a unit and category spellings never become arbitrary categories."""

import numpy as np
import pandas as pd
import pytest

import shapward
from shapward.methods.train.cohort import build_cohort
from shapward.methods.train.options import TrainOptions

OPTIONS = {"outcome": "outcome", "n_estimators": 5, "max_depth": 3, "folds": 3}
DATE_FORMATS = [
    *(
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d-%b-%Y",
        "%d%b%Y",
        "%b %d, %Y",
        "%d %B %Y",
    ),
    *("%B %Y", "%Y-%m", "%b-%y", "%Y%m%d", "%Y-%m-%dT%H:%M:%S+01:00", "%m/%d/%Y %I:%M %p", "%a, %d %b %Y"),
    *("%d. März %Y", "%Y年%m月%d日", "%H:%M", "%d%b%Y:%H:%M:%S", "%c", "%y/%m/%d"),
]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(60, 9, 120), "dose": rng.integers(1, 13, 120) / 2})
    table["sex"] = rng.choice(["Female", "Male"], 120)
    return table.assign(outcome=table["dose"] + 2 * (table["sex"] == "Male") + rng.normal(size=120))


@pytest.fixture(scope="module")
def clean_result(table):
    return shapward.train(table, threads=1, **OPTIONS)


def build_cohort_with(table, values):
    return build_cohort(TrainOptions.parse(OPTIONS), table.assign(extra=np.resize(values, len(table))))


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_text_dates_are_excluded(table, date_format):
    dates = pd.date_range("2023-01-01", periods=12, freq="1001h").strftime(date_format)
    cohort = build_cohort_with(table, [*dates, "unknown"])
    assert cohort.excluded_columns["extra"] == "a date or a time"


@pytest.mark.parametrize(
    ("name", "values"), [("visit", [44_927, 45_301, 45_100]), ("birth_date", [12_000.5, 25_000, 31_000])]
)
def test_serial_dates_require_exclude_or_features(table, name, values):
    date_table = table.assign(**{name: np.resize(values, len(table))})
    with pytest.raises(shapward.TableError, match=f"'{name}' may hold dates.*`exclude`.*`features`"):
        build_cohort(TrainOptions.parse(OPTIONS), date_table)
    assert name not in build_cohort(TrainOptions.parse(OPTIONS | {"exclude": [name]}), date_table).features
    assert (
        name in build_cohort(TrainOptions.parse(OPTIONS | {"features": ["age", name]}), date_table).features
    )


@pytest.mark.parametrize("values", [[21_000, 45_000, 64_000], [1500, 4500]])
def test_large_measurements_are_features(table, values):
    assert "extra" in build_cohort_with(table, values).features


@pytest.mark.parametrize("template", ["({})", "{}-", "<{}"])
@pytest.mark.parametrize("value_count", [3, 100])
def test_annotated_numbers_are_rejected(table, template, value_count):
    values = ["0.5", *(template.format(index + 0.64) for index in range(value_count))]
    with pytest.raises(shapward.TableError, match=r"'extra' holds numbers.*0\.64"):
        build_cohort_with(table, values)


@pytest.mark.parametrize("value", [["I10", "E11"], {"code": "I10"}, np.arange(2)])
def test_nested_column_is_excluded(table, clean_result, value):
    data = table.assign(codes=[None, *[value] * (len(table) - 1)])
    result = shapward.train(data, threads=1, **OPTIONS)
    pd.testing.assert_frame_equal(result.predictions, clean_result.predictions)
    with pytest.raises(shapward.TableError, match="'codes' must hold single values"):
        shapward.train(data, confounders=["codes"], **OPTIONS)


def test_integer_dates_are_excluded(table):
    assert build_cohort_with(table, [20230131, 20221201]).excluded_columns["extra"] == "a date or a time"


@pytest.mark.parametrize(
    "categories",
    [
        ["1st", "2nd", "3rd", "4th", "5th", "6th", "7th"],
        ["1a", "1b", "2a", "2b", "3a", "3c", "4"],
        ["placebo", "10 mg", "20 mg"],
        ["10-19", "20-29", "30-39"],
        ["<1 year", "1-5 years", "5+ years"],
        ["1 mild", "2 moderate", "3 severe"],
        ["1:16", "1:32", "1:40"],
        ["AA", "Aa", "aa"],
        ["A+", "A-", "AB+", "AB-"],
        ["March", "May", "June"],
    ],
    ids=str,
)
def test_ordinary_categories_are_kept(table, categories):
    assert build_cohort_with(table, categories).categories["extra"] == sorted(categories)


@pytest.mark.parametrize("template", ["{} mg", "{}mg/dL", "{} %", "${}", "{} tablets", "{} x10^9/L"])
@pytest.mark.parametrize("decimal_mark", ".,")
def test_quantities_are_parsed(table, template, decimal_mark):
    values = [template.format(dose).replace(".", decimal_mark) for dose in table["dose"]]
    np.testing.assert_array_equal(build_cohort_with(table, values).table["extra"], table["dose"])


@pytest.mark.parametrize(
    "values",
    [
        ["500 mg", "1 g", "250 mg"],
        ["3 mg", "4 mg", "5"],
        ["1,250 mg", "500 mg"],
        [*(f"{dose} mg" for dose in range(1, 9)), "<1 mg"],
    ],
    ids=str,
)
def test_ambiguous_text_is_rejected_by_name_unless_excluded(table, values):
    with pytest.raises(shapward.TableError, match="'extra'"):
        build_cohort_with(table, values)
    options = TrainOptions.parse(OPTIONS | {"exclude": ["extra"]})
    assert "extra" not in build_cohort(options, table.assign(extra=np.resize(values, len(table)))).features


def test_model_equals_that_of_the_clean_table_and_reads_later_tables(table, clean_result):
    text_table = table.assign(dose=[f"{dose:g} mg" for dose in table["dose"]])
    text_table.loc[::7, "sex"] = text_table["sex"].str.upper()
    text_table.loc[::5, "sex"] = text_table["sex"].str.lower() + " "
    result = shapward.train(text_table, threads=1, **OPTIONS)
    pd.testing.assert_frame_equal(result.metrics, clean_result.metrics)
    for later_table in (table, text_table):
        np.testing.assert_array_equal(result.model.predict(later_table), clean_result.model.predict(table))
    with pytest.raises(shapward.TableError, match=r"'dose'.*'mg'.*'3 g'"):
        result.model.predict({"age": 50, "dose": "3 g", "sex": "male"})


def test_punctuation_variants_are_one_category_in_later_tables(table):
    smoking = np.where(table["sex"] == "Male", np.resize(["non-smoker"] * 2 + ["Non smoker"], 120), "smoker")
    model = shapward.train(table.drop(columns="sex").assign(smoking=smoking), threads=1, **OPTIONS).model
    assert model.categories["smoking"] == ("non-smoker", "smoker")
    rows = model.encode_features(table[:3].assign(smoking=["NON SMOKER", "non-smoker", "smoker"]))
    assert rows[:, -1].tolist() == [0, 0, 1]


def test_study_applies_the_units_of_a_trained_model(table):
    text_table = table.assign(dose=[f"{dose:g} mg" for dose in table["dose"]])
    model = shapward.train(text_table, confounders=["dose"], threads=1, **OPTIONS).model
    expected, actual = (
        shapward.study(data, outcome="outcome", model=model, threads=1) for data in (table, text_table)
    )
    pd.testing.assert_frame_equal(actual.ranking, expected.ranking)
