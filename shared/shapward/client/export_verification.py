"""Verifies the export of an in-memory model before it is uploaded."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shapward.errors import OptionError, TableError
from shapward.methods.model_inputs import to_dataframe
from shapward.models.loading import ModelExport, load_model
from shapward.models.verification import verify_export


def check_export(source: Any, export: ModelExport, options: Mapping[str, Any], data: Any) -> None:
    """Raise `ModelError` if `export` predicts `data` differently from `source`."""
    # The service reports an invalid table or option, with the background and the job's options at hand.
    with suppress(TableError, OptionError):
        model = load_model(source, **options)
        if model.origin and not isinstance(model.origin[0], bytes):
            verify_export(model, load_model(export.content, **options), to_dataframe(data, "data"))
