"""Reading a few numbers from a kernel, without waiting for the work that is queued behind it."""

from __future__ import annotations

import ctypes

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cuda.launch.runtime import on_device


class Readback:
    """int32 numbers in pinned host memory. A kernel writes to `buffer` as it would to the device's own."""

    def __init__(self, device: int, count: int) -> None:
        from cupy import cuda

        self._runtime, self._device = cuda.runtime, device
        with on_device(device):
            memory = cuda.PinnedMemory(4 * count, cuda.runtime.hostAllocPortable)
            self._written = cuda.Event(disable_timing=True)
        self._numbers = (ctypes.c_int32 * count).from_address(memory.ptr)
        self.buffer = Buffer(memory.ptr, (count,), "int32", memory, device)

    def mark(self, stream: int) -> None:
        """The kernel that writes the numbers has been queued on this stream."""
        with on_device(self._device):
            self._runtime.eventRecord(self._written.ptr, stream)

    def read(self) -> list[int]:
        """Waits for what was queued before `mark`."""
        self._runtime.eventSynchronize(self._written.ptr)
        return self._numbers[:]
