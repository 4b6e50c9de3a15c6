"""Collects a CatBoost feature's categories from tables, because the model stores only their hashes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.errors import TableError, format_names
from shapward.models.formats.catboost.hashing import hash_categories
from shapward.models.formats.catboost.splits import CatBoostSplits
from shapward.models.schema.encoding import UNKNOWN_CODE, compute_category_codes, get_value_labels
from shapward.tables.number_formats import MISSING_TOKENS


class FeatureCategories(NamedTuple):
    values: tuple[Any, ...]
    texts: tuple[str, ...]
    """The text that CatBoost hashes for each of `values`."""
    missing_code: int | None
    """The code of the training category that a table reader parses as missing, such as "NA"."""
    notes: tuple[str, ...]


def collect_categories(
    columns: Sequence[pd.Series], known_categories: tuple[Any, ...], splits: CatBoostSplits, feature: int
) -> FeatureCategories:
    """Return `known_categories`, then the other values of `columns`, sorted to be row-order independent."""

    def select_stored(texts: Sequence[str]) -> list[str]:
        is_stored = splits.find_stored_hashes(feature, hash_categories(texts))
        return [text for text, is_selected in zip(texts, is_stored, strict=True) if is_selected]

    # Text is hashed as it is. Only other values are matched to it, such as 7 to "007" or a code to its label.
    unique_values = [column.dropna().drop_duplicates() for column in columns]
    texts = {value for values in unique_values for value in values if isinstance(value, str)}
    for column, values in zip(columns, unique_values, strict=True):
        labels = list(get_value_labels(column).values())
        if select_stored(labels) and not select_stored([_list_spellings(value)[0] for value in values]):
            texts.update(labels)
    has_missing_values = any(column.isna().any() for column in columns)
    missing_texts = select_stored(sorted({"", "nan", *MISSING_TOKENS})) if has_missing_values else []
    missing_texts = [text for text in missing_texts if text not in texts] or missing_texts
    categories = (*known_categories, *sorted({*texts, *missing_texts}.difference(known_categories)))
    other_values = {
        value
        for values in unique_values
        for value in values[compute_category_codes(values, categories, None) == UNKNOWN_CODE].tolist()
    }
    categories += tuple(sorted(other_values, key=str))

    spellings = [_list_spellings(category) for category in categories]
    stored_texts = set(select_stored([text for candidates in spellings for text in candidates]))
    category_texts = tuple(
        next((text for text in candidates if text in stored_texts), candidates[0]) for candidates in spellings
    )
    name, notes = str(columns[0].name), []
    unseen_texts = [text for text in category_texts if text not in stored_texts]
    if unseen_texts and splits.get_ctr_tables(feature):
        if len(other_values) > 1 and not stored_texts and not known_categories:
            raise TableError(
                f"The model was trained on none of the values of column {name!r} "
                f"({format_names(unseen_texts)}). If they were text in training, such as '007', or are all "
                "new, load the model with categories={column: [categories as spelled in training]}."
            )
        notes.append(
            f"Column {name!r} has {len(unseen_texts)} value(s) that the model was not trained on. They get "
            "CatBoost's prior, as in its own predictions."
        )
    missing_code = categories.index(missing_texts[0]) if len(missing_texts) == 1 else None
    if missing_code is not None:
        notes.append(f"Missing values of {name!r} are read as the model's category {missing_texts[0]!r}.")
    return FeatureCategories(categories, category_texts, missing_code, tuple(notes))


def _list_spellings(value: Any) -> list[str]:
    """Return the possible string forms of `value` in training, starting with CatBoost's conversion.

    CatBoost rejects floats, but a table reader returns them for "3" in a column with missing values.
    """
    if isinstance(value, bool | np.bool_):
        return [str(int(value)), str(value), str(value).lower(), str(value).upper()]
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return [str(int(value)), str(value)]
    return [str(value)]
