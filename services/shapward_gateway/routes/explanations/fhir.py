"""Converts a response of `POST /v1/explanations` to FHIR R4 resources, without extensions.

RiskAssessment has no element for contributions, so its `basis` refers to a contained Observation of them.
"""

from datetime import UTC, datetime
from itertools import groupby
from typing import Any
from uuid import uuid4

from shapward_gateway.routes.explanations.schemas import Explanation, ExplanationResponse

MEDIA_TYPE = "application/fhir+json"
CAUSALITY_DISCLAIMER = (
    "The contributions describe the model. They do not show causes, or what a treatment would change."
)

Resource = dict[str, Any]


def to_fhir(
    response: ExplanationResponse, subjects: list[str], outcome: str | None, *, has_output_index: bool
) -> Resource:
    """Return a RiskAssessment for one row, or a Bundle of them for several rows."""
    include_label = has_output_index or len(response.explanations) > len(subjects)
    timestamp = datetime.now(UTC).isoformat(timespec="seconds")
    assessments = [
        _build_risk_assessment(
            response, list(outputs), {"reference": subjects[row]}, outcome, include_label, timestamp
        )
        for row, outputs in groupby(response.explanations, lambda explanation: explanation.row)
    ]
    if len(assessments) == 1:
        return assessments[0]
    entries = [{"fullUrl": uuid4().urn, "resource": assessment} for assessment in assessments]
    return {"resourceType": "Bundle", "type": "collection", "timestamp": timestamp, "entry": entries}


def _build_risk_assessment(
    response: ExplanationResponse,
    outputs: list[Explanation],
    subject: Resource,
    outcome: str | None,
    include_label: bool,
    timestamp: str,
) -> Resource:
    outcome_names = [
        _format_outcome_name(outcome, output.label, include_label=include_label) for output in outputs
    ]
    observations = [
        _build_contributions_observation(response, output, outcome_name)
        | {"id": f"contributions-{i}", "subject": subject}
        for i, (output, outcome_name) in enumerate(zip(outputs, outcome_names, strict=True))
    ]
    background_clause = "" if response.method == "tree-path" else f", against {response.background}"
    return {
        "resourceType": "RiskAssessment",
        "contained": observations,
        "status": "final",
        "method": {
            "text": (
                f"Prediction of {response.model}, with {response.method} Shapley values{background_clause}"
            )
        },
        "subject": subject,
        "occurrenceDateTime": timestamp,
        "basis": [{"reference": f"#{observation['id']}"} for observation in observations],
        "prediction": [
            _build_prediction(output, outcome_name)
            for output, outcome_name in zip(outputs, outcome_names, strict=True)
        ],
        "note": [{"text": note} for note in (CAUSALITY_DISCLAIMER, *response.notes)],
    }


def _format_outcome_name(outcome: str | None, label: str | None, *, include_label: bool) -> str:
    if outcome and not include_label and label in (None, "1", "True"):
        return outcome
    return (outcome or "The model's outcome") + ("" if label is None else f": {label}")


def _build_prediction(output: Explanation, outcome_name: str) -> Resource:
    if output.probability is None:
        rationale = f"The model predicts {output.response:.6g}. This is not a probability."
        return {"outcome": {"text": outcome_name}, "rationale": rationale}
    # R4 defines this element as a percentage.
    percent = 100 * output.probability
    rationale = f"The model gives a probability of {percent:.4g}%."
    return {"outcome": {"text": outcome_name}, "probabilityDecimal": percent, "rationale": rationale}


def _build_contributions_observation(
    response: ExplanationResponse, output: Explanation, outcome_name: str
) -> Resource:
    def build_quantity(value: float) -> Resource:
        return {"value": value} | ({"unit": response.value_units} if response.value_units else {})

    sorted_players = sorted(output.values, key=lambda player: -abs(output.values[player]))
    components = [("Base value", output.base_value)]
    components += [(f"Contribution of {player}".strip(), output.values[player]) for player in sorted_players]
    sampling_note = (
        f"The values are sampled. Their largest standard error is {max(output.errors.values()):.2g}."
    )
    return {
        "resourceType": "Observation",
        "status": "final",
        "code": {
            "text": f"{outcome_name}: the model's {response.output}, which is the sum of the components"
        },
        "valueQuantity": build_quantity(output.margin if response.output == "margin" else output.response),
        "component": [
            {"code": {"text": text}, "valueQuantity": build_quantity(value)} for text, value in components
        ],
    } | ({"note": [{"text": sampling_note}]} if any(output.errors.values()) else {})
