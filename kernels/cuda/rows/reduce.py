"""Launches reduce.cu."""

from __future__ import annotations

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.arguments import DTYPE_CODES, ceil_div
from bert_parity.kernels.cuda.launch.compiler import program
from bert_parity.kernels.cuda.launch.jobs import Job, jobs_struct, launch_jobs
from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import (
    I64,
    INT,
    POINTER,
    struct,
)

_JOB = struct("Job", partials=POINTER, out=POINTER, size=I64, stride=I64, count=INT, dtype=INT, depth=INT)
_JOBS = jobs_struct(_JOB)
_KERNEL = Kernel(program("reduce", _JOBS), "reduce", 256, starts_early=True)


def partials_for(queue: Queue, out: Buffer, count: int) -> Buffer:
    """Scratch for `count` partial sums of `out`, each a padded row."""
    return queue.empty((count, 4 * ceil_div(out.size, 4)), "float32")


def _job(partials: Buffer, out: Buffer) -> Job:
    count, stride = partials.shape
    depth = 1 if count <= 16 else 32
    parameters = _JOB(
        partials=partials.pointer,
        out=out.pointer,
        size=out.size,
        stride=stride,
        count=count,
        dtype=DTYPE_CODES[out.dtype],
        depth=depth,
    )
    return Job(ceil_div(out.size, 4 * _KERNEL.threads // depth), parameters)


def add_partials(queue: Queue, *sums: tuple[Buffer, Buffer]) -> None:
    """For each (partials, out), write the sum of the rows of `partials` to `out`, unless that is put off."""
    if queue.late_sums is None:
        launch_jobs(queue, _KERNEL, _JOBS, [_job(*pair) for pair in sums])
    else:
        queue.late_sums += sums
