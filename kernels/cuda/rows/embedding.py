"""Launches embedding.cu."""

from __future__ import annotations

import functools
from ctypes import Structure

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import LOOKUP_WIDTH, MaskIndex, TokenIds
from bert_parity.kernels.core.views import strides_of
from bert_parity.kernels.cuda.launch.arguments import CHUNK, DTYPE_CODES, address, ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import I64, INT, POINTER, fields_of, struct
from bert_parity.kernels.cuda.rows.packing import MASK_PARAMETERS, pack_mask

_IDS = struct("Ids", data=POINTER, batch_stride=I64, token_stride=I64, dtype=INT, table_rows=INT)
_TOKENS = struct(
    "TokenParameters",
    mask=MASK_PARAMETERS,
    **fields_of(_IDS, "words", "types", "positions"),
    lookups=POINTER,
    count_after=INT,
)
_EMBED = struct(
    "EmbedParameters",
    lookups=POINTER,
    tables=POINTER * LOOKUP_WIDTH,
    out=POINTER,
    table_rows=INT * LOOKUP_WIDTH,
    rows=INT,
    width=INT,
)
_SUM = struct(
    "SumParameters",
    **fields_of(POINTER, "x", "ids", "partials", "leaders", "out"),
    id_stride=I64,
    **fields_of(INT, "rows", "width", "count", "out_dtype", "skipped"),
)
_ROWS_IN_A_BLOCK = 4


@functools.cache
def _kernel(entry: str, dtype: str, aligned: bool, threads: int = 32 * _ROWS_IN_A_BLOCK) -> Kernel:
    source = program("embedding", _TOKENS, _EMBED, _SUM, **element_macros(dtype, aligned))
    return Kernel(source, entry, threads, starts_early=True)


def _pack_ids(ids: Buffer | None, table_rows: int) -> Structure:
    if ids is None:
        return _IDS(table_rows=table_rows)
    return _IDS(ids.pointer, *(ids.strides or (ids.shape[1], 1)), DTYPE_CODES[ids.dtype], table_rows)


def index_tokens(
    queue: Queue, ids: TokenIds, mask: Buffer | None, *, index: MaskIndex, lookups: Buffer
) -> None:
    parameters = _TOKENS(
        pack_mask(mask, ids.words.shape, False, index),
        *map(_pack_ids, (ids.words, ids.types, ids.positions), ids.table_rows),
        lookups=lookups.pointer,
        count_after=-1 if ids.count_after is None else ids.count_after,
    )
    queue.launch(_kernel("index_tokens", "float32", True, threads=1024), 1, parameters)


def embed(queue: Queue, lookups: Buffer, tables: tuple[Buffer | None, ...], *, out: Buffer) -> None:
    rows, width = out.shape
    parameters = _EMBED(
        lookups=lookups.pointer,
        tables=tuple(map(address, tables)),
        out=out.pointer,
        table_rows=tuple(table.shape[0] if table else 0 for table in tables),
        rows=rows,
        width=width,
    )
    queue.launch(
        _kernel("embed", out.dtype, width % CHUNK == 0), ceil_div(rows, _ROWS_IN_A_BLOCK), parameters
    )


def sum_by_id(queue: Queue, x: Buffer, ids: Buffer, skipped: int | None, *, out: Buffer) -> None:
    (rows, width), count = x.shape, out.shape[0]
    partials, leaders = queue.empty((rows, width + -width % CHUNK), "float32"), queue.empty((rows,), "int32")
    parameters = _SUM(
        x=x.pointer,
        ids=ids.pointer,
        partials=partials.pointer,
        leaders=leaders.pointer,
        out=out.pointer,
        id_stride=strides_of(ids)[0],
        rows=rows,
        width=width,
        count=count,
        out_dtype=DTYPE_CODES[out.dtype],
        skipped=-1 if skipped is None else skipped,
    )
    for entry, warps in (("sum_groups", rows), ("sum_leaders", count)):
        kernel = _kernel(entry, x.dtype, width % CHUNK == 0)
        queue.launch(kernel, ceil_div(warps, _ROWS_IN_A_BLOCK), parameters)
