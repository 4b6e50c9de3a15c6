"""The documented size limits of a table. Readers check them before decompressing or allocating."""

from shapward.errors import LimitError

MAX_FILES = 64
MAX_ROWS = 10_000_000
MAX_COLUMNS = 65_536
MAX_CELLS = 400_000_000
MAX_FILE_BYTES = 8 * 2**30
"""The maximum size of a file, both compressed and uncompressed."""
MAX_COLUMN_BYTES = 2**30
MAX_ROW_BYTES = 8 * 2**20
MAX_COMPRESSION_RATIO = 250
"""The maximum ratio of uncompressed to compressed size, enforced above `RATIO_CHECK_THRESHOLD_BYTES`."""
RATIO_CHECK_THRESHOLD_BYTES = 256 * 2**20

# A sheet cannot be streamed, and needs about 70 bytes of memory per cell.
MAX_SHEET_CELLS = 20_000_000
MAX_WORKBOOK_BYTES = 2**30


def check_limit(
    actual_count: int,
    limit: int,
    unit: str,
    remedy: str = "Split the table, or remove unused rows or columns.",
) -> None:
    if actual_count > limit:
        raise LimitError(
            f"The table exceeds the limit of {limit:,} {unit} (counted {actual_count:,}). {remedy}"
        )


def check_shape(row_count: int, column_count: int) -> None:
    check_limit(row_count, MAX_ROWS, "rows")
    check_limit(column_count, MAX_COLUMNS, "columns")
    check_limit(row_count * column_count, MAX_CELLS, "cells")


def check_compression_ratio(uncompressed_bytes: int, compressed_bytes: int) -> None:
    check_limit(uncompressed_bytes, MAX_FILE_BYTES, "bytes")
    if uncompressed_bytes > max(RATIO_CHECK_THRESHOLD_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise LimitError(
            f"The file decompresses to at least {uncompressed_bytes:,} bytes, over the limit of "
            f"{MAX_COMPRESSION_RATIO} times its size. Decompress it first, or save it as uncompressed CSV."
        )
