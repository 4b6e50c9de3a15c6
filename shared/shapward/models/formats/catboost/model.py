"""CatBoost models, whose categorical splits are evaluated for the categories of the bound tables."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError, OptionError, TableError, format_names
from shapward.models.base import Model, TreeModel
from shapward.models.callable_model import FunctionModel
from shapward.models.formats.catboost.categories import FeatureCategories, collect_categories
from shapward.models.formats.catboost.hashing import hash_categories
from shapward.models.formats.catboost.splits import CatBoostSplits
from shapward.models.native import NativePrediction, NativePredictor
from shapward.models.schema.column_matching import locate_features
from shapward.models.schema.encoding import compute_category_codes, to_numeric
from shapward.models.split_tree_model import SplitTreeModel


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CatBoostModel(SplitTreeModel):
    splits: CatBoostSplits
    get_native_model: Callable[[], Any]
    native_columns: tuple[int, ...] | None
    """The column of each class in CatBoost's output, which may include classes absent from training."""
    feature_categories: Mapping[int, FeatureCategories] = field(default_factory=dict)

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> Model:
        model = super().bind_tables(*tables, ignored_columns=ignored_columns)
        assert isinstance(model, CatBoostModel)
        if not tables:
            return model
        has_feature_names = model.input_schema.has_feature_names
        column_indices = [
            locate_features(model.features, table, has_feature_names=has_feature_names) for table in tables
        ]
        feature_categories = {
            j: collect_categories(
                [table.iloc[:, indices[j]] for table, indices in zip(tables, column_indices, strict=True)],
                model.categories.get(model.features[j], ()),
                self.splits,
                j,
            )
            for j in self.splits.categorical_features
        }
        categories = {model.features[j]: entry.values for j, entry in feature_categories.items()}
        if numeric_features := model.categories.keys() - categories.keys():
            raise OptionError(
                f"categories lists {format_names(sorted(numeric_features))}, which the CatBoost model "
                "reads as numbers. Remove those keys, and pass the numbers used in training."
            )
        if feature_categories == model.feature_categories and model.native_predictor:
            return model
        notes = [note for entry in feature_categories.values() for note in entry.notes]
        model = replace(
            model,
            categories=categories,
            feature_categories=feature_categories,
            notes=tuple(dict.fromkeys([*model.notes, *notes])),
            **self._build_tree_fields(feature_categories) if feature_categories else {},
        )
        return replace(model, native_predictor=NativePredictor("CatBoost", model._predict_natively, 1e-6))

    def encode_features(self, table: pd.DataFrame) -> FloatArray:
        self._require_categories()
        rows = super().encode_features(table)
        for j, entry in self.feature_categories.items():
            if (missing_mask := np.isnan(rows[:, j])).any():
                if entry.missing_code is None:
                    raise TableError(
                        f"Column {self.features[j]!r} has a missing value in row "
                        f"{missing_mask.argmax() + 1}, but CatBoost accepts none in a categorical feature. "
                        "Fill it with the category that replaced missing values in training."
                    )
                rows[missing_mask, j] = entry.missing_code
        return rows

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        self._require_categories()
        return super().predict_margin(rows)

    def to_function_model(self) -> FunctionModel:
        """Return a model that calls CatBoost on a table or array of the features, in their order."""

        def predict_margin(table: Any) -> Any:
            table = pd.DataFrame(table).set_axis(self.features, axis="columns")
            native_predictor = self.bind_tables(table).native_predictor
            assert native_predictor is not None
            return native_predictor.predict(table).margin

        field_names = ("features", "objective", "task", "link", "n_outputs", "classes")
        return _CalledCatBoostModel(
            parsed_model=self,
            function=predict_margin,
            input_columns=self.features,
            input_schema=replace(self.input_schema, text_features=self.splits.categorical_features),
            **{name: getattr(self, name) for name in field_names},
        )

    def _require_categories(self) -> None:
        if self.splits.categorical_features and not self.feature_categories:
            raise ModelError(
                "A CatBoost model with cat_features takes its categories from a table. Call bind_tables "
                "first, or explain the enclosing model as a function."
            )

    def _build_tree_fields(self, feature_categories: Mapping[int, FeatureCategories]) -> dict[str, Any]:
        hashes = {j: hash_categories(entry.texts) for j, entry in feature_categories.items()}
        trees = self.splits.build_trees(self.split_trees.ensembles, hashes)
        return {"split_trees": trees} | (
            {} if trees.combinations else {"ensembles": trees.substitute_splits()}
        )

    def _predict_natively(self, table: pd.DataFrame) -> NativePrediction:
        """Call CatBoost on `table`, with categories as text because it rejects floats and missing values."""
        import catboost

        columns: dict[int, Any] = {}
        for j, (_, column) in enumerate(table.items()):
            if entry := self.feature_categories.get(j):
                missing_text = None if entry.missing_code is None else entry.texts[entry.missing_code]
                texts = np.array([*entry.texts, None, missing_text], object)
                columns[j] = texts[compute_category_codes(column, entry.values, None)]
            else:
                columns[j] = to_numeric(column)
        native_model = self.get_native_model()
        pool = catboost.Pool(
            pd.DataFrame(columns),
            cat_features=list(self.feature_categories),
            feature_names=[name or str(j) for j, name in enumerate(native_model.feature_names_)],
            thread_count=1,
        )
        margin = native_model.predict(pool, prediction_type="RawFormulaVal", thread_count=1)
        if self.native_columns and margin.shape[1] > self.n_outputs:
            margin = margin[:, self.native_columns]
        return NativePrediction(margin=margin)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CatBoostTreeModel(CatBoostModel, TreeModel):
    """A model without feature combinations, which is an ordinary tree model for every method."""

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        self._require_categories()
        return TreeModel.predict_margin(self, rows)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _CalledCatBoostModel(FunctionModel):
    parsed_model: CatBoostModel

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> Model:
        """Collect categories by CatBoost's rules, under which text such as "" and "nan" is not missing."""
        ignored_columns = tuple(ignored_columns)
        bound_model = replace(
            self.parsed_model,
            features=self.features,
            categories=self.categories,
            input_schema=self.input_schema,
        ).bind_tables(*tables, ignored_columns=ignored_columns)
        model = replace(
            self,
            features=bound_model.features,
            categories=bound_model.categories,
            notes=tuple(dict.fromkeys((*self.notes, *bound_model.notes))),
        )
        return FunctionModel.bind_tables(model, *tables, ignored_columns=ignored_columns)
