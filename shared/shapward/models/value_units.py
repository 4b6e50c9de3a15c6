"""The units of a model's contributions."""

from shapward.models.base import Model


def get_value_units(model: Model, output: str) -> str | None:
    """Return the unit of `output` (margin or response), or None if it is the outcome's unit or unknown."""
    if output == "response" or model.link == "identity":
        return "probability" if model.task in ("binary", "multiclass") else None
    return {"logit": "log-odds", "log": "log scale"}.get(model.link) if model.link_scale == 1 else None
