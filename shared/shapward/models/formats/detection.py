"""Detects a model file's format from its content, because an upload's file name is unreliable."""

import codecs
import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from shapward.errors import ModelError
from shapward.models.base import Model
from shapward.models.formats import mlflow, ubjson
from shapward.models.formats.lightgbm import read_lightgbm
from shapward.models.formats.xgboost import read_xgboost
from shapward.models.limits import check_file_size

# Pickle protocols 2 and up, then 0 and 1, then the compressors that joblib uses.
_UNSAFE_SIGNATURES = {
    "a pickle or joblib file": rb"\x80[\x02-\x09]|\(?c[\w.]+\n\w+\n|\([dl]p0\n|ZF0x|\x78[\x01\x5e\x9c\xda]",
    "compressed, as a joblib pickle may be": rb"\x1f\x8b|BZh|\xfd7zXZ|\x5d\x00\x00|\x04\x22\x4d\x18",
}
_PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


class ModelFormat(NamedTuple):
    name: str
    signature: bytes
    """A regular expression that matches at the start of the file."""
    extension: str
    reader: Callable[[bytes], Model]
    export_instruction: str = ""
    matches_content: Callable[[bytes], bool] = bool
    """A further test of the whole file, for formats that share a signature."""


def _read_xgboost_document(document: Any) -> Model:
    if not isinstance(document, dict) or "gradient_booster" not in document.get("learner", ()):
        raise ModelError(
            "The JSON has no learner.gradient_booster, so it is not a saved XGBoost model. "
            "(The output of dump_model is incomplete.) "
            f"Save the model again. {EXPORT_INSTRUCTIONS}"
        )
    return read_xgboost(document)


def _read_skops(content: bytes) -> Model:
    from shapward.models.formats.sklearn.skops import read_skops  # Slow to import.

    return read_skops(content)


def _read_onnx(content: bytes) -> Model:
    from shapward.models.formats.onnx.reader import read_onnx  # Slow to import.

    return read_onnx(content)


def _read_catboost_binary(content: bytes) -> Model:
    from shapward.models.formats.catboost.reader import read_catboost_binary

    return read_catboost_binary(content)


def _read_catboost_json(content: bytes) -> Model:
    from shapward.models.formats.catboost.reader import read_catboost_json

    return read_catboost_json(_parse_json(content), content)


MODEL_FORMATS = (
    ModelFormat(
        "CatBoost", rb"CBM1", "cbm", _read_catboost_binary, 'CatBoost: model.save_model("model.cbm").'
    ),
    ModelFormat(
        "CatBoost",
        rb'\s*\{\s*"(ctr_data|features_info|model_info|oblivious_trees)"',
        "json",
        _read_catboost_json,
    ),
    ModelFormat(
        "XGBoost",
        rb"\{[iUIlL]",
        "ubj",
        lambda content: _read_xgboost_document(ubjson.decode_document(content)),
    ),
    ModelFormat(
        "XGBoost",
        rb"\s*[{\[]",
        "json",
        lambda content: _read_xgboost_document(_parse_json(content)),
        'XGBoost: model.save_model("model.json").',
    ),
    ModelFormat(
        "LightGBM",
        rb"\s*tree\r?\n",
        "txt",
        lambda content: read_lightgbm(content.decode()),
        'LightGBM: model.booster_.save_model("model.txt").',
    ),
    ModelFormat(
        "MLflow zip",
        rb"PK\x03\x04",
        "zip",
        lambda content: mlflow.read_mlflow_archive(content, parse_model_bytes),
        matches_content=mlflow.is_mlflow_archive,
    ),
    ModelFormat(
        "skops", rb"PK\x03\x04", "skops", _read_skops, 'scikit-learn: skops.io.dump(model, "model.skops").'
    ),
    ModelFormat(
        "ONNX",
        rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        "onnx",
        _read_onnx,
        "Others: export to ONNX.",
    ),
)
"""The first format that matches is used."""

EXPORT_INSTRUCTIONS = " ".join(filter(None, (entry.export_instruction for entry in MODEL_FORMATS)))


def describe_formats() -> str:
    """Return the format names as "A, B or C"."""
    *names, last_name = dict.fromkeys(model_format.name for model_format in MODEL_FORMATS)
    return f"{', '.join(names)} or {last_name}"


def read_model_file(path: str | PathLike[str]) -> bytes:
    """Return the content of the file `path`, or a zip if `path` is an MLflow model directory."""
    try:
        if Path(path, mlflow.MANIFEST_FILE).is_file():
            return mlflow.pack_mlflow_directory(Path(path))
        check_file_size(Path(path).stat().st_size)
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "the path is invalid"
        raise ModelError(f"The model file {str(path)[:200]!r} cannot be opened: {cause}.") from None


def detect_format(content: bytes) -> ModelFormat:
    """Return the format of `content`. Raise `ModelError` for a pickle, compressed or unknown format."""
    check_file_size(len(content))
    header = content[:4096].removeprefix(codecs.BOM_UTF8)
    for description, signature in _UNSAFE_SIGNATURES.items():
        if re.match(signature, header):
            raise ModelError(
                f"The file is {description}. Unpickling can execute arbitrary code, so it was not loaded. "
                f"Export the model where it was trained. {EXPORT_INSTRUCTIONS}"
            )
    for model_format in MODEL_FORMATS:
        if re.match(model_format.signature, header) and model_format.matches_content(content):
            return model_format
    reason = (
        "is not a model in a supported format (XGBoost's legacy binary format is unsupported)"
        if content
        else "is empty"
    )
    raise ModelError(f"The file {reason}. Save the model again. {EXPORT_INSTRUCTIONS}")


def parse_model_bytes(content: bytes) -> Model:
    model_format = detect_format(content)
    with _translate_parse_errors():
        return model_format.reader(content.removeprefix(codecs.BOM_UTF8))


def _parse_json(content: bytes) -> Any:
    # XGBoost may write NaN and Infinity, which `json` accepts and the faster `orjson` rejects.
    return json.loads(content) if b"NaN" in content or b"Infinity" in content else orjson.loads(content)


@contextmanager
def _translate_parse_errors() -> Iterator[None]:
    """Convert parsing exceptions to `ModelError`, so readers check only for errors that would not raise."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"The model file is corrupt or truncated ({type(error).__name__}: {str(error)[:120]}). "
            "Save it again from the library that trained it."
        ) from None
