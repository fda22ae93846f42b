"""Kernels that take several small jobs in one launch, through the struct of device/jobs.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure
from typing import NamedTuple

from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import INT, StructType, struct

_MOST = 12
_NO_JOBS = (INT * _MOST)(*[2**31 - 1] * _MOST)  # Each starts past the grid.


class Job(NamedTuple):
    blocks: int
    parameters: Structure


def jobs_struct(job: StructType) -> StructType:
    return struct(f"Jobs<{job.__name__}>", first_blocks=INT * _MOST, jobs=job * _MOST)


def launch_jobs(queue: Queue, kernel: Kernel, layout: StructType, jobs: Sequence[Job]) -> None:
    """`layout` is the kernel's `jobs_struct`."""
    for first in range(0, len(jobs), _MOST):
        packed, blocks = layout(_NO_JOBS), 0
        starts, slots = packed.first_blocks, packed.jobs
        for at, job in enumerate(jobs[first : first + _MOST]):
            starts[at], slots[at] = blocks, job.parameters
            blocks += job.blocks
        queue.launch(kernel, blocks, packed)
