"""Public entry points for loading and exporting models."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from shapward.errors import ModelError, OptionError
from shapward.file_names import MODEL_FILE, SUMMARY_FILE
from shapward.models.base import Model
from shapward.models.formats.detection import detect_format, parse_model_bytes, read_model_file
from shapward.models.formats.in_memory import load_fitted_model, serialize_model
from shapward.models.schema.overrides import Categories, apply_overrides
from shapward.models.verification import verify_model


@runtime_checkable
class _MethodResult(Protocol):
    """Structural type of `results.base.Result`, which cannot be imported from this lower layer."""

    kind: str

    def write_files(self, directory: Path, /) -> None: ...


def load_model(
    source: Any,
    *,
    missing: float | Literal["none"] | None = None,
    categories: Categories | None = None,
    features: Sequence[str] | None = None,
    offset_column: str | None = None,
    base_margin: str | None = None,
    prediction_column: str | None = None,
) -> Model:
    """Load a model from `source`.

    Parameters
    ----------
    source
        A file's path or content (XGBoost JSON or UBJ, LightGBM text, CatBoost .cbm or JSON, skops, ONNX,
        an MLflow model directory or its zip), a fitted XGBoost, LightGBM, CatBoost or scikit-learn model,
        or a function from a DataFrame to predictions. Never a pickle.
        Or a result of `train` or `study`, or its directory.
    missing
        The missing-value sentinel used in training. XGBoost model files do not store it. 0 for a model
        trained on a sparse matrix. "none" if every number was an ordinary value.
    categories
        `{column: [categories]}`, in code order, for a model that stores no category names.
    features
        The feature names in training order, for a function or a model that stores no feature names.
    offset_column
        The column that was XGBoost's `base_margin` or LightGBM's `init_score`. It is added to the margin and
        explained as a feature. "none" if the model has no offset.
    base_margin
        XGBoost's name for `offset_column`.
    prediction_column
        A column of the model's own response or margin. Every method verifies the model against it.

    Returns
    -------
    Model
        The parsed model, which every method accepts as `model`.

    Examples
    --------
    >>> model = load_model(lambda table: 2 * table["age"], features=["age"])
    >>> model.features
    ('age',)
    """
    if base_margin is not None and offset_column is not None:
        raise OptionError("base_margin is an alias of offset_column. Pass only one of them.")
    source = _resolve_result_model(source)
    if isinstance(source, Model):
        model = source
    elif isinstance(source, str | PathLike | bytes | bytearray):
        content = bytes(source) if isinstance(source, bytes | bytearray) else read_model_file(source)
        # Loading a file into its library takes longer than most predictions, so only the methods do it.
        verifier = partial(verify_model, calls_library=False)
        model = replace(parse_model_bytes(content), origin=(content, {}), verifier=verifier)
    else:
        model = replace(load_fitted_model(source), origin=(source, {}), verifier=verify_model)
    overrides: dict[str, Any] = {
        "missing": missing,
        "categories": categories,
        "features": features,
        "offset_column": offset_column if base_margin is None else base_margin,
        "prediction_column": prediction_column,
    }
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if not overrides:
        return model
    origin = model.origin and (model.origin[0], model.origin[1] | overrides)
    return replace(apply_overrides(model, **overrides), origin=origin, verifier=model.verifier)


def _resolve_result_model(source: Any) -> Any:
    """Return the model of a result, the model path of a result directory, or else `source` unchanged."""
    # A CVBooster has every attribute, as a method.
    if isinstance(source, _MethodResult) and isinstance(source.kind, str):
        if not hasattr(source, "model"):
            raise ModelError(f"A result of {source.kind} contains no model. Pass a result of train or study.")
        return source.model
    if isinstance(source, str | PathLike) and os.path.isfile(Path(source, SUMMARY_FILE)):  # noqa: PTH113
        if not Path(source, MODEL_FILE).exists():
            raise ModelError(
                f"The result directory contains no model file {MODEL_FILE!r}. Pass a result of train, or of "
                "a study that trained a model."
            )
        return Path(source, MODEL_FILE)
    return source


class ModelExport(NamedTuple):
    """A serialized model without executable code, and the `load_model` options that reproduce the model."""

    filename: str
    content: bytes
    missing: float | Literal["none"] | None = None
    categories: Categories | None = None
    features: Sequence[str] | None = None


def export_model(source: Any) -> ModelExport:
    """Anything that `load_model` takes, as an upload. A function cannot be one."""
    source = _resolve_result_model(source)
    if isinstance(source, Model):
        if source.origin is None:
            raise ModelError("source has no origin to export. Pass a Model returned by load_model.")
        options = {name: value for name, value in source.origin[1].items() if name in ModelExport._fields}
        export = export_model(source.origin[0])._replace(**options)
        categories = export.categories and {
            str(name): list(column_categories) for name, column_categories in export.categories.items()
        }
        features = None if export.features is None else [str(name) for name in export.features]
        sentinel = source.input_schema.missing_sentinel
        return export._replace(
            missing="none" if sentinel is None and export.missing is not None else sentinel,
            categories=categories,
            features=features,
        )
    missing = None
    if isinstance(source, str | PathLike):
        content = read_model_file(source)
    elif isinstance(source, bytes | bytearray):
        content = bytes(source)
    else:
        content, missing = serialize_model(source)
    return ModelExport(f"model.{detect_format(content).extension}", content, missing)
