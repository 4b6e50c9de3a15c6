"""The base class of all option models, and the field types that several methods share."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shapward.errors import OptionError
from shapward.options.suggestions import describe_unknown_option

Seed = Annotated[int, Field(ge=0, lt=2**63, description="The random seed. Equal seeds give equal results.")]


def _normalize_groups(groups: Any) -> Any:
    """Convert NumPy integers, pandas indexes, column indexes and single names in `groups` to built-ins."""
    if isinstance(groups, Mapping):
        return {
            str(name): [str(column) for column in columns] if _is_collection(columns) else [str(columns)]
            for name, columns in groups.items()
        }
    return int(groups) if isinstance(groups, Integral) and not isinstance(groups, bool) else groups


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


Groups = Annotated[
    dict[str, list[str]] | Literal["brain-16", "brain-12"] | Annotated[int, Field(ge=1, strict=True)] | None,
    BeforeValidator(_normalize_groups),
    Field(
        description="Features that form one player: {name: [columns]}, brain-16, brain-12, or a number of "
        "correlation clusters. A feature in no group is a separate player."
    ),
]

OutputScale = Annotated[
    Literal["margin", "response"],
    Field(description="The scale to explain: the raw margin, or the response (a probability, a count)."),
]

OutputIndex = Annotated[
    int | None, Field(ge=0, description="Explain only this class of a model with several outputs.")
]

IdColumn = Annotated[
    str | None, Field(description="The column of row ids, if it is not detected automatically.")
]

SubjectColumn = Annotated[
    str | None,
    Field(
        description="The column whose rows with one value are one subject, or none if every row is a "
        "different subject. Default: the id columns."
    ),
]

Tolerance = Annotated[
    float,
    Field(
        gt=0, le=1, description="Sampling stops when RMS standard error / RMS value is at most this ratio."
    ),
]

SubgroupColumn = Annotated[
    str | None, Field(description="A column, such as sex or site, for additional subgroup rankings.")
]

PositiveCategories = Annotated[
    list[bool | int | float | str] | bool | int | float | str | None,
    Field(description="The outcome categories that form the positive class."),
]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate `keywords`. Raise an `OptionError` that names each invalid option."""
        try:
            return cls.model_validate(keywords)
        except ValidationError as error:
            messages = (
                describe_unknown_option(str(field_error["loc"][0]), cls.model_fields)
                if field_error["type"] == "extra_forbidden"
                else f"{'.'.join(map(str, field_error['loc'][:1])) or 'options'}: {field_error['msg']}"
                for field_error in error.errors()
            )
            raise OptionError("; ".join(dict.fromkeys(messages))) from None
