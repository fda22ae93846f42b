"""Launches norm.cu."""

from __future__ import annotations

import functools
import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch.arguments import CHUNK, address, ceil_div, element_macros, pack_dropout
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.rows.reduce import add_partials, partials_for

_WARP_WIDTH = 1024  # the elements of a row that one warp's registers hold
_THREADS = 128
_BACKWARD_THREADS_PER_PROCESSOR = 256


@functools.cache
def _kernel(entry: str, dtype: str, width: int) -> tuple[Kernel, int]:
    """The kernel, and how many rows a block works on at once."""
    warps = ceil_div(width, _WARP_WIDTH)
    threads = _THREADS if warps == 1 else 32 * warps
    macros = element_macros(dtype, width % CHUNK == 0)
    source = program("norm", WIDTH=width, ROW_WARPS=warps, THREADS=threads, **macros)
    return Kernel(source, entry, threads, starts_early=True), threads // (32 * warps)


def _real_rows_pointer(sequences: Sequences | None) -> int:
    return sequences.offsets_pointer + 4 * sequences.count if sequences else 0


def forward(
    queue: Queue,
    x: Buffer,
    gain: Buffer,
    bias: Buffer,
    eps: float,
    dropout: Dropout | None,
    residual: Buffer | None,
    sequences: Sequences | None,
    *,
    out: Buffer,
    summed: Buffer | None,
    statistics: Buffer,
) -> None:
    rows, width = x.shape
    kernel, teams = _kernel("norm_forward", x.dtype, width)
    inputs = x.pointer, address(residual), gain.pointer, bias.pointer, _real_rows_pointer(sequences)
    pointers = struct.pack("=8Q", *inputs, out.pointer, address(summed), statistics.pointer)
    queue.launch(
        kernel, ceil_div(rows, teams), pointers + pack_dropout(dropout) + struct.pack("=if", rows, eps)
    )


def backward(
    queue: Queue,
    d_out: Buffer,
    summed: Buffer,
    statistics: Buffer,
    gain: Buffer,
    dropout: Dropout | None,
    sequences: Sequences | None,
    *,
    d_summed: Buffer,
    d_x: Buffer | None,
    d_gain: Buffer,
    d_bias: Buffer,
) -> None:
    rows, width = summed.shape
    kernel, teams = _kernel("norm_backward", summed.dtype, width)
    resident = queue.card.processors * (_BACKWARD_THREADS_PER_PROCESSOR // kernel.threads)
    blocks = min(ceil_div(rows, teams), resident)
    gain_sums, bias_sums = partials_for(queue, d_gain, blocks), partials_for(queue, d_bias, blocks)
    inputs = d_out.pointer, summed.pointer, gain.pointer, statistics.pointer, _real_rows_pointer(sequences)
    pointers = struct.pack(
        "=9Q", *inputs, d_summed.pointer, address(d_x), gain_sums.pointer, bias_sums.pointer
    )
    queue.launch(
        kernel, blocks, pointers + pack_dropout(dropout) + struct.pack("=2i", rows, gain_sums.shape[1])
    )
    add_partials(queue, (gain_sums, d_gain), (bias_sums, d_bias))
