"""`Client`, which runs the library's methods as jobs on a service."""

import inspect
import json
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic_core import PydanticSerializationError, to_json

from shapward.client.rest_api import Record, ResourceReference, RestClient, get_resource_id
from shapward.errors import OptionError, ShapwardError, TableError, format_names
from shapward.file_names import SUMMARY_FILE
from shapward.methods.shapley.options import ShapleyOptions
from shapward.options.parsing import dump_explicit_options
from shapward.options.signatures import OptionValues, expand_options, set_signature
from shapward.options.suggestions import validate_option_names
from shapward.registry import METHODS, InputSpec, Method, load_result
from shapward.results.base import Result
from shapward.tables.in_memory import convert_to_dataframe
from shapward.tables.read_report import JoinReport

_job_id_by_result: dict[int, str] = {}
"""Maps `id(result)` to the job id, for each downloaded result that has not been garbage collected."""


class Client(RestClient):
    """A client with the library's methods: `client.shapley(...)` runs `shapward.shapley(...)` on a service.

    An input is a path, a DataFrame, an in-memory model, or the id of a resource stored on the service.
    """

    def submit(self, kind: str, **keywords: Any) -> Record:
        """Upload the inputs that the service does not store yet, and start a job without waiting for it.

        Parameters
        ----------
        kind : str
            The name of a method, such as "shapley".
        **keywords
            The inputs and options of that method, by name.

        Returns
        -------
        dict
            The job, with its `id`.
        """
        if kind not in METHODS:
            raise OptionError(f"kind must be one of {format_names(METHODS)}, got {kind!r}.")
        method = METHODS[kind]
        input_names = [input_spec.name for input_spec in method.inputs]
        validate_option_names(keywords, [*input_names, *method.options.model_fields])
        inputs = {input_spec.name: keywords.pop(input_spec.name, None) for input_spec in method.inputs}
        if not isinstance(keywords.get("outcome"), str | None):
            inputs["data"], keywords["outcome"] = _attach_outcome_column(inputs["data"], keywords["outcome"])
        body = {"kind": kind, **dump_explicit_options(method.options.parse(keywords))}
        resource_ids: dict[int, str] = {}
        for input_spec in method.inputs:
            if (value := inputs[input_spec.name]) is not None:
                body[input_spec.name] = resource_ids[id(value)] = resource_ids.get(
                    id(value)
                ) or self._resolve_input_id(input_spec, value, inputs.get("data"), keywords)
        return self._transport.request_json("POST", "/v1/jobs", json=body)

    def wait_or_cancel(self, job: ResourceReference, progress: Callable[[float], None] | None = None) -> None:
        """Wait for `job` to succeed, and cancel it on `KeyboardInterrupt`."""
        try:
            self.wait(job, progress=progress)
        except KeyboardInterrupt:
            with suppress(ShapwardError):
                self.cancel(job)
            raise

    def result(self, job: ResourceReference) -> Any:
        """Download the result of a successful `job`, as the type that the library's function returns."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            self.download(job, temporary_directory, csv=False, report=False)
            result = load_result(temporary_directory)
        _job_id_by_result[id(result)] = get_resource_id(job)
        weakref.finalize(result, _job_id_by_result.pop, id(result))
        return result

    @expand_options(ShapleyOptions, exclude=("id_column", "by"))
    def explain(
        self,
        model: ResourceReference,
        rows: Any,
        *,
        background: ResourceReference | None = None,
        fhir: bool = False,
        missing_codes: Any = None,
        allow_extrapolation: bool = False,
        subjects: Any = None,
        outcome: str | None = None,
        options: OptionValues,
    ) -> Record:
        """Predict and explain a few rows synchronously, with a stored model and background.

        Parameters
        ----------
        model : str or dict
            The id of a stored model, or of a train or study job.
        rows : DataFrame, Series, dict or list of dicts
            The rows to explain, each with every feature by name.
        background : str or dict
            The id of a stored data set. Required unless `method` is "tree-path".
        fhir : bool
            Whether to return a FHIR RiskAssessment or Bundle. Requires `subjects`.
        missing_codes : list or dict
            Values in `rows` that mean missing, as in `read_table`. Those of `background` also apply.
        allow_extrapolation : bool
            Whether to accept an unseen category, or a value far outside the background.
        subjects : list of str, of length n_rows
            For FHIR: the reference to each row's patient.
        outcome : str
            For FHIR: a description of what the model predicts.

        Returns
        -------
        dict
            The response body of `POST /v1/explanations`.
        """
        input_ids = {"model": get_resource_id(model), "background": get_resource_id(background)}
        if not is_id(input_ids["model"]) or not (background is None or is_id(input_ids["background"])):
            raise OptionError(
                "model and background must be ids. Upload them with upload_model and upload_dataset."
            )
        fields = options | {"missing_codes": missing_codes, "subjects": subjects, "outcome": outcome}
        if allow_extrapolation:
            fields["allow_extrapolation"] = True
        try:
            body = to_json(
                input_ids | fields | {"rows": _to_records(rows)}, inf_nan_mode="strings", fallback=_to_builtin
            )
        except PydanticSerializationError as error:
            raise OptionError(f"The rows or options cannot be sent as JSON: {error}") from None
        headers = {"Content-Type": "application/json", "Accept": "application/fhir+json" if fhir else "*/*"}
        return self._transport.request_json("POST", "/v1/explanations", content=body, headers=headers)

    def _resolve_input_id(
        self, input_spec: InputSpec, value: Any, data: Any, options: Mapping[str, Any]
    ) -> str:
        if is_id(get_resource_id(value)):
            return get_resource_id(value)
        if input_spec.kind == "model":
            if is_id(get_resource_id(data)) or isinstance(data, list | tuple):
                data = None
            elif isinstance(data, pd.DataFrame):
                data = data.drop(columns=[options.get("outcome"), options.get("id_column")], errors="ignore")
            return self.upload_model(value, data=data)["id"]
        is_directory = isinstance(value, str | PathLike) and Path(value).is_dir()
        if input_spec.kind == "values" and (is_directory or isinstance(value, Result)):
            return _get_source_job_id(value)
        dataset = self.upload_dataset(value)
        if dataset["join"] and JoinReport(**dataset["join"]).count_dropped_rows():
            warnings.warn(f"The join excluded some rows: see client.get({dataset['id']!r}).", stacklevel=4)
        return dataset["id"]

    if TYPE_CHECKING:

        def __getattr__(self, method: str) -> Callable[..., Any]: ...


def is_id(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"(dataset|model|job)_[0-9a-f]{32}", value) is not None


class _RemoteMethod:
    """A descriptor that builds a `Client` method on first access, since that imports the numerical code."""

    def __init__(self, method: Method) -> None:
        self._method = method

    def __get__(self, client: Client | None, owner: type | None = None) -> Callable[..., Any]:
        return self._function.__get__(client, owner)

    @cached_property
    def _function(self) -> Any:
        method = self._method
        local_function = method.import_function()
        local_signature = inspect.signature(local_function)

        def run_job(client: Client, /, *arguments: Any, **keywords: Any) -> Any:
            validate_option_names(keywords, local_signature.parameters)
            keywords = dict(local_signature.bind_partial(*arguments, **keywords).arguments)
            progress = keywords.pop("progress", None)
            # The service sets the parallelism, and the result does not depend on it.
            keywords.pop("threads", None)
            job_id = client.submit(method.name, **keywords)["id"]
            client.wait_or_cancel(job_id, progress)
            return client.result(job_id)

        run_job.__name__, run_job.__qualname__ = method.name, f"Client.{method.name}"
        run_job.__doc__ = (
            f"Run `shapward.{method.name}` on the service.\n\n"
            f"An input may be an id, and `threads` is ignored.\n\n{local_function.__doc__}"
        )
        set_signature(run_job, _build_remote_signature(method, local_signature))
        return run_job


def _build_remote_signature(method: Method, local_signature: inspect.Signature) -> inspect.Signature:
    """Add `self`, widen the inputs to accept ids, and default the optional inputs of a job to None."""
    inputs = {input_spec.name: input_spec for input_spec in method.inputs}
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for name, parameter in local_signature.parameters.items():
        is_optional_input = name in inputs and not inputs[name].required
        # Python requires a default for each positional parameter after the first that has one.
        follows_default = parameter.kind is not parameter.KEYWORD_ONLY and parameters[-1].default is None
        parameters.append(
            parameter.replace(
                annotation=Any if name in inputs else parameter.annotation,
                default=None if is_optional_input or follows_default else parameter.default,
            )
        )
    return local_signature.replace(parameters=parameters)


for _method in METHODS.values():
    setattr(Client, _method.name, _RemoteMethod(_method))


def _to_records(rows: Any) -> list[Record]:
    if not isinstance(rows, list | tuple):
        frame = convert_to_dataframe(rows, "rows")
        if not frame.columns.is_unique:
            raise TableError(
                f"rows has duplicated columns: {format_names(frame.columns[frame.columns.duplicated()])}."
            )
        rows = [dict(zip(frame.columns, row_values, strict=True)) for row_values in frame.to_numpy(object)]
    if not all(isinstance(row, Mapping | pd.Series) for row in rows):
        raise TableError("rows must be a DataFrame, a Series, a dict or a list of dicts.")
    return [
        {str(name): None if pd.isna(value) is True else value for name, value in row.items()} for row in rows
    ]


def _to_builtin(value: Any) -> Any:
    """Convert a NumPy or pandas scalar or array to built-in Python types."""
    return value.tolist()


def _attach_outcome_column(data: Any, outcome: Any) -> tuple[pd.DataFrame, str]:
    """Return `data` with the values of `outcome` as a column, and its name: the API accepts only names."""
    from shapward.methods.model_inputs import to_dataframe
    from shapward.outcomes.parsing import attach_outcome

    if data is None or is_id(get_resource_id(data)):
        raise OptionError("outcome must be a column name when data is omitted or is the id of a data set.")
    return attach_outcome(to_dataframe(data, "data"), outcome)


def _get_source_job_id(values: Result | str | PathLike[str]) -> str:
    with suppress(OSError, ValueError, KeyError):
        if isinstance(values, Result):
            return _job_id_by_result[id(values)]
        return json.loads(Path(values, SUMMARY_FILE).read_bytes())["job"]
    raise OptionError(
        "The values were not computed on a service, and uploading them as a table would drop their metadata. "
        "Compute them on the service, or run this method locally."
    )
