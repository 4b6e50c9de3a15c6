"""Calls to the catboost package, which converts only through files. It is slow to import."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shapward.errors import ModelError


def load_native_model(content: bytes, file_format: str) -> Any:
    """Return the `catboost.CatBoost` of `content`, whose `file_format` is "cbm" or "json"."""
    import catboost

    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        path.write_bytes(content)
        try:
            return catboost.CatBoost().load_model(str(path), format=file_format)
        except catboost.CatBoostError as error:
            raise ModelError(
                f"The CatBoost file is corrupt or truncated ({str(error)[:200]}). Save it again."
            ) from None


def serialize_native_model(native_model: Any, file_format: str) -> bytes:
    import catboost

    if not getattr(native_model, "is_fitted", bool)():
        raise ModelError(f"This {type(native_model).__name__} is not a fitted model. Train it first.")
    if native_model.get_text_feature_indices() or native_model.get_embedding_feature_indices():
        raise ModelError(
            "The CatBoost model has text_features or embedding_features, which are not supported. Train it "
            "without them, or explain it in Python as a function that builds those columns."
        )
    with TemporaryDirectory() as directory:
        path = Path(directory, "model")
        try:
            native_model.save_model(str(path), format=file_format)
        except catboost.CatBoostError as error:
            raise ModelError(f"CatBoost cannot save the model as {file_format}: {str(error)[:200]}") from None
        return path.read_bytes()
