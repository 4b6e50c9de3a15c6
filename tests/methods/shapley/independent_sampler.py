"""A minimal conditional sampler, with no surrogate and no dependence model."""

from shapward.games.samplers.base import assign_streams, copy_rows
from shapward.games.samplers.factory import SamplerFactory
from shapward.games.samplers.marginal import DonorTable
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE


class IndependentSampler:
    def __init__(self, background, categorical_mask):
        self._donor_table = DonorTable(background, categorical_mask)

    def draw_rows(self, rows, requests, rng):
        transforms, table = self._donor_table.transforms, self._donor_table.coordinates
        for request in requests:
            set_count, set_of_lane = assign_streams(len(rows), request.repeat_count)
            row_indices = rng.integers(len(table), size=(set_count, DRAWS_PER_LANE))
            yield copy_rows(request.known_mask, transforms, table, row_indices, len(rows), set_of_lane)


class IndependentFactory(SamplerFactory):
    def create_sampler(self, prediction_function):
        return IndependentSampler(self.background, self.categorical_mask)
