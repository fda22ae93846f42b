"""Framework-free views of memory that somebody else owns."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

FLOAT_DTYPES = ("float32", "float16", "bfloat16")

# Everything that `convert` reads. The CUDA side numbers dtypes in this order (cuda/device/numeric.cuh).
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in (*FLOAT_DTYPES, "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
}


@dataclass(slots=True, eq=False)
class Buffer:
    """An array at `pointer`, kept alive by `owner`, which is usually a framework's tensor.

    `strides` counts elements and is None for a contiguous array. Only `convert` takes a strided one.
    `device` is a CUDA device's number, or None for the host.
    """

    pointer: int
    shape: tuple[int, ...]
    dtype: str
    owner: Any = None
    device: int | None = None
    strides: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return NUMPY_DTYPES[self.dtype].itemsize

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.strides is None or self.size == 0:
            return self.size * self.itemsize
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.itemsize

    def reshape(self, *shape: int) -> Buffer:
        if self.strides is not None or math.prod(shape) != self.size:
            raise ValueError(f"cannot view an array of shape {self.shape} as {shape}")
        return Buffer(self.pointer, shape, self.dtype, self.owner, self.device)

    def array(self) -> np.ndarray:
        """A writable NumPy view of a host buffer. It is valid while `owner` lives."""
        if self.device is not None:
            raise ValueError("a device buffer has no NumPy view; use Context.download")
        dtype = NUMPY_DTYPES[self.dtype]
        if self.size == 0:
            return np.empty(self.shape, dtype)
        memory = (ctypes.c_char * self.span).from_address(self.pointer)
        strides = self.strides and tuple(stride * dtype.itemsize for stride in self.strides)
        return np.ndarray(self.shape, dtype, memoryview(memory), strides=strides)

    @staticmethod
    def of(array: np.ndarray) -> Buffer:
        """A buffer over a NumPy array's own memory."""
        if any(stride < 0 for stride in array.strides):
            array = array.copy()
        strides = None if array.flags.c_contiguous else tuple(s // array.itemsize for s in array.strides)
        return Buffer(array.ctypes.data, array.shape, array.dtype.name, array, None, strides)


@dataclass(frozen=True, slots=True)
class Heads:
    """Queries, keys or values inside the rows of a [tokens, width] buffer.

    Head `h` takes the `size` columns from `offset + h * stride`.
    """

    buffer: Buffer
    count: int
    size: int
    offset: int
    stride: int

    def array(self) -> np.ndarray:
        """A writable [tokens, heads, size] view of a host buffer."""
        rows = self.buffer.array()
        item = rows.itemsize
        shape = (len(rows), self.count, self.size)
        if rows.size == 0:
            return np.empty(shape, rows.dtype)
        strides = (rows.strides[0], self.stride * item, item)
        return np.ndarray(shape, rows.dtype, rows.view(np.uint8).data, self.offset * item, strides)


def split_heads(buffer: Buffer, heads: int, parts: int = 1, interleaved: bool = False) -> tuple[Heads, ...]:
    """The projections in rows laid out as [parts, heads, size], or [heads, parts, size] if `interleaved`."""
    if len(buffer.shape) != 2 or heads < 1 or buffer.shape[1] == 0 or buffer.shape[1] % (parts * heads):
        raise ValueError(f"cannot split shape {buffer.shape} into rows of {parts} x {heads} heads")
    size = buffer.shape[1] // (parts * heads)
    part_stride, head_stride = (size, parts * size) if interleaved else (heads * size, size)
    return tuple(Heads(buffer, heads, size, part * part_stride, head_stride) for part in range(parts))
