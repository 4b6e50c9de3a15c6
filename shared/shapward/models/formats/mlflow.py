"""Reads an MLflow model directory, or a zip of one. Archive members are read into memory, never extracted."""

import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from shapward.errors import LimitError, ModelError, format_names
from shapward.models.base import Model
from shapward.models.limits import check_file_size
from shapward.models.schema.overrides import apply_overrides
from shapward.trees.ensemble import require_valid_model

MANIFEST_FILE = "MLmodel"
MAX_MANIFEST_BYTES = 4 << 20
MAX_MEMBERS = 10_000

_FILE_KEY_BY_FLAVOR = {
    "xgboost": "data",
    "lightgbm": "data",
    "catboost": "data",
    "onnx": "data",
    "sklearn": "pickled_model",  # Also the key of a skops file.
}
_EXPORT_ADVICE = (
    "Save it again with mlflow.sklearn.save_model(..., serialization_format='skops'), or with the flavor "
    "xgboost, catboost, onnx or lightgbm (pass model.booster_)."
)


class _Package(NamedTuple):
    manifest: dict[str, Any]
    model_path: str
    model_content: bytes


def is_mlflow_archive(content: bytes) -> bool:
    if MANIFEST_FILE.encode() not in content:
        return False
    try:
        return bool(_find_manifests(zipfile.ZipFile(io.BytesIO(content))))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def read_mlflow_archive(content: bytes, parse_model: Callable[[bytes], Model]) -> Model:
    """Return the model that `parse_model` reads from the flavor's file, with the signature's column names."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if len(archive.infolist()) > MAX_MEMBERS:
        raise LimitError(f"The MLflow archive exceeds the limit of {MAX_MEMBERS:,} members.")
    check_file_size(sum(member.file_size for member in archive.infolist()))
    manifest_paths = _find_manifests(archive)
    if len(manifest_paths) > 1:
        raise ModelError(
            f"The archive contains several MLflow models: {format_names(map(str, manifest_paths))}. Zip one."
        )

    def read_member(path: str) -> bytes:
        try:
            member = archive.getinfo(str(manifest_paths[0].parent / path))
            with archive.open(member) as file:
                return file.read(member.file_size)
        except (KeyError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError):
            raise ModelError(
                f"The MLflow archive's {path[:200]!r} is absent, encrypted or corrupt. Zip it again."
            ) from None

    package = _read_package(read_member)
    require_valid_model(not is_mlflow_archive(package.model_content), "its model file is an MLflow archive")
    model = parse_model(package.model_content)
    column_names = _read_column_names(package.manifest)
    if model.input_schema.has_feature_names or not column_names:
        return model
    if len(column_names) != len(model.features):
        raise ModelError(
            f"The MLflow signature has {len(column_names)} columns, but the model has {len(model.features)} "
            f"unnamed features. Correct the signature, or load {package.model_path!r} with features=[...]."
        )
    return apply_overrides(model, features=column_names)


def pack_mlflow_directory(directory: Path) -> bytes:
    """Return a zip of the manifest and the model file. Other files, such as input examples, are omitted."""

    def read_file(path: str) -> bytes:
        file_path = directory / path
        if not file_path.is_file():
            raise ModelError(f"The MLflow model directory has no file {path[:200]!r}.")
        check_file_size(file_path.stat().st_size)
        return file_path.read_bytes()

    package, buffer = _read_package(read_file), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:  # ZipInfo's fixed date makes the bytes reproducible.
        archive.writestr(zipfile.ZipInfo(MANIFEST_FILE), read_file(MANIFEST_FILE))
        archive.writestr(zipfile.ZipInfo(package.model_path), package.model_content)
    return buffer.getvalue()


def _find_manifests(archive: zipfile.ZipFile) -> list[PurePosixPath]:
    """Return the manifests' paths, without the copy that MLflow may write to a model's `metadata`."""
    paths = {path for path in map(PurePosixPath, archive.namelist()) if path.name == MANIFEST_FILE}
    return sorted(paths - {path.parent / "metadata" / MANIFEST_FILE for path in paths})


def _read_package(read_file: Callable[[str], bytes]) -> _Package:
    def read_relative_file(path: str) -> bytes:
        require_valid_model(
            not Path(path).anchor and ".." not in Path(path).parts, "a path is outside the model's directory"
        )
        return read_file(path)

    manifest = _parse_manifest(read_file(MANIFEST_FILE))
    flavors = manifest["flavors"]
    flavor = next((name for name in _FILE_KEY_BY_FLAVOR if isinstance(flavors.get(name), dict)), None)
    if flavor is None:
        raise ModelError(
            f"The MLflow model's flavors ({format_names(flavors)}) require running its code, so it was not "
            f"loaded. {_EXPORT_ADVICE}"
        )
    model_path = flavors[flavor].get(_FILE_KEY_BY_FLAVOR[flavor])
    require_valid_model(isinstance(model_path, str), f"the {flavor} flavor names no model file")
    if model_path.endswith(".pkl"):
        raise ModelError(
            f"The MLflow model's {flavor} flavor is a pickle. Unpickling can execute arbitrary code, so it "
            f"was not loaded. {_EXPORT_ADVICE}"
        )
    model_content = read_relative_file(model_path)
    if flavor == "onnx":
        model_content = _inline_onnx_tensors(model_content, read_relative_file)
    return _Package(manifest, str(PurePosixPath(model_path)), model_content)


def _parse_manifest(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_MANIFEST_BYTES:
        raise LimitError(f"{MANIFEST_FILE} exceeds the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
    try:
        manifest = yaml.load(content, yaml.BaseLoader)  # Constructs only strings, lists and dicts.
    except (yaml.YAMLError, RecursionError):
        manifest = None
    require_valid_model(
        isinstance(manifest, dict) and isinstance(manifest.get("flavors"), dict),
        f"{MANIFEST_FILE} is not a YAML mapping with flavors",
    )
    return manifest


def _read_column_names(manifest: dict[str, Any]) -> list[str]:
    """Return the signature's column names, or [] for tensors and for unnamed or numbered columns."""
    signature = manifest.get("signature")
    inputs = json.loads(signature.get("inputs") or "null") if isinstance(signature, dict) else None
    if not inputs or any(column["type"] == "tensor" or "name" not in column for column in inputs):
        return []
    names = [str(column["name"]) for column in inputs]
    return [] if names == [str(j) for j in range(len(names))] else names


def _inline_onnx_tensors(content: bytes, read_file: Callable[[str], bytes]) -> bytes:
    """Return the graph with its external initializers embedded. MLflow stores large ones separately."""
    import onnx  # Slow to import.
    from google.protobuf.message import DecodeError

    read_cached_file, total_bytes = cache(read_file), len(content)
    try:
        graph_model = onnx.ModelProto.FromString(content)
    except DecodeError:
        return content  # The ONNX reader reports the error.
    for tensor in graph_model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            data = memoryview(read_cached_file(entries.get("location", "")))[int(entries.get("offset", 0)) :]
            data = data[: int(entries.get("length", len(data)))]
            check_file_size(total_bytes := total_bytes + len(data))
            tensor.raw_data, tensor.data_location = bytes(data), onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return graph_model.SerializeToString()
