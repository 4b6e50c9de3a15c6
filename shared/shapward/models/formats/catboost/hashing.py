"""CatBoost's hashes: CityHash64 (version 1.0) of a category's text, and the hash of a combination."""

from collections.abc import Iterable

import numpy as np

from shapward.array_types import IntArray

_MASK = (1 << 64) - 1
_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_PAIR_MULTIPLIER = 0x9DDFEA08EB382D69
_COMBINATION_MULTIPLIER = np.uint64(0x4906BA494954CB65)


def hash_categories(texts: Iterable[str]) -> IntArray:
    """Return the low 32 bits of each text's hash, as signed integers."""
    hashes = [_compute_city_hash(text.encode(errors="surrogatepass")) & 0xFFFFFFFF for text in texts]
    return np.array(hashes, np.uint32).view(np.int32)


def hash_combination(elements: Iterable[IntArray]) -> IntArray:
    """Return the uint64 hash of `elements`, which are broadcast category hashes and split outcomes."""
    state = np.zeros(1, np.uint64)
    for element in elements:
        state = _COMBINATION_MULTIPLIER * (state + _COMBINATION_MULTIPLIER * element.astype(np.uint64))
    return state


def _rotate_right(value: int, bit_count: int) -> int:
    value &= _MASK
    return (value >> bit_count | value << 64 - bit_count) & _MASK


def _mix_bits(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _hash_pair(first: int, second: int) -> int:
    mixed = _mix_bits((first ^ second) * _PAIR_MULTIPLIER)
    return _mix_bits((second ^ mixed) * _PAIR_MULTIPLIER) * _PAIR_MULTIPLIER & _MASK


def _read_word(data: bytes, offset: int, size: int = 8) -> int:
    """Read a little-endian integer. A negative `offset` counts from the end."""
    start = offset % len(data)
    return int.from_bytes(data[start : start + size], "little")


def _hash_block(data: bytes, offset: int, a: int, b: int) -> tuple[int, int]:
    """Hash the 32 bytes at `offset` with the seeds `a` and `b`."""
    w, x, y, z = (_read_word(data, offset + 8 * i) for i in range(4))
    a += w
    total = a + x + y
    return total + z & _MASK, _rotate_right(b + a + z, 21) + _rotate_right(total, 44) + a & _MASK


def _hash_half(a: int, z: int, second_word: int, third_word: int) -> tuple[int, int]:
    """Hash one half of an input of 33 to 64 bytes."""
    total = a + second_word + third_word
    rotations = _rotate_right(a + z, 52) + _rotate_right(a, 37) + _rotate_right(a + second_word, 7)
    return total + z, rotations + _rotate_right(total, 31)


def _compute_city_hash(data: bytes) -> int:
    """Return an integer whose low 64 bits are the hash. Variable names follow the algorithm's definition."""
    n = len(data)

    def read(offset: int) -> int:
        return _read_word(data, offset)

    if n == 0:
        return _K2
    if n < 4:
        return _mix_bits((data[0] + (data[n >> 1] << 8)) * _K2 ^ (n + (data[-1] << 2)) * _K3) * _K2
    if n <= 8:
        return _hash_pair(n + (_read_word(data, 0, 4) << 3), _read_word(data, -4, 4))
    if n <= 16:
        return _hash_pair(read(0), _rotate_right(read(-8) + n, n)) ^ read(-8)
    if n <= 32:
        a, b, c, d = read(0) * _K1, read(8), read(-8) * _K2, read(-16) * _K0
        return _hash_pair(
            _rotate_right(a - b, 43) + _rotate_right(c, 30) + d, a + _rotate_right(b ^ _K3, 20) - c + n
        )
    if n <= 64:
        v = _hash_half(read(0) + (n + read(-16)) * _K0, read(24), read(8), read(16))
        w = _hash_half(read(16) + read(-32), read(-8), read(-24), read(-16))
        return _mix_bits(_mix_bits((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2

    x, y, z = read(0), read(-16) ^ _K1, read(-56) ^ _K0
    v, w = _hash_block(data, -64, n, y), _hash_block(data, -32, n * _K1, _K0)
    z += _mix_bits(v[1]) * _K1
    x, y = _rotate_right(z + x, 39) * _K1, _rotate_right(y, 33) * _K1
    for offset in range(0, (n - 1) & ~63, 64):
        x = _rotate_right(x + y + v[0] + read(offset + 16), 37) * _K1 ^ w[1]
        y = _rotate_right(y + v[1] + read(offset + 48), 42) * _K1 ^ v[0]
        z = _rotate_right(z ^ w[0], 33)
        v, w = _hash_block(data, offset, v[1] * _K1, x + w[0]), _hash_block(data, offset + 32, z + w[1], y)
        x, z = z, x
    return _hash_pair(_hash_pair(v[0], w[0]) + _mix_bits(y) * _K1 + z, _hash_pair(v[1], w[1]) + x)
