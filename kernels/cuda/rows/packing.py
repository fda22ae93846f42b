"""Launches packing.cu."""

from __future__ import annotations

import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, address, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

_INDEX_MASK = Kernel(program("packing"), "index_mask", 1024, starts_early=True)
_PLAN = Kernel(program("packing"), "plan", 1024, starts_early=True)
_GATHER_ROWS = Kernel(program("packing"), "gather_rows", 256, starts_early=True)


def index_mask(
    queue: Queue,
    mask: Buffer,
    additive: bool | None,
    *,
    offsets: Buffer,
    to_packed: Buffer,
    to_padded: Buffer,
    census: Buffer,
) -> None:
    pointers = (buffer.pointer for buffer in (mask, offsets, to_packed, to_padded, census))
    kind = -1 if additive is None else additive
    queue.launch(_INDEX_MASK, 1, struct.pack("=5Q4i", *pointers, DTYPE_CODES[mask.dtype], *mask.shape, kind))


def plan(queue: Queue, offsets: Buffer | None, *, sequences: Sequences) -> None:
    parts = sequences.table.pointer, sequences.coordinates_pointer, sequences.offsets_pointer
    sizes = sequences.count, sequences.rows, sequences.tile_count
    queue.launch(_PLAN, 1, struct.pack("=4Q3i", address(offsets), *parts, *sizes))


def gather_rows(queue: Queue, x: Buffer, index: Buffer, *, out: Buffer) -> None:
    rows, width = out.shape
    parameters = struct.pack(
        "=3Qq2i", x.pointer, index.pointer, out.pointer, width * x.itemsize, rows, x.shape[0]
    )
    queue.launch(_GATHER_ROWS, ceil_div(rows, _GATHER_ROWS.threads // 32), parameters)
