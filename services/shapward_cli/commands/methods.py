"""Runs the command of a method, in this process or on a service."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapward
from shapward.errors import OptionError
from shapward.options.base import Options
from shapward.options.model_loading import ModelOptions
from shapward.options.parsing import OptionsT, dump_explicit_options, from_text
from shapward.registry import InputSpec, Method
from shapward.reports.file_names import HTML_FILE_NAME, PDF_FILE_NAME, remove_report_files
from shapward.reports.options import ReportOptions
from shapward.reports.reportable_result import ReportableResult
from shapward_cli.common_options import FILE_OPTION_HELP, list_model_options
from shapward_cli.output import show_notes, show_progress_bar, show_result


@dataclass(frozen=True)
class _InputArgument:
    """The command-line paths or id of one input, and the keyword arguments for loading it."""

    input_spec: InputSpec
    paths: list[str]
    keywords: dict[str, Any]

    @property
    def is_results_directory(self) -> bool:
        return self.input_spec.kind == "values" and Path(self.paths[0]).is_dir()


def run_method(method: Method, flags: Mapping[str, Any]) -> None:
    options = _parse_options(method.options, method.options.model_fields, flags)
    input_arguments = list(_parse_input_arguments(method, flags))
    output_directory = flags["out"] or Path(f"{method.name}-results")
    is_new_directory = _prepare_output_directory(output_directory, flags["overwrite"])
    try:
        if flags["url"]:
            result = _run_on_service(
                method, options, input_arguments, output_directory, flags["url"], flags["key"]
            )
        else:
            result = _run_in_process(method, options, input_arguments, flags["threads"])
            result.save(output_directory)
    finally:
        if is_new_directory and not any(output_directory.iterdir()):
            output_directory.rmdir()
    show_result(result)
    print(f"The results are in {output_directory}", flush=True)
    remove_report_files(output_directory)
    if flags["report"] is not False:
        result.report(output_directory)
        print(f"The report is {output_directory / HTML_FILE_NAME}, and {output_directory / PDF_FILE_NAME}")


def write_report(folder: Path, out: Path | None, **flags: Any) -> None:
    options = _parse_options(ReportOptions, ReportOptions.model_fields, flags)
    if options.row is not None and out is None:
        raise OptionError("--row requires --out: a report with one subject's data must be saved separately.")
    shapward.load_result(folder).report(out or folder, **dump_explicit_options(options))
    print(f"The report is in {out or folder}")


def _run_in_process(
    method: Method, options: Options, input_arguments: list[_InputArgument], threads: int | None
) -> ReportableResult:
    from shapward.execution.runner import run_computation

    inputs = dict.fromkeys(input_spec.name for input_spec in method.inputs)
    for argument in input_arguments:
        if argument.input_spec.kind == "model":
            inputs[argument.input_spec.name] = shapward.load_model(argument.paths[0], **argument.keywords)
        elif argument.is_results_directory:
            inputs[argument.input_spec.name] = shapward.load_result(argument.paths[0])
        else:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # duplicates the notes
                inputs[argument.input_spec.name] = table = shapward.read_table(
                    argument.paths, **argument.keywords
                )
            show_notes(table.attrs.get("notes", ()), argument.input_spec.name)
    computation = method.prepare_computation(options, **inputs)
    with show_progress_bar(method.name) as progress:
        return run_computation(computation, threads, progress)


def _run_on_service(
    method: Method,
    options: Options,
    input_arguments: list[_InputArgument],
    output_directory: Path,
    url: str,
    key: str | None,
) -> ReportableResult:
    from shapward.client.client import Client, is_id

    with Client(url, key) as client:
        inputs: dict[str, Any] = {}
        for argument in input_arguments:
            name, first_path = argument.input_spec.name, argument.paths[0]
            if len(argument.paths) == 1 and (is_id(first_path) or argument.is_results_directory):
                inputs[name] = first_path
            elif argument.input_spec.kind == "model":
                inputs[name] = client.upload_model(first_path, **argument.keywords)
            else:
                inputs[name] = client.upload_dataset(argument.paths, **argument.keywords)
                show_notes(inputs[name]["notes"], name)
        job_id = client.submit(method.name, **inputs, **dump_explicit_options(options))["id"]
        print(f"Submitted {job_id}", flush=True)
        with show_progress_bar(method.name) as progress:
            client.wait_or_cancel(job_id, progress)
        client.download(job_id, output_directory, report=False)
    return shapward.load_result(output_directory)


def _parse_input_arguments(method: Method, flags: Mapping[str, Any]) -> Iterator[_InputArgument]:
    paths_by_input = {
        input_spec: flags[input_spec.name] for input_spec in method.inputs if flags[input_spec.name]
    }
    has_join = any(
        input_spec.kind == "table" and len(paths) > 1 for input_spec, paths in paths_by_input.items()
    )
    for input_spec, paths in paths_by_input.items():
        if input_spec.kind == "table":
            # If any input is a join, `id_columns` refers to its files and not to single-file inputs.
            id_columns = None if has_join and len(paths) == 1 else flags["id_columns"]
            yield _InputArgument(
                input_spec,
                paths,
                {"id_columns": id_columns, "missing_codes": flags["missing_codes"]}
                | _select_file_options(flags, paths),
            )
        else:
            yield _InputArgument(
                input_spec,
                [paths],
                dump_explicit_options(_parse_options(ModelOptions, list_model_options(method), flags))
                if input_spec.kind == "model"
                else _select_file_options(flags, [paths]),
            )


def _select_file_options(flags: Mapping[str, Any], paths: list[str]) -> dict[str, Any]:
    """Return the file options in `flags`. JSON by file name covers all inputs, so keep only `paths` in it."""
    from shapward.tables.missing_codes import parse_form_option

    file_names = {Path(path).name for path in paths}
    options = {name: flags[name] for name in FILE_OPTION_HELP if flags[name] is not None}
    for name, value in options.items():
        if value.startswith("{"):
            value_by_file = parse_form_option(value, name)
            options[name] = {key: item for key, item in value_by_file.items() if Path(key).name in file_names}
    return options


def _parse_options(options_model: type[OptionsT], names: Iterable[str], flags: Mapping[str, Any]) -> OptionsT:
    return from_text(options_model, {name: _resolve_json_file(flags[name]) for name in names})


def _resolve_json_file(value: Any) -> Any:
    """Return the parsed file if `value` is a path ending in .json, and otherwise `value` unchanged."""
    if not (isinstance(value, str) and value.lower().endswith(".json")):
        return value
    try:
        return json.loads(Path(value).read_bytes())
    except ValueError as error:
        raise OptionError(f"{value} is not valid JSON: {error}") from None


def _prepare_output_directory(output_directory: Path, overwrite: bool | None) -> bool:
    """Create or validate the output directory before computing. Return whether it was created."""
    if not output_directory.exists():
        output_directory.mkdir(parents=True)
        return True
    if any(output_directory.iterdir()) and not overwrite:
        raise OptionError(
            f"The output directory {output_directory} is not empty. Change --out, or add --overwrite."
        )
    return False
