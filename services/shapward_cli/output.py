"""Terminal output of the commands. Progress goes to standard error, results to standard output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from shapward.results.base import Result

MAX_PRINTED_ROWS = 20


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(label, total=1)
        yield lambda completed_fraction: bar.update(task, completed=completed_fraction)


def show_result(result: Result) -> None:
    summary = result.summary()
    if findings := summary.get("findings"):
        _print_sanitized("\n".join(f"[{finding['evidence']}] {finding['sentence']}" for finding in findings))
    elif isinstance(ranking := getattr(result, "ranking", None), pd.DataFrame):
        if "subgroup" in ranking and ranking["subgroup"].nunique() == 1:
            ranking = ranking.drop(columns=["subgroup", "rows"], errors="ignore")
        text = ranking.head(MAX_PRINTED_ROWS).to_string(index=False, float_format="{:.4g}".format)
        _print_sanitized(
            text
            if len(ranking) <= MAX_PRINTED_ROWS
            else f"{text}\n... and {len(ranking) - MAX_PRINTED_ROWS} more"
        )
    show_notes(summary.get("notes", ()))


def show_notes(notes: Iterable[str], input_name: str = "") -> None:
    for note in notes:
        _print_sanitized(f"Note{input_name and f' on the {input_name}'}: {note}")


def _print_sanitized(text: str) -> None:
    # Replace control characters: names come from user files and could contain terminal escape sequences.
    print("".join(character if character.isprintable() or character == "\n" else "?" for character in text))
