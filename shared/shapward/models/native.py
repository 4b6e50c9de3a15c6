"""The interface through which a reader exposes the predictions of the model's own library."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from numpy.typing import ArrayLike


class NativePrediction(NamedTuple):
    """A library's output, with shape (n_rows,) or (n_rows, n_outputs). None if it has no such output.

    For a binary classifier, shape (n_rows, 2) is also accepted, and the second column is used.
    """

    margin: ArrayLike | None = None
    response: ArrayLike | None = None


@dataclass(frozen=True, eq=False)
class NativePredictor:
    """Calls the model's own library. `shapward.models.verification` compares the parsed model with it."""

    library: str
    """The library's name, for messages."""
    predict: Callable[[pd.DataFrame], NativePrediction]
    """Receives the feature columns in the model's order, with the user's labels, dtypes and values.

    It relabels the columns as its library requires. It is first called when a table is verified, so it
    should import the library and load the file lazily. An exception means that the library rejects the rows.
    """
    tolerance: float = 1e-4
    """The permitted difference, relative to the largest absolute prediction. The default suits float32."""
