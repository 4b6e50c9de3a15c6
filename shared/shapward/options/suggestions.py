"""Spelling suggestions for unknown option names."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from shapward.errors import OptionError


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the valid name closest to `name`, or "" if none is similar."""
    matches = get_close_matches(name, list(valid_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def describe_unknown_option(name: str, valid_names: Iterable[str]) -> str:
    """Return the error message for the unknown option `name`."""
    return f"{name}: There is no such option.{format_suggestion(name, valid_names)}"


def validate_option_names(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise an `OptionError` that lists each of `names` that is not in `valid_names`."""
    if messages := [describe_unknown_option(name, valid_names) for name in names if name not in valid_names]:
        raise OptionError(" ".join(messages))
