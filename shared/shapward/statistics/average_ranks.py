"""Average ranks of values with ties."""

import numpy as np

from shapward.array_types import FloatArray, IntArray


def compute_average_ranks(values: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the sorted distinct average ranks (from 1), and the index of each value's rank among them.

    Importing `scipy.stats` would delay `validity` and `interaction_graph` (benchmark `statistics-import`).
    """
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.cumsum(counts) - (counts - 1) / 2, indices
