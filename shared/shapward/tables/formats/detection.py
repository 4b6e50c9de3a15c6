"""File format detection by content signature. Format-specific libraries are imported lazily."""

import bz2
import errno
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shapward.errors import TableError, format_names
from shapward.tables import limits
from shapward.tables.column_buffer import SpillBuffer
from shapward.tables.file_options import FileOptions
from shapward.tables.formats.delimited import read_delimited
from shapward.tables.formats.excel import read_workbook
from shapward.tables.formats.json import read_records
from shapward.tables.formats.npy import read_npy
from shapward.tables.formats.parquet import read_parquet
from shapward.tables.formats.readstat import read_statistical_file
from shapward.tables.formats.text_file import Decompressor, TextFile
from shapward.tables.table import RawTable, Table

_READER_BY_SIGNATURE: dict[bytes, Callable[[Path, SpillBuffer, FileOptions], Table | RawTable]] = {
    rb"PAR1[\x00-\x1f]": lambda path, spill_buffer, _: read_parquet(path, spill_buffer),
    rb"\x93NUMPY": lambda path, spill_buffer, _: read_npy(path, spill_buffer),
    rb"\xd0\xcf\x11\xe0": read_workbook,
    rb"\$FL[23]": partial(read_statistical_file, "sav"),
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": partial(read_statistical_file, "dta"),
    rb"HEADER RECORD\*{7}LIB": partial(read_statistical_file, "xport"),
    rb"\x00{12}\xc2\xea\x81\x60": partial(read_statistical_file, "sas7bdat"),
}
_DECOMPRESSOR_BY_SIGNATURE: dict[bytes, Decompressor] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
}
_PICKLE_MESSAGE = (
    "Pickle files are not supported, because loading a pickle can execute arbitrary code. "
    'Save the table with table.to_parquet("table.parquet").'
)
_ERROR_BY_SIGNATURE = {
    rb"\x80[\x02-\x05]|c[\w.]+\n\w+\np0\n|\([dl]p0\n|"
    rb"\x78[\x01\x5e\x9c\xda].{0,20}[\x80-\xff].*\x00": _PICKLE_MESSAGE,
    rb"RD[XA]\d\n|X\n\x00\x00": "R data files are not supported. Export the table with write.csv.",
    rb"ARROW1\x00": "Feather files are not supported. Save the table as Parquet or CSV.",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a": "The file is a PDF, PNG, JPEG or GIF file, not a table.",
    rb"\{[Lil][\x00-\x20]": "The file is binary JSON (probably a model), not a table.",
    rb"tree\r?\nversion=": "The file is a LightGBM model, not a table.",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|table))": "HTML and XML are not supported. Export as CSV.",
    rb"version https://git-lfs": "The file is a Git LFS pointer, not a table. Run `git lfs pull`.",
}
_SUPPORTED_FORMATS_MESSAGE = (
    "Supported formats: CSV, TSV, xlsx, Parquet, JSON records, SPSS, Stata, SAS and npy."
)
_SIGNATURE_BYTES = 512
_CORRUPT_FILE_ERRORS = (
    *(OSError, EOFError, UnicodeError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException),
)


def read_file(path: Path, spill_buffer: SpillBuffer, options: FileOptions) -> Table | RawTable:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            leading_bytes = file.read(_SIGNATURE_BYTES)
    except OSError as error:
        raise TableError(f"The file cannot be opened: {error.strerror}.") from None
    limits.check_limit(file_size, limits.MAX_FILE_BYTES, "bytes")
    try:
        if reader := _match_signature(_READER_BY_SIGNATURE, leading_bytes):
            return reader(path, spill_buffer, options)
        if leading_bytes.startswith(b"PK\x03\x04"):
            return _read_archive(path, file_size, spill_buffer, options)
        return _read_text(
            path,
            _match_signature(_DECOMPRESSOR_BY_SIGNATURE, leading_bytes) or nullcontext,
            spill_buffer,
            options,
        )
    except _CORRUPT_FILE_ERRORS as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TableError(f"The file is corrupt or truncated ({str(error)[:200]}). Export it again.") from None


def _match_signature(values_by_signature: dict[bytes, Any], leading_bytes: bytes) -> Any:
    return next(
        (
            value
            for signature, value in values_by_signature.items()
            if re.match(signature, leading_bytes, re.DOTALL)
        ),
        None,
    )


def _read_archive(
    path: Path, file_size: int, spill_buffer: SpillBuffer, options: FileOptions
) -> Table | RawTable:
    with zipfile.ZipFile(path) as archive:
        member_names = [
            name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)
        ]
        if any(name.endswith("workbook.bin") or name == "content.xml" for name in member_names):
            raise TableError("xlsb and ods workbooks are not supported. Save the workbook as xlsx or CSV.")
        if "_rels/.rels" in member_names or "xl/workbook.xml" in member_names:
            return read_workbook(path, spill_buffer, options)
        if len(member_names) != 1:
            raise TableError(
                f"A zip archive must contain exactly one file, got {len(member_names)}: "
                f"{format_names(member_names, 3)}. {_SUPPORTED_FORMATS_MESSAGE}"
            )
        limits.check_compression_ratio(archive.getinfo(member_names[0]).file_size, file_size)
        try:
            archive.open(member_names[0]).close()
        except RuntimeError:
            raise TableError(
                f"Archive member {member_names[0]!r} is encrypted or uses unsupported compression. Extract "
                "it first."
            ) from None
        return _read_text(
            path,
            lambda compressed_file: zipfile.ZipFile(compressed_file).open(member_names[0]),
            spill_buffer,
            options,
        )


def _read_text(
    path: Path, decompressor: Decompressor, spill_buffer: SpillBuffer, options: FileOptions
) -> RawTable:
    with path.open("rb") as compressed_file, decompressor(compressed_file) as file:
        leading_bytes = file.read(_SIGNATURE_BYTES)
    if error_message := _match_signature(_ERROR_BY_SIGNATURE, leading_bytes):
        raise TableError(error_message)
    if _match_signature(
        _READER_BY_SIGNATURE | _DECOMPRESSOR_BY_SIGNATURE, leading_bytes
    ) or leading_bytes.startswith(b"PK\x03\x04"):
        raise TableError("A compressed file must contain CSV, TSV or JSON. Decompress other formats first.")
    text_file = TextFile.scan_file(path, decompressor, options.encoding)
    try:
        raw_table = _parse_text(text_file, spill_buffer, options)
    except UnicodeError:
        raise TableError(
            f"The file is not valid {text_file.encoding} throughout. Set encoding, for example to 'cp1252', "
            "or save it as UTF-8."
        ) from None
    if not (options.encoding or text_file.encoding.startswith("utf")):
        raw_table.notes.append(
            f"The text was read as {text_file.encoding}. If letters look wrong, set encoding."
        )
    return raw_table


def _parse_text(text_file: TextFile, spill_buffer: SpillBuffer, options: FileOptions) -> RawTable:
    with text_file.open_text() as file:
        text_prefix = file.read(_SIGNATURE_BYTES)
    if re.match(r"\s*(```|//).*\s*[\[{]", text_prefix):
        raise TableError("The JSON starts with a comment or a code fence. Remove that line.")
    if re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text_prefix):
        return read_records(text_file, spill_buffer)
    return read_delimited(text_file, spill_buffer, options)
