"""Launches rotary.cu."""

from __future__ import annotations

import functools

from bert_parity.kernels.core.buffer import Buffer, Heads
from bert_parity.kernels.core.positions import Rotation
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cuda.launch.arguments import CHUNK, address, ceil_div, element_macros
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import FLOAT, INT, POINTER, fields_of, struct

MAX_HEAD_SIZE = 128

_TURNS = struct(
    "TurnsParameters",
    **fields_of(POINTER, "coordinates", "origins", "turns"),
    **fields_of(INT, "rows", "pairs"),
    frequencies=FLOAT * (MAX_HEAD_SIZE // 2),
)
_ROTATE = struct(
    "RotateParameters",
    **fields_of(POINTER, "data", "turns"),
    **fields_of(INT, "rows", "heads", "pairs", "row_stride", "head_stride"),
    direction=FLOAT,
)
_THREADS, _ROWS_EACH = 256, 8


@functools.cache
def _kernel(entry: str, dtype: str, aligned: bool) -> Kernel:
    source = program("rotary", _TURNS, _ROTATE, **element_macros(dtype, aligned))
    return Kernel(source, entry, _THREADS, starts_early=True)


def make_turns(queue: Queue, sequences: Sequences, frequencies: tuple[float, ...], *, turns: Buffer) -> None:
    rows, size = turns.shape
    parameters = _TURNS(
        coordinates=sequences.coordinates_pointer,
        origins=address(sequences.origins),
        turns=turns.pointer,
        rows=rows,
        pairs=size // 2,
        frequencies=frequencies,
    )
    blocks = ceil_div(ceil_div(rows, _ROWS_EACH) * size // 2, _THREADS)
    queue.launch(_kernel("make_turns", turns.dtype, True), blocks, parameters)


def rotate(queue: Queue, heads: Heads, rotation: Rotation, inverse: bool = False) -> None:
    buffer, pairs = heads.buffer, heads.size // 2
    rows, width = buffer.shape
    aligned = (pairs | heads.offset | heads.stride | width) % CHUNK == 0
    parameters = _ROTATE(
        data=buffer.pointer + heads.offset * buffer.itemsize,
        turns=rotation.turns.pointer,
        rows=rows,
        heads=heads.count,
        pairs=pairs,
        row_stride=width,
        head_stride=heads.stride,
        direction=-1 if inverse else 1,
    )
    blocks = ceil_div(rows * heads.count * ceil_div(pairs, CHUNK), _THREADS)
    queue.launch(_kernel("rotate", buffer.dtype, aligned), blocks, parameters)
