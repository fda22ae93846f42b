"""Launches probabilities.cu."""

from __future__ import annotations

import math
from ctypes import Structure

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.keep_bits import wide_threshold
from bert_parity.kernels.core.views import strides_of
from bert_parity.kernels.cuda.launch.arguments import (
    DROPOUT,
    DTYPE_CODES,
    ceil_div,
    element_macros,
    pack_dropout,
)
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    FLOAT,
    I64,
    INT,
    POINTER,
    U64,
    fields_of,
    struct,
)

_SIZES = fields_of(INT, "heads", "queries", "keys")
_HIDING = struct("HidingParameters", flags=POINTER, out=POINTER, size=I64)
_FACTORS = struct("FactorParameters", out=POINTER, dropout=DROPOUT, **_SIZES)
_DRAW = struct("DrawParameters", bits=POINTER, threshold=U64, size=I64, dropout=DROPOUT, **_SIZES)
_COPY = struct("CopyParameters", given=POINTER, bits=POINTER, stride=I64, size=I64)
_ROWS = struct(
    "Rows",
    **fields_of(POINTER, "source", "bits", "probabilities", "out"),
    rows=I64,
    **fields_of(INT, "keys", "probability_dtype", "out_dtype"),
    scale=FLOAT,
)
_SOFTMAX = struct(
    "SoftmaxParameters",
    rows=_ROWS,
    mask=POINTER,
    mask_strides=I64 * 4,
    mask_dtype=INT,
    heads=INT,
    queries=INT,
)
_STRUCTS = _HIDING, _FACTORS, _DRAW, _COPY, _ROWS, _SOFTMAX

# The kernels take their dtypes at run time. The macros only complete the headers.
_PROGRAM = program("probabilities", *_STRUCTS, **element_macros("float32", aligned=False))
_THREADS = 128
_WARP = 32


def _launch(queue: Queue, entry: str, threads: int, parameters: Structure) -> None:
    queue.launch(Kernel(_PROGRAM, entry, _THREADS), ceil_div(threads, _THREADS), parameters)


def hiding_mask(queue: Queue, flags: Buffer, *, out: Buffer) -> None:
    _launch(queue, "hiding_mask", out.size, _HIDING(flags.pointer, out.pointer, out.size))


def attention_factors(queue: Queue, dropout: Dropout | None, *, out: Buffer) -> None:
    heads, queries, keys = out.shape
    parameters = _FACTORS(out.pointer, pack_dropout(dropout), heads, queries, keys)
    _launch(
        queue, "attention_factors", heads * ceil_div(queries, 16) * ceil_div(keys, 64) * _WARP, parameters
    )


def draw_keep_bits(
    queue: Queue, shape: tuple[int, ...], probability: float, key: int | Buffer, *, bits: Buffer
) -> None:
    dropout = pack_dropout(Dropout(probability, key))
    parameters = _DRAW(bits.pointer, wide_threshold(probability), math.prod(shape), dropout, *shape[1:])
    _launch(queue, "draw_keep_bits", bits.size, parameters)


def copy_keep_bits(queue: Queue, given: Buffer, *, bits: Buffer) -> None:
    parameters = _COPY(given.pointer, bits.pointer, strides_of(given)[0], bits.size)
    _launch(queue, "copy_keep_bits", bits.size, parameters)


def _pack_rows(source: Buffer, bits: Buffer, scale: float, probabilities: Buffer, out: Buffer) -> Structure:
    return _ROWS(
        source=source.pointer,
        bits=bits.pointer,
        probabilities=probabilities.pointer,
        out=out.pointer,
        rows=math.prod(out.shape[:3]),
        keys=out.shape[3],
        probability_dtype=DTYPE_CODES[probabilities.dtype],
        out_dtype=DTYPE_CODES[out.dtype],
        scale=scale,
    )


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
    parameters = _SOFTMAX(
        rows=_pack_rows(scores, bits, scale, probabilities, dropped),
        mask=mask.pointer,
        mask_strides=strides_of(mask),
        mask_dtype=DTYPE_CODES[mask.dtype],
        heads=mask.shape[1],
        queries=mask.shape[2],
    )
    _launch(queue, "softmax_dropout", math.prod(scores.shape[:3]) * _WARP, parameters)


def softmax_gradient(
    queue: Queue, d_dropped: Buffer, probabilities: Buffer, bits: Buffer, scale: float, *, out: Buffer
) -> None:
    parameters = _pack_rows(d_dropped, bits, scale, probabilities, out)
    _launch(queue, "softmax_dropout_gradient", math.prod(out.shape[:3]) * _WARP, parameters)
