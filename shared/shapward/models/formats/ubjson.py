"""Decodes and encodes XGBoost's Universal Binary JSON. Decoded typed arrays are views of the bytes."""

from collections.abc import Iterator, Mapping
from struct import Struct
from typing import Any

import numpy as np

from shapward.trees.ensemble import require_valid_model

MAX_NESTING_DEPTH = 32

_STRUCT_FORMATS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_NUMBER_STRUCTS = {ord(marker): Struct(code) for marker, code in _STRUCT_FORMATS.items()}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _STRUCT_FORMATS.items()}
_ARRAY_PREFIXES = {dtype: b"[$%c#" % marker for marker, dtype in _DTYPES.items()}
_CONSTANTS = {ord("T"): True, ord("F"): False, ord("Z"): None}
(
    _OBJECT_MARKER,
    _OBJECT_END_MARKER,
    _ARRAY_MARKER,
    _ARRAY_END_MARKER,
    _STRING_MARKER,
    _TYPE_MARKER,
    _COUNT_MARKER,
) = b"{}[]S$#"


def decode_document(content: bytes) -> Any:
    return _read_value(content, 0, 0)[0]


def _read_value(content: bytes, offset: int, depth: int) -> tuple[Any, int]:
    """Return the value that starts at `offset` in `content`, and the offset of the next value."""
    marker = content[offset]
    offset += 1
    if marker in b"[{":
        require_valid_model(
            depth < MAX_NESTING_DEPTH, f"containers are nested more than {MAX_NESTING_DEPTH} deep"
        )
        return (_read_array if marker == _ARRAY_MARKER else _read_object)(content, offset, depth + 1)
    if marker == _STRING_MARKER:
        return _read_string(content, offset)
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], offset
    number_struct = _NUMBER_STRUCTS[marker]
    return number_struct.unpack_from(content, offset)[0], offset + number_struct.size


def _read_length(content: bytes, offset: int) -> tuple[int, int]:
    number_struct = _NUMBER_STRUCTS[content[offset]]
    (length,) = number_struct.unpack_from(content, offset + 1)
    if not 0 <= length <= len(content) - offset:
        raise ValueError(f"length {length} at offset {offset} is outside the file")
    return length, offset + 1 + number_struct.size


def _read_string(content: bytes, offset: int) -> tuple[str, int]:
    length, offset = _read_length(content, offset)
    return content[offset : offset + length].decode(), offset + length


def _read_object(content: bytes, offset: int, depth: int) -> tuple[dict[str, Any], int]:
    members = {}
    while content[offset] != _OBJECT_END_MARKER:
        key, offset = _read_string(content, offset)
        members[key], offset = _read_value(content, offset, depth)
    return members, offset + 1


def _read_array(content: bytes, offset: int, depth: int) -> tuple[Any, int]:
    if content[offset] == _TYPE_MARKER:
        dtype = _DTYPES[content[offset + 1]]
        length, offset = _read_length(content, offset + 3)
        return np.frombuffer(content, dtype, length, offset), offset + length * dtype.itemsize
    item_count = None
    if content[offset] == _COUNT_MARKER:
        item_count, offset = _read_length(content, offset + 1)
    items: list[Any] = []
    while content[offset] != _ARRAY_END_MARKER if item_count is None else len(items) < item_count:
        item, offset = _read_value(content, offset, depth)
        items.append(item)
    return items, offset + (item_count is None)


def encode_value(value: Any) -> bytes:
    """Encode `value`. A `bytes` value is already encoded. An array must have a big-endian UBJSON dtype."""
    return b"".join(_generate_chunks(value))


def _generate_chunks(value: Any) -> Iterator[bytes]:
    match value:
        case bytes():
            yield value
        case bool() | None:
            yield from (bytes([marker]) for marker, constant in _CONSTANTS.items() if constant is value)
        case int():
            yield encode_integer(value)
        case float():
            yield b"d" + np.array(value, ">f4").tobytes()
        case str():
            yield b"S" + encode_key(value)
        case np.ndarray():
            yield get_array_prefix(value.dtype) + encode_integer(len(value)) + value.tobytes()
        case list():
            yield b"[#" + encode_integer(len(value))
            for item in value:
                yield from _generate_chunks(item)
        case _:
            yield b"{"
            for key, member in value.items():
                yield encode_key(key)
                yield from _generate_chunks(member)
            yield b"}"


def encode_members(members: Mapping[str, Any]) -> bytes:
    """Encode the members of an object, without its braces."""
    return encode_value(members)[1:-1]


def encode_integer(value: int) -> bytes:
    return b"L" + value.to_bytes(8, signed=True)


def encode_key(key: str) -> bytes:
    utf8_bytes = key.encode()
    return encode_integer(len(utf8_bytes)) + utf8_bytes


def get_array_prefix(dtype: np.dtype) -> bytes:
    """Return the bytes that precede the length of a typed array."""
    return _ARRAY_PREFIXES[dtype]
