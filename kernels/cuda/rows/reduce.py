"""Launches reduce.cu."""

from __future__ import annotations

import struct

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

_KERNEL = Kernel(program("reduce"), "reduce", 256, starts_early=True)
_JOB = struct.Struct("=2Q2q3i4x")


def partials_for(queue: Queue, out: Buffer, count: int) -> Buffer:
    """Scratch for `count` partial sums of `out`, each a padded row."""
    return queue.empty((count, 4 * ceil_div(out.size, 4)), "float32")


def _job(partials: Buffer, out: Buffer) -> tuple[int, bytes]:
    count, stride = partials.shape
    depth = 1 if count <= 16 else 32
    packed = _JOB.pack(partials.pointer, out.pointer, out.size, stride, count, DTYPE_CODES[out.dtype], depth)
    return ceil_div(out.size, 4 * _KERNEL.threads // depth), packed


def add_partials(queue: Queue, *sums: tuple[Buffer, Buffer]) -> None:
    """For each (partials, out), write the sum of the rows of `partials` to `out`, unless that is put off."""
    if queue.late_sums is None:
        launch_jobs(queue, _KERNEL, [_job(*pair) for pair in sums])
    else:
        queue.late_sums += sums
