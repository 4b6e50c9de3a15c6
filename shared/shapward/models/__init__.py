"""Model readers, and the representation of a model that the methods use."""

from shapward.models.loading import export_model, load_model

__all__ = ["export_model", "load_model"]
