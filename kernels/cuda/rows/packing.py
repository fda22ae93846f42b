"""Launches packing.cu."""

from __future__ import annotations

from ctypes import Structure

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import MaskIndex, RowSource
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, address, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import Job, jobs_struct, launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import I64, INT, POINTER, U64, fields_of, struct

MASK_PARAMETERS = struct(
    "MaskParameters",
    **fields_of(POINTER, "mask", "offsets", "to_packed", "to_padded", "counts"),
    **fields_of(INT, "dtype", "batch", "length", "rows", "additive"),
)
_PLAN_PARAMETERS = struct(
    "PlanParameters",
    **fields_of(POINTER, "given", "tiles", "coordinates", "offsets"),
    **fields_of(INT, "count", "rows", "tile_count"),
)
_ROW_COPY = struct(
    "RowCopy",
    **fields_of(POINTER, "source", "index", "out"),
    row_bytes=I64,
    fill=U64,
    **fields_of(INT, "rows", "index_size", "source_rows"),
)
_ROW_COPIES = jobs_struct(_ROW_COPY)
_PROGRAM = program("packing", MASK_PARAMETERS, _PLAN_PARAMETERS, _ROW_COPIES)
_INDEX_MASK = Kernel(_PROGRAM, "index_mask", 1024, starts_early=True)
_PLAN = Kernel(_PROGRAM, "plan", 1024, starts_early=True)
_COPY_ROWS = Kernel(_PROGRAM, "copy_rows", 256, starts_early=True)


def pack_mask(
    mask: Buffer | None, shape: tuple[int, ...], additive: bool | None, index: MaskIndex
) -> Structure:
    return MASK_PARAMETERS(
        mask=address(mask),
        offsets=index.offsets.pointer,
        to_packed=index.to_packed.pointer,
        to_padded=index.to_padded.pointer,
        counts=index.counts.pointer,
        dtype=DTYPE_CODES[mask.dtype] if mask else 0,
        batch=shape[0],
        length=shape[1],
        rows=index.to_packed.shape[0],
        additive=-1 if additive is None else additive,
    )


def index_mask(queue: Queue, mask: Buffer, additive: bool | None, *, index: MaskIndex) -> None:
    queue.launch(_INDEX_MASK, 1, pack_mask(mask, mask.shape, additive, index))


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


def _copy_job(rows: RowSource, out: Buffer) -> Job:
    source, index = rows.source, rows.index
    parameters = _ROW_COPY(
        source=address(source),
        index=address(index),
        out=out.pointer,
        row_bytes=out.shape[1] * out.itemsize,
        fill=rows.fill,
        rows=out.shape[0],
        index_size=index.size if index else 0,
        source_rows=source.shape[0] if source else 0,
    )
    return Job(ceil_div(out.shape[0], _COPY_ROWS.threads // 32), parameters)


def copy_rows(queue: Queue, sources: tuple[RowSource, ...], *, outs: tuple[Buffer, ...]) -> None:
    launch_jobs(queue, _COPY_ROWS, _ROW_COPIES, list(map(_copy_job, sources, outs)))
