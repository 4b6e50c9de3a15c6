"""Options of `interaction_graph`."""

from shapward.methods.value_inputs.options import FeatureOrder
from shapward.options.base import IdColumn, OutputIndex
from shapward.statistics.interaction_graph.options import GraphThresholds


class InteractionGraphOptions(GraphThresholds):
    features: FeatureOrder = None
    output_index: OutputIndex = None
    id_column: IdColumn = None
