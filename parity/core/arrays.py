"""Arrays of NumPy or of CuPy: moving them between the two, and rounding them in either."""

from types import ModuleType
from typing import Any

import numpy as np

from bert_parity.fixtures.model.precision import BFLOAT16, Precision

Array = Any  # NumPy's or CuPy's.


def module_of(array: Array) -> ModuleType:
    if isinstance(array, np.ndarray | np.generic):
        return np
    import cupy

    return cupy


def cast(array: np.ndarray, dtype: str) -> np.ndarray:
    """A host array in the dtype of this name, which may also be float64."""
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def upload(array: np.ndarray, xp: ModuleType) -> Array:
    """A host array as one of `xp`'s, with the same values. bfloat16 is widened, on the far side."""
    if array.dtype != BFLOAT16.stored:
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


def round_to(array: Array, precision: Precision) -> Array:
    """float32 values that `precision` can store."""
    single = array.astype(np.float32, copy=False)
    if precision.stored == BFLOAT16.stored:  # CuPy has no such type.
        return keep_mantissa(single, precision.mantissa_bits)
    return precision.store(single).astype(np.float32, copy=False)


def keep_mantissa(array: Array, bits: int, truncate: bool = False) -> Array:
    """float32 values with `bits` bits of mantissa, rounded to the nearest even or cut off."""
    raw = module_of(array).ascontiguousarray(array, dtype=np.float32).view(np.uint32)
    dropped = 23 - bits
    if not truncate:
        raw = raw + np.uint32(2 ** (dropped - 1) - 1) + ((raw >> np.uint32(dropped)) & np.uint32(1))
    return (raw & np.uint32(2**32 - 2**dropped)).view(np.float32)
