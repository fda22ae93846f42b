"""What a framework lends to the ops for one call: its allocator, its device and its stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np

from bert_parity.kernels.backends import backend_name
from bert_parity.kernels.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.cuda import staging
from bert_parity.kernels.cuda.runtime import Allocator, Queue

_Arguments = ParamSpec("_Arguments")


def allocate_with_numpy(shape: tuple[int, ...], dtype: str) -> Buffer:
    return Buffer.of(np.empty(shape, NUMPY_DTYPES[dtype]))


class Context:
    """The first argument of every op. Make one for each forward or backward call.

    `allocate(shape, dtype)` returns uninitialised memory of the framework's on `device` (None: the host),
    which must stay valid for work queued on `stream` even after its buffer is dropped.
    """

    __slots__ = ("_queue", "backend", "device", "empty")

    def __init__(self, allocate: Allocator = allocate_with_numpy, device: int | None = None, stream: int = 0):
        self.empty = allocate
        self.device = device
        self.backend = backend_name(device)
        hopper = self.backend.startswith("cuda-hopper")
        self._queue: Queue | None = None
        if device is not None:
            self._queue = Queue(allocate, device, stream, hopper)
        elif self.backend != "numpy":
            self._queue = staging.queue(hopper)

    def run(
        self,
        on_host: Callable[_Arguments, None],
        on_cuda: Callable[Concatenate[Queue, _Arguments], None],
        *inputs: _Arguments.args,
        **outputs: _Arguments.kwargs,
    ) -> None:
        """Call one of an op's two implementations. They write to their keyword arguments alone."""
        if self._queue is None:
            with np.errstate(all="ignore"):  # overflow is a result, which loss scaling looks for
                on_host(*inputs, **outputs)
        elif self.device is None:
            staging.run(self._queue, on_cuda, inputs, outputs)
        else:
            on_cuda(self._queue, *inputs, **outputs)

    def download(self, buffer: Buffer) -> np.ndarray:
        """A NumPy copy of a contiguous buffer. On a device, this waits for the stream."""
        if self._queue is None or buffer.device is None:
            return buffer.array().copy()
        copy = allocate_with_numpy(buffer.shape, buffer.dtype)
        self._queue.copy(copy, buffer)
        return copy.owner

    def upload(self, array: np.ndarray) -> Buffer:
        """A copy of `array` in the framework's memory. On a device, this waits for the stream."""
        copy = self.empty(array.shape, array.dtype.name)
        if self._queue is None or self.device is None:
            copy.array()[...] = array
        else:
            self._queue.copy(copy, Buffer.of(np.ascontiguousarray(array)))
        return copy
