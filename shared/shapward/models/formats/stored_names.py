"""Reads the input names that an object of any library stores."""

import re
from typing import Any

import numpy as np
import pandas as pd

_NAME_ATTRIBUTES = ("feature_names_in_", "feature_names_", "feature_name_", "feature_names", "feature_name")
_PLACEHOLDER_PATTERN = r"(?:[fxX]|Column_|feature_)?(\d+)"


def get_stored_names(source: Any) -> tuple[str, ...]:
    """Return the feature names of `source`, or () if it has none or only a library's placeholders."""
    for attribute in _NAME_ATTRIBUTES:
        names = getattr(source, attribute, None)
        names = names() if callable(names) else names
        if isinstance(names, list | tuple | np.ndarray | pd.Index) and len(names):
            names = tuple(map(str, names))
            # scikit-learn sets feature_names_in_ only from a DataFrame, and checks it in predict.
            return names if attribute == "feature_names_in_" or not _are_placeholders(names) else ()
    return ()


def _are_placeholders(names: tuple[str, ...]) -> bool:
    matches = (re.fullmatch(_PLACEHOLDER_PATTERN, name) for name in names)
    return all(match and int(match[1]) == index for index, match in enumerate(matches))
