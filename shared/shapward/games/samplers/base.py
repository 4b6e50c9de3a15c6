"""The sampler protocol, and the data structures that samplers pass to evaluators."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numba
import numpy as np
from scipy.special import ndtr

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.samplers.coordinate_transforms import (
    INTERPOLATED_QUANTILE,
    LINEAR,
    RANK_LOOKUP,
    FeatureTransforms,
)
from shapward.trees.jit import jit_inline

MAX_STREAMS = 8
"""Number of independent random streams. Rows share streams because random number generation is expensive."""

_MAX_ABS_SCORE, _POINTS_PER_UNIT = 7, 512
_NORMAL_CDF_TABLE = ndtr(
    np.arange(-_MAX_ABS_SCORE * _POINTS_PER_UNIT, _MAX_ABS_SCORE * _POINTS_PER_UNIT + 2) / _POINTS_PER_UNIT
)
"""The standard normal CDF on a grid. Linear interpolation has an error of about 1e-7."""


class SampleRequest(NamedTuple):
    """A request to sample one coalition independently `repeat_count` times for every row."""

    known_mask: BoolArray  # (features,)
    n_players: int  # known players that are informative about other features
    repeat_count: int
    member_index: int = 0  # for a sampler that is an ensemble


@dataclass(frozen=True, eq=False)
class DrawBatch:
    """Draws of the unknown features for each *lane*. Lane i is a repeat of row `i % n_rows`.

    Its coordinates for unknown feature u are `centres[i % n_rows, u] + draw_pool[set_of_lane[i], u, :]`, so
    lanes can share noise without copying it.
    """

    known_mask: BoolArray  # (features,)
    transforms: FeatureTransforms  # one for each feature
    centres: FloatArray  # float32 (rows, unknown)
    draw_pool: FloatArray  # float32 (sets, unknown, draws)
    set_of_lane: IntArray  # int64 (lanes,)
    control_variate: FloatArray | float = 0.0
    """The estimated sampling error of each lane's mean, (n_lanes, n_outputs). Its expectation is zero."""

    def materialize_rows(
        self, rows: FloatArray, lane_range: range, output_buffer: FloatArray | None = None
    ) -> FloatArray:
        """Return `rows` with the unknown features drawn for `lane_range`: (n_lanes * n_draws, n_features)."""
        output_buffer = (
            np.empty((len(lane_range) * self.draw_pool.shape[2], rows.shape[1]))
            if output_buffer is None
            else output_buffer
        )
        draw_arrays, rows = (
            (self.known_mask, self.centres, self.draw_pool, self.set_of_lane),
            np.require(rows, float, ["C", "W"]),
        )
        _write_rows(
            *self.transforms.parameter_arrays,
            *draw_arrays,
            _NORMAL_CDF_TABLE,
            rows,
            lane_range.start,
            output_buffer,
        )
        return output_buffer


class Sampler(Protocol):
    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]: ...


def assign_streams(n_rows: int, repeat_count: int) -> tuple[int, IntArray]:
    """Return the number of random number sets for `n_rows * repeat_count` lanes, and each lane's set."""
    stream_count = min(n_rows, MAX_STREAMS)
    return repeat_count * stream_count, (
        stream_count * np.arange(repeat_count)[:, None] + np.arange(n_rows) % stream_count
    ).ravel()


def copy_rows(
    known_mask: BoolArray,
    transforms: FeatureTransforms,
    table: FloatArray,
    donor_indices: IntArray,
    n_rows: int,
    set_of_lane: IntArray,
    control_variate: FloatArray | float = 0.0,
) -> DrawBatch:
    """Return draws that copy the unknown features from rows `donor_indices` (n_sets, n_draws) of `table`."""
    draw_pool = np.empty(
        (len(donor_indices), np.count_nonzero(~known_mask), donor_indices.shape[1]), np.float32
    )
    _copy_donor_values(
        table, np.flatnonzero(~known_mask), donor_indices.astype(np.uint32, copy=False), draw_pool
    )
    return DrawBatch(
        known_mask,
        transforms,
        np.zeros((n_rows, draw_pool.shape[1]), np.float32),
        draw_pool,
        set_of_lane,
        control_variate,
    )


@numba.njit(nogil=True, cache=True)
def _copy_donor_values(
    table: FloatArray, column_indices: IntArray, donor_indices: IntArray, draw_pool: FloatArray
) -> None:
    for i in range(len(donor_indices)):
        for j in range(donor_indices.shape[1]):
            row = table[donor_indices[i, j]]
            for unknown_index in range(len(column_indices)):
                draw_pool[i, unknown_index, j] = row[np.uint64(column_indices[unknown_index])]


@numba.njit(nogil=True, cache=True)
def _write_rows(
    transform_types: IntArray,
    offsets: FloatArray,
    scales: FloatArray,
    value_offsets: IntArray,
    sorted_values: FloatArray,
    known_mask: BoolArray,
    centres: FloatArray,
    draw_pool: FloatArray,
    set_of_lane: IntArray,
    cdf_table: FloatArray,
    rows: FloatArray,
    first_lane: int,
    output_buffer: FloatArray,
) -> None:
    draw_count = draw_pool.shape[2]
    for i in range(len(output_buffer) // draw_count):
        row_index, set_index, unknown_index, lane_rows = (
            (first_lane + i) % len(rows),
            set_of_lane[first_lane + i],
            -1,
            output_buffer[i * draw_count :],
        )
        for j in range(len(known_mask)):
            if known_mask[j]:
                value = rows[row_index, j]
                for draw_index in range(draw_count):
                    lane_rows[draw_index, j] = value
                continue
            unknown_index += 1
            transform_type, offset, scale, centre = (
                transform_types[j],
                offsets[j],
                scales[j],
                centres[row_index, unknown_index],
            )
            value_offset, last_index, draws = (
                value_offsets[j],
                value_offsets[j + 1] - value_offsets[j] - 1,
                draw_pool[set_index, unknown_index],
            )
            for draw_index in range(draw_count):
                coordinate = offset + scale * (centre + draws[draw_index])
                if transform_type == LINEAR or np.isnan(coordinate):
                    lane_rows[draw_index, j] = coordinate
                elif transform_type == RANK_LOOKUP:
                    lane_rows[draw_index, j] = sorted_values[np.uint64(value_offset + int(coordinate))]
                else:
                    coordinate = last_index * _interpolate_table(
                        cdf_table,
                        0,
                        len(cdf_table) - 1,
                        (min(max(coordinate, -_MAX_ABS_SCORE), _MAX_ABS_SCORE) + _MAX_ABS_SCORE)
                        * _POINTS_PER_UNIT,
                    )
                    lane_rows[draw_index, j] = (
                        _interpolate_table(sorted_values, value_offset, last_index, coordinate)
                        if transform_type == INTERPOLATED_QUANTILE
                        else sorted_values[value_offset + round(coordinate)]
                    )


@jit_inline
def _interpolate_table(table: FloatArray, start_offset: int, last_index: int, position: float) -> float:
    lower_index = min(int(position), last_index - 1)
    lower_value, upper_value = (
        table[np.uint64(start_offset + lower_index)],
        table[np.uint64(start_offset + lower_index + 1)],
    )
    return lower_value + (position - lower_index) * (upper_value - lower_value)
