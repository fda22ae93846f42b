"""Launches decoding.cu."""

from __future__ import annotations

import functools

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import CHUNK, element_macros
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

_PARAMETERS = struct(
    "Parameters",
    **fields_of(POINTER, "rows", "counts", "keys", "values", "context"),
    sequence_stride=I64,
    key_stride=I64,
    heads=INT,
    longest=INT,
    scale=FLOAT,
)
_POSITION = struct("PositionParameters", position=POINTER, value=INT)


@functools.cache
def _kernel(entry: str, dtype: str, head_size: int) -> Kernel:
    macros = element_macros(dtype, head_size % CHUNK == 0)
    return Kernel(program("decoding", _PARAMETERS, _POSITION, HEAD_SIZE=head_size, **macros), entry, 128)


def set_position(queue: Queue, value: int, *, position: Buffer) -> None:
    queue.launch(_kernel("set_position", "float16", 64), 1, _POSITION(position.pointer, value))


def _launch(
    queue: Queue,
    entry: str,
    buffers: tuple[Buffer, Buffer, Buffer, Buffer],
    heads: int,
    layer: int,
    strides: tuple[int, int],
    longest: int,
) -> None:
    rows, counts, cache, context = buffers
    batch, size = context.shape[0], context.shape[1] // heads
    part_bytes = cache.span // (2 * cache.shape[0])
    keys = cache.pointer + 2 * layer * part_bytes
    parameters = _PARAMETERS(
        rows=rows.pointer,
        counts=counts.pointer,
        keys=keys,
        values=keys + part_bytes,
        context=context.pointer,
        sequence_stride=strides[0],
        key_stride=strides[1],
        heads=heads,
        longest=longest,
        scale=size**-0.5,
    )
    queue.launch(_kernel(entry, context.dtype, size), batch * heads, parameters)


def attend_to_steps(
    queue: Queue, qkv: Buffer, heads: int, layer: int, position: Buffer, *, cache: Buffer, context: Buffer
) -> None:
    capacity, batch, width = cache.shape[2:]
    buffers = qkv, position, cache, context
    _launch(queue, "attend_to_steps", buffers, heads, layer, (width, batch * width), capacity)


def attend_to_memory(
    queue: Queue,
    query: Buffer,
    heads: int,
    layer: int,
    cache: Buffer,
    lengths: Buffer,
    longest: int,
    *,
    context: Buffer,
) -> None:
    capacity, width = cache.shape[3:]
    buffers = query, lengths, cache, context
    _launch(queue, "attend_to_memory", buffers, heads, layer, (capacity * width, width), longest)
