"""Launches strided.cu."""

from __future__ import annotations

import functools
import math

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import strides_of
from bert_parity.kernels.cuda.launch.arguments import CHUNK, DTYPE_CODES, ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    FLOAT,
    I64,
    INT,
    POINTER,
    fields_of,
    struct,
)

MAX_RANK = 5

_THREADS = 128
_TILE = 64
_COPY = struct(
    "CopyParameters",
    source=POINTER,
    target=POINTER,
    chunks=I64,
    source_strides=I64 * MAX_RANK,
    target_strides=I64 * MAX_RANK,
    shape=INT * MAX_RANK,
    whole=INT,
    scale=FLOAT,
)
_VIEW = struct(
    "View", data=POINTER, **fields_of(I64, "batch_stride", "head_stride", "row_stride", "column_stride")
)
_PRODUCT = struct(
    "ProductParameters",
    **fields_of(_VIEW, "a", "b", "out"),
    **fields_of(INT, "heads", "rows", "columns", "depth", "out_dtype"),
    scale=FLOAT,
)


@functools.cache
def _kernel(entry: str, dtype: str) -> Kernel:
    return Kernel(
        program("strided", _COPY, _PRODUCT, **element_macros(dtype, aligned=False)), entry, _THREADS
    )


def _in_whole_chunks(view: Buffer, strides: tuple[int, ...]) -> bool:
    uneven = any(step % CHUNK for step in (view.shape[-1], *strides[:-1]))
    return strides[-1] == 1 and view.pointer % 16 == 0 and not uneven


def copy(queue: Queue, source: Buffer, scale: float, *, target: Buffer) -> None:
    shape, steps, target_steps = target.shape, strides_of(source), strides_of(target)
    whole = scale == 1 and _in_whole_chunks(source, steps) and _in_whole_chunks(target, target_steps)
    chunks = math.prod(shape[:-1]) * ceil_div(shape[-1], CHUNK)
    unused = (1,) * (MAX_RANK - len(shape))
    parameters = _COPY(
        source=source.pointer,
        target=target.pointer,
        chunks=chunks,
        source_strides=unused + steps,
        target_strides=unused + target_steps,
        shape=unused + shape,
        whole=whole,
        scale=scale,
    )
    queue.launch(_kernel("copy_view", target.dtype), ceil_div(chunks, _THREADS), parameters)


def batched_product(queue: Queue, a: Buffer, b: Buffer, scale: float, *, out: Buffer) -> None:
    batch, heads, rows, columns = out.shape
    views = (_VIEW(view.pointer, *strides_of(view)) for view in (a, b, out))
    parameters = _PRODUCT(
        *views, heads, rows, columns, depth=a.shape[3], out_dtype=DTYPE_CODES[out.dtype], scale=scale
    )
    blocks = batch * heads * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    queue.launch(_kernel("batched_product", a.dtype), blocks, parameters)
