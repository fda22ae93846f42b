"""Tensor maps for Hopper's copy engine, as device/tma.cuh uses them: 64 x 64 boxes of 16-bit elements."""

from __future__ import annotations

import ctypes
import functools
from ctypes import Structure

from bert_parity.kernels.core.buffer import Buffer, Heads
from bert_parity.kernels.cuda.launch.runtime import Queue, on_device
from bert_parity.kernels.cuda.launch.structs import (
    struct,
)

BOX = 64
BOX_BYTES = BOX * BOX * 2
MAP_BYTES = 128
TENSOR_MAP = struct("TensorMap", opaque=ctypes.c_uint8 * MAP_BYTES)


# A map is a pure function of these numbers, and caching allocators hand out the same addresses every step.
@functools.lru_cache(maxsize=8192)
def _encode(
    device: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], pointer: int
) -> bytes:
    from cuda.bindings import driver

    with on_device(device):
        status, encoded = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            pointer,
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    if status:
        raise RuntimeError(f"no tensor map for sizes {sizes} and strides {strides}: {status!r}")
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)


def _map(queue: Queue, pointer: int, *layout: tuple[int, ...]) -> Structure:
    encode = functools.partial(_encode, queue.device, *layout)
    return TENSOR_MAP.from_buffer_copy(queue.derive(encode, pointer, MAP_BYTES))


def matrix_map(queue: Queue, matrix: Buffer) -> Structure:
    rows, columns = matrix.shape
    return _map(queue, matrix.pointer, (columns, rows), (2 * columns,), (BOX, BOX))


def heads_map(queue: Queue, heads: Heads) -> Structure:
    """A map through which a box can stop at the end of its sequence, and not only of the tensor.

    Rows are addressed twice over: by a window of 64 rows, and by the row at which that window ends. To read
    n rows, a copy ends the window after them and starts at its row 64 - n. The rest of the box then lies
    outside the window and arrives as zeros, so a neighbour's NaN cannot leak in. The base lies 64 rows
    before the tensor, but nothing there is ever read.
    """
    rows, width = heads.buffer.shape
    if rows == 0:
        return TENSOR_MAP()
    base = heads.buffer.pointer + 2 * (heads.offset - BOX * width)
    sizes, strides = (heads.size, heads.count, BOX, rows + 1), (2 * heads.stride, 2 * width, 2 * width)
    return _map(queue, base, sizes, strides, (BOX, 1, BOX, 1))
