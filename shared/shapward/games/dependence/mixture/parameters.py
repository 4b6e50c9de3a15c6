"""The parameters of one mixture, and their storage as the arrays of a shard output."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shapward.array_types import FloatArray


class Mixture(NamedTuple):
    """The distribution `scores = offsets + loadings @ factors + residuals`, with states from tables.

    Given its component, a row's factors are Gaussian and its states are independent. The residuals are
    Gaussian and do not depend on the component. The component is the last axis, so kernels vectorize over it.
    """

    weights: FloatArray  # (components,)
    means: FloatArray  # (factors, components)
    precisions: FloatArray  # (factors, factors, components)
    state_probabilities: FloatArray  # (states, components)
    state_shifts: FloatArray  # (states, factors): added to the mean of a row that has the state
    offsets: FloatArray  # (scores,)
    loadings: FloatArray  # (scores, factors)
    residual_covariance: FloatArray  # (scores, scores)


def pack_mixtures(mixtures: Sequence[Mixture]) -> dict[str, FloatArray]:
    return {
        f"{name}_{i}": array
        for i, mixture in enumerate(mixtures)
        for name, array in mixture._asdict().items()
    }


def unpack_mixtures(arrays: Mapping[str, FloatArray]) -> list[Mixture]:
    mixture_count = sum(name.startswith("weights_") for name in arrays)
    return [Mixture(*(arrays[f"{name}_{i}"] for name in Mixture._fields)) for i in range(mixture_count)]
