"""Numba compilation decorators and aligned array allocation for the kernels."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

# Kernels do not allocate, and reference counting of their arguments would dominate their run time.
_NO_REFCOUNT_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_INLINE_OPTIONS: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
jit_kernel: Callable[[Any], Any] = numba.njit(nogil=True, cache=True, **_NO_REFCOUNT_OPTIONS)
jit_inline: Callable[[Any], Any] = numba.njit(**_NO_REFCOUNT_OPTIONS, **_INLINE_OPTIONS)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros of `shape` and `dtype` aligned to a cache line, so that no vector load spans two lines."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 64, np.uint8)
    aligned_offset = -buffer.ctypes.data % 64
    return buffer[aligned_offset : aligned_offset + byte_count].view(dtype).reshape(shape)


def round_up_to_multiple(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
