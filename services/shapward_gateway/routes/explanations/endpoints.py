"""`/v1/explanations`: synchronous Shapley values for a small number of rows."""

import re

from anyio import to_thread
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from shapward.errors import LimitError, OptionError
from shapward_gateway.auth.dependencies import (
    CurrentTenant,
    SandboxDependency,
    create_authenticated_router,
    require_scope,
)
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.routes.explanations import fhir
from shapward_gateway.routes.explanations.schemas import (
    MAX_CELLS,
    MAX_ROWS,
    OPTION_NAMES,
    ExplanationRequest,
    ExplanationResponse,
)

router = create_authenticated_router("explanations")

_FHIR_SCHEMA = {
    "type": "object",
    "description": "A FHIR R4 RiskAssessment, or a Bundle of them for several rows.",
    "required": ["resourceType"],
    "properties": {"resourceType": {"enum": ["RiskAssessment", "Bundle"]}},
}


@router.post(
    "",
    response_model=ExplanationResponse,
    responses={
        200: {"content": {fhir.MEDIA_TYPE: {"schema": _FHIR_SCHEMA}}},
        **describe_error_responses(400, 404, 409, 413),
    },
    openapi_extra=require_scope("read"),
)
async def explain_rows(
    tenant: CurrentTenant, sandbox: SandboxDependency, request: Request, body: ExplanationRequest
) -> ExplanationResponse | Response:
    """Predict and explain a few rows synchronously. Nothing is stored.

    With `Accept: application/fhir+json` and `subjects`, the response is a FHIR R4 RiskAssessment.
    """
    is_fhir_requested = _is_fhir_preferred(request.headers.get("accept", ""))
    if is_fhir_requested and body.subjects is None:
        raise OptionError(
            'A FHIR response requires one patient reference for each row: "subjects": ["Patient/123"].'
        )
    _check_request_size(body)
    input_ids = body.model_dump(include={"model", "background"}, exclude_none=True)
    options = body.model_dump(include=set(OPTION_NAMES))
    # Resolve the ids on every request, so a cached explainer never serves deleted or other tenants' inputs.
    job_spec = await to_thread.run_sync(tenant.build_job_spec, "shapley", input_ids, options)
    explanation_fields = await sandbox.explain_rows(
        tenant.name,
        job_spec=job_spec.model_dump(),
        rows=body.rows,
        missing_codes=body.missing_codes,
        allow_extrapolation=body.allow_extrapolation,
    )
    response = ExplanationResponse(
        model=body.model,
        background=body.background,
        method=body.method,
        output=options["output"],
        **explanation_fields,
    )
    if is_fhir_requested and body.subjects:
        resource = fhir.to_fhir(
            response, body.subjects, body.outcome, has_output_index=options["output_index"] is not None
        )
        return JSONResponse(resource, media_type=fhir.MEDIA_TYPE)
    return response


def _is_fhir_preferred(accept: str) -> bool:
    """Return whether `accept` ranks FHIR above application/json, by q value and then by position."""
    quality_values = {}
    for media_range in accept.lower().split(","):
        if (media_type := media_range.partition(";")[0].strip()) in (fhir.MEDIA_TYPE, "application/json"):
            quality_values[media_type] = (
                float(quality_match[1])
                if (quality_match := re.search(r";\s*q=(\d\.?\d*)", media_range))
                else 1
            )
    return (
        bool(quality_values.get(fhir.MEDIA_TYPE))
        and max(quality_values, key=quality_values.__getitem__) == fhir.MEDIA_TYPE
    )


def _check_request_size(body: ExplanationRequest) -> None:
    column_count = len(set().union(*body.rows))
    if len(body.rows) > MAX_ROWS or len(body.rows) * column_count > MAX_CELLS:
        raise LimitError(
            f"rows is limited to {MAX_ROWS} rows and {MAX_CELLS:,} cells, got {len(body.rows):,} "
            f"row(s) of {column_count:,} columns. Upload them as a data set, and submit a shapley job."
        )
