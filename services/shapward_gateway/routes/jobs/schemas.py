"""The body of `POST /v1/jobs`: a union of one model for each registered method, discriminated by `kind`."""

import operator
from functools import reduce
from typing import Annotated, Any, Literal, get_args, get_origin

from fastapi import Body
from pydantic import Field, create_model
from pydantic.alias_generators import to_pascal

from shapward.options.base import Options
from shapward.registry import METHODS, Method
from shapward_gateway.routes.common import format_example_id
from shapward_jobs.tenants.repository import ACCEPTED_RESOURCE_TYPES


def _build_request_model(method: Method) -> type[Options]:
    fields: dict[str, Any] = {"kind": (Literal[method.name], ...)}
    for input_spec in method.inputs:
        description = (
            f"{input_spec.description} The id of a {' or a '.join(ACCEPTED_RESOURCE_TYPES[input_spec.kind])}."
        )
        field_keywords: dict[str, Any] = {
            "description": description,
            # The web page lists the tenant's resources of these types as choices.
            "json_schema_extra": {"x-accepts": list(ACCEPTED_RESOURCE_TYPES[input_spec.kind])},
        }
        fields[input_spec.name] = (
            (str, Field(**field_keywords))
            if input_spec.required
            else (str | None, Field(None, **field_keywords))
        )
    return create_model(
        f"{to_pascal(method.name)}Job", __base__=method.options, __doc__=method.summary, **fields
    )


def _build_request_example(method: Method) -> dict[str, Any]:
    body: dict[str, Any] = {"kind": method.name}
    body |= {
        input_spec.name: format_example_id(ACCEPTED_RESOURCE_TYPES[input_spec.kind][0])
        for input_spec in method.inputs
        if input_spec.required
    }
    for name, field in method.options.model_fields.items():
        if field.is_required():
            body[name] = get_args(field.annotation)[0] if get_origin(field.annotation) is Literal else "age"
    return {"summary": method.summary, "value": body}


_EXAMPLES: dict[str, Any] = {name: _build_request_example(method) for name, method in METHODS.items()}
_EXAMPLES["conditional"] = {
    "summary": "Conditional Shapley values for groups of brain regions.",
    "value": _EXAMPLES["shapley"]["value"]
    | {"background": format_example_id("dataset"), "method": "conditional", "groups": "brain-16"},
}

_REQUEST_MODEL_UNION = reduce(operator.or_, map(_build_request_model, METHODS.values()))

JobBody = Annotated[_REQUEST_MODEL_UNION, Body(discriminator="kind", openapi_examples=_EXAMPLES)]  # type: ignore[valid-type]
