"""Parses options from command-line or form text, and serializes them to JSON values."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shapward.errors import OptionError
from shapward.options.base import Options

OptionsT = TypeVar("OptionsT", bound=Options)


def dump_explicit_options(options: Options) -> dict[str, Any]:
    """Return the explicitly set fields of `options` as JSON values."""
    try:
        return json.loads(options.model_dump_json(exclude_unset=True))
    except ValueError:
        raise OptionError("An option contains an unpaired Unicode surrogate, such as \\ud800.") from None


def from_text(options_model: type[OptionsT], values: Mapping[str, Any]) -> OptionsT:
    """Parse each string in `values` as JSON, a comma-separated list or text, by field type. Skip None."""
    return options_model.parse(
        {
            name: _parse_field(name, value, options_model.model_fields[name].annotation)
            if isinstance(value, str)
            else value
            for name, value in values.items()
            if value is not None
        }
    )


def _parse_field(name: str, text: str, annotation: Any) -> Any:
    type_adapter, is_json = TypeAdapter(annotation), text.lstrip().startswith(("{", "["))
    for candidate in [*_try_parse_json(text), text] if is_json else _generate_candidates(text):
        with suppress(ValidationError):
            type_adapter.validate_python(candidate)
            return candidate
    try:
        return json.loads(text) if is_json else text
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}") from None


def _generate_candidates(text: str) -> Iterator[Any]:
    yield from _try_parse_json(text)
    tokens = [token.strip() for token in text.split(",")]
    list_candidates = [[next(_try_parse_json(token), token) for token in tokens], tokens]
    yield from [*list_candidates, text] if len(tokens) > 1 else [text, *list_candidates]


def _try_parse_json(text: str) -> Iterator[Any]:
    with suppress(ValueError, RecursionError):
        if (value := json.loads(text)) is not None:
            yield value
