"""Size limits for models. The limits on trees are in `shapward.trees.ensemble`."""

from shapward.errors import LimitError
from shapward.trees.ensemble import require_valid_model

MAX_FILE_BYTES = 1 << 30
MAX_FEATURES = 1_000_000
MAX_OUTPUTS = 1_000


def check_shape(n_features: int, n_outputs: int) -> None:
    require_valid_model(
        n_features > 0 and n_outputs > 0, f"n_features={n_features} and n_outputs={n_outputs} must be > 0"
    )
    if n_features > MAX_FEATURES or n_outputs > MAX_OUTPUTS:
        raise LimitError(
            f"The model exceeds the limit of {MAX_FEATURES:,} features or {MAX_OUTPUTS:,} outputs "
            f"(n_features={n_features}, n_outputs={n_outputs})."
        )


def check_file_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise LimitError(
            f"The model has {size_bytes:,} bytes, above the limit of {MAX_FILE_BYTES >> 20:,} MiB."
        )
