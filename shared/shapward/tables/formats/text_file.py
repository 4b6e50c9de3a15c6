"""Access to an optionally compressed text file, whose size limits are checked before parsing."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from shapward.errors import TableError
from shapward.tables import limits

_BLOCK_BYTES = 2**20
_MAX_DETECTION_BYTES = 64 * 2**20
_CANDIDATE_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp932", "cp949", "gb18030"),
]
_MIN_CONFIDENCE_MARGIN = 0.015
"""With a smaller lead over its second result, chardet confuses the Cyrillic and CJK code pages."""
_NON_WESTERN_TEXT_PATTERN = re.compile(
    # A word of several non-ASCII characters only, or a symbol between two letters.
    rb"[\x80-\x9f\xa1-\xff](?:(?<![A-Za-z\x80-\xff].)[\x80-\x9f\xa1-\xff]+(?![A-Za-z\x80-\xff])|"
    rb"(?<=[a-z\xe0-\xff][\xb3\xb9\xbe\xbf])[a-z])"
)

Decompressor = Callable[[IO[bytes]], AbstractContextManager[Any]]


@dataclass(frozen=True)
class TextFile:
    path: Path
    decompressor: Decompressor
    encoding: str
    line_count: int

    @classmethod
    def scan_file(cls, path: Path, decompressor: Decompressor, encoding: str | None) -> "TextFile":
        """Check the size limits of the file at `path`, and detect its encoding if `encoding` is None."""
        byte_count = line_count = cell_count = ascii_prefix_bytes = 0
        separator = b""
        with path.open("rb") as compressed_file, decompressor(compressed_file) as file:
            while block := file.read(_BLOCK_BYTES):
                if ascii_prefix_bytes == byte_count and block.isascii():
                    ascii_prefix_bytes += len(block)
                byte_count += len(block)
                line_count += _count_byte(block, b"\n") or _count_byte(block, b"\r")
                separator = separator or max((b",", b"\t", b";", b"|"), key=block.count)
                cell_count += _count_byte(block, separator)
                limits.check_compression_ratio(byte_count, compressed_file.tell())
                limits.check_limit(cell_count, limits.MAX_CELLS, "cells")
                limits.check_limit(line_count - 1, limits.MAX_ROWS, "rows")
        # chardet must reach the first non-ASCII byte, if there is one.
        offset = ascii_prefix_bytes if ascii_prefix_bytes < byte_count else 0
        max_bytes = min(offset + 2 * _BLOCK_BYTES, _MAX_DETECTION_BYTES)
        encoding = encoding or _detect_encoding(path, decompressor, max_bytes)
        return cls(path, decompressor, encoding.removesuffix("-sig"), line_count)

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as compressed_file, self.decompressor(compressed_file) as file:
            yield file

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.open_bytes() as file, io.TextIOWrapper(file, encoding=encoding, newline="") as text_stream:
            yield text_stream


def _count_byte(block: bytes, byte: bytes) -> int:
    """Count the occurrences of `byte` in `block`. This is five times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))


def _detect_encoding(path: Path, decompressor: Decompressor, max_bytes: int) -> str:
    import chardet

    with path.open("rb") as compressed_file, decompressor(compressed_file) as file:
        content = file.read(max_bytes + 1)
    results = chardet.detect_all(
        content,
        ignore_threshold=True,
        max_bytes=max_bytes,
        include_encodings=_CANDIDATE_ENCODINGS,
        compat_names=False,
    )
    if (encoding := results[0]["encoding"]) is None:
        raise TableError("The file is not a table in a supported format. If it is text, set encoding.")
    confidence_margin = results[0]["confidence"] - (results[1]["confidence"] if results[1:] else 0)
    if _is_code_page_ambiguous(content, encoding, confidence_margin):
        raise TableError(
            "The file is not UTF-8, and its code page is ambiguous. Set encoding to 'cp1252' (Western "
            "European), 'cp1250' (Central European), 'cp1251' (Cyrillic), 'cp932' (Japanese), 'cp949' "
            "(Korean) or 'gb18030' (Chinese)."
        )
    return "utf-8" if encoding == "ascii" else codecs.lookup(encoding).name


def _is_code_page_ambiguous(content: bytes, encoding: str, confidence_margin: float) -> bool:
    """Return whether the detected `encoding` of `content` is a code page that the user must confirm."""
    if encoding.startswith(("ascii", "utf")):
        return False
    # Korean text is valid GB 18030, but Chinese text is rarely all Hangul when it is decoded as cp949.
    if encoding == "gb18030" and not re.search("[^\0-\x7f가-힣]", content.decode("cp949", "replace")):
        return True
    if encoding not in ("cp1250", "cp1252"):
        return confidence_margin < _MIN_CONFIDENCE_MARGIN
    return bool(_NON_WESTERN_TEXT_PATTERN.search(content)) or (
        encoding == "cp1250" and content.decode("cp1250", "replace") != content.decode("cp1252", "replace")
    )
