"""Centring, projections and orthonormal bases of tall matrices.

Matrices are stored in column-major order, which makes centring and concatenation faster.
"""

import numpy as np
from numpy.typing import NDArray

from shapward.array_types import FloatArray


def has_variation(values: FloatArray) -> bool:
    """Return whether the range of `values` exceeds float32 rounding error."""
    return len(values) > 1 and bool(np.ptp(values) > 1e-6 * np.abs(values).max())


def normalize_vector(values: FloatArray) -> FloatArray:
    """Return `values` centred and scaled to unit norm, or zeros if `values` is constant."""
    centred_values = values - values.mean()
    return centred_values / np.linalg.norm(centred_values) if np.ptp(values) > 0 else np.zeros(len(values))


def compute_residuals(values: FloatArray, basis: FloatArray) -> FloatArray:
    """Return the residuals of `values` after regression on an intercept and a centred orthonormal `basis`."""
    return values - values.mean(axis=0) - _combine_columns(basis, basis.T @ values)


def orthonormalize_columns(columns: FloatArray, tolerance: float = 1e-6) -> FloatArray:
    """Return an orthonormal basis of the centred `columns`, omitting singular values below `tolerance`."""
    return compute_principal_axes(columns - columns.mean(axis=0), tolerance)[0]


def compute_principal_axes(columns: FloatArray, tolerance: float = 1e-6) -> tuple[FloatArray, FloatArray]:
    """Return the left singular vectors and singular values of `columns`, in descending order.

    Uses the Gram matrix, because an SVD of each tall basis is slower (benchmark `statistics-svd`).
    """
    eigenvectors, singular_values = _decompose_gram_matrix(columns.T @ columns, tolerance)
    return _combine_columns(columns, eigenvectors / singular_values), singular_values


def compute_residual_basis(columns: FloatArray, direction: FloatArray, tolerance: float) -> FloatArray:
    """Return an orthonormal basis (n_axes, n_rows) of centred `columns`, orthogonal to unit `direction`."""
    stacked_vectors = np.vstack([columns.T, direction])
    gram_matrix = stacked_vectors @ stacked_vectors.T
    projections = gram_matrix[-1, :-1]
    eigenvectors, singular_values = _decompose_gram_matrix(
        gram_matrix[:-1, :-1] - np.outer(projections, projections), tolerance
    )
    return (
        np.vstack([eigenvectors / singular_values, -projections @ eigenvectors / singular_values]).T
        @ stacked_vectors
    )


def compute_gram_matrix(row_vectors: NDArray[np.float32]) -> FloatArray:
    """Return the Gram matrix of `row_vectors`, summing blocks in float64 (error about 1e-7 at unit norm)."""
    blocks = (row_vectors[:, start : start + 2048] for start in range(0, row_vectors.shape[1], 2048))
    return sum((block @ block.T for block in blocks), np.zeros((len(row_vectors), len(row_vectors))))


def _decompose_gram_matrix(gram_matrix: FloatArray, tolerance: float) -> tuple[FloatArray, FloatArray]:
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix)
    retained_indices = np.flatnonzero(eigenvalues > max(tolerance**2, 1e-11 * eigenvalues.max(initial=0)))[
        ::-1
    ]
    return eigenvectors[:, retained_indices], np.sqrt(eigenvalues[retained_indices])


def _combine_columns(columns: FloatArray, weights: FloatArray) -> FloatArray:
    """Return `columns @ weights` in column-major order."""
    return (weights.T @ columns.T).T
