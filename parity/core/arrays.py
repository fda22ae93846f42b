"""Dtypes, rounding, and the choice between NumPy and CuPy."""

from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

Array = Any  # NumPy's or CuPy's.

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = ("float32", "float16", "bfloat16")


def numpy_dtype(name: str) -> np.dtype:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def unit_roundoff(dtype: str) -> float:
    """The largest relative error of one rounding."""
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) / 2


def module_of(array: Array) -> ModuleType:
    if isinstance(array, np.ndarray | np.generic):
        return np
    import cupy

    return cupy


def cast(array: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(numpy_dtype(dtype), copy=False)


def upload(array: np.ndarray, xp: ModuleType) -> Array:
    """A host array as one of `xp`'s, with the same values. bfloat16 is widened, on the far side."""
    if array.dtype != BFLOAT16:
        return xp.asarray(array)
    bits = xp.asarray(array.view(np.uint16)).astype(np.uint32)
    bits <<= np.uint32(16)
    return bits.view(np.float32)


def download(array: Array) -> np.ndarray:
    return np.asarray(array) if module_of(array) is np else array.get()


def release_memory(xp: ModuleType) -> None:
    """Hand back what CuPy's pool is keeping: the targets need the same card."""
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()


def round_to(array: Array, dtype: str) -> Array:
    """float32 values that `dtype` can hold."""
    single = array.astype(np.float32, copy=False)
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return single.astype(np.float16).astype(np.float32)
    return keep_mantissa(single, 7) if dtype == "bfloat16" else single


def keep_mantissa(array: Array, bits: int, truncate: bool = False) -> Array:
    """float32 values with `bits` bits of mantissa, rounded to the nearest even or cut off."""
    raw = module_of(array).ascontiguousarray(array, dtype=np.float32).view(np.uint32)
    dropped = 23 - bits
    if not truncate:
        raw = raw + np.uint32(2 ** (dropped - 1) - 1) + ((raw >> np.uint32(dropped)) & np.uint32(1))
    return (raw & np.uint32(2**32 - 2**dropped)).view(np.float32)
