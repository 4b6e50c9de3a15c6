"""The Okabe-Ito palette, which is distinguishable with all common colour vision deficiencies."""

import numpy as np

from shapward.array_types import FloatArray

BLUE, RED, GREEN, PINK, SKY_BLUE, ORANGE = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"
TEXT_COLOUR, GREY, LIGHT_GREY = "#1c2530", "#8a939e", "#d5dae0"
MIDPOINT_COLOUR = "#c5b5c4"

SERIES_COLOURS = (BLUE, RED, GREEN, PINK, SKY_BLUE, ORANGE)
EVIDENCE_COLOURS = {"adjusted": BLUE, "associated": SKY_BLUE, "model": GREY}
GRAPH_COLOURS = {"red": RED, "blue": BLUE, "black": "#000000", "grey": GREY}


def adjust_lightness(colour: str, blend_fraction: float = 0.6) -> str:
    """Blend the hex `colour` with white by `blend_fraction`, or with black if that is negative."""
    blended_channels = (
        round(channel + abs(blend_fraction) * (255 * (blend_fraction > 0) - channel))
        for channel in bytes.fromhex(colour[1:])
    )
    return f"#{bytes(blended_channels).hex()}"


def to_rgb(colour: str) -> FloatArray:
    return np.array(list(bytes.fromhex(colour[1:]))) / 255


def apply_colour_map(normalized_values: FloatArray) -> FloatArray:
    """Map `normalized_values` to RGB of shape (n_rows, 3): blue at 0, red at 1, `TEXT_COLOUR` for NaN."""
    colour_stops = np.array([to_rgb(colour) for colour in (BLUE, MIDPOINT_COLOUR, RED, TEXT_COLOUR)])
    rgb = np.column_stack(
        [np.interp(normalized_values, [0, 0.5, 1], channel[:3]) for channel in colour_stops.T]
    )
    return np.where(np.isnan(normalized_values)[:, None], colour_stops[3], rgb)
