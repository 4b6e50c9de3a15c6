"""Joins the node arrays of an XGBoost file's trees."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shapward.array_types import IntArray
from shapward.trees.ensemble import require_valid_model


def concatenate_node_field(
    trees: Sequence[Mapping[str, Any]], key: str, dtype: DTypeLike, node_counts: IntArray
) -> Any:
    """Return the field `key` of all `trees` as one array. JSON has lists, and UBJSON has arrays."""
    field_arrays = [tree[key] for tree in trees]
    require_valid_model(
        list(map(len, field_arrays)) == node_counts.tolist(), f"{key} and left_children differ in length"
    )
    if field_arrays and isinstance(field_arrays[0], np.ndarray):
        return np.concatenate(field_arrays).astype(dtype)
    native_dtype = np.dtype(dtype).newbyteorder("=")
    return np.fromiter(chain.from_iterable(field_arrays), native_dtype, node_counts.sum()).astype(
        dtype, copy=False
    )
