import gzip
import io
import json
import pickle
import re
import zipfile

import joblib
import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from shapward import LimitError, ModelError, ShapwardError, load_model, shapley
from shapward.models import export_model, limits
from tests.models import test_lightgbm, test_xgboost
from tests.models.cohorts import assert_close, make_cohort

MUTATION_COUNT = 150
EDGE_CASE_NUMBERS = [
    b"-1",
    b"0",
    b"1",
    b"2",
    b"-7",
    b"63",
    b"2147483647",
    b"99999999999999999999",
    b"1e999",
    b"NaN",
    b"",
]


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("the pickle was opened",)


def generate_pickles():
    yield from (pickle.dumps(FailOnUnpickle(), protocol) for protocol in range(6))
    for compress in (0, 3, ("gzip", 3), ("bz2", 3), ("xz", 3), ("lzma", 3)):
        joblib.dump(FailOnUnpickle(), buffer := io.BytesIO(), compress=compress)
        yield buffer.getvalue()


@pytest.mark.parametrize("model_reader", [load_model, export_model])
def test_rejects_pickle_without_unpickling(model_reader, tmp_path):
    for content in generate_pickles():
        (tmp_path / "model.json").write_bytes(content)
        with pytest.raises(ModelError, match=r"pickle.*save_model.*skops.io.dump"):
            model_reader(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "empty"),
        (b"age,sex\n50,F\n", "not a model"),
        (b'{"name": "tree", "tree_info": []}', "dump_model"),
        (b"[" * 100_000, "corrupt"),
        (b"[NaN," + b"[" * 100_000, "corrupt"),
        (b"{i\x01a" * 100_000, "nested"),
        (b"{i\x01a[#L\x7f\xff\xff\xff\xff\xff\xff\xff", "corrupt"),
        (b"{i\x01a[$Z#l\x7f\xff\xff\xff", "corrupt"),
        (b"PK\x03\x04", "corrupt"),
        (gzip.compress(b"{}"), "compressed"),
    ],
    ids=range(10),
)
def test_rejects_invalid_content_with_cause(content, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        load_model(content)


@pytest.mark.parametrize(
    "source", ["nowhere.json", ".", 3, None, make_cohort()[0], RandomForestRegressor], ids=range(6)
)
def test_rejects_invalid_source(source):
    with pytest.raises(ModelError):
        load_model(source)


def test_rejects_archive_above_uncompressed_size_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("schema.json", " " * 200_000)
    with pytest.raises(LimitError):
        load_model(buffer.getvalue())


@pytest.mark.parametrize("parameter_name", ["num_feature", "num_class", "num_target"])
def test_rejects_declared_size_above_limit(parameter_name):
    document = json.loads(test_xgboost.train_booster({}, *make_cohort()).save_raw("json"))
    document["learner"]["learner_model_param"][parameter_name] = str(2**40)
    with pytest.raises(LimitError):
        load_model(json.dumps(document).encode())


def test_export_preserves_load_options():
    table, outcome = make_cohort()
    booster = test_xgboost.train_booster({}, table.to_numpy(), outcome)
    _, content, missing, categories, features = export_model(
        load_model(booster, missing=-9, features=table.columns)
    )
    reloaded_model = load_model(content, missing=missing, categories=categories, features=features)
    assert_close(
        reloaded_model.predict(table.fillna(-9).iloc[:, ::-1]),
        test_xgboost.predict_xgboost_margin(booster, table.to_numpy()),
    )
    with pytest.raises(ModelError, match="cannot be uploaded"):
        export_model(lambda table: table["age"])


def make_valid_model_file(file_type):
    table, outcome = make_cohort(with_ward=file_type not in ("forest", "onnx"), with_missing=False, n_rows=60)
    if file_type in ("json", "ubj"):
        return bytes(test_xgboost.train_booster({"max_depth": 2}, table, outcome).save_raw(file_type)), table
    if file_type == "txt":
        return export_model(
            test_lightgbm.train_booster({"num_leaves": 4, "cat_smooth": 1}, table, outcome)
        ).content, table
    if file_type == "binned":
        return export_model(HistGradientBoostingRegressor(max_iter=2).fit(table, outcome)).content, table
    forest = RandomForestRegressor(2, max_depth=2, random_state=0).fit(table, outcome)
    onnx_content = file_type == "onnx" and to_onnx(forest, table.to_numpy(np.float32)).SerializeToString()
    return onnx_content or export_model(forest).content, table


def mutate_content(content, rng):
    if content.startswith(b"PK"):
        with (
            zipfile.ZipFile(io.BytesIO(content)) as source_archive,
            zipfile.ZipFile(buffer := io.BytesIO(), "w") as mutated_archive,
        ):
            mutated_member = rng.choice(source_archive.namelist()) if rng.random() < 0.6 else "schema.json"
            for name in source_archive.namelist():
                mutated_archive.writestr(
                    name,
                    mutate_content(source_archive.read(name), rng)
                    if name == mutated_member
                    else source_archive.read(name),
                )
        return buffer.getvalue()
    offset = rng.integers(len(content))
    if content.isascii() and rng.random() < 0.7:
        number_match = rng.choice(list(re.finditer(rb"-?\d[\d.Ee-]*", content)))
        return content[: number_match.start()] + rng.choice(EDGE_CASE_NUMBERS) + content[number_match.end() :]
    if rng.random() < 0.8:
        return content[:offset] + rng.bytes(1) + content[offset + 1 :]
    return content[:offset] + content[offset + rng.integers(1, len(content)) :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_type", ["json", "ubj", "txt", "forest", "binned", "onnx"])
def test_mutated_file_raises_or_predicts_finite_values(file_type):
    content, table = make_valid_model_file(file_type)
    rng = np.random.default_rng(0)
    rejected_count = 0
    for _ in range(MUTATION_COUNT):
        try:
            model = load_model(mutate_content(content, rng))
            assert np.isfinite(model.predict(table)).all()
            if file_type in ("json", "ubj"):  # Only a method gives the file to the XGBoost library.
                assert np.isfinite(shapley(model, table, background=table[:2]).values).all(axis=None)
        except ShapwardError:
            rejected_count += 1
    assert 0 < rejected_count < MUTATION_COUNT
