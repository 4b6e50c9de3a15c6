"""MLflow model directories and their zips, in the layout that MLflow 3.19 writes."""

import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
import skops.io
import xgboost
import yaml
from sklearn.linear_model import LinearRegression

import shapward
import shapward_gateway
from shapward.errors import LimitError, ModelError
from shapward.models import export_model
from shapward.models.formats import mlflow
from shapward.models.formats.detection import describe_formats

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["age", "bmi", "ldl"])
ROWS, SLOPES = TABLE.to_numpy(), np.array([1.0, -2.0, 3.0])


def write_manifest(directory, flavors, column_names=TABLE.columns):
    inputs = [{"type": "double", "name": name, "required": True} for name in column_names]
    manifest = {"flavors": flavors, "signature": {"inputs": json.dumps(inputs), "outputs": None}}
    (directory / "MLmodel").write_text(yaml.safe_dump(manifest))


def save_model(directory, flavor):
    """Save a model without feature names, and return its predictions."""
    directory.mkdir()
    write_manifest(directory, {flavor: {"pickled_model" if flavor == "sklearn" else "data": "model.bin"}})
    path, outcome = directory / "model.bin", ROWS @ SLOPES
    if flavor == "onnx":
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("MatMul", ["x", "slopes"], ["y"])],
            "linear",
            [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.DOUBLE, [None, 3])],
            [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.DOUBLE, [None, 1])],
            [onnx.numpy_helper.from_array(SLOPES[:, None], "slopes")],
        )
        model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
        onnx.save_model(model, path, save_as_external_data=True, size_threshold=0)
        return outcome
    if flavor == "sklearn":
        model = LinearRegression().fit(ROWS, outcome)
        skops.io.dump(model, path)
    elif flavor == "xgboost":
        model = xgboost.XGBRegressor(n_estimators=3).fit(ROWS, outcome)
        path.write_bytes(model.get_booster().save_raw("ubj"))
    elif flavor == "lightgbm":
        model = lightgbm.train({"verbose": -1}, lightgbm.Dataset(ROWS, outcome), 3).save_model(path)
    else:
        model = catboost.CatBoostRegressor(iterations=3, verbose=0, allow_writing_files=False)
        model.fit(ROWS, outcome).save_model(str(path))
    return model.predict(ROWS)


def zip_directory(directory):
    return Path(shutil.make_archive(str(directory), "zip", directory.parent, directory.name))


@pytest.mark.parametrize("flavor", ["xgboost", "lightgbm", "catboost", "onnx", "sklearn"])
def test_model_takes_the_column_names_of_the_signature(flavor, tmp_path):
    directory = tmp_path / "model"
    expected = save_model(directory, flavor)
    for source in (directory, zip_directory(directory), export_model(directory).content):
        margin = shapward.load_model(source).predict(TABLE[["ldl", "age", "bmi"]].assign(other=0))
        np.testing.assert_allclose(margin, expected, atol=1e-5)


def test_export_omits_input_examples(tmp_path):
    save_model(tmp_path / "model", "xgboost")
    TABLE.to_json(tmp_path / "model" / "input_example.json")
    archive = zipfile.ZipFile(io.BytesIO(export_model(tmp_path / "model").content))
    assert archive.namelist() == ["MLmodel", "model.bin"]


@pytest.mark.parametrize(
    ("flavors", "message"),
    [
        ({"sklearn": {"pickled_model": "model.pkl"}}, "is a pickle.*serialization_format='skops'"),
        ({"lightgbm": {"data": "renamed.lgb"}}, "is a pickle"),
        ({"python_function": {"python_model": "model.pkl"}}, "require running its code"),
        ({"xgboost": {"data": "../model.ubj"}}, "outside the model's directory"),
        ({"xgboost": {"data": "absent.ubj"}}, "absent.ubj"),
        (None, "not a YAML mapping with flavors"),
    ],
)
def test_unsupported_packages_are_rejected(flavors, message, tmp_path):
    (directory := tmp_path / "model").mkdir()
    write_manifest(directory, flavors)
    for name in ("model.pkl", "renamed.lgb"):
        (directory / name).write_bytes(pickle.dumps(LinearRegression()))
    for source in (directory, zip_directory(directory)):
        with pytest.raises(ModelError, match=message):
            shapward.load_model(source)


def test_signature_of_another_length_is_rejected(tmp_path):
    save_model(tmp_path / "model", "xgboost")
    write_manifest(tmp_path / "model", {"xgboost": {"data": "model.bin"}}, ["age", "bmi"])
    with pytest.raises(ModelError, match="signature has 2 columns"):
        shapward.load_model(tmp_path / "model")


def test_archive_limits(tmp_path, monkeypatch):
    save_model(tmp_path / "model", "xgboost")
    (tmp_path / "model" / "padding").write_bytes(bytes(1 << 21))
    path = zip_directory(tmp_path / "model")
    monkeypatch.setattr("shapward.models.limits.MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(LimitError, match="1 MiB"):
        shapward.load_model(path)
    monkeypatch.setattr(mlflow, "MAX_MEMBERS", 2)
    with pytest.raises(LimitError, match="2 members"):
        shapward.load_model(path)


def test_web_page_lists_the_supported_formats():
    assert describe_formats() in (Path(shapward_gateway.__file__).parent / "static/uploads.js").read_text()
