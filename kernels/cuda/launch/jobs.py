"""Kernels that take several small jobs in one launch, through the struct of device/jobs.cuh."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from ctypes import Structure
from typing import NamedTuple

from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue
from bert_parity.kernels.cuda.launch.structs import INT, StructType, struct

_MOST = 12
_PAST_THE_GRID = 2**31 - 1


class Job(NamedTuple):
    blocks: int
    parameters: Structure


def jobs_struct(job: StructType) -> StructType:
    return struct(f"Jobs<{job.__name__}>", first_blocks=INT * _MOST, jobs=job * _MOST)


def launch_jobs(queue: Queue, kernel: Kernel, layout: StructType, jobs: Sequence[Job]) -> None:
    """`layout` is the kernel's `jobs_struct`."""
    for first in range(0, len(jobs), _MOST):
        counts, parameters = zip(*jobs[first : first + _MOST], strict=True)
        *starts, blocks = itertools.accumulate(counts, initial=0)
        unused = (_PAST_THE_GRID,) * (_MOST - len(starts))
        queue.launch(kernel, blocks, layout(first_blocks=(*starts, *unused), jobs=parameters))
