"""Launches a kernel that takes the struct of device/jobs.cuh."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence

from bert_parity.kernels.cuda.launch.runtime import Kernel, Queue

_MOST = 12
_FIRST_BLOCKS = struct.Struct(f"={_MOST}i")
_PAST_THE_GRID = 2**31 - 1


def launch_jobs(queue: Queue, kernel: Kernel, jobs: Sequence[tuple[int, bytes]]) -> None:
    """Each job is its count of blocks and its struct."""
    for first in range(0, len(jobs), _MOST):
        counts, structs = zip(*jobs[first : first + _MOST], strict=True)
        *starts, blocks = itertools.accumulate(counts, initial=0)
        starts = [min(start, _PAST_THE_GRID) for start in starts] + [_PAST_THE_GRID] * (_MOST - len(starts))
        packed = b"".join(structs).ljust(_MOST * len(structs[0]), b"\0")
        queue.launch(kernel, blocks, _FIRST_BLOCKS.pack(*starts) + packed)
