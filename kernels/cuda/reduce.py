"""Launches reduce.cu."""

from __future__ import annotations

import struct

from bert_parity.kernels.buffer import Buffer
from bert_parity.kernels.cuda.arguments import DTYPE_CODES, ceil_div
from bert_parity.kernels.cuda.compiler import program
from bert_parity.kernels.cuda.runtime import Kernel, Queue

_KERNEL = Kernel(program("reduce"), "reduce", 256)
_JOB = struct.Struct("=2Q2q4i")
_UNUSED_JOB = _JOB.pack(0, 0, 0, 0, 0, 0, 0, 2**31 - 1)


def partials_for(queue: Queue, out: Buffer, count: int) -> Buffer:
    """Scratch for `count` partial sums of `out`, each a padded row."""
    return queue.empty((count, 4 * ceil_div(out.size, 4)), "float32")


def add_partials(queue: Queue, *jobs: tuple[Buffer, Buffer]) -> None:
    """For up to four (partials, out), write the sum of the rows of `partials` to `out`."""
    parameters, blocks = b"", 0
    for partials, out in jobs:
        count, stride = partials.shape
        depth = 1 if count <= 16 else 32
        dtype = DTYPE_CODES[out.dtype]
        parameters += _JOB.pack(partials.pointer, out.pointer, out.size, stride, count, dtype, depth, blocks)
        blocks += ceil_div(out.size, 4 * _KERNEL.threads // depth)
    queue.launch(_KERNEL, blocks, parameters + _UNUSED_JOB * (4 - len(jobs)))
