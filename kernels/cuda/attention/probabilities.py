"""Launches probabilities.cu."""

from __future__ import annotations

import math
import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.keep_bits import wide_threshold
from bert_parity.kernels.core.views import strides_of
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, ceil_div, element_macros, pack_dropout
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

# The kernels take their dtypes at run time. The macros only complete the headers.
_PROGRAM = program("probabilities", **element_macros("float32", aligned=False))
_THREADS = 128
_WARP = 32


def _launch(queue: Queue, entry: str, threads: int, parameters: bytes) -> None:
    queue.launch(Kernel(_PROGRAM, entry, _THREADS), ceil_div(threads, _THREADS), parameters)


def hiding_mask(queue: Queue, flags: Buffer, *, out: Buffer) -> None:
    _launch(queue, "hiding_mask", out.size, struct.pack("=2Qq", flags.pointer, out.pointer, out.size))


def attention_factors(queue: Queue, dropout: Dropout | None, *, out: Buffer) -> None:
    heads, queries, keys = out.shape
    parameters = struct.pack("=Q", out.pointer) + pack_dropout(dropout) + struct.pack("=3i", *out.shape)
    _launch(
        queue, "attention_factors", heads * ceil_div(queries, 16) * ceil_div(keys, 64) * _WARP, parameters
    )


def draw_keep_bits(
    queue: Queue, shape: tuple[int, ...], probability: float, key: int | Buffer, *, bits: Buffer
) -> None:
    draw = struct.pack("=2Qq", bits.pointer, wide_threshold(probability), math.prod(shape))
    parameters = draw + pack_dropout(Dropout(probability, key)) + struct.pack("=3i", *shape[1:])
    _launch(queue, "draw_keep_bits", bits.size, parameters)


def copy_keep_bits(queue: Queue, given: Buffer, *, bits: Buffer) -> None:
    parameters = struct.pack("=2Q2q", given.pointer, bits.pointer, strides_of(given)[0], bits.size)
    _launch(queue, "copy_keep_bits", bits.size, parameters)


def _pack_rows(source: Buffer, bits: Buffer, scale: float, probabilities: Buffer, out: Buffer) -> bytes:
    pointers = (buffer.pointer for buffer in (source, bits, probabilities, out))
    sizes = math.prod(out.shape[:3]), out.shape[3]
    dtypes = DTYPE_CODES[probabilities.dtype], DTYPE_CODES[out.dtype]
    return struct.pack("=4Qq3if", *pointers, *sizes, *dtypes, scale)


def softmax(
    queue: Queue,
    scores: Buffer,
    mask: Buffer,
    bits: Buffer,
    scale: float,
    *,
    probabilities: Buffer,
    dropped: Buffer,
) -> None:
    masking = struct.pack(
        "=Q4q3i", mask.pointer, *strides_of(mask), DTYPE_CODES[mask.dtype], *mask.shape[1:3]
    )
    parameters = _pack_rows(scores, bits, scale, probabilities, dropped) + masking
    _launch(queue, "softmax_dropout", math.prod(scores.shape[:3]) * _WARP, parameters)


def softmax_gradient(
    queue: Queue, d_dropped: Buffer, probabilities: Buffer, bits: Buffer, scale: float, *, out: Buffer
) -> None:
    parameters = _pack_rows(d_dropped, bits, scale, probabilities, out)
    _launch(queue, "softmax_dropout_gradient", math.prod(out.shape[:3]) * _WARP, parameters)
