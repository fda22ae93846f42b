"""Launches norm.cu."""

from __future__ import annotations

import functools

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.float8 import Float8Rows
from bert_parity.kernels.core.sequences import Sequences, bucket
from bert_parity.kernels.cuda.launch.arguments import (
    CHUNK,
    DROPOUT,
    FLOAT8_ROWS,
    address,
    ceil_div,
    element_macros,
    pack_dropout,
    pack_float8,
)
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    FLOAT,
    INT,
    POINTER,
    fields_of,
    struct,
)
from bert_parity.kernels.cuda.rows.reduce import add_partials, partials_for

_WARP_WIDTH = 1024  # the elements of a row that one warp's registers hold
_THREADS = 128
_BACKWARD_THREADS_PER_PROCESSOR = 256

_FORWARD = struct(
    "ForwardParameters",
    **fields_of(POINTER, "x", "residual", "gain", "bias", "real_rows", "out", "summed", "statistics"),
    dropout=DROPOUT,
    rows=INT,
    eps=FLOAT,
    float8=FLOAT8_ROWS,
)
_BACKWARD = struct(
    "BackwardParameters",
    **fields_of(POINTER, "d_out", "summed", "gain", "statistics", "real_rows"),
    **fields_of(POINTER, "d_summed", "d_x", "gain_partials", "bias_partials"),
    dropout=DROPOUT,
    rows=INT,
    stride=INT,
    d_skip=POINTER,
    float8=FLOAT8_ROWS,
)


@functools.cache
def _kernel(
    entry: str, dtype: str, width: int, bias: bool = True, skip: bool = False, float8: bool = False
) -> tuple[Kernel, int]:
    """The kernel, and how many rows a block works on at once."""
    warps = ceil_div(width, _WARP_WIDTH)
    threads = _THREADS if warps == 1 else 32 * warps
    macros = element_macros(dtype, width % CHUNK == 0) | {"BIAS": bias, "SKIP": skip, "FLOAT8": float8}
    source = program("norm", _FORWARD, _BACKWARD, WIDTH=width, ROW_WARPS=warps, THREADS=threads, **macros)
    return Kernel(source, entry, threads, starts_early=True), threads // (32 * warps)


def _real_rows_pointer(sequences: Sequences | None) -> int:
    return sequences.offsets_pointer + 4 * sequences.count if sequences else 0


def forward(
    queue: Queue,
    x: Buffer,
    gain: Buffer,
    bias: Buffer | None,
    eps: float,
    dropout: Dropout | None,
    residual: Buffer | None,
    sequences: Sequences | None,
    *,
    out: Buffer,
    summed: Buffer | None,
    statistics: Buffer,
    float8: Float8Rows | None,
) -> None:
    rows, width = x.shape
    kernel, teams = _kernel("norm_forward", x.dtype, width, bias=bias is not None, float8=bool(float8))
    parameters = _FORWARD(
        x=x.pointer,
        residual=address(residual),
        gain=gain.pointer,
        bias=address(bias),
        real_rows=_real_rows_pointer(sequences),
        out=out.pointer,
        summed=address(summed),
        statistics=statistics.pointer,
        dropout=pack_dropout(dropout),
        rows=rows,
        eps=eps,
        float8=pack_float8(float8),
    )
    queue.launch(kernel, ceil_div(rows, teams), parameters)


def round_rows(queue: Queue, x: Buffer, *, float8: Float8Rows) -> None:
    rows, width = x.shape
    kernel, teams = _kernel("round_rows", x.dtype, width, float8=True)
    queue.launch(kernel, ceil_div(rows, teams), _FORWARD(x=x.pointer, rows=rows, float8=pack_float8(float8)))


def backward(
    queue: Queue,
    d_out: Buffer,
    summed: Buffer,
    statistics: Buffer,
    gain: Buffer,
    dropout: Dropout | None,
    sequences: Sequences | None,
    d_skip: Buffer | None,
    *,
    d_summed: Buffer,
    d_x: Buffer | None,
    d_gain: Buffer,
    d_bias: Buffer,
    float8: Float8Rows | None,
) -> None:
    rows, width = summed.shape
    kernel, teams = _kernel(
        "norm_backward", summed.dtype, width, skip=d_skip is not None, float8=bool(float8)
    )
    resident = queue.card.processors * (_BACKWARD_THREADS_PER_PROCESSOR // kernel.threads)
    blocks = min(ceil_div(bucket(rows), teams), resident)
    gain_sums, bias_sums = partials_for(queue, d_gain, blocks), partials_for(queue, d_bias, blocks)
    parameters = _BACKWARD(
        d_out=d_out.pointer,
        summed=summed.pointer,
        gain=gain.pointer,
        statistics=statistics.pointer,
        real_rows=_real_rows_pointer(sequences),
        d_summed=d_summed.pointer,
        d_x=address(d_x),
        gain_partials=gain_sums.pointer,
        bias_partials=bias_sums.pointer,
        dropout=pack_dropout(dropout),
        rows=rows,
        stride=gain_sums.shape[1],
        d_skip=address(d_skip),
        float8=pack_float8(float8),
    )
    queue.launch(kernel, blocks, parameters)
    add_partials(queue, (gain_sums, d_gain), (bias_sums, d_bias))
