"""Launches convert.cu."""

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
    fields_of,
    struct,
)

MAX_RANK = 6

_JOB = struct(
    "Job",
    source=POINTER,
    out=POINTER,
    size=I64,
    shape=I64 * MAX_RANK,
    strides=I64 * MAX_RANK,
    **fields_of(INT, "rank", "source_dtype", "dtype"),
)
_JOBS = jobs_struct(_JOB)
_KERNEL = Kernel(program("convert", _JOBS), "convert", 256, starts_early=True)


def _job(source: Buffer, out: Buffer) -> Job:
    shape, strides = (source.shape, source.strides) if source.strides else ((), ())
    parameters = _JOB(
        source=source.pointer,
        out=out.pointer,
        size=out.size,
        shape=shape[::-1],
        strides=strides[::-1],
        rank=len(shape),
        source_dtype=DTYPE_CODES[source.dtype],
        dtype=DTYPE_CODES[out.dtype],
    )
    return Job(ceil_div(out.size, 4 * _KERNEL.threads), parameters)


def convert(queue: Queue, sources: tuple[Buffer, ...], *, outs: tuple[Buffer, ...]) -> None:
    launch_jobs(queue, _KERNEL, _JOBS, list(map(_job, sources, outs)))
