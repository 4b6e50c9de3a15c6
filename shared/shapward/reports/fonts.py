"""Font fallback by glyph coverage, text measurement and line wrapping."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_FAMILY = "DejaVu Sans"
"""Bundled with matplotlib. It covers Latin, Greek, Cyrillic and mathematical symbols."""

ESCAPE_FOOTNOTE = (
    "Characters that no installed font has are written as their Unicode numbers, such as [U+4E2D]."
)

_MEASUREMENT_FONT_SIZE = 100


class Font(NamedTuple):
    family: str
    path: str


@cache
def get_bundled_font_paths() -> list[Path]:
    import matplotlib

    font_directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return [font_directory / "DejaVuSans.ttf", font_directory / "DejaVuSans-Bold.ttf"]


@lru_cache(20_000)
def find_font(character: str) -> Font | None:
    """Return the default font if it has a glyph for `character`, else a system font that does, else None."""
    default_font = Font(DEFAULT_FAMILY, str(get_bundled_font_paths()[0]))
    if character < " ":
        return None
    if _load_font_face(default_font.path).get_char_index(ord(character)):
        return default_font
    return next(
        (font for font in _list_system_fonts() if _load_font_face(font.path).get_char_index(ord(character))),
        None,
    )


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with each character that has no glyph escaped as `[U+XXXX]`."""
    return "".join(
        character if find_font(character) else " " if character.isspace() else f"[U+{ord(character):04X}]"
        for character in text
    )


def find_required_fonts(text: str) -> list[Font]:
    """Return the default font, followed by the fallback fonts that `text` requires."""
    return list(dict.fromkeys(font for character in " " + text if (font := find_font(character))))


def measure_text_width(text: str, font_size: float) -> float:
    """Return the width of the widest line of the printable `text`, in the unit of `font_size`."""
    return font_size * max(sum(map(_get_advance_width, line)) for line in text.split("\n"))


def wrap_text(text: str, max_width: float, font_size: float, max_lines: int = 4) -> str:
    """Escape `text` and wrap it to `max_width`, preferring to break after a space or a separator.

    Text beyond `max_lines` is replaced by an ellipsis.
    """
    remaining_text, lines = escape_unprintable(text[:1000]), list[str]()
    while remaining_text and len(lines) < max_lines:
        break_index, line_width = 0, 0.0
        while break_index < len(remaining_text) and (
            not break_index
            or line_width + font_size * _get_advance_width(remaining_text[break_index]) <= max_width
        ):
            break_index, line_width = (
                break_index + 1,
                line_width + font_size * _get_advance_width(remaining_text[break_index]),
            )
        if break_index < len(remaining_text) and remaining_text[break_index] != " ":
            if (space_index := remaining_text.rfind(" ", 0, break_index) + 1) > break_index / 3:
                break_index = space_index
            elif (
                separator_index := max(
                    remaining_text.rfind(character, 0, break_index) for character in " _-/."
                )
                + 1
            ) > break_index / 3:
                break_index = separator_index
        lines.append(remaining_text[:break_index].rstrip())
        remaining_text = remaining_text[break_index:].lstrip()
    return "\n".join(lines)[: -1 if remaining_text else None] + ("…" if remaining_text else "")


@lru_cache(20_000)
def _get_advance_width(character: str) -> float:
    from matplotlib.ft2font import LoadFlags

    face = _load_font_face((find_font(character) or find_required_fonts("")[0]).path)
    face.set_size(_MEASUREMENT_FONT_SIZE, 72)
    return (
        face.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance
        / 65536
        / _MEASUREMENT_FONT_SIZE
    )


@lru_cache(64)
def _load_font_face(path: str) -> Any:
    from matplotlib.ft2font import FT2Font

    return FT2Font(path)


@cache
def _list_system_fonts() -> list[Font]:
    """Return the regular-style system fonts, sans-serif first.

    matplotlib's bundled fonts are excluded: the non-default ones contain placeholder glyphs and TeX symbols.
    """
    from matplotlib.font_manager import fontManager

    system_fonts = [
        Font(entry.name, entry.fname)
        for entry in fontManager.ttflist
        if (entry.style, entry.weight) == ("normal", 400)
        and Path(entry.fname).parent != get_bundled_font_paths()[0].parent
        and "lastresort" not in entry.name.replace(" ", "").lower()
        and Path(entry.fname).exists()
    ]
    return sorted(set(system_fonts), key=lambda font: ("Sans" not in font.family, font))
