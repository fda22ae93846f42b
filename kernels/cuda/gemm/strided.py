"""Launches strided.cu."""

from __future__ import annotations

import functools
import math
import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import strides_of
from bert_parity.kernels.cuda.launch.arguments import CHUNK, DTYPE_CODES, ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

MAX_RANK = 5

_THREADS = 128
_TILE = 64
_COPY = struct.Struct(f"=2Qq{2 * MAX_RANK}q{MAX_RANK}iif")
_PRODUCT = struct.Struct("=" + 3 * "Q4q" + "5if")


@functools.cache
def _kernel(entry: str, dtype: str) -> Kernel:
    return Kernel(program("strided", **element_macros(dtype, aligned=False)), entry, _THREADS)


def _in_whole_chunks(view: Buffer, strides: tuple[int, ...]) -> bool:
    uneven = any(step % CHUNK for step in (view.shape[-1], *strides[:-1]))
    return strides[-1] == 1 and view.pointer % 16 == 0 and not uneven


def copy(queue: Queue, source: Buffer, scale: float, *, target: Buffer) -> None:
    shape, steps, target_steps = target.shape, strides_of(source), strides_of(target)
    whole = scale == 1 and _in_whole_chunks(source, steps) and _in_whole_chunks(target, target_steps)
    chunks = math.prod(shape[:-1]) * ceil_div(shape[-1], CHUNK)
    unused = (1,) * (MAX_RANK - len(shape))
    axes = *unused, *steps, *unused, *target_steps, *unused, *shape
    parameters = _COPY.pack(source.pointer, target.pointer, chunks, *axes, whole, scale)
    queue.launch(_kernel("copy_view", target.dtype), ceil_div(chunks, _THREADS), parameters)


def batched_product(queue: Queue, a: Buffer, b: Buffer, scale: float, *, out: Buffer) -> None:
    batch, heads, rows, columns = out.shape
    views = [field for view in (a, b, out) for field in (view.pointer, *strides_of(view))]
    parameters = _PRODUCT.pack(*views, heads, rows, columns, a.shape[3], DTYPE_CODES[out.dtype], scale)
    blocks = batch * heads * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    queue.launch(_kernel("batched_product", a.dtype), blocks, parameters)
