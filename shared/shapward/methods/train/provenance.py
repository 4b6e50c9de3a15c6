"""The reproducibility record: input hashes, options and library versions."""

import hashlib
import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from shapward.errors import ModelError, OptionError
from shapward.methods.train.options import RECORD_FORMAT, TrainOptions
from shapward.models.base import Model
from shapward.models.loading import export_model
from shapward.models.schema.encoding import is_numeric_dtype

_LIBRARIES = ("shapward", "numpy", "scipy", "pandas", "numba")


def hash_inputs(options: TrainOptions, **inputs: pd.DataFrame | Model | None) -> dict[str, str | None]:
    """Return the SHA-256 of each of `inputs`. Raise OptionError if one differs from `options.record`."""
    hashes = {
        name: _hash_model(input_value) if isinstance(input_value, Model) else _hash_table(input_value)
        for name, input_value in inputs.items()
        if input_value is not None
    }
    recorded_hashes = options.record["hashes"] if options.record else hashes
    for name in sorted(hashes.keys() | recorded_hashes.keys()):
        if name not in hashes or name not in recorded_hashes or hashes[name] != recorded_hashes[name]:
            raise OptionError(
                f"The hash of `{name}` does not match `record`. Pass the recorded inputs with the same "
                "read options, or omit `record` and pass its options explicitly."
            )
    return hashes


def build_record(options: TrainOptions, hashes: dict[str, str | None]) -> dict[str, Any]:
    import xgboost

    versions = {name: version(name) for name in _LIBRARIES}
    return {
        "format": RECORD_FORMAT,
        "hashes": hashes,
        "options": options.model_dump(mode="json", exclude={"record"}),
        "versions": versions | {"xgboost": xgboost.__version__, "python": platform.python_version()},
    }


def list_changed_libraries(options: TrainOptions, record: dict[str, Any]) -> list[str]:
    recorded_versions = options.record["versions"] if options.record else {}
    return [
        name
        for name, current_version in record["versions"].items()
        if recorded_versions.get(name, current_version) != current_version
    ]


def _hash_table(table: pd.DataFrame) -> str:
    """Return the SHA-256 of the column names and values of `table`, independent of the file format."""
    digest = hashlib.sha256()
    for name, column in pd.DataFrame(table, copy=False).items():
        digest.update(f"{name}\0{len(column)}\0".encode())
        if is_numeric_dtype(column.dtype):
            numeric_values = column.to_numpy(float, na_value=np.nan)
            digest.update(
                np.where(np.isnan(numeric_values), np.nan, numeric_values + 0.0).astype("<f8").tobytes()
            )
        else:
            digest.update("\0".join(column.astype("string").fillna("")).encode(errors="replace"))
    return digest.hexdigest()


def _hash_model(model: Model) -> str | None:
    """Return the SHA-256 of the exported `model`, or None if it cannot be exported (a callable)."""
    try:
        return hashlib.sha256(export_model(model).content).hexdigest()
    except ModelError:
        return None
