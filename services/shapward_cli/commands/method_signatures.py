"""Builds the Typer command of a method, with a flag for each of its inputs and options."""

import atexit
import gc
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer
from pydantic.fields import FieldInfo

from shapward.options.model_loading import ModelOptions
from shapward.registry import Method
from shapward.reports.options import ReportOptions
from shapward_cli.common_options import FILE_OPTION_HELP, list_model_options

_INPUT_HINTS = {
    "model": "A file or, with --url, an id.",
    "table": "A file or, with --url, an id. Repeat it to join files.",
    "values": "A results directory, a file or, with --url, an id.",
}


def build_method_command(method: Method) -> Callable[..., None]:
    def run_command(**flags: Any) -> None:
        _reduce_garbage_collection()
        from shapward_cli.commands.methods import run_method

        run_method(method, flags)

    run_command.__signature__ = inspect.Signature(list(_build_method_flags(method)))  # type: ignore[attr-defined]
    return run_command


def build_report_command() -> Callable[..., None]:
    def run_command(**flags: Any) -> None:
        _reduce_garbage_collection()
        from shapward_cli.commands.methods import write_report

        write_report(**flags)

    directory_argument = Annotated[Path, typer.Argument(help="A results directory.")]
    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter("folder", inspect.Parameter.KEYWORD_ONLY, annotation=directory_argument),
            _build_flag(
                "out", Path, "An .html or .pdf file, or a directory. [default: the results directory]"
            ),
            *(_build_option_flag(name, field) for name, field in ReportOptions.model_fields.items()),
        ]
    )
    return run_command


def _reduce_garbage_collection() -> None:
    """Reduce cyclic garbage collection during imports and at exit: it takes 40% of a short command's time."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _build_method_flags(method: Method) -> Iterator[inspect.Parameter]:
    for input_spec in method.inputs:
        flag_type = list[str] if input_spec.kind == "table" else str
        help_text = f"{input_spec.description} {_INPUT_HINTS[input_spec.kind]}"
        yield _build_flag(input_spec.name, flag_type, help_text, required=input_spec.required, metavar="FILE")
    yield _build_flag("out", Path, f"The results directory. [default: {method.name}-results]", metavar="DIR")
    yield _build_flag("overwrite", bool, "Write to the results directory even if it is not empty.")
    yield _build_flag("report", bool, "Also write the report and its figures. [default: yes]")
    yield from (_build_option_flag(name, field) for name, field in method.options.model_fields.items())
    yield from (
        _build_option_flag(name, ModelOptions.model_fields[name]) for name in list_model_options(method)
    )
    yield _build_flag(
        "id_columns", str, "The join keys, if not the first column of each file: file=column,..."
    )
    yield _build_flag(
        "missing_codes", str, "Missing-value codes in the tables: -9999,-999, or JSON by column."
    )
    yield from (_build_flag(name, str, help_text) for name, help_text in FILE_OPTION_HELP.items())
    yield _build_flag("threads", int, "The number of threads. [default: one for each core]")
    yield _build_flag("url", str, "Compute on the service at this URL.", envvar="SHAPWARD_URL")
    yield _build_flag(
        "key", str, "The API key. Prefer the variable: other users can see arguments.", envvar="SHAPWARD_KEY"
    )


def _build_option_flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Build the flag for `field`. Typer parses bool, int, float and Literal; `from_text` parses the rest."""
    is_parsed_by_typer = field.annotation in (bool, int, float) or get_origin(field.annotation) is Literal
    help_text = field.description or ""
    if not field.is_required() and (default := field.get_default(call_default_factory=True)) is not None:
        help_text += f" [default: {default}]"
    return _build_flag(
        name, field.annotation if is_parsed_by_typer else str, help_text, required=field.is_required()
    )


def _build_flag(
    name: str, flag_type: Any, help_text: str, *, required: bool = False, **option_keywords: Any
) -> inspect.Parameter:
    """Build a flag parameter. An omitted flag is None, so that defaults are defined only in the options."""
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[
            flag_type if required else flag_type | None, typer.Option(help=help_text, **option_keywords)
        ],
    )
