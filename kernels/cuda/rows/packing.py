"""Launches packing.cu."""

from __future__ import annotations

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, address, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    I64,
    INT,
    POINTER,
    fields_of,
    struct,
)

_MASK_PARAMETERS = struct(
    "MaskParameters",
    **fields_of(POINTER, "mask", "offsets", "to_packed", "to_padded", "counts"),
    **fields_of(INT, "dtype", "batch", "length", "additive"),
)
_PLAN_PARAMETERS = struct(
    "PlanParameters",
    **fields_of(POINTER, "given", "tiles", "coordinates", "offsets"),
    **fields_of(INT, "count", "rows", "tile_count"),
)
_GATHER_PARAMETERS = struct(
    "GatherParameters", x=POINTER, index=POINTER, out=POINTER, row_bytes=I64, rows=INT, source_rows=INT
)
_PROGRAM = program("packing", _MASK_PARAMETERS, _PLAN_PARAMETERS, _GATHER_PARAMETERS)
_INDEX_MASK = Kernel(_PROGRAM, "index_mask", 1024, starts_early=True)
_PLAN = Kernel(_PROGRAM, "plan", 1024, starts_early=True)
_GATHER_ROWS = Kernel(_PROGRAM, "gather_rows", 256, starts_early=True)


def index_mask(
    queue: Queue,
    mask: Buffer,
    additive: bool | None,
    *,
    offsets: Buffer,
    to_packed: Buffer,
    to_padded: Buffer,
    counts: Buffer,
) -> None:
    parameters = _MASK_PARAMETERS(
        mask=mask.pointer,
        offsets=offsets.pointer,
        to_packed=to_packed.pointer,
        to_padded=to_padded.pointer,
        counts=counts.pointer,
        dtype=DTYPE_CODES[mask.dtype],
        batch=mask.shape[0],
        length=mask.shape[1],
        additive=-1 if additive is None else additive,
    )
    queue.launch(_INDEX_MASK, 1, parameters)


def plan(queue: Queue, offsets: Buffer | None, *, sequences: Sequences) -> None:
    parameters = _PLAN_PARAMETERS(
        given=address(offsets),
        tiles=sequences.table.pointer,
        coordinates=sequences.coordinates_pointer,
        offsets=sequences.offsets_pointer,
        count=sequences.count,
        rows=sequences.rows,
        tile_count=sequences.tile_count,
    )
    queue.launch(_PLAN, 1, parameters)


def gather_rows(queue: Queue, x: Buffer, index: Buffer, *, out: Buffer) -> None:
    rows, width = out.shape
    parameters = _GATHER_PARAMETERS(
        x=x.pointer,
        index=index.pointer,
        out=out.pointer,
        row_bytes=width * x.itemsize,
        rows=rows,
        source_rows=x.shape[0],
    )
    queue.launch(_GATHER_ROWS, ceil_div(rows, _GATHER_ROWS.threads // 32), parameters)
