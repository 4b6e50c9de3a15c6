"""Keyword parameters and docstring entries derived from an options model."""

import inspect
import operator
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce, wraps
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from shapward.options.base import Options
from shapward.options.suggestions import validate_option_names

ReturnT = TypeVar("ReturnT")

OptionValues = dict[str, Any]
"""The options that the caller passed, by name, before validation. Defaults are not filled in."""

DOCSTRING_WIDTH = 100

_EXECUTION_DESCRIPTIONS = {
    "threads": "The number of threads. Default: chosen from the CPU count. The result does not depend on it.",
    "progress": "A callback that receives the completed fraction of the computation, from 0 to 1.",
}
_ABSTRACT_CONTAINERS: dict[Any, Any] = {list: Sequence, dict: Mapping}
_NEXT_SECTION = re.compile(r"\n\n(?=\w[\w ]*\n-{3,}\n)|\Z")
_PARAMETERS_HEADING = "\n\nParameters\n----------"


def expand_options(
    options_model: type[Options], *, exclude: Collection[str] = ()
) -> Callable[[Callable[..., ReturnT]], Callable[..., ReturnT]]:
    """Replace a function's `options` parameter with a keyword-only parameter for each model field.

    The function receives only the options that the caller passed, so `model_fields_set` is correct after
    it parses them. An unknown keyword raises `OptionError`. The docstring's Parameters section gets an
    entry for each field, and for `threads` and `progress` if the function has them.

    Parameters
    ----------
    options_model
        The model that declares the options. A field that the function declares as a parameter is skipped.
    exclude
        The names of fields that the function does not accept.
    """

    def decorate_function(function: Callable[..., ReturnT]) -> Callable[..., ReturnT]:
        source_signature = inspect.signature(function)
        parameters = {
            name: parameter for name, parameter in source_signature.parameters.items() if name != "options"
        }
        fields = {
            name: field
            for name, field in options_model.model_fields.items()
            if name not in parameters and name not in exclude
        }
        descriptions = {name: text for name, text in _EXECUTION_DESCRIPTIONS.items() if name in parameters}
        for name, field in fields.items():
            descriptions[name] = field.description or ""
            parameters[name] = inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else field.get_default(),
                annotation=_to_parameter_annotation(field.annotation),
            )

        @wraps(function)
        def call_with_options(*arguments: Any, **keywords: Any) -> ReturnT:
            validate_option_names(keywords, parameters)
            options = {name: keywords.pop(name) for name in list(keywords) if name in fields}
            return function(*arguments, **keywords, options=options)

        set_signature(call_with_options, source_signature.replace(parameters=list(parameters.values())))
        call_with_options.__doc__ = _add_parameter_entries(inspect.getdoc(function) or "", descriptions)
        return call_with_options

    return decorate_function


def set_signature(function: Any, signature: inspect.Signature) -> None:
    """Make `inspect.signature`, `help` and `typing.get_type_hints` report `signature` for `function`."""
    function.__signature__ = signature
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    function.__annotations__ = {
        name: annotation for name, annotation in annotations.items() if annotation is not signature.empty
    }


def _to_parameter_annotation(annotation: Any) -> Any:
    """Remove validation metadata, and widen `list` and `dict` to the abstract types that pydantic accepts."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _to_parameter_annotation(arguments[0])
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_to_parameter_annotation, arguments))
    if origin in _ABSTRACT_CONTAINERS:
        return _ABSTRACT_CONTAINERS[origin][tuple(map(_to_parameter_annotation, arguments))]
    return annotation


def _add_parameter_entries(docstring: str, descriptions: Mapping[str, str]) -> str:
    """Append an entry for each of `descriptions` to the Parameters section, which is created if absent."""
    entries = "".join(
        f"\n{name}\n{textwrap.indent(textwrap.fill(description, DOCSTRING_WIDTH - 4), '    ')}"
        for name, description in descriptions.items()
    )
    summary, heading, remainder = docstring.partition(_PARAMETERS_HEADING)
    if not heading:
        return _NEXT_SECTION.sub(lambda match: _PARAMETERS_HEADING + entries + match[0], docstring, count=1)
    return summary + heading + _NEXT_SECTION.sub(lambda match: entries + match[0], remainder, count=1)
