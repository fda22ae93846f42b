"""Launches convert.cu."""

from __future__ import annotations

import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

MAX_RANK = 6

_KERNEL = Kernel(program("convert"), "convert", 256, starts_early=True)
_JOB = struct.Struct(f"=2Qq{2 * MAX_RANK}q3i4x")


def _job(source: Buffer, out: Buffer) -> tuple[int, bytes]:
    shape, strides = (source.shape, source.strides) if source.strides else ((), ())
    unused = (0,) * (MAX_RANK - len(shape))
    axes = *shape[::-1], *unused, *strides[::-1], *unused
    dtypes = DTYPE_CODES[source.dtype], DTYPE_CODES[out.dtype]
    packed = _JOB.pack(source.pointer, out.pointer, out.size, *axes, len(shape), *dtypes)
    return ceil_div(out.size, 4 * _KERNEL.threads), packed


def convert(queue: Queue, sources: tuple[Buffer, ...], *, outs: tuple[Buffer, ...]) -> None:
    launch_jobs(queue, _KERNEL, list(map(_job, sources, outs)))
